"""Questions to the user about unlisted hosts, and the connections that wait for the answer."""

import os
import time
from collections import Counter
from dataclasses import dataclass

import trio

from gateway.core.audit import AuditLog
from gateway.core.authority import Authority
from gateway.core.errors import GatewayError
from gateway.core.grants import Grant
from gateway.core.host_policy import HostDenied, HostPolicy, Permit, Unlisted
from gateway.core.hosts import Destination
from gateway.services.notices import Notices, Place

ASK_SECONDS = 30
MAX_QUESTIONS = 16  # Of one grant at once. Past that, an unlisted host is refused without one.
MAX_REPORTED = 64  # Hosts of one grant that are reported to the user outside the log.


@dataclass
class Question:
    """A pending question: may the grant connect to this destination?"""

    destination: Destination
    command: str  # The command that would allow the host.
    asked_at: float


class Questions:
    """The pending questions of one grant. Connections to one destination share a question."""

    def __init__(self, grant: Grant, policy: HostPolicy, log: AuditLog, notices: Notices) -> None:
        self._grant, self._policy, self._log, self._notices = grant, policy, log, notices
        self.open: dict[Destination, Question] = {}
        self._waiting: Counter[Destination] = Counter()
        self._notified: set[Destination] = set()
        self._refused: set[Destination] = set()
        self._rules_changed = trio.Event()

    def rules_have_changed(self) -> None:
        self._rules_changed.set()
        self._rules_changed = trio.Event()

    async def permit(
        self, authority: Authority, destination: Destination, *, may_ask: bool
    ) -> Permit:
        """Decide on a connection. For an unlisted host, first give the user time to allow it."""
        try:
            return self._policy.decide(authority, destination)
        except Unlisted as denial:
            has_room = destination in self.open or len(self.open) < MAX_QUESTIONS
            if not (may_ask and authority.rules.ask and has_room):
                raise
            self._open(destination, denial.command)
            unanswered = denial
        try:
            with trio.move_on_after(ASK_SECONDS):
                while True:
                    await self._rules_changed.wait()
                    try:
                        return self._policy.decide(authority, destination)
                    except Unlisted as denial:
                        self.open[destination].command = denial.command
            return self._policy.decide(authority, destination)
        except trio.Cancelled:  # Its program has given up, and its grant has ended.
            self.note_refusal(destination, unanswered)
            raise
        finally:
            self._close(destination)

    def note_refusal(self, destination: Destination, error: GatewayError) -> None:
        """Remember a refusal for `gatewayd run` to print: few programs show a proxy's reason."""
        if destination not in self._refused and len(self._refused) < MAX_REPORTED:
            self._refused.add(destination)
            place = Place(self._grant.workspace.path, self._grant.root.path)
            later = " (with --always, once it has ended)" if isinstance(error, HostDenied) else ""
            self._notices.remember(place, f"{error}{later}")

    def _open(self, destination: Destination, command: str) -> None:
        self._waiting[destination] += 1
        if destination in self.open:
            return
        self.open[destination] = Question(destination, command, time.time())
        self._log.warning("host.asked", **self._log_fields(destination), detail=command)
        if destination not in self._notified and len(self._notified) < MAX_REPORTED:
            self._notified.add(destination)
            workspace, name = self._grant.workspace.path, self._grant.name
            self._notices.notify(
                f"{name} wants to reach {destination}",
                f"To allow it, run in {os.path.basename(workspace)}: {command}",
                {"STATE": "host.asked", "WORKSPACE": workspace, "HOST": str(destination)}
                | {"GRANT": name},
            )

    def _close(self, destination: Destination) -> None:
        self._waiting[destination] -= 1
        if not self._waiting[destination]:
            del self._waiting[destination], self.open[destination]
            self._log.info("host.settled", **self._log_fields(destination))

    def _log_fields(self, destination: Destination) -> dict[str, object]:
        record = self._grant.record
        who = {"workspace": record.workspace, "grant": record.name, "generation": record.generation}
        return who | {"target": str(destination)}

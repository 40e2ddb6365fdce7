"""The one check that every request passes, and the one log event that it ends in."""

import os
import time
from contextlib import suppress
from types import TracebackType
from typing import Self

import trio
from structlog.typing import FilteringBoundLogger

from gateway.core.audit import LogFile, Plane, RequestEvent, fault, make_logger, now
from gateway.core.authority import Authority
from gateway.core.config import Action, Config
from gateway.core.errors import (
    Cancelled,
    Denied,
    Ended,
    GatewayError,
    InternalError,
    Rule,
    Unavailable,
    explain,
)
from gateway.core.grants import Grant, GrantRecord
from gateway.core.policy import PathPolicy
from gateway.core.workspaces import Root
from gateway.system.clock import Clock
from gateway.system.peers import Peer

_MAX_LOGGED_TEXT = 1024


class Gate:
    def __init__(
        self, config: Config, own_places: tuple[str, ...], log_file: LogFile, clock: Clock
    ) -> None:
        self.log_file = log_file
        self.log: FilteringBoundLogger = make_logger(log_file)
        self.uid = os.geteuid()
        self.clock = clock
        self.config = config
        self.policy = PathPolicy(config.protected, own_places)
        self.stopping = trio.Event()
        self._in_flight = 0
        self._drained = trio.Event()

    def configure(self, config: Config) -> None:
        self.config = config
        self.policy = PathPolicy(config.protected, self.policy.own_places)
        self.log_file.settings = config.log

    def call(self, plane: Plane, peer: Peer, method: str = "unknown") -> "Call":
        return Call(self, plane, peer, method)

    def authorize(
        self, grant: Grant, action: Action | None = None, root: Root | None = None
    ) -> Authority:
        """Workspace, generation, expiry, action. For a request, use `Call.authorize`."""
        if not grant.ended:  # The roots of an ended grant are closed.
            grant.workspace.require_in_place()
            if grant.root is not grant.workspace:
                grant.root.require_in_place()
        grant.require_live(self.clock.now())
        authority = Authority(grant, root or grant.root, self.policy, self.clock)
        if action:
            authority.require(action)
        return authority

    async def drain(self) -> None:
        """Refuse new requests, and wait for those under way."""
        self.stopping.set()
        if self._in_flight:
            await self._drained.wait()

    def report_fault(self, where: str, error: BaseException) -> None:
        problem = explain(error)
        if isinstance(problem, InternalError):
            self.log.error("fault", where=where, **fault(error))
        else:
            self.log.error("fault", where=where, reason=problem.reason, detail=str(problem))


class Call:
    """One request. Leaving the block logs it, and turns any failure into a `GatewayError`."""

    def __init__(self, gate: Gate, plane: Plane, peer: Peer, method: str) -> None:
        self._gate, self._plane, self._peer = gate, plane, peer
        self._start = 0
        self._postponed = False
        self._grant: Grant | None = None
        self.method = method
        self.request_id: str | None = None
        self.record: GrantRecord | None = None
        self.target: str | None = None
        self.secret = ""  # The caller's credential, kept out of the log wherever it was put.

    def __enter__(self) -> Self:
        self._gate._in_flight += 1
        self._start = time.perf_counter_ns()
        return self

    def admit(self) -> None:
        """The first step of the check, and the only one for requests that need no grant."""
        if self._peer.uid != self._gate.uid:
            raise Denied(
                "peer_uid",
                f"uid {self._peer.uid} does not own this daemon (rule: same user only); "
                "start a gatewayd of your own",
                Rule("peer_uid"),
            )
        if self._gate.stopping.is_set():
            raise Unavailable("shutting_down", "the daemon is stopping")

    def authorize(
        self, grant: Grant, action: Action | None = None, root: Root | None = None
    ) -> Authority:
        self._grant, self.record = grant, grant.record
        self.admit()
        return self._gate.authorize(grant, action, root)

    def require_log(self) -> None:
        """Call before a change: what cannot be logged is not done."""
        self._gate.log_file.require_room()

    def reject(self, error: GatewayError) -> None:
        """Log input that failed before it could be read as a request."""
        with suppress(GatewayError), self:
            raise error

    def postpone(self) -> None:
        """Nothing was done, and the request will be taken up again as another `Call`."""
        self._postponed = True

    def __exit__(
        self, _kind: object, error: BaseException | None, _traceback: TracebackType | None
    ) -> None:
        gate = self._gate
        gate._in_flight -= 1
        if not gate._in_flight and gate.stopping.is_set():
            gate._drained.set()
        if self._postponed:
            return
        record = self.record
        event = RequestEvent(
            event="request",
            timestamp=now(),
            level="info",
            plane=self._plane,
            method=self._clean(self.method),
            request_id=self.request_id and self._clean(self.request_id),
            peer_uid=self._peer.uid,
            peer_pid=self._peer.pid,
            workspace=record.workspace if record else None,
            grant=record.name if record else None,
            generation=record.generation if record else None,
            outcome="ok",
            duration_ms=(time.perf_counter_ns() - self._start) // 1000 / 1000,
            target=self.target and self._clean(self.target),
        )
        problem = self._note_failure(event, error) if error is not None else None
        getattr(gate.log, event.level)("request", request=event)
        if problem and problem is not error:
            raise problem from error

    def _note_failure(self, event: RequestEvent, error: BaseException) -> GatewayError | None:
        """Returns what the caller is told: nothing, if its task was cancelled."""
        if not isinstance(error, Exception):
            event.outcome = "cancelled"
            event.reason = "shutting_down" if self._gate.stopping.is_set() else "connection_closed"
            if self._grant and self._grant.ended:
                event.reason = f"grant_{self._grant.ended}"
            return None
        problem = explain(error)
        event.reason, event.detail = problem.reason, self._clean(str(problem))
        if isinstance(problem, Ended | Cancelled):
            event.outcome = "cancelled"
        elif isinstance(problem, Denied):
            event.outcome, event.level = "denied", "warning"
        elif isinstance(problem, InternalError):
            event.outcome, event.level, found = "error", "error", fault(error)
            event.exception, event.stack = found["exception"], found["stack"]
        else:
            event.outcome, event.level = "error", "warning"
        return problem

    def _clean(self, text: str) -> str:
        if self.secret:
            text = text.replace(self.secret, "[credential]")
        return text[:_MAX_LOGGED_TEXT]

"""Notices to the user: in the log, on the desktop, and when their command ends."""

import time
from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import NamedTuple

from gateway.core.audit import AuditLog
from gateway.core.settings import Settings
from gateway.core.tasks import Tasks, open_tasks
from gateway.core.text import CONTROL_CHARACTER, readable
from gateway.system import processes
from gateway.system.command import Command
from gateway.system.errors import HostError

MAX_AT_ONCE = 8  # An agent that flickers must not fill the machine with processes.
SECONDS = 10
MAX_KEPT = 1024  # The log has the rest.
MAX_CHARACTERS = 2000


class Place(NamedTuple):
    """A root of a workspace."""

    workspace: str
    root: str


class _Notice(NamedTuple):
    time: float
    root: str
    text: str


class Notices:
    """The service that tells the user what happened in a sandbox or in the background.

    No request's reply can carry such news.
    """

    def __init__(self, settings: Settings, log: AuditLog, tasks: Tasks) -> None:
        self._settings, self._log, self._tasks = settings, log, tasks
        self._running = 0  # How many notification commands are running.
        self._recent: deque[_Notice] = deque(maxlen=MAX_KEPT)

    def report(self, place: Place, event: str, text: str, *, headline: str | None = None) -> str:
        """Log a warning and remember it. With a `headline` it is a desktop notification too.

        Returns the text as it was logged.
        """
        text = CONTROL_CHARACTER.sub(" ", readable(text))[:MAX_CHARACTERS]
        self._log.warning(event, workspace=place.workspace, target=place.root, detail=text)
        self.remember(place, text)
        if headline:
            self.notify(headline, text, {"STATE": event, "WORKSPACE": place.workspace})
        return text

    def remember(self, place: Place, text: str) -> None:
        """Keep a notice for `since`, without logging it."""
        self._recent.append(_Notice(time.time(), place.root, readable(text)))

    def since(self, moment: float, root: str | None) -> list[str]:
        """The notices of `root` since `moment`, oldest first. None stands for all roots."""
        found = (n.text for n in self._recent if n.time >= moment and root in (None, n.root))
        return list(dict.fromkeys(found))

    def notify(self, title: str, text: str, facts: Mapping[str, str]) -> None:
        """Run the user's command, with each of the `facts` as a `GATEWAYD_` variable."""
        command = self._settings.config.notify.command
        if command and self._running < MAX_AT_ONCE:
            self._running += 1
            self._tasks.spawn("notifying", self._run, [*command, title, text], facts)

    async def _run(self, words: list[str], facts: Mapping[str, str]) -> None:
        programs = self._settings.programs
        try:
            if not (program := programs.find(words[0])):
                programs.refuse_planted(words[0])
                return  # Without a desktop there is no notify-send.
            env = programs.environment() | {f"GATEWAYD_{k}": value for k, value in facts.items()}
            command = Command([program, *words[1:]], env, "/")
            done = await processes.run(command, seconds=SECONDS, limit=256)
            if done.status:
                self._log.warning("notify.failed", detail=done.stderr.text.strip())
        except HostError as error:
            self._log.warning("notify.failed", detail=str(error))
        finally:
            self._running -= 1


@asynccontextmanager
async def open_notices(settings: Settings, log: AuditLog) -> AsyncIterator[Notices]:
    async with open_tasks(log) as tasks:
        yield Notices(settings, log, tasks)

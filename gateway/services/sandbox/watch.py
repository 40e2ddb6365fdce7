"""The checks and syncing that are done before and after a sandbox's commands."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from gateway.core.audit import AuditLog
from gateway.core.errors import Refused
from gateway.core.grants import Grant
from gateway.core.registry import GrantObserver, Registry
from gateway.core.settings import Settings
from gateway.core.tasks import open_tasks
from gateway.services.history.service import History
from gateway.services.notices import Notices, Place
from gateway.services.repo import failed_writes
from gateway.services.repo.for_sandboxes import TRACE_FILE
from gateway.services.repo.service import Repositories
from gateway.services.sandbox import private
from gateway.services.sandbox.followed_files import FollowedFiles
from gateway.services.sandbox.hazards import HazardWatch
from gateway.services.sandbox.pins import Pins
from gateway.services.sandbox.planner import Plan
from gateway.system import nofollow
from gateway.system.folder_events import FolderEvents


class SandboxWatch(GrantObserver):
    """The service that looks after running sandboxes.

    It keeps Git in step and the pins in place, and tells the user what a sandbox has left.
    """

    def __init__(
        self,
        settings: Settings,
        log: AuditLog,
        repositories: Repositories,
        notices: Notices,
        pins: Pins,
        hazards: HazardWatch,
        followed: FollowedFiles,
        history: History,
    ) -> None:
        self._paths, self._log, self._repositories = settings.paths, log, repositories
        self._notices, self._pins, self._hazards = notices, pins, hazards
        self._followed, self._history = followed, history
        self._traces_read: dict[Grant, int] = {}  # The bytes read of each grant's Git trace.

    async def before_launch(self, grant: Grant, plan: Plan) -> None:
        if plan.writes_root:
            await self._hazards.before_launch(grant, plan.search)
        await self._followed.keep(grant, plan.followed)
        self._pins.keep(grant, plan.sandbox)
        for notice in plan.sandbox.notices:
            self._log.warning(
                "sandbox.reduced", workspace=grant.workspace.path, grant=grant.name, detail=notice
            )
            self._notices.remember(Place(grant.workspace.path, grant.root.path), notice)

    async def before_command(self, grant: Grant) -> None:
        """Give the grant's Git and its agent's files what the user has done meanwhile."""
        await self._repositories.bring_in(grant.root.path)
        await self._followed.catch_up()

    async def after_command(self, grant: Grant) -> None:
        """Give the user's Git what the grant has done, but nothing that it has planted.

        What the user changes from then on is not taken for the work of the grant's last turn.
        """
        await self._repositories.bring_out(grant.root.path)
        await self._hazards.after_command(grant.root.path)
        await self._followed.catch_up()
        await self._report_left_behind(grant)
        await self._history.caught_up(grant)

    @asynccontextmanager
    async def waiting_for(self, grant: Grant) -> AsyncIterator[None]:
        """Run `after_command` when the block ends, also by a timeout or by the end of a pane."""
        try:
            yield
        except Refused:
            await self.after_command(grant)
            raise
        await self.after_command(grant)

    async def before_end(self, grant: Grant) -> None:
        """Bring out the grant's Git work ahead of its end.

        An ending grant gets only seconds for that, so a caller that can wait does it first.
        """
        await self._repositories.bring_out(grant.root.path)
        await self._report_left_behind(grant)

    async def _report_left_behind(self, grant: Grant) -> None:
        """Tell the user of Git commands that were left half done because a path is pinned."""
        trace = f"{private.tmp_of(self._paths, grant).resolve()}/{TRACE_FILE}"
        root = grant.root.path
        found = nofollow.status(trace)
        start = self._traces_read.get(grant, 0)
        if not found or found.st_size == start:
            return
        pinned = [path.removeprefix(f"{root}/") for path in self._pins.paths(grant)]
        pinned = [path for path in pinned if not path.startswith(("/", ".git/"))]
        failures, end = await trio.to_thread.run_sync(
            failed_writes.read_trace, trace, start, pinned
        )
        if not grant.closed.is_set():
            self._traces_read[grant] = end
        for failure in failures:
            index = await self._repositories.index_entries(grant, failure.paths)
            if text := await trio.to_thread.run_sync(failed_writes.explain, root, failure, index):
                place = Place(grant.workspace.path, root)
                headline = "Git was left half done"
                self._notices.report(place, "git.left_behind", text, headline=headline)

    async def release(self, grant: Grant) -> None:
        with trio.move_on_after(1):  # Its /tmp is about to go.
            await self._report_left_behind(grant)
        self._traces_read.pop(grant, None)

    async def notices_since(self, moment: float, root: str | None, seconds: float) -> list[str]:
        """The notices of one root, or of all, since `moment`.

        It waits up to `seconds` for the searches that follow the end of a grant.
        """
        with trio.move_on_after(seconds) as waiting:
            await self._hazards.wait_for_final_checks(root)
            await self._history.ends_recorded(root)
        late = "the search for what the sandbox left goes on; `gatewayd logs` will have its result"
        notices = self._notices.since(moment, root)
        if waiting.cancelled_caught:
            notices.append(late)
        return notices


@asynccontextmanager
async def open_sandbox_watch(
    settings: Settings,
    log: AuditLog,
    registry: Registry,
    repositories: Repositories,
    events: FolderEvents,
    notices: Notices,
    history: History,
) -> AsyncIterator[SandboxWatch]:
    async with open_tasks(log) as tasks:
        pins = Pins(repositories, events, notices)
        hazards = HazardWatch(settings, repositories, events, notices, tasks)
        followed = FollowedFiles(events, notices)
        watch = SandboxWatch(settings, log, repositories, notices, pins, hazards, followed, history)
        with (
            registry.observed_by(watch),
            registry.observed_by(pins),
            registry.observed_by(hazards),
            registry.observed_by(followed),
        ):
            followed.restore(registry.grants())
            tasks.spawn("keeping agents' files in step", followed.run)
            pins.restore(registry.grants())
            hazards.restore(registry.grants())
            tasks.spawn("keeping pins in place", pins.run)
            yield watch

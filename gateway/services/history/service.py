"""The history service: it records what grants do, and answers the owner's questions about that."""

import os
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from functools import partial

import trio

from gateway.core.audit import AuditLog
from gateway.core.authority import Authority
from gateway.core.config import Action
from gateway.core.errors import GatewayError, NotFound, Refused, invalid_params
from gateway.core.grants import Grant
from gateway.core.progress import Progress, no_progress
from gateway.core.registry import GrantObserver, Registry
from gateway.core.settings import Settings
from gateway.core.tasks import Tasks, open_tasks, together
from gateway.core.text import listed
from gateway.services.history import trees, views
from gateway.services.history.diffs import left_out_of
from gateway.services.history.histories import Histories
from gateway.services.history.recording import Recording
from gateway.services.history.records import PendingUndo, Series, Snapshot
from gateway.services.history.review import Review
from gateway.services.history.undo import Undoer
from gateway.services.history.undo_plans import UndoOptions
from gateway.services.history.workspace import WorkspaceHistory, new_checkpoint
from gateway.services.notices import Notices, Place
from gateway.services.repo.service import Repositories
from gateway.system.errors import HostError
from gateway.system.paths import Paths, is_within
from gateway.system.reasons import Reason

PROGRESS_SECONDS = 1
SUMMARY_SECONDS = 5


class History(GrantObserver):
    """The service that records what grants do, and shows or undoes that for the owner.

    The methods that record take a `Grant`, since recording is the daemon's own doing. Those that
    answer questions take the owner's `Authority`.
    """

    def __init__(
        self, paths: Paths, log: AuditLog, histories: Histories, notices: Notices, tasks: Tasks
    ) -> None:
        self._paths, self._log, self._notices, self._tasks = paths, log, notices, tasks
        self._histories, self._using = histories, histories.using
        self._live: dict[Grant, Recording] = {}
        self._finishing: set[Recording] = set()

    # Recording

    def _recording(self, series: Series, grant: Grant | None) -> Recording:
        rules = grant.rules if grant else None
        may_write = not rules or rules.trusted or Action.FILES_WRITE in rules.actions
        is_on = may_write and (not rules or rules.checkpoints)
        using = partial(self._using, series.workspace)
        return Recording(
            series, using, self._log, self._notices, self._tasks, takes_checkpoints=is_on
        )

    def recording_of(
        self, grant: Grant, *, is_run: bool = False, continues: bool = False
    ) -> Recording | None:
        """The grant's recording, which begins with a checkpoint when it is first asked for.

        None once the grant has ended, and for the owner, whose doings are not an agent's work.
        """
        if grant not in self._live and not grant.ended and not grant.is_owner:
            workspace, root = grant.workspace.path, grant.root.path
            series = _new_series(grant.record.key, workspace, grant.name, root, grant.generation)
            series.is_run = is_run
            ending = (
                r.caught_up
                for r in self._finishing
                if r.series.root == root and r.series.name == grant.name
            )
            self._live[grant] = recording = self._recording(series, grant)
            recording.begin(continues=continues, after=next(ending, None))
        return self._live.get(grant)

    def recording_if_any(self, grant: Grant) -> Recording | None:
        return self._live.get(grant)

    async def before_work(
        self,
        grant: Grant,
        progress: Progress = no_progress,
        *,
        is_run: bool = False,
        continues: bool = False,
    ) -> list[str]:
        """Return once the grant has its checkpoint, with what the user must know of that."""
        recording = self.recording_of(grant, is_run=is_run, continues=continues)
        if recording is None:
            return []
        while not recording.ready.is_set():
            with trio.move_on_after(PROGRESS_SECONDS):
                await recording.ready.wait()
                break
            count = self._histories.files_scanned(grant.workspace.path, grant.root.path)
            await progress(f"gatewayd: taking a checkpoint: {count:,} files so far\n")
        return recording.take_warnings()

    async def before_write(self, grant: Grant) -> None:
        recording = self.recording_of(grant)
        if recording and not recording.ready.is_set():  # Any wait costs a pass of the event loop.
            await recording.ready.wait()

    async def caught_up(self, grant: Grant) -> None:
        """Wait until the checkpoints that the grant's last turn or end asked for are taken."""
        if recording := self._live.get(grant):
            await recording.caught_up.wait()

    async def ends_recorded(self, root: str | None) -> None:
        """Wait for the last checkpoints of all grants that have ended, in one root or in any."""
        for recording in list(self._finishing):
            if root in (None, recording.series.root):
                await recording.caught_up.wait()

    async def release(self, grant: Grant) -> None:
        """Finish the recording in the background, since an agent may have made the root large."""
        if recording := self._live.pop(grant, None):
            self._finish(recording, was_unseen=False)

    def _finish(self, recording: Recording, *, was_unseen: bool) -> None:
        async def forget() -> None:
            await recording.caught_up.wait()
            self._finishing.remove(recording)

        recording.finish(was_unseen=was_unseen)
        self._finishing.add(recording)
        self._tasks.spawn("recording the end of a grant", forget)

    # The owner's questions

    @asynccontextmanager
    async def _owners_series(
        self, owner: Authority, name: str | None
    ) -> AsyncIterator[tuple[WorkspaceHistory, list[Series]]]:
        """The owner's history and its series of that name, or of all names, oldest first.

        It waits until their recordings have caught up.
        """
        owner.require_owner("looking at checkpoints")
        workspace = owner.grant.workspace.path
        for recording in (*self._live.values(), *self._finishing):
            if recording.series.workspace == workspace and name in (None, recording.series.name):
                await recording.caught_up.wait()
        async with self._using(workspace) as history:
            found = await history.in_thread(history.store.series, name)
            if name is not None and not found:
                raise NotFound(
                    Reason.NO_CHECKPOINTS,
                    f"nothing is recorded of {name!r} here. `gatewayd checkpoints` lists what is",
                )
            yield history, found

    async def checkpoints(self, owner: Authority, name: str | None) -> list[views.CheckpointInfo]:
        async with self._owners_series(owner, name) as (history, found):
            return await Review(history, owner.policy).checkpoints(found)

    async def diff(
        self, owner: Authority, name: str, turn: int | None, paths: Sequence[str], patch: str | None
    ) -> views.Diff:
        async with self._owners_series(owner, name) as (history, (*_, series)):
            chosen = _relative(paths, series.root, owner.root.path)
            return await Review(history, owner.policy).diff(series, turn, chosen, patch)

    async def agent_log(self, owner: Authority, name: str) -> views.AgentLog:
        async with self._owners_series(owner, name) as (history, (*_, series)):
            log = await Review(history, owner.policy).agent_log(series)
        for recording in self._live.values():
            if recording.series.key == series.key:
                log.screen = recording.screen()
        return log

    async def started_at(self, owner: Authority, name: str) -> float:
        """When that name's latest work began, across resumes. 0 if no record of it can be read."""
        with suppress(NotFound, HostError, sqlite3.Error):
            async with self._owners_series(owner, name) as (_, (*_, series)):
                return series.started_at
        return 0

    async def summaries(
        self, owner: Authority, folders: Mapping[str, str]
    ) -> dict[str, views.Summary]:
        """What each name has changed since it started, in the root that holds its folder.

        A summary that cannot be made in time is missing.
        """
        found = {}

        async def summarize(name: str) -> None:
            with suppress(GatewayError, HostError, OSError, sqlite3.DatabaseError):
                async with self._owners_series(owner, name) as (history, known):
                    for series in [s for s in known if is_within(folders[name], s.root)][-1:]:
                        found[name] = await Review(history, owner.policy).summary(series)

        with trio.move_on_after(SUMMARY_SECONDS):
            await together(*(partial(summarize, name) for name in folders))
        return found

    async def undo(
        self,
        owner: Authority,
        name: str,
        to: int | None,
        wanted: UndoOptions,
        *,
        dry_run: bool,
        confirmed: str | None,
    ) -> views.Undo:
        """Go back to a checkpoint. Once begun, it goes on to its end even if the caller leaves."""

        async def undo() -> views.Undo:
            async with self._owners_series(owner, name) as (history, found):
                series = found[-1]
                paths = _relative(wanted.paths, series.root, owner.root.path)
                done = await Undoer(history, series).run(
                    found,
                    to,
                    wanted._replace(paths=paths),
                    dry_run=dry_run,
                    confirmed=confirmed,
                    require_at_rest=partial(self._require_at_rest, series),
                )
            if done.checkpoint:
                self._log.info(
                    "checkpoint.restored",
                    workspace=series.workspace,
                    grant=name,
                    target=str(done.to),
                    count=len(done.changes) - len(done.failed),
                )
            return done

        return await self._tasks.run_to_completion("undoing", undo)

    def _require_at_rest(self, series: Series) -> None:
        for recording in self._live.values():
            other = recording.series
            is_running = other.key == series.key and other.is_run and not other.turns
            if other.root == series.root and (recording.in_turn or is_running):
                raise Refused(
                    Reason.TURN_IN_PROGRESS,
                    f"{other.name!r} is at work in {other.root}. Wait until it is done, or end it "
                    "with `gatewayd revoke`, and then undo",
                )

    @asynccontextmanager
    async def _current_snapshot(
        self, owner: Authority, name: str, root: str
    ) -> AsyncIterator[tuple[WorkspaceHistory, Series, Snapshot]]:
        """A snapshot of a worktree as it is now, whatever the profile says of checkpoints."""
        owner.require_owner("taking a checkpoint")
        await self.ends_recorded(root)
        workspace = owner.grant.workspace.path
        async with self._using(workspace) as history:
            known = await history.in_thread(history.store.series, name)
            series = next((each for each in reversed(known) if each.root == root), None)
            if series is None:
                series = _new_series(os.urandom(6).hex(), workspace, name, root, generation=0)
                series.is_finished = True
            if os.path.isdir(root):
                snapshot = await history.snapshot(series)
            elif ends := await history.first_and_last(series):
                snapshot = ends[-1].snapshot
            else:
                nothing = await history.in_thread(history.store.add, trees.encode({}))
                snapshot = Snapshot(nothing, None)
            yield history, series, snapshot

    async def would_be_lost(self, owner: Authority, name: str, root: str) -> list[views.Noted]:
        """The files that a last checkpoint could not hold, although they are not ignored."""
        async with self._current_snapshot(owner, name, root) as (_, _, snapshot):
            return left_out_of(snapshot)

    async def last_checkpoint(
        self, owner: Authority, name: str, root: str, commits: set[str]
    ) -> tuple[int, list[str]]:
        """Take a checkpoint of a worktree that is about to be removed.

        Returns its id, and the refs that keep the `commits`.
        """
        async with self._current_snapshot(owner, name, root) as (history, series, snapshot):
            checkpoint = new_checkpoint(series, "end", snapshot, begins_work=False)
            await history.in_thread(history.store.save, series, checkpoint)
            await history.keep_commits(series, checkpoint, commits)
        return checkpoint.id, checkpoint.kept_refs

    # Upkeep

    async def restore(self, registry: Registry) -> None:
        """Take up the live grants' series, and finish what the last daemon could not."""
        for workspace in registry.owners:
            if self._paths.history_store(workspace).exists():
                try:
                    await self._restore(registry, workspace)
                except Exception as error:  # One workspace must not stop the others.
                    self._log.report_fault(f"opening the checkpoints of {workspace}", error)

    async def _restore(self, registry: Registry, workspace: str) -> None:
        async with self._using(workspace) as history:
            for undo in await history.in_thread(history.store.pending_undos):
                known = await history.in_thread(history.store.series)
                series = next(series for series in known if series.key == undo.before.series)
                await self._tasks.start("finishing an undo", self._finish_undo, series, undo)
            for series in await history.in_thread(partial(history.store.series, unfinished=True)):
                grant = registry.by_key(series.grant_key)
                recording = self._recording(series, grant)
                recording.restored()
                if grant:
                    self._live[grant] = recording
                else:
                    self._finish(recording, was_unseen=True)

    async def _finish_undo(
        self, series: Series, undo: PendingUndo, started: Callable[[None], None]
    ) -> None:
        async with self._using(series.workspace) as history:
            undoer = Undoer(history, series)
            async with undoer.snapshots.lock:
                started(None)
                failed = [f"{item.name} ({item.detail})" for item in await undoer.carry_out(undo)]
        text = f"an undo of {series.name!r} was cut short, and has been finished"
        if failed:
            text += f", except for {listed(failed)}"
        self._notices.report(Place(series.workspace, series.root), "checkpoint.recovered", text)

    def prune_now(self) -> None:
        self._histories.prune_now()

    async def carry_over(self, old: str, new: str) -> None:
        """Move the history of a workspace that has moved, and whose grants have ended."""
        await self.ends_recorded(None)
        await self._histories.carry_over(old, new)


def _new_series(key: str, workspace: str, name: str, root: str, generation: int) -> Series:
    return Series(
        key=key,
        workspace=workspace,
        name=name,
        root=root,
        grant_key=key,
        generation=generation,
        started_at=time.time(),
        changed_at=time.time(),
    )


def _relative(paths: Sequence[str], *roots: str) -> list[str]:
    """Each path relative to the first of the `roots` that holds it.

    A path in the caller's checkout stands for the same path in the grant's worktree.
    """
    chosen = []
    for path in paths:
        root = next((root for root in roots if is_within(path, root)), None)
        if root is None:
            raise invalid_params(f"{path} is outside {roots[0]}")
        chosen.append(os.path.relpath(path, root))
    return chosen


@asynccontextmanager
async def open_history(
    settings: Settings,
    log: AuditLog,
    registry: Registry,
    repositories: Repositories,
    notices: Notices,
) -> AsyncIterator[History]:
    with ExitStack() as stores:
        async with open_tasks(log) as tasks:
            histories = stores.enter_context(closing(Histories(settings, log, repositories, tasks)))
            history = History(settings.paths, log, histories, notices, tasks)
            with registry.observed_by(history):
                await history.restore(registry)
                tasks.spawn("pruning checkpoints", histories.prune_regularly, registry)
                yield history

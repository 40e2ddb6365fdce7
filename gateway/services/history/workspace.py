"""One workspace's history: its store, the snapshots of its roots, and its pruning."""

import os
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

import trio

from gateway.core.audit import AuditLog
from gateway.core.errors import GatewayError
from gateway.core.settings import Settings
from gateway.core.tasks import Tasks
from gateway.services.history.records import Checkpoint, Occasion, Series, Snapshot
from gateway.services.history.snapshots import Snapshots
from gateway.services.history.store import Store
from gateway.services.history.trees import Trees
from gateway.services.repo.service import Repositories
from gateway.system.errors import HostError

T = TypeVar("T")
# As shares of `checkpoints.max_store_mb`: when pruning begins, and what it leaves.
PRUNE_AT, PRUNE_TO = 0.75, 0.5
_GROWTH_TO_PRUNE_AGAIN = 0.05
_MAX_IDLE_ROOTS = 16
KEPT_REFS = "refs/gatewayd/checkpoints/"
MAX_CHECKPOINTS = 2000  # Of one series, so that no grant can crowd out another's.
_ALWAYS_KEPT = 2  # The newest of a live series, and of the workspace: enough for one undo.


class Pruner:
    """One pass that removes checkpoints from a store, by age, count and size.

    It runs in a worker thread, while nothing else uses the store.
    """

    def __init__(self, store: Store) -> None:
        self._store, self._trees = store, Trees(store.load)
        self.series = {series.key: series for series in store.series()}
        self._all = store.checkpoints()
        self._by_series: defaultdict[str, list[Checkpoint]] = defaultdict(list)
        for checkpoint in self._all:
            self._by_series[checkpoint.series].append(checkpoint)
        self._needed: set[bytes] = set()
        self._walked: set[bytes] = set()  # A file can have the very content of a folder's object.
        self._size = 0

    def choose(self, oldest: float, most_bytes: int | None) -> list[Checkpoint]:
        """The checkpoints to remove. A live grant always keeps its first and its last ones."""
        spared = set()
        for key, checkpoints in self._by_series.items():
            if not self.series[key].is_finished:
                spared |= {c.id for c in (checkpoints[0], *checkpoints[-_ALWAYS_KEPT:])}
        to_remove = {c.id for c in self._all if c.time < oldest}
        to_remove |= {c.id for its in self._by_series.values() for c in its[:-MAX_CHECKPOINTS]}
        spared |= {c.id for c in self._all[-_ALWAYS_KEPT:]} - to_remove
        to_remove -= spared
        if most_bytes is not None:
            for checkpoint in sorted(self._all, key=lambda c: (c.id not in spared, -c.id)):
                if self._size <= most_bytes and checkpoint.id not in to_remove:
                    self._mark(checkpoint.snapshot)
                if self._size > most_bytes:
                    to_remove.add(checkpoint.id)
        to_remove -= spared
        return [checkpoint for checkpoint in self._all if checkpoint.id in to_remove]

    def remove(self, to_remove: Sequence[Checkpoint], oldest: float, *, sweep: bool) -> None:
        """Delete checkpoints, with the series and the objects that nothing needs any more.

        With `sweep`, unused objects go even if no checkpoint does.
        """
        ids, store = {checkpoint.id for checkpoint in to_remove}, self._store
        for checkpoints in self._by_series.values():
            for earlier, later in pairwise(checkpoints):
                if earlier.id not in ids and later.id in ids and earlier.begins_work:
                    earlier.begins_work = False  # Who changed what is no longer known.
                    store.put_checkpoint(earlier)
        if ids:
            store.forget_checkpoints(ids)
        over = {key for key, series in self.series.items() if self._is_over(series, ids, oldest)}
        if not (ids or over or sweep):
            return
        self._needed, self._walked = set(), set()
        for checkpoint in self._all:
            if checkpoint.id not in ids:
                self._mark(checkpoint.snapshot)
        roots = {os.fsencode(s.root) for key, s in self.series.items() if key not in over}
        # What a scan knows counts only while a checkpoint has all that it leads to.
        store.forget(over, [root for root in store.scanned_roots() if root not in roots])
        for root in roots:
            scanned = store.scanned(root)
            unused = [path for path, known in scanned.items() if known.tree not in self._walked]
            store.add_scanned(root, [], dict.fromkeys(unused))
        store.keep_only(self._needed)

    def _is_over(self, series: Series, to_remove: set[int], oldest: float) -> bool:
        checkpoints = self._by_series.get(series.key, [])
        if not series.is_finished or any(c.id not in to_remove for c in checkpoints):
            return False
        return bool(checkpoints) or series.changed_at < oldest

    def _mark(self, snapshot: Snapshot) -> None:
        """Note the objects of `snapshot` as needed, and add the size of the new ones."""
        new, ahead = [], [snapshot.tree]
        if snapshot.git and snapshot.git not in self._walked:
            self._walked.add(snapshot.git)
            git = self._store.load_git(snapshot.git)
            if git:
                new += [snapshot.git, git.index, *git.packs]
        while ahead:
            trio.from_thread.check_cancelled()
            if (id := ahead.pop()) not in self._walked:
                self._walked.add(id)
                entries = self._trees.folder(id).values()
                ahead += [entry.id for entry in entries if entry.kind == "folder"]
                new += [id, *(entry.id for entry in entries if entry.kind in ("file", "link"))]
        fresh = set(new) - self._needed
        self._needed |= fresh
        self._size += self._store.stored_size(fresh)


class WorkspaceHistory:
    """The history of one workspace: its store, and the `Snapshots` of each of its roots.

    All work on the store happens inside `using`, and pruning waits until there is none.
    """

    def __init__(
        self,
        settings: Settings,
        log: AuditLog,
        repositories: Repositories,
        tasks: Tasks,
        file: Path,
    ) -> None:
        """Open the store in `file`. It blocks."""
        self._settings, self._log, self._tasks = settings, log, tasks
        self.repositories, self.store = repositories, Store(file)
        self._users = 0
        self._snapshots: dict[str, Snapshots] = {}
        self._thread = trio.CapacityLimiter(4)
        self._pruning: trio.Event | None = None  # Set when the pruning under way has ended.
        self._size = self._size_when_pruned = 0
        self._is_pruning_due = False

    async def in_thread(self, work: Callable[..., T], *args: object) -> T:
        return await trio.to_thread.run_sync(work, *args, limiter=self._thread)

    @asynccontextmanager
    async def using(self) -> AsyncIterator[None]:
        self._users += 1  # No further pruning begins now.
        try:
            if self._pruning is not None:
                await self._pruning.wait()
            yield
            self._size = await self.in_thread(self.store.size)
        finally:
            self._users -= 1
            self._prune_if_due()

    @property
    def is_idle(self) -> bool:
        return not self._users and self._pruning is None

    def snapshots_of(self, series: Series) -> Snapshots:
        found = self._snapshots.pop(series.root, None) or Snapshots(
            self._settings, self.repositories, self.store, series.workspace, series.root
        )
        self._snapshots[series.root] = found
        return found

    def files_scanned(self, root: str) -> int | None:
        """How many files the scan under way in `root` has seen. None if there is no scan."""
        snapshots = self._snapshots.get(root)
        return snapshots.scan.entries if snapshots and snapshots.scan else None

    async def first_and_last(self, series: Series) -> list[Checkpoint]:
        """The series' first and last checkpoint. Empty if it has none."""

        def read() -> list[Checkpoint]:
            first = self.store.first_checkpoint(series.key)
            return [first, *self.store.checkpoints(series.key, 1)] if first else []

        return await self.in_thread(read)

    async def snapshot(self, series: Series) -> Snapshot:
        """A snapshot of the series' root as it is now."""
        snapshots = self.snapshots_of(series)
        begun = snapshots.begun  # Before the wait, so that a snapshot begun meanwhile is shared.
        earlier = [checkpoint.snapshot for checkpoint in await self.first_and_last(series)]
        async with snapshots.lock:
            return await snapshots.take(earlier, after=begun)

    async def keep_commits(self, series: Series, checkpoint: Checkpoint, commits: set[str]) -> None:
        """Make refs that keep `commits` in the user's repository as long as the checkpoint."""
        refs = {f"{KEPT_REFS}{checkpoint.id}/{commit[:12]}": commit for commit in sorted(commits)}
        if refs and (states := self.repositories.states(series.workspace)):
            checkpoint.kept_refs = sorted({*checkpoint.kept_refs, *refs})
            await self.in_thread(self.store.put_checkpoint, checkpoint)
            await states.keep(refs)

    def prune_soon(self) -> None:
        self._is_pruning_due = True
        self._prune_if_due()

    def _prune_if_due(self) -> None:
        if not self.is_idle:
            return
        for root in list(self._snapshots)[:-_MAX_IDLE_ROOTS]:
            del self._snapshots[root]
        limit = self._settings.config.checkpoints.max_store_mb << 20
        has_grown = self._size > self._size_when_pruned + _GROWTH_TO_PRUNE_AGAIN * limit
        if self._is_pruning_due or (has_grown and self._size > PRUNE_AT * limit):
            self._pruning, self._is_pruning_due = trio.Event(), False
            self._tasks.spawn("pruning checkpoints", self._prune, self._pruning)

    async def _prune(self, done: trio.Event) -> None:
        limits = self._settings.config.checkpoints
        oldest = time.time() - limits.keep_days * 86400
        limit = limits.max_store_mb << 20
        try:
            is_full = await self.in_thread(self.store.size) > PRUNE_AT * limit
            pruner = await self.in_thread(Pruner, self.store)
            most_bytes = int(PRUNE_TO * limit) if is_full else None
            to_remove = await self.in_thread(pruner.choose, oldest, most_bytes)
            for checkpoint in (checkpoint for checkpoint in to_remove if checkpoint.kept_refs):
                await self._delete_kept_refs(pruner.series[checkpoint.series].workspace, checkpoint)
            self._snapshots.clear()  # They remember objects that may go.
            await self.in_thread(lambda: pruner.remove(to_remove, oldest, sweep=is_full))
            self._size = await self.in_thread(self.store.size)
            if to_remove:
                self._log.info(
                    "checkpoints.pruned", target=str(self.store.path), count=len(to_remove)
                )
        finally:
            self._size_when_pruned, self._pruning = self._size, None
            done.set()

    async def _delete_kept_refs(self, workspace: str, checkpoint: Checkpoint) -> None:
        with suppress(GatewayError, HostError):  # The repository may have gone.
            if os.path.isdir(workspace) and (states := self.repositories.states(workspace)):
                await states.delete_refs(checkpoint.kept_refs)


def new_checkpoint(
    series: Series, reason: Occasion, snapshot: Snapshot, *, begins_work: bool
) -> Checkpoint:
    return Checkpoint(
        series=series.key,
        generation=series.generation,
        reason=reason,
        turn=series.turns if series.in_turn else None,
        time=time.time(),
        snapshot=snapshot,
        begins_work=begins_work,
    )

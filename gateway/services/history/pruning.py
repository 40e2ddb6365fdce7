"""Choosing the checkpoints that go, by age, count and size. It runs in a worker thread."""

import os
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import trio

from gateway.services.history.records import Checkpoint, Series, Snapshot
from gateway.services.history.store import Store
from gateway.services.history.trees import Trees

MAX_CHECKPOINTS = 2000  # Of one series, so that no grant can crowd out another's.
_ALWAYS_KEPT = 2  # The newest of a live series, and of the workspace: enough for one undo.


class Pruning:
    """One pass over a store in which nothing else is going on."""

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
        """Those that go. The first and the last ones of a live grant never do."""
        spared = set()
        for key, checkpoints in self._by_series.items():
            if not self.series[key].is_finished:
                spared |= {c.id for c in (checkpoints[0], *checkpoints[-_ALWAYS_KEPT:])}
        going = {c.id for c in self._all if c.time < oldest}
        going |= {c.id for its in self._by_series.values() for c in its[:-MAX_CHECKPOINTS]}
        spared |= {c.id for c in self._all[-_ALWAYS_KEPT:]} - going
        going -= spared
        if most_bytes is not None:
            for checkpoint in sorted(self._all, key=lambda c: (c.id not in spared, -c.id)):
                if self._size <= most_bytes and checkpoint.id not in going:
                    self._mark(checkpoint.snapshot)
                if self._size > most_bytes:
                    going.add(checkpoint.id)
        going -= spared
        return [checkpoint for checkpoint in self._all if checkpoint.id in going]

    def remove(self, going: Sequence[Checkpoint], oldest: float, *, sweep: bool) -> None:
        """With `sweep`, unused objects go even if no checkpoint does."""
        ids, store = {checkpoint.id for checkpoint in going}, self._store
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

    def _is_over(self, series: Series, going: set[int], oldest: float) -> bool:
        checkpoints = self._by_series.get(series.key, [])
        if not series.is_finished or any(c.id not in going for c in checkpoints):
            return False
        return bool(checkpoints) or series.changed_at < oldest

    def _mark(self, snapshot: Snapshot) -> None:
        new, ahead = [], [snapshot.tree]
        if snapshot.git and snapshot.git not in self._walked:
            self._walked.add(snapshot.git)
            git = self._store.load_git(snapshot.git)
            new += [snapshot.git, git.index, *git.packs] if git else []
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

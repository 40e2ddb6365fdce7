"""The planning of an undo. It reads only the store, in a worker thread.

The snapshots from the target to now are compared pair by pair. What changed while the grant was at
work is put back. What changed at any other time is someone else's, and is skipped unless forced.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple, TypeVar

from gateway.services.history.diffs import is_among, shown
from gateway.services.history.records import Checkpoint, Restore, SavedGit, Snapshot
from gateway.services.history.store import Store
from gateway.services.history.trees import (
    SURPRISING,
    WHY_LEFT_OUT,
    Change,
    Trees,
    above,
    identity,
    is_folder,
)
from gateway.services.history.views import UndoItem
from gateway.services.repo import index_rows
from gateway.system import nofollow

T = TypeVar("T")
CHANGED_AFTERWARDS = "changed afterwards; `--force` puts it back too"
# Past this, what changed before an end that no daemon saw may well be someone else's.
MAX_UNSEEN_SECONDS = 60
_REPOSITORY_GONE = (
    "Git cannot read the repository. Run `git init` here, and undo again with `--force`"
)
_MADE_AFTERWARDS = "made afterwards; `--force` removes it if you name it"


class UndoOptions(NamedTuple):
    """The options of an undo that the user chose."""

    paths: Sequence[str] = ()  # Relative to the root. With any, HEAD and branches stay.
    force: bool = False


class GitPosition(NamedTuple):
    """Where the root is in its repository."""

    prefix: str  # From the checkout's top.
    is_linked: bool
    elsewhere: Container[bytes]  # The branches that other worktrees are on.
    fork_prefix: bytes  # The prefix of forks' branches, with `refs/heads/`.


class UndoPlanner:
    """The planner of one undo, which fills `steps` and `skipped`.

    `checkpoints` go from the target to the newest.
    """

    def __init__(
        self, store: Store, checkpoints: Sequence[Checkpoint], now: Snapshot, wanted: UndoOptions
    ) -> None:
        self._store, self._trees, self._wanted = store, Trees(store.load), wanted
        self._snapshots = [*(checkpoint.snapshot for checkpoint in checkpoints), now]
        self._at_work = [checkpoint.begins_work for checkpoint in checkpoints]
        unseen = [b.unseen_seconds if a.begins_work else 0 for a, b in pairwise(checkpoints)]
        self._is_in_doubt = [seconds > MAX_UNSEEN_SECONDS for seconds in (*unseen, 0)]
        self.warning = None
        if any(unseen):
            self.warning = (
                "its work ended while no daemon ran, so what you did then looks like its own"
            )
        self.steps = Restore()
        self.skipped: list[UndoItem] = []

    def _changed_by(
        self, states: Sequence[T], differing: Callable[[T, T], Iterable[bytes]]
    ) -> tuple[set[bytes], set[bytes]]:
        """What the grant changed, and what others did."""
        grants, others = set[bytes](), set[bytes]()
        for number, (before, after) in enumerate(pairwise(states)):
            changed = set(differing(before, after)) if before != after else set()
            if self._at_work[number]:
                grants |= changed
            if not self._at_work[number] or self._is_in_doubt[number]:
                others |= changed
        return grants, others

    def plan_files(self, root: str) -> None:
        trees = [snapshot.tree for snapshot in self._snapshots]
        paths, force = self._wanted
        differences = self._trees.differences
        grants, others = self._changed_by(trees, lambda a, b: (c.path for c in differences(a, b)))
        every = {change.path: change for change in differences(trees[-1], trees[0])}
        steps: dict[bytes, Change] = {}
        for path, change in every.items():
            if not is_among(os.fsdecode(path), paths):
                continue
            if not change.is_saved:
                self._skip_unsaved(change, is_grants=path in grants)
            elif path not in others or (force and (change.after or path in grants or paths)):
                steps[path] = change
            elif change.after or path in grants:
                self._skip_file(change, CHANGED_AFTERWARDS)
            elif not is_folder(change.before):
                self._skip_file(change, _MADE_AFTERWARDS)
        self._keep_what_was_renamed(steps, every, root)
        self._keep_folders_in_use(steps, every)
        self._make_folders_above(steps, every)
        self.steps.files = [steps[path] for path in sorted(steps)]

    def _skip_file(self, change: Change, why: str) -> None:
        is_a_folder = is_folder(change.before) or is_folder(change.after)
        self.skipped.append(UndoItem("folder" if is_a_folder else "file", shown(change.path), why))

    def _skip_unsaved(self, change: Change, *, is_grants: bool) -> None:
        """List a path that no checkpoint can restore.

        Ignored files count only if they have gone.
        """
        now, then = change.before, change.after
        if then and not then.is_saved:
            if not now or (is_grants and then.kind in (*SURPRISING, "secret")):
                self._skip_file(change, f"was never saved: {WHY_LEFT_OUT[then.kind]}")
        elif now and (then or (is_grants and now.kind != "ignored")):
            remedy = "; move it away, and undo again with `--force`" if then else ""
            self._skip_file(change, f"cannot be saved first: {WHY_LEFT_OUT[now.kind]}{remedy}")

    def _keep_what_was_renamed(
        self, steps: dict[bytes, Change], every: dict[bytes, Change], root: str
    ) -> None:
        """Drop the steps that would remove something unsaved that was only renamed.

        An ignored folder under a new name looks like new files, and is the only copy.
        """
        gone = {
            c.after.id: path
            for path, c in every.items()
            if c.after and not c.before and not c.is_saved
        }
        renamed = set()
        for path in [path for path, change in steps.items() if gone and not change.after]:
            status = nofollow.status(f"{root}/{os.fsdecode(path)}")
            if status and (former := gone.get(identity(status))):
                self._skip_file(steps[path], f"it is {shown(former)}, renamed; move it back")
                renamed.add(path)
        if not renamed:
            return
        for path in list(steps):
            if not renamed.isdisjoint((path, *above(path))):
                del steps[path]

    def _keep_folders_in_use(self, steps: dict[bytes, Change], every: dict[bytes, Change]) -> None:
        """Drop the removal of each folder that holds something that stays."""
        holding = {
            up for path, c in every.items() if c.before and path not in steps for up in above(path)
        }
        for path in sorted(holding & steps.keys()):
            change = steps[path]
            if is_folder(change.before) and not is_folder(change.after):
                self._skip_file(steps.pop(path), "holds files that stay")

    def _make_folders_above(self, steps: dict[bytes, Change], every: dict[bytes, Change]) -> None:
        for path in sorted(path for path, change in steps.items() if change.after):
            needed = [every[up] for up in above(path) if up in every and up not in steps]
            missing = [change for change in needed if not is_folder(change.before)]
            if any(change.before for change in missing):
                self._skip_file(steps.pop(path), "a file is in the place of its folder")
            else:
                steps |= {change.path: change for change in missing}
        planned = {shown(path) for path in steps}
        self.skipped = [item for item in self.skipped if item.name not in planned]

    def unknown_paths(self) -> list[str]:
        """The paths that the user named and that are in none of the snapshots."""
        return [
            path
            for path in self._wanted.paths
            if path != "."
            and not any(self._trees.entry(s.tree, os.fsencode(path)) for s in self._snapshots)
        ]

    def plan_git(self, position: GitPosition) -> None:
        loaded = [self._store.load_git(snapshot.git) for snapshot in self._snapshots]
        then, now = loaded[0], loaded[-1]
        if not then or not now:
            if then:
                self.skipped.append(UndoItem("head", "HEAD", _REPOSITORY_GONE))
            elif now:
                self.skipped.append(
                    UndoItem("folder", ".git", "a new repository, which was never saved")
                )
            return
        gits = [then]
        for git in loaded[1:]:  # Where Git could not be read, it counts as unchanged.
            gits.append(git or gits[-1])
        self._plan_index([git.index for git in gits], position.prefix)
        if not self._wanted.paths:
            self._plan_refs(gits, position)

    def _plan_index(self, indexes: list[bytes], prefix: str) -> None:
        @lru_cache(3)
        def rows(id: bytes) -> index_rows.Rows:
            return index_rows.parse(self._store.load(id))

        if indexes[0] == indexes[-1]:
            return
        _, others = self._changed_by(
            indexes, lambda a, b: map(index_rows.path_of, rows(a) ^ rows(b))
        )
        now, then = rows(indexes[-1]), rows(indexes[0])
        chosen = [os.path.normpath(os.path.join(prefix, path)) for path in self._wanted.paths]
        paths = {p for p in map(index_rows.path_of, now ^ then) if is_among(os.fsdecode(p), chosen)}
        if not self._wanted.force:
            for path in sorted(paths & others):
                self.skipped.append(UndoItem("index", shown(path), CHANGED_AFTERWARDS))
                paths.remove(path)
        staged: defaultdict[bytes, tuple[list[bytes], list[bytes]]] = defaultdict(lambda: ([], []))
        for side, listing in enumerate((now, then)):
            for row in sorted(index_rows.rows_at(listing, paths)):
                staged[index_rows.path_of(row)][side].append(row)
        self.steps.staged = dict(sorted(staged.items()))

    def _branches_of_grant(self, gits: list[SavedGit], position: GitPosition) -> set[bytes]:
        """The branches that count as the grant's.

        Those are the ones that it was on and, in the main checkout, the others that changed as it
        worked. Agents in worktrees move their own branches in the same repository meanwhile.
        """
        changed, _ = self._changed_by(
            [git.branches for git in gits], lambda a, b: (name for name, _ in a.items() ^ b.items())
        )
        forks = position.fork_prefix if position.fork_prefix != b"refs/heads/" else ()
        return {git.branch for git in gits if git.branch} | {
            name
            for name in changed
            if not (position.is_linked or name in position.elsewhere or name.startswith(forks))
        }

    def _plan_refs(self, gits: list[SavedGit], position: GitPosition) -> None:
        branches = self._branches_of_grant(gits, position)
        steps, elsewhere = self.steps, position.elsewhere
        values = [
            {b"HEAD": git.head, **{name: git.branches.get(name) for name in branches}}
            for git in gits
        ]
        _, others = self._changed_by(values, lambda a, b: (key for key in a if a[key] != b[key]))
        if self._wanted.force:
            others = set()
        now, then = gits[-1], gits[0]
        if now.head != then.head:
            if why := _reason_to_skip(b"HEAD" in others, is_elsewhere=then.head in elsewhere):
                self.skipped.append(UndoItem("head", "HEAD", why))
            else:
                steps.head = now.head, then.head
        head = then.head if steps.head else now.head
        for name in sorted(name for name in branches if values[-1][name] != values[0][name]):
            why = _reason_to_skip(name in others, is_elsewhere=name in elsewhere)
            if not why and not values[0][name] and name == head != then.head:
                why = "it is checked out"
            if why:
                self.skipped.append(UndoItem("branch", _short(name), why))
            else:
                steps.branches[name] = values[-1][name], values[0][name]
        self._plan_operations(gits)

    def _plan_operations(self, gits: list[SavedGit]) -> None:
        """Plan the state files of a merge, a rebase or the like.

        All are restored or none: half of a merge's files would mislead Git.
        """
        units = [git.operations for git in gits]
        if units[-1] != units[0]:
            _, others = self._changed_by(units, lambda _a, _b: [b"any"])
            names = sorted(units[-1].keys() | units[0].keys())
            if others and not self._wanted.force:
                self.skipped.append(UndoItem("operation", " ".join(names), CHANGED_AFTERWARDS))
            else:
                self.steps.operations = {name: units[0].get(name, {}) for name in names}


def _reason_to_skip(is_others: bool, *, is_elsewhere: bool) -> str | None:
    if is_elsewhere:
        return "the branch is checked out in another worktree"
    return CHANGED_AFTERWARDS if is_others else None


def _short(ref: bytes) -> str:
    return shown(ref).removeprefix("refs/heads/")


def describe(steps: Restore) -> list[UndoItem]:
    items = []
    if steps.head:
        names = (_short(head) if b"/" in head else head.decode()[:10] for head in steps.head)
        items.append(UndoItem("head", "HEAD", " -> ".join(names)))
    for name, values in steps.branches.items():
        commits = (value.decode()[:10] if value else "none" for value in values)
        items.append(UndoItem("branch", _short(name), " -> ".join(commits)))
    for file, unit in steps.operations.items():
        items.append(UndoItem("operation", file, "restore" if unit else "remove"))
    for path, now, then in steps.files:
        if not then:
            action = "remove"
        elif now:
            action = "restore"
        else:
            action = "bring back"
        items.append(UndoItem("folder" if is_folder(then or now) else "file", shown(path), action))
    for path, (_, rows) in steps.staged.items():
        items.append(UndoItem("index", shown(path), "restore" if rows else "remove"))
    return items

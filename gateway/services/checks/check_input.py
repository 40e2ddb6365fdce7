"""The content that one request is about: a baseline, and changes laid over it."""

from collections import defaultdict
from collections.abc import Collection

import trio
from msgspec import UNSET

from gateway.core.authority import Authority
from gateway.core.config import Action
from gateway.core.errors import Invalid, Refused
from gateway.services.checks import renames
from gateway.services.checks.asp import MAX_ITEMS, Change, ChangeSet, blob_id
from gateway.services.checks.blob_ids import blobs_on_disk, is_content
from gateway.services.checks.trees import DiskTree, GitTree, Tree
from gateway.services.files.paths import is_clean
from gateway.services.repo.changed_paths import Changed
from gateway.system.reasons import Reason

View = tuple[object, ...]  # Equal for callers who may read the same files.
_FIELDS = {
    "create": {"after"},
    "modify": {"before", "after"},
    "delete": {"before"},
    "rename": {"before", "source"},
}


def _invalid(message: str) -> Invalid:
    return Invalid(Reason.INVALID_CHANGESET, message)


class CheckInput:
    """The input of one request to the providers: a tree, and the changes laid over it.

    `caller` is whose request it is. A provider sees nothing that the caller may not.
    """

    def __init__(self, caller: Authority, tree: Tree) -> None:
        self.caller, self.tree = caller, tree
        self.changes: list[Change] = []
        self.not_files: list[str] = []  # Changed symlinks and submodules, which no provider sees.
        self.withheld = 0  # Changed paths that the caller may not read.
        self._new: dict[str, bytes] = {}
        self._changed_trees: list[
            Tree
        ] = []  # The trees that hold the new content of Git's changes.
        self._paths: defaultdict[str, list[str]] = defaultdict(list)

    @property
    def changeset(self) -> ChangeSet:
        return ChangeSet(self.tree.baseline, self.changes)

    @property
    def view(self) -> View:
        caller = self.caller
        limits = [globs.patterns for _, globs in caller.rules.read]
        return caller.root.path, caller.policy, Action.FILES_READ in caller.rules.actions, limits

    def supply(self, content: bytes) -> str:
        """Hold new content for providers to read. Returns its blob id."""
        self._new[blob := blob_id(content)] = content
        return blob

    async def lay_over(self, changes: list[Change]) -> None:
        """Take a caller's changes, if they fit the baseline and the baseline fits the disk."""
        tree = self.tree
        named: set[str] = set()
        for change in changes:
            given = {
                key for key in ("before", "after", "source") if getattr(change, key) is not UNSET
            }
            if given - ({"after"} if change.kind == "rename" else set()) != _FIELDS[change.kind]:
                raise _invalid(f"the {change.kind} of {change.path} has the wrong fields")
            for path in [change.source, change.path] if change.source else [change.path]:
                if not is_clean(path) or path in named:
                    raise _invalid(f"{path} is not a plain relative path, or is named twice")
                self.caller.require_read(path)
                named.add(path)
            if change.after and change.after not in self._new:
                raise _invalid(f"the new content of {change.path} was not given")
        expected = {change.source or change.path: change.before or None for change in changes}
        await tree.identify(named)
        for change in changes:
            if change.kind in ("create", "rename") and change.path in tree.blobs:
                raise _invalid(f"{change.path} exists already")
        is_disk = isinstance(tree, DiskTree)
        on_disk = await blobs_on_disk(self.caller.root, expected) if is_disk else expected
        for path, blob in expected.items():
            if blob != tree.blobs.get(path) or blob != on_disk[path]:
                raise Refused(Reason.STALE_BASELINE, f"{path} has changed since that baseline")
        self.adopt(changes)

    def adopt(self, changes: list[Change]) -> None:
        self.changes = changes
        for change in changes:
            if change.kind != "delete" and (blob := change.after or change.before):
                self._paths[blob].append(change.path)

    async def take_from_git(self, changed: Changed, disk: DiskTree, stored: GitTree) -> None:
        """Take the changes that Git has found, among the files that the caller may read.

        `stored` must be empty. It is given the changed files that are in Git's store and not on
        disk.
        """
        if len(changed) > MAX_ITEMS:
            raise _invalid(f"over {MAX_ITEMS} files have changed")
        real = sorted(filter(is_content, changed))
        paths = [path for path in real if self.caller.can_read(path)]
        self.withheld = len(real) - len(paths)
        for path in paths:
            if changed[path].exists and not is_clean(path):
                raise _invalid(f"{path!a} cannot be checked under that name; rename or ignore it")
        await self.tree.identify(paths)
        await disk.identify([path for path in paths if changed[path].on_disk])
        for path in paths:
            if changed[path].object_id and path not in disk.blobs:
                stored.objects[path] = changed[path].object_id
        await stored.identify(list(stored.objects))
        self._changed_trees = [disk, stored]
        before = {path: self.tree.blobs[path] for path in paths if path in self.tree.blobs}
        after = disk.blobs | stored.blobs
        self.not_files = [path for path in paths if changed[path].exists and path not in after]
        self.adopt(_changes_between(before, after, await self._renames(before, after)))

    async def _renames(self, before: dict[str, str], after: dict[str, str]) -> dict[str, str]:
        """The old path of each file that has moved."""
        gone = {path: blob for path, blob in before.items() if path not in after}
        added = {path: blob for path, blob in after.items() if path not in before}
        sources = renames.identical(gone, added)
        for path, source in sources.items():
            del added[path], gone[source]
        if 0 < len(gone) * len(added) <= renames.MAX_PAIRS:
            contents = await self.read({*gone.values(), *added.values()}, renames.MAX_BYTES)
            old, new = (
                {path: contents[blob] for path, blob in files.items() if blob in contents}
                for files in (gone, added)
            )
            sources |= await trio.to_thread.run_sync(renames.similar, old, new)
        return sources

    def paths_of(self, blob: str) -> list[str]:
        """Where the changes or the baseline have this content."""
        return self._paths.get(blob, []) + self.tree.paths_of(blob)

    async def read(self, blobs: Collection[str], limit: int) -> dict[str, bytes]:
        """The blobs that can be read within `limit` bytes.

        They are read in one batch for each tree, since each run of Git costs a sandbox.
        """
        found = {blob: self._new[blob] for blob in blobs if blob in self._new}
        for tree in (*self._changed_trees, self.tree):
            places = (tree.paths_of(blob) for blob in blobs if blob not in found)
            if paths := [paths[0] for paths in places if paths]:
                found |= await tree.read(paths, limit - sum(map(len, found.values())))
        return found


def _changes_between(
    before: dict[str, str], after: dict[str, str], sources: dict[str, str]
) -> list[Change]:
    gone = [path for path in before if path not in after]
    moved = set(sources.values())
    changes = [Change(path, "delete", before[path]) for path in gone if path not in moved]
    for path, blob in sorted(after.items()):
        if source := sources.get(path):
            changes.append(Change(path, "rename", before[source], blob, source))
        elif path not in before:
            changes.append(Change(path, "create", after=blob))
        elif before[path] != blob:
            changes.append(Change(path, "modify", before[path], blob))
    return changes

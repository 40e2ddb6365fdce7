"""The content that one request is about: a baseline, and changes laid over it."""

import os
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from functools import partial

from msgspec import UNSET

from gateway.core.authority import Authority
from gateway.core.config import Action
from gateway.core.errors import Invalid, Refused
from gateway.services.checks.asp import MAX_ITEMS, Change, ChangeSet, blob_id
from gateway.services.checks.hashing import blobs_on_disk
from gateway.services.checks.trees import Tree, Trees
from gateway.services.files.paths import is_clean

Loader = Callable[[], Awaitable[bytes | None]]
View = tuple[object, ...]  # Equal for callers who may read the same files.
_FIELDS = {
    "create": {"after"},
    "modify": {"before", "after"},
    "delete": {"before"},
    "rename": {"before", "source"},
}


def _invalid(message: str) -> Invalid:
    return Invalid("invalid_changeset", message)


class Material:
    """`caller` is whose request it is. A provider sees nothing that the caller may not."""

    def __init__(self, caller: Authority, trees: Trees, tree: Tree) -> None:
        self.caller, self.trees, self.tree = caller, trees, tree
        self.changes: list[Change] = []
        self._new: dict[str, Loader] = {}
        self._later: Tree | None = None  # What the changes were found in, if they were found.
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
        async def load() -> bytes:
            return content

        self._new[blob := blob_id(content)] = load
        return blob

    async def lay_over(self, changes: list[Change]) -> None:
        """Take a caller's changes, if they fit the baseline and the baseline fits the disk."""
        tree, named = self.tree, set[str]()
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
            if change.kind in ("create", "rename") and change.path in tree.objects:
                raise _invalid(f"{change.path} exists already")
            if change.after and change.after not in self._new:
                raise _invalid(f"the new content of {change.path} was not given")
        expected = {change.source or change.path: change.before or None for change in changes}
        await self.trees.identify(tree, expected.keys() & tree.objects.keys())
        on_disk = await blobs_on_disk(self.caller.root, expected) if tree.on_disk else expected
        for path, blob in expected.items():
            if blob != tree.blobs.get(path) or blob != on_disk[path]:
                raise Refused("stale_baseline", f"{path} has changed since that baseline")
        self.adopt(changes)

    def adopt(self, changes: list[Change]) -> None:
        self.changes = changes
        for change in changes:
            if change.kind != "delete" and (blob := change.after or change.before):
                self._paths[blob].append(change.path)

    async def compare_with(self, later: Tree) -> None:
        """The changes are what `later` has otherwise, among the files that the caller may read."""
        for path, _ in later.unnameable.items() - self.tree.unnameable.items():
            if self.caller.can_read(path):
                raise _invalid(f"{path!a} cannot be checked under that name; rename or ignore it")
        old, new = self.tree.objects, later.objects
        differing = sorted({path for path, _ in old.items() ^ new.items()})
        if len(differing) > MAX_ITEMS:
            raise _invalid(f"over {MAX_ITEMS} files have changed")
        paths = [path for path in differing if self.caller.can_read(path)]
        await self.trees.identify(self.tree, (path for path in paths if path in old))
        await self.trees.identify(later, (path for path in paths if path in new))
        before, after, self._later = self.tree.blobs, later.blobs, later
        sources = _renames(
            [p for p in paths if p not in new], [p for p in paths if p not in old], old, new
        )
        moved = set(sources.values())
        changes = [Change(p, "delete", before[p]) for p in paths if p not in new and p not in moved]
        for path in (path for path in paths if path in new):
            self._new[after[path]] = partial(self.trees.read, self.caller.root, later, path)
            if source := sources.get(path):
                changes.append(Change(path, "rename", before[source], after[path], source))
            elif path in old:
                changes.append(Change(path, "modify", before[path], after[path]))
            else:
                changes.append(Change(path, "create", after=after[path]))
        self.adopt(changes)

    def paths_of(self, blob: str) -> list[str]:
        """Where the changes or the baseline have this content."""
        return self._paths.get(blob, []) + self.tree.paths_of(blob)

    async def read_committed(self, blobs: Iterable[str], limit: int) -> dict[str, bytes]:
        """Those of `blobs` that are in Git's store. Each run of Git costs a sandbox."""
        found: dict[str, bytes] = {}
        for tree in (self.tree, self._later):
            if tree and not tree.on_disk:
                places = (tree.paths_of(blob) for blob in blobs if blob not in found)
                if paths := [paths[0] for paths in places if paths]:
                    contents = await self.trees.read_committed(tree, paths, limit)
                    found |= {tree.blobs[path]: content for path, content in contents.items()}
        return found

    async def read(self, blob: str) -> bytes | None:
        if blob in self._new:
            return await self._new[blob]()
        return await self.trees.read(self.caller.root, self.tree, self.tree.paths_of(blob)[0])


def _renames(
    gone: Iterable[str], added: list[str], old: dict[str, str], new: dict[str, str]
) -> dict[str, str]:
    """The source of each added path that has the content, or else the name, of one that went."""
    sources: dict[str, str] = {}
    left = set(gone)
    for key_of_old, key_of_new in ((old.get, new.get), (os.path.basename, os.path.basename)):
        candidates = {key_of_old(path): path for path in sorted(left)}
        for path in added:
            if path not in sources and (source := candidates.pop(key_of_new(path), None)):
                sources[path] = source
                left.remove(source)
    return sources

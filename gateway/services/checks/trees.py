"""The trees that a check reads: a commit's or the disk's. Each looks up only what it is asked."""

import copy
import hashlib
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import suppress
from typing import NamedTuple, Self

import trio

from gateway.core.errors import Refused
from gateway.core.workspaces import Root
from gateway.services.checks.asp import Baseline, blob_id
from gateway.services.checks.blob_ids import Hashed, hash_all, unknown_blob
from gateway.services.files.paths import is_clean
from gateway.services.repo.contents import Contents, Receiver
from gateway.system import directories
from gateway.system.reasons import Reason
from gateway.system.timestamps import timestamp

MAX_FILES = 1_000_000  # Of a tree that is listed whole.
MAX_BLOB_BYTES = 4 << 20
_MAX_NAMED_PATHS = 1000  # Above this it is quicker for Git to list the whole tree.
Lister = Callable[[], Awaitable[bytes]]


class Found(NamedTuple):
    """The files and the folders that exist among some paths."""

    files: set[str]  # Regular ones.
    folders: set[str]


def rows_of(listing: bytes) -> list[str]:
    if listing.count(b"\0") > MAX_FILES:
        raise Refused(Reason.TOO_MANY_FILES, f"a tree is listed whole only up to {MAX_FILES} paths")
    return os.fsdecode(listing).split("\0")[:-1]


class Tree(ABC):
    """The files of one baseline. Paths that no message can carry are left out."""

    def __init__(self, root: Root, rev: str) -> None:
        self.root, self.baseline = root, Baseline(rev, stamped_at=timestamp())
        self.blobs: dict[str, str] = {}  # Of the files that have been identified.
        self._paths: dict[str, list[str]] = {}

    def paths_of(self, blob: str) -> list[str]:
        return self._paths.get(blob, [])

    def _learn(self, blobs: dict[str, str]) -> None:
        for path, blob in blobs.items():
            if self.blobs.get(path) != blob:
                self.blobs[path] = blob
                self._paths.setdefault(blob, []).append(path)

    async def files_under(self, places: Collection[str]) -> Collection[str]:
        """The files at or beneath these paths. The root is the empty path."""
        if "" in places:
            return await self._all_files()
        files, folders = await self.find(places)
        if beneath := tuple(f"{folder}/" for folder in folders):
            every = await self._all_files()
            files |= await trio.to_thread.run_sync(
                lambda: {path for path in every if path.startswith(beneath)}
            )
        return files

    @abstractmethod
    async def find(self, paths: Collection[str]) -> Found:
        """Which of the paths exist."""

    @abstractmethod
    async def _all_files(self) -> Collection[str]: ...

    @abstractmethod
    async def identify(self, paths: Collection[str]) -> None:
        """See that `blobs` has those of the paths that are files."""

    @abstractmethod
    async def read(self, paths: Collection[str], limit: int) -> dict[str, bytes]:
        """By their blob ids, as many of these identified files as fit in `limit` bytes.

        One is left out if it is too large or unreadable, or is no longer what its id says.
        """


class GitTree(Tree):
    """A tree in Git's store. `known_blobs` has the blob id of each object that has been read."""

    def __init__(
        self, root: Root, source: Contents, tree_id: str, known_blobs: dict[str, str]
    ) -> None:
        super().__init__(root, f"git:tree:{tree_id}")
        self.tree_id, self._source, self._known_blobs = tree_id, source, known_blobs
        self.objects: dict[str, str] = {}  # Git's id of each file that has been found.
        self.missing: set[str] = set()  # Files whose content a partial clone has not fetched.
        self._folders: set[str] = set()
        self._asked = set[str]() if tree_id else {""}  # The root, "", stands for all paths.

    def seen_through(self, root: Root, source: Contents) -> Self:
        """A copy for another caller.

        The two share their caches, so what either learns both know.
        """
        twin = copy.copy(self)
        twin.root, twin._source = root, source  # noqa: SLF001
        return twin

    async def _look_up(self, paths: list[str] | None) -> None:
        listing = await self._source.list_tree(self.tree_id, paths)

        def parse() -> tuple[dict[str, str], set[str]]:
            objects, folders = {}, set()
            for head, _, path in (row.partition("\t") for row in rows_of(listing)):
                if head.startswith("040"):
                    folders.add(path)
                elif head.startswith("100") and is_clean(path):  # No symlink or submodule.
                    objects[path] = head.split()[2]
            return objects, folders

        objects, folders = await trio.to_thread.run_sync(parse)
        self.objects.update(objects)
        self._folders.update(folders)
        self._asked.update(paths or [""])

    async def find(self, paths: Collection[str]) -> Found:
        new = [path for path in paths if path not in self._asked and is_clean(path)]
        if new and "" not in self._asked:
            is_few = len(new) <= _MAX_NAMED_PATHS and len(self._asked) < MAX_FILES
            await self._look_up(new if is_few else None)
        return Found(
            {path for path in paths if path in self.objects}, self._folders.intersection(paths)
        )

    async def _all_files(self) -> Collection[str]:
        if "" not in self._asked:
            await self._look_up(None)
        return list(self.objects)

    async def identify(self, paths: Collection[str]) -> None:
        paths = [path for path in paths if path not in self.blobs or path in self.missing]
        files = {path: self.objects[path] for path in (await self.find(paths)).files}
        if unread := [name for name in set(files.values()) if name not in self._known_blobs]:
            digests = {}

            def begin(name: str, _size: int) -> Receiver:
                digests[name] = hashlib.sha256()
                return digests[name].update

            await self._source.stream_objects(unread, begin)
            for name, digest in digests.items():
                self._known_blobs[name] = f"blob:sha256:{digest.hexdigest()}"
        known = self._known_blobs
        self.missing.difference_update(files)
        self.missing.update(path for path, name in files.items() if name not in known)
        self._learn({path: known.get(name) or unknown_blob(name) for path, name in files.items()})

    async def read(self, paths: Collection[str], limit: int) -> dict[str, bytes]:
        contents: list[bytearray] = []

        def begin(_name: str, size: int) -> Receiver:
            nonlocal limit
            if size > min(limit, MAX_BLOB_BYTES):
                return len  # A receiver that keeps nothing.
            limit -= size
            contents.append(bytearray())
            return contents[-1].extend

        await self._source.stream_objects(list({self.objects[path] for path in paths}), begin)
        found = {blob_id(content): content for content in map(bytes, contents)}
        return {blob: found[blob] for path in paths if (blob := self.blobs[path]) in found}


class DiskTree(Tree):
    """The working tree, as each file is when it is first asked for, even one that Git ignores."""

    def __init__(self, root: Root, rev: str, lister: Lister, hashed: dict[str, Hashed]) -> None:
        super().__init__(root, rev)
        self._lister, self._hashed = lister, hashed

    async def find(self, paths: Collection[str]) -> Found:
        def look() -> Found:
            found = Found(set(), set())
            for path in filter(is_clean, paths):
                with suppress(OSError):
                    mode = directories.stat_beneath(self.root.fd, path).st_mode
                    if stat.S_ISREG(mode):
                        found.files.add(path)
                    elif stat.S_ISDIR(mode):
                        found.folders.add(path)
            return found

        return await trio.to_thread.run_sync(look)

    async def _all_files(self) -> Collection[str]:
        """The files that Git tracks or would add. Some may turn out not to be there."""
        listing = await self._lister()
        return await trio.to_thread.run_sync(lambda: set(filter(is_clean, rows_of(listing))))

    async def identify(self, paths: Collection[str]) -> None:
        if new := [path for path in paths if path not in self.blobs]:
            hashed = await trio.to_thread.run_sync(hash_all, self.root, new, self._hashed)
            self._hashed.update(hashed)
            self._learn({path: entry.blob for path, entry in hashed.items()})

    async def read(self, paths: Collection[str], limit: int) -> dict[str, bytes]:
        def read_all(left: int) -> dict[str, bytes]:
            contents = {}
            for path in paths:
                with suppress(OSError):
                    content = directories.read_file(self.root.fd, path, min(left, MAX_BLOB_BYTES))
                    if blob_id(content) == self.blobs[path]:
                        contents[self.blobs[path]] = content
                        left -= len(content)
            return contents

        return await trio.to_thread.run_sync(read_all, limit)


class Snapshot(DiskTree):
    """The working tree, hashed whole at one moment, so that a client can name it later."""

    def __init__(self, root: Root, rev: str, lister: Lister, blobs: dict[str, str]) -> None:
        super().__init__(root, rev, lister, {})
        self._learn(blobs)
        self._folders = set(_folders_of(blobs))

    def seen_from(self, root: Root) -> Self:
        twin = copy.copy(self)
        twin.root = root
        return twin

    async def find(self, paths: Collection[str]) -> Found:
        return Found(self.blobs.keys() & paths, self._folders.intersection(paths))

    async def _all_files(self) -> Collection[str]:
        return self.blobs.keys()

    async def identify(self, paths: Collection[str]) -> None:
        """Do nothing: every file was identified when the snapshot was made."""


def _folders_of(paths: Iterable[str]) -> Iterable[str]:
    for folder in {path.rpartition("/")[0] for path in paths}:
        names = folder.split("/")
        yield from ("/".join(names[:end]) for end in range(1, len(names) + 1))

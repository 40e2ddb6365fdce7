"""The stored form of a root's files: a tree of folders, each an object named by its hash.

Unlike Git's trees these have whole modes and empty folders, and they name what was left out. So an
undo can tell a file that did not exist from one that was not saved.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

import msgspec
import trio

Saved = Literal["file", "link", "folder"]
LeftOut = Literal[
    "ignored",
    "secret",
    "repository",  # The `.git` of a nested one.
    "special",  # A socket, a FIFO or a device.
    "gatewayd",  # One of its own directories.
    "too_large",
    "too_deep",
    "unreadable",
    "store_full",
]
WHY_LEFT_OUT = {
    "ignored": "ignored",
    "secret": "a secret",
    "repository": "a nested repository's Git directory",
    "special": "no regular file",
    "gatewayd": "gatewayd's own",
    "too_large": "over `checkpoints.max_file_mb`",
    "too_deep": "too deep",
    "unreadable": "unreadable",
    "store_full": "past `checkpoints.max_store_mb`",
}
# Nobody expects these to be left out, so the user is told.
SURPRISING = ("too_large", "too_deep", "unreadable", "store_full")


class Entry(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One name in a folder."""

    kind: Saved | LeftOut
    mode: int = 0
    id: bytes = b""  # Of its content, or else its `identity`.

    @property
    def is_saved(self) -> bool:
        return self.kind not in WHY_LEFT_OUT


Folder = dict[bytes, Entry]
_decode = msgspec.msgpack.Decoder(Folder).decode


class Change(NamedTuple):
    """A path that differs between two trees. For a folder, only its kind or mode counts."""

    path: bytes
    before: Entry | None
    after: Entry | None

    @property
    def is_saved(self) -> bool:
        """Whether both sides are known."""
        return all(entry.is_saved for entry in (self.before, self.after) if entry)


def object_id(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


def identity(status: os.stat_result) -> bytes:
    """What stands for the content of a file that is left out. A change alters it, a rename not."""
    return msgspec.msgpack.encode([status.st_ino, status.st_size, status.st_mtime_ns])


def encode(folder: Folder) -> bytes:
    return msgspec.msgpack.encode(dict(sorted(folder.items())))


def is_folder(entry: Entry | None) -> bool:
    return entry is not None and entry.kind == "folder"


def above(path: bytes) -> Iterator[bytes]:
    """The folders that hold `path`, nearest first, without the root."""
    while path := path.rpartition(b"/")[0]:
        yield path


class Trees:
    """A reader of stored trees, for use in a worker thread."""

    def __init__(self, load: Callable[[bytes], bytes]) -> None:
        self.folder: Callable[[bytes], Folder] = lru_cache(256)(lambda id: _decode(load(id)))

    def entry(self, tree: bytes, path: bytes) -> Entry | None:
        found: Entry | None = Entry("folder", id=tree)
        for name in path.split(b"/") if path else ():
            found = self._inside(found).get(name)
        return found

    def saved_names(self, trees: Iterable[bytes], path: bytes) -> set[bytes]:
        """The names in the folder `path` that any of `trees` has saved."""
        folders = (self._inside(self.entry(tree, path)) for tree in trees)
        return {name for folder in folders for name, entry in folder.items() if entry.is_saved}

    def _inside(self, entry: Entry | None) -> Folder:
        return self.folder(entry.id) if entry and entry.kind == "folder" else {}

    def differences(self, before: bytes, after: bytes) -> list[Change]:
        """The changes, sorted by path. None is from inside a folder that either side left out."""
        found = []
        ahead = [Change(b"", Entry("folder", id=before), Entry("folder", id=after))]
        while ahead and before != after:
            trio.from_thread.check_cancelled()
            folder = ahead.pop()
            old, new = self._inside(folder.before), self._inside(folder.after)
            for name in {name for name, _ in old.items() ^ new.items()}:
                path = folder.path + b"/" + name if folder.path else name
                a, b = old.get(name), new.get(name)
                change = Change(path, a, b)
                if not (a and b and a.kind == b.kind == "folder" and a.mode == b.mode):
                    found.append(change)
                if change.is_saved and (is_folder(a) or is_folder(b)):
                    ahead.append(change)
        return sorted(found, key=lambda change: change.path)

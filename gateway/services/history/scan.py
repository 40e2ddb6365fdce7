"""The scan that reads a root's files into the store, in a worker thread. It follows no symlink.

A scan has two passes. The first only compares each known folder's inodes, sizes and times with the
last scan's, while Git is still being asked what it ignores. The second reads what has changed.
"""

import errno
import os
import stat
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import msgspec
import trio

from gateway.core.errors import Refused
from gateway.core.policy import PathPolicy
from gateway.core.workspaces import Root
from gateway.services.history import trees
from gateway.services.history.records import ScannedFolder
from gateway.services.history.store import (
    ROW_BYTES,
    Chunk,
    KnownFiles,
    ScannedFolders,
    Store,
    pack_chunks,
)
from gateway.services.history.trees import SURPRISING, Entry, Folder, Trees, object_id
from gateway.system import directories
from gateway.system.reasons import Reason

MAX_ENTRIES = 1_000_000
MAX_DEPTH = 128
MAX_REPOSITORIES = 256  # In any further nested one, nothing counts as ignored.
_BATCH_BYTES = 8 << 20
# A file that changes again within one tick of the file system's clock keeps its times.
_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000
_FILE_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_HAS_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENXIO, errno.EINVAL)
_signature = attrgetter("st_ino", "st_mode", "st_size", "st_mtime_ns", "st_ctime_ns")
_encode = msgspec.msgpack.encode


class SaveOptions(NamedTuple):
    """What decides which files are saved, beyond the policy."""

    ignored: Iterable[str]
    ignored_in: Callable[[str], Iterable[str]]  # Asks about one more nested repository.
    tracked: Callable[[], Container[bytes]]
    earlier: Sequence[bytes]  # What these trees have is saved even if it is ignored now.
    room: float  # In bytes.
    earlier_always_fit: bool


class Scan:
    """One scan of one root."""

    def __init__(self, store: Store, root: Root, policy: PathPolicy, max_file_bytes: int) -> None:
        self._store, self._root, self._policy = store, root, policy
        self._key, self._max_file_bytes = os.fsencode(root.path), max_file_bytes
        settings = policy.secrets.patterns, policy.key_files.patterns, max_file_bytes
        self._salt = object_id(ascii([settings, policy.own_places]).encode())
        self._known = store.scanned(self._key)
        self._unchanged: set[bytes] = set()
        self.repositories = [
            os.fsdecode(path) for path, known in self._known.items() if known.is_repository
        ][:MAX_REPOSITORIES]
        self.entries = 0  # So far, for whoever shows progress.
        self.left_out: list[tuple[bytes, str]] = []
        self.ignored: defaultdict[bytes, set[bytes]] = defaultdict(set)  # Names, by folder.

    @property
    def is_unchanged(self) -> bool:
        return bool(self._known) and len(self._unchanged) == len(self._known)

    def compare_times(self) -> None:
        """The first pass: find the known folders in which nothing has changed."""
        for path in sorted(self._known):
            trio.from_thread.check_cancelled()
            if not (times := self._known[path].times):
                continue
            with suppress(OSError):
                if path.rpartition(b"/")[0] in self._unchanged:  # Then no symlink is on the way.
                    fd = os.open(path, directories.DIRECTORY_FLAGS, dir_fd=self._root.fd)
                else:
                    fd = self._open(path)
                try:
                    names = os.listdir(fd)
                    if self._digest(names, map(partial(os.lstat, dir_fd=fd), names)) == times:
                        self._unchanged.add(path)
                finally:
                    os.close(fd)

    def _open(self, path: bytes) -> int:
        return directories.open_directory(self._root.fd, os.fsdecode(path))

    def _digest(self, names: list[str], statuses: Iterable[os.stat_result]) -> bytes:
        signatures = _encode(list(map(_signature, statuses)))
        return object_id(self._salt + os.fsencode("/".join(names)) + signatures)

    def save(self, options: SaveOptions) -> bytes:
        """The second pass: store what has changed. Returns the tree's id."""
        self._options, self._room = options, options.room
        self._trees, self._asked = Trees(self._store.load), set(self.repositories)
        self._note_ignored(options.ignored)
        self._done: dict[bytes, bytes] = {}
        self._objects: dict[bytes, bytes] = {}
        self._folders: ScannedFolders = {}
        self._waiting_bytes = 0
        self._storing: tuple[Future[list[Chunk]], ScannedFolders] | None = None
        self._storing_bytes = 0
        with ThreadPoolExecutor(1) as self._packer:  # It compresses while this thread reads on.
            tree = self._folder(b"", only_earlier=False)
            self._folders |= dict.fromkeys(self._known.keys() - self._done.keys())
            self._flush()
            self._wait_until_stored()
        return tree

    def _note_ignored(self, paths: Iterable[str]) -> None:
        for path in paths:
            folder, _, name = os.fsencode(path).rpartition(b"/")
            self.ignored[folder].add(name)

    def _saved_earlier(self, path: bytes) -> set[bytes]:
        return self._trees.saved_names(self._options.earlier, path)

    def _folder(self, path: bytes, *, only_earlier: bool) -> bytes:
        """Scan a folder, and return its tree's id.

        `only_earlier` is for a folder that is ignored now: only what was saved earlier is saved.
        """
        if path not in self._done:
            trio.from_thread.check_cancelled()
            scanned = None if only_earlier else self._reuse_known(path)
            scanned = scanned or self._read_folder(path, only_earlier=only_earlier)
            self._done[path] = scanned.tree
            self.left_out += [(_join(path, name), why) for name, why in scanned.left_out.items()]
            self.entries += scanned.size
            self._require_few_enough(self.entries)
        return self._done[path]

    def _require_few_enough(self, entries: int) -> None:
        if entries > MAX_ENTRIES:
            message = f"{self._root.path} has over {MAX_ENTRIES} files that are not ignored"
            raise Refused(Reason.TOO_MANY_FILES, message)

    def _ignored_in(self, path: bytes) -> tuple[set[bytes], set[bytes], bytes]:
        """The names that stay out, those that are ignored but saved, and a digest of both."""
        if not (ignored := self.ignored.get(path)):
            return set(), set(), b""
        spared = ignored & self._saved_earlier(path)
        return ignored - spared, spared, object_id(_encode([sorted(ignored), sorted(spared)]))

    def _reuse_known(self, path: bytes) -> ScannedFolder | None:
        """The last scan's record of a folder, if it still holds."""
        if path not in self._unchanged:
            return None
        known = self._known[path]
        _, spared, digest = self._ignored_in(path)
        if known.ignored != digest or any(
            (_join(path, name) in self._options.tracked()) != was_tracked
            for name, was_tracked in known.secrets.items()
        ):
            return None
        now = {
            name: self._inner_folder(_join(path, name), entry.mode, only_earlier=name in spared)
            for name, entry in known.folders.items()
        }
        return known if now == known.folders else None

    def _inner_folder(self, path: bytes, mode: int, *, only_earlier: bool) -> Entry | None:
        if os.fsdecode(self._key + b"/" + path) in self._policy.own_places:
            return Entry("gatewayd")
        if path.count(b"/") >= MAX_DEPTH:
            return Entry("too_deep")
        try:
            return Entry("folder", mode, self._folder(path, only_earlier=only_earlier))
        except OSError as error:
            return _entry_for_error(error)

    def _read_folder(self, path: bytes, *, only_earlier: bool) -> ScannedFolder:
        fd = self._open(path)
        try:
            looked_at = time.time_ns()
            listed = os.listdir(fd)
            self._require_few_enough(len(listed))
            statuses = {}
            for listed_name in listed:
                with suppress(FileNotFoundError):
                    statuses[listed_name] = os.lstat(listed_name, dir_fd=fd)
            is_repository = bool(path) and ".git" in statuses and not only_earlier
            if is_repository:
                self._ask_about(os.fsdecode(path))
            ignored, spared, ignored_digest = self._ignored_in(path)
            if only_earlier:
                spared = self._saved_earlier(path)
                ignored = set(map(os.fsencode, statuses)) - spared
            known = self._store.known_files(self._key, path) if path in self._known else {}
            found = _OpenFolder(path, fd, known, looked_at)
            for name, status in statuses.items():
                self._read_entry(found, name, status, ignored)
        finally:
            os.close(fd)
        for inner, mode in found.inner_folders.items():  # With no descriptor held.
            if entry := self._inner_folder(_join(path, inner), mode, only_earlier=inner in spared):
                found.entries[inner] = entry
        left_out = {name: e.kind for name, e in found.entries.items() if e.kind in SURPRISING}
        is_lasting = found.is_settled and not only_earlier and "store_full" not in left_out.values()
        scanned = ScannedFolder(
            times=self._digest(list(statuses), statuses.values()) if is_lasting else b"",
            ignored=ignored_digest,
            tree=self._add(trees.encode(found.entries)),
            size=len(found.entries),
            folders={name: e for name, e in found.entries.items() if name in found.inner_folders},
            secrets=found.secrets,
            left_out=dict(left_out),
            is_repository=is_repository,
        )
        if (scanned, found.files) != (self._known.get(path), known):
            self._folders[path] = scanned, found.files
        return scanned

    def _ask_about(self, repository: str) -> None:
        if repository not in self._asked and len(self._asked) < MAX_REPOSITORIES:
            self._asked.add(repository)
            self._note_ignored(self._options.ignored_in(repository))

    def _read_entry(
        self, found: "_OpenFolder", listed_name: str, status: os.stat_result, ignored: set[bytes]
    ) -> None:
        name, mode = os.fsencode(listed_name), status.st_mode
        entry: Entry | None = None
        if name == b".git":
            entry = Entry("repository") if found.path else None
        elif name in ignored:
            is_secret = stat.S_ISREG(mode) and self._is_secret(_join(found.path, name))
            entry = Entry("secret" if is_secret else "ignored", id=trees.identity(status))
        else:
            tick = _TICK_NS if status.st_ctime_ns % 1_000_000 else _COARSE_TICK_NS
            is_settled = abs(found.looked_at - status.st_ctime_ns) > tick
            found.is_settled &= is_settled
            if stat.S_ISDIR(mode):
                found.inner_folders[name] = stat.S_IMODE(mode)
            elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
                entry = self._file(found, name, status)
                if entry and entry.is_saved and is_settled:
                    found.files[name] = _signature(status), entry.id
            else:
                entry = Entry("special")
        if entry:
            found.entries[name] = entry

    def _file(self, found: "_OpenFolder", name: bytes, status: os.stat_result) -> Entry | None:
        is_link, path = stat.S_ISLNK(status.st_mode), _join(found.path, name)
        if not is_link and self._is_secret(path):
            found.secrets[name] = path in self._options.tracked()
            if not found.secrets[name]:
                return Entry("secret", id=trees.identity(status))
        if status.st_size > self._max_file_bytes:
            return Entry("too_large", id=trees.identity(status))
        signature, id = found.known.get(name, ((), b""))
        if signature != _signature(status):
            if not self._has_room_for(status.st_size) and not self._always_fits(path):
                return Entry("store_full", id=trees.identity(status))
            try:
                content = _content(found.fd, name, status)
            except OSError as error:
                return _entry_for_error(error)
            id = self._add(content)
        return Entry("link", 0, id) if is_link else Entry("file", stat.S_IMODE(status.st_mode), id)

    def _is_secret(self, path: bytes) -> bool:
        text = os.fsdecode(path)
        return self._policy.is_secret(self._root, text)

    def _has_room_for(self, size: int) -> bool:
        if size <= self._room < self._waiting_bytes + self._storing_bytes + size:
            self._flush()
            self._wait_until_stored()  # Only then is it known how much room they take.
        return size <= self._room

    def _always_fits(self, path: bytes) -> bool:
        """Whether an undo is about to replace `path`. Then it is saved even in a full store."""
        earlier = self._options.earlier if self._options.earlier_always_fit else ()
        entries = (self._trees.entry(tree, path) for tree in earlier)
        return any(entry and entry.is_saved for entry in entries)

    def _add(self, content: bytes) -> bytes:
        id = object_id(content)
        self._objects[id] = content
        self._waiting_bytes += len(content) + ROW_BYTES
        if self._waiting_bytes > _BATCH_BYTES:
            self._flush()
        return id

    def _flush(self) -> None:
        trio.from_thread.check_cancelled()
        self._wait_until_stored()
        packing = self._packer.submit(pack_chunks, self._store.lacking(self._objects))
        self._storing = packing, self._folders
        self._objects, self._folders = {}, {}
        self._storing_bytes, self._waiting_bytes = self._waiting_bytes, 0

    def _wait_until_stored(self) -> None:
        """Store the batch that is being compressed.

        Folders go in with or after their objects, so a scan that is cut short is not in vain.
        """
        if self._storing:
            packed, folders = self._storing[0].result(), self._storing[1]
            self._store.add_scanned(self._key, packed, folders)
            self._room -= sum(placed.stored_size for chunk in packed for placed in chunk.objects)
            self._storing, self._storing_bytes = None, 0


@dataclass
class _OpenFolder:
    """A folder, while it is being read."""

    path: bytes
    fd: int
    known: KnownFiles
    looked_at: int
    entries: Folder = field(default_factory=dict)
    files: KnownFiles = field(default_factory=dict)
    inner_folders: dict[bytes, int] = field(default_factory=dict)  # With their modes.
    secrets: dict[bytes, bool] = field(default_factory=dict)
    is_settled: bool = True  # No entry is so new that it could change unnoticed.


def _join(folder: bytes, name: bytes) -> bytes:
    return folder + b"/" + name if folder else name


def _content(folder: int, name: bytes, status: os.stat_result) -> bytes:
    if stat.S_ISLNK(status.st_mode):
        return os.readlink(name, dir_fd=folder)
    fd = os.open(name, _FILE_FLAGS, dir_fd=folder)
    try:
        directories.require_regular(os.fstat(fd))
        return os.read(fd, status.st_size)
    finally:
        os.close(fd)


def _entry_for_error(error: OSError) -> Entry | None:
    """The entry for what could not be read: `unreadable`, or None if it has gone.

    Other errors are raised. A fault of the daemon's own, such as having no descriptor, must not
    pass for either.
    """
    if error.errno in (errno.EACCES, errno.EPERM):
        return Entry("unreadable")
    if error.errno in (*_HAS_GONE, errno.EISDIR):
        return None
    raise error

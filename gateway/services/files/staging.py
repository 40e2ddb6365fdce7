"""Replacing one file atomically and durably. All of it blocks, so it runs in worker threads."""

import errno
import os
import stat
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from gateway.core.authority import Authority
from gateway.core.errors import Refused
from gateway.services.files.paths import STAGING_PREFIX
from gateway.system import directories

_SLOT_BYTES = 12288  # A root, and a path under it.


class Leftovers:
    """Names each temporary file while it exists, so that a restart can remove it after a crash.

    The names go into reused slots of one file, which costs far less than a file for each.
    """

    def __init__(self, notes: Path) -> None:
        self._notes = os.open(notes, os.O_RDWR | os.O_CREAT, 0o600)
        self._free: deque[int] = deque()
        self._unused = count(0, _SLOT_BYTES)

    @contextmanager
    def temporary_name(self, folder: str) -> Iterator[str]:
        name = f"{STAGING_PREFIX}{os.urandom(8).hex()}.tmp"
        try:
            slot = self._free.pop()
        except IndexError:
            slot = next(self._unused)
        try:
            os.pwrite(self._notes, os.fsencode(f"{folder}/{name}\0"), slot)
            yield name
        finally:
            self._free.append(slot)

    def sweep(self) -> None:
        while slot := os.read(self._notes, _SLOT_BYTES):
            path = os.fsdecode(slot.partition(b"\0")[0])
            if os.path.basename(path).startswith(STAGING_PREFIX):
                with suppress(OSError):
                    os.unlink(path)


def current_status(authority: Authority, path: str) -> os.stat_result | None:
    try:
        return directories.require_regular(directories.stat_beneath(authority.root.fd, path))
    except FileNotFoundError:
        return None


class Staged:
    """New content, on disk beside the file that it will replace."""

    def __init__(
        self, parent: int, temporary: str, path: str, before: os.stat_result | None
    ) -> None:
        self.parent, self._temporary, self._path, self._before = parent, temporary, path, before
        self._name = path.rpartition("/")[2]
        self.published = False

    def require_unchanged(self) -> None:
        """The per-file lock keeps other grants out; this notices an editor or a shell."""
        try:
            now = directories.signature(os.lstat(self._name, dir_fd=self.parent))
        except FileNotFoundError:
            now = None
        if now != (self._before and directories.signature(self._before)):
            raise Refused("changed_meanwhile", f"another program changed {self._path} meanwhile")

    def publish(self) -> None:
        os.rename(self._temporary, self._name, src_dir_fd=self.parent, dst_dir_fd=self.parent)
        self.published = True

    def remove_target(self) -> None:
        os.unlink(self._name, dir_fd=self.parent)


@contextmanager
def stage(
    authority: Authority,
    leftovers: Leftovers,
    path: str,
    content: bytes,
    before: os.stat_result | None,
    like: os.stat_result | None = None,
) -> Iterator[Staged]:
    """Write `content` durably under a temporary name, which is gone when the block ends.

    It gets the mode of `before`, or for a new file that of `like`.
    """

    def make_directory(parent: int, name: str) -> None:
        with authority.committing(path), suppress(FileExistsError):
            os.mkdir(name, dir_fd=parent)
        os.fsync(parent)

    folder, _, name = path.rpartition("/")
    parent = directories.open_directory(authority.root.fd, folder, make_directory)
    try:
        # A rename would ignore the file's own mode.
        if before and not os.access(name, os.W_OK, dir_fd=parent):
            raise PermissionError(errno.EACCES, "is read-only")
        with leftovers.temporary_name(f"{authority.root.path}/{folder}") as temporary:
            staged = Staged(parent, temporary, path, before)
            try:
                _write(parent, temporary, content, before or like)
                yield staged
            finally:
                if not staged.published:
                    with suppress(FileNotFoundError):
                        os.unlink(temporary, dir_fd=parent)
            os.fsync(parent)
    finally:
        os.close(parent)


def _write(parent: int, name: str, content: bytes, before: os.stat_result | None) -> None:
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    fd = os.open(name, flags, 0o600 if before else 0o666, dir_fd=parent)
    try:
        rest = memoryview(content)
        while rest:
            rest = rest[os.write(fd, rest) :]
        if before:
            with suppress(PermissionError):
                os.fchown(fd, before.st_uid, before.st_gid)
            os.fchmod(fd, stat.S_IMODE(before.st_mode) & 0o777)
        os.fsync(fd)
    finally:
        os.close(fd)

"""Access to paths beneath a directory descriptor, without ever following a symlink."""

import errno
import fcntl
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

DIRECTORY_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_FILE_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_FS_IOC_GETVERSION = 0x80087601


class NotRegularFileError(OSError):
    """The error for a path that is a FIFO, a socket or a device."""


class DirectoryId(NamedTuple):
    """The identity of a directory, which tells it from a later one at its path, across reboots.

    File systems reuse inode numbers at once, so the inode's generation is added where there is one.
    The device's number is left out: on btrfs, WSL and machines with several disks it changes.
    """

    inode: str
    generation: str
    file_system: str  # Only where there is no generation, and the file system has a lasting id.

    @classmethod
    def of(cls, fd: int) -> "DirectoryId":
        found, generation = os.fstat(fd), b""
        with suppress(OSError):
            generation = fcntl.ioctl(fd, _FS_IOC_GETVERSION, bytes(8))
        if any(generation):
            return cls(str(found.st_ino), generation.hex(), "")
        file_system = os.fstatvfs(fd).f_fsid
        is_lasting = file_system not in (0, found.st_dev)
        return cls(str(found.st_ino), "", f"{file_system:x}" if is_lasting else "")

    @classmethod
    def at(cls, path: str) -> "DirectoryId | None":
        try:
            fd = os.open(path, DIRECTORY_FLAGS)
        except OSError:
            return None
        try:
            return cls.of(fd)
        finally:
            os.close(fd)

    @classmethod
    def parse(cls, stored: str) -> "DirectoryId":
        return cls(*stored.split(":"))

    def __str__(self) -> str:
        return ":".join(self)

    def matches(self, found: "DirectoryId | None") -> bool:
        """Whether `found`, at the same path, is this directory.

        An id that an earlier release stored names no file system.
        """
        return found is not None and self in (found, found._replace(file_system=""))

    def matches_anywhere(self, found: "DirectoryId | None") -> bool:
        """Whether `found`, at any path, is this directory.

        At another path, an inode number alone may just have been used again.
        """
        return bool(self.generation) and self == found


def open_directory(root: int, path: str, create: Callable[[int, str], None] | None = None) -> int:
    """Open each component from the one before, so that no swap can lead outside `root`.

    `create(parent, name)` makes a component that is missing. The caller closes the result.
    """
    current = root
    for name in (path or ".").split("/"):
        try:
            child = _open_child(current, name, create)
        finally:
            if current != root:
                os.close(current)
        current = child
    return current


def _open_child(parent: int, name: str, create: Callable[[int, str], None] | None) -> int:
    _refuse_way_up(name)
    try:
        return os.open(name, DIRECTORY_FLAGS, dir_fd=parent)
    except FileNotFoundError:
        if create is None:
            raise
        create(parent, name)
        return os.open(name, DIRECTORY_FLAGS, dir_fd=parent)
    except NotADirectoryError:
        _refuse_symlink(os.lstat(name, dir_fd=parent))
        raise


def _refuse_way_up(name: str) -> None:
    """Refuse `..`. Callers refuse such paths first, and this holds even if one does not."""
    if name == "..":
        raise OSError(errno.EXDEV, "leads out of the root")


def _refuse_symlink(found: os.stat_result) -> None:
    if stat.S_ISLNK(found.st_mode):
        raise OSError(errno.ELOOP, "is a symlink")


def require_regular(found: os.stat_result) -> os.stat_result:
    if stat.S_ISREG(found.st_mode):
        return found
    _refuse_symlink(found)
    if stat.S_ISDIR(found.st_mode):
        raise IsADirectoryError(errno.EISDIR, "is a directory")
    raise NotRegularFileError(errno.ENXIO, "is not a regular file")


def stat_beneath(root: int, path: str) -> os.stat_result:
    folder, _, name = path.rpartition("/")
    _refuse_way_up(name)
    if not folder:
        return os.lstat(name or ".", dir_fd=root)
    parent = open_directory(root, folder)
    try:
        return os.lstat(name, dir_fd=parent)
    finally:
        os.close(parent)


def open_file(root: int, path: str) -> tuple[int, os.stat_result]:
    """Open a regular file for reading. The caller closes the descriptor."""
    folder, _, name = path.rpartition("/")
    _refuse_way_up(name)
    parent = open_directory(root, folder) if folder else root
    try:
        # Looking first spares a device the open; the second look closes the race.
        require_regular(os.lstat(name or ".", dir_fd=parent))
        fd = os.open(name, _FILE_FLAGS, dir_fd=parent)
    finally:
        if folder:
            os.close(parent)
    try:
        return fd, require_regular(os.fstat(fd))
    except OSError:
        os.close(fd)
        raise


def read_file(root: int, path: str, limit: int) -> bytes:
    """The whole of a regular file. Raises EFBIG when it is longer than `limit`."""
    fd, found = open_file(root, path)
    try:
        if found.st_size > limit:
            raise OSError(errno.EFBIG, f"is larger than {limit} bytes")
        return os.pread(fd, found.st_size, 0)
    finally:
        os.close(fd)


def signature(found: os.stat_result) -> tuple[int, int, int, int]:
    """A value that changes whenever the file does."""
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns

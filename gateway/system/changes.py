"""Being told by the kernel that a directory's entries have changed."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

WRITTEN = 0x002 | 0x080 | 0x100  # IN_MODIFY, IN_MOVED_TO, IN_CREATE
REMOVED = 0x200 | 0x400 | 0x800  # IN_DELETE, IN_DELETE_SELF, IN_MOVE_SELF
_libc = ctypes.CDLL(None, use_errno=True)


@contextmanager
def watching(directory: Path, events: int) -> Iterator[int]:
    """A descriptor that becomes readable at a change. `acknowledge` waits for one and resets it."""
    fd = _libc.inotify_init1(os.O_CLOEXEC)
    try:
        if fd < 0 or _libc.inotify_add_watch(fd, bytes(directory), events) < 0:
            code = ctypes.get_errno()
            raise OSError(code, f"cannot watch for changes: {os.strerror(code)}", str(directory))
        yield fd
    finally:
        if fd >= 0:
            os.close(fd)


def acknowledge(fd: int) -> None:
    os.read(fd, 65536)

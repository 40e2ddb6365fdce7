"""Keeping a long-lived process's memory flat, and cheap to reuse."""

import ctypes
import gc
import os

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_scratch = memoryview(bytearray(65536))


def read_some(fd: int) -> bytes:
    """For the event loop's thread only. `os.read` would allocate the most that it could get and
    then shrink that, and over many reads the stumps break the heap into useless pieces."""
    return _scratch[: os.readv(fd, [_scratch])].tobytes()


def keep_compact() -> None:
    """Call once the modules are loaded, and before the first worker thread starts."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):  # musl has not.
        # glibc gives each thread an arena, and what is freed in one is of no use to the others.
        libc.mallopt(_M_ARENA_MAX, 1)
        # Keep room for one large reply. Faulting it in anew is a quarter of a 1 MiB read.
        libc.mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 8 << 20)
    # An ended grant is an old cycle, and by default thousands pile up between full collections.
    # With the modules set aside a full collection is cheap, so it can come ten times as often.
    gc.freeze()
    gc.set_threshold(700, 10, 0)

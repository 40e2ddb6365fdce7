"""Settings of the allocator and the collector that keep a long-lived process's memory flat."""

import ctypes
import gc
import os

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_FULL_COLLECTION = 2
_buffer = memoryview(bytearray(65536))


def read_some(fd: int) -> bytes:
    """Up to 64 KiB from `fd`. For the event loop's thread only.

    `os.read` allocates the most that it could get and then shrinks that. Over many reads this
    breaks the heap into pieces that are too small to use.
    """
    return _buffer[: os.readv(fd, [_buffer])].tobytes()


def keep_compact() -> None:
    """Call once the modules are loaded, and before the first worker thread starts."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):  # musl has not.
        # glibc gives each thread an arena, and what is freed in one is of no use to the others.
        # Without this the daemon is half as large again after 16 clients have written at once.
        libc.mallopt(_M_ARENA_MAX, 1)
        # Keep room for one large reply. Faulting it in anew makes a 1 MiB read 46% slower.
        libc.mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 8 << 20)

        def return_free_pages(phase: str, collection: dict[str, int]) -> None:
            """Give the heap's free pages back to the kernel after each full collection."""
            if phase == "stop" and collection["generation"] == _FULL_COLLECTION:
                libc.malloc_trim(0)

        # Without this the daemon stays as large as at its busiest moment, and on a loaded machine
        # grows by over 5% in `scripts/soak crowd`.
        gc.callbacks.append(return_free_pages)
    # An ended grant is an old cycle, and by default thousands pile up between full collections.
    # With the modules set aside a full collection is cheap, so it can come ten times as often.
    # Without this and `read_some`, memory grows by 8% in five minutes of `scripts/soak crowd`.
    gc.freeze()
    gc.set_threshold(700, 10, 0)

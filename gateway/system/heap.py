"""Keeping a long-lived process's memory flat."""

import ctypes
import gc

_M_ARENA_MAX = -8


def keep_compact() -> None:
    """Call once the modules are loaded, and before the first worker thread starts."""
    # glibc gives each thread an arena, and what is freed in one is of no use to the others.
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):  # musl has neither arenas nor this.
        libc.mallopt(_M_ARENA_MAX, 1)

        def return_free_pages(phase: str, info: dict[str, int]) -> None:
            if phase == "stop" and info["generation"] == 2:
                libc.malloc_trim(0)

        gc.callbacks.append(return_free_pages)
    # An ended grant is an old cycle, and by default thousands pile up between full collections.
    # With the modules set aside a full collection is cheap, so it can come ten times as often.
    gc.freeze()
    gc.set_threshold(700, 10, 0)

"""Keeping a long-lived process's memory flat."""

import ctypes
import gc

_M_ARENA_MAX = -8


def keep_compact() -> None:
    """Call once the modules are loaded, and before the first worker thread starts."""
    # glibc gives each thread an arena, and what is freed in one is of no use to the others.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):  # musl has neither.
        mallopt(_M_ARENA_MAX, 1)
    # An ended grant is an old cycle, and by default thousands pile up between full collections.
    # With the modules set aside a full collection is cheap, so it can come ten times as often.
    gc.freeze()
    gc.set_threshold(700, 10, 0)

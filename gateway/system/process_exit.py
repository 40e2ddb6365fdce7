"""Leaving the process while an abandoned thread may be in native code."""

import gc
import os
import sys
import threading
from contextlib import suppress
from typing import NoReturn

NATIVE_THREAD = "native code"  # The name to give such a thread.


def exit_process(status: int) -> NoReturn:
    """Python's teardown would unwind that thread and destroy its library, and either crashes."""
    if all(thread.name != NATIVE_THREAD for thread in threading.enumerate()):
        gc.freeze()  # Or the teardown searches every object for cycles, several times.
        sys.exit(status)
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(status)

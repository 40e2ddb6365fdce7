"""System calls made through the C library.

Python has `os.pidfd_open` and its like only if the machine that built it did, and the builds of
conda and uv are made on old ones. So these are used on every Python.
"""

import ctypes
import os

# The same on every architecture. glibc has functions for them only since 2.36, and musl has none.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
_MFD_CLOEXEC = 1
_library = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: int | bytes | None) -> int:
    """The function's result. Raises OSError if it fails."""
    # `syscall` reads each argument as a long, and ctypes would pass an int.
    widened = (ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)
    result: int = getattr(_library, function)(*widened)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def pidfd_open(pid: int) -> int:
    return call("syscall", _PIDFD_OPEN, pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    call("syscall", _PIDFD_SEND_SIGNAL, pidfd, number, None, 0)


def memfd_create(name: bytes) -> int:
    return call("memfd_create", name, _MFD_CLOEXEC)

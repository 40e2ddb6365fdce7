"""File locks, above all the one that makes a daemon the only one on its state."""

import fcntl
import os
import select
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gateway.system import libc
from gateway.system.errors import HostError
from gateway.system.process_identity import Identity, identify
from gateway.system.reasons import Reason


@contextmanager
def daemon_lock(state: Path) -> Iterator[None]:
    """Hold the daemon's lock, or fail. The kernel releases it however the holder dies.

    So it is never stale.
    """
    fd = os.open(state / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            pid = os.pread(fd, 32, 0).decode().strip() or "unknown"
            raise HostError(
                Reason.ALREADY_RUNNING,
                f"gatewayd is already running (pid {pid}); see `gatewayd status`, "
                "or serve this directory too with `gatewayd workspace add`",
            ) from None
        os.pwrite(fd, f"{os.getpid():<16}\n".encode(), 0)
        yield
    finally:
        os.close(fd)


def lock_holder(state: Path) -> Identity | None:
    """The daemon that has the lock. Trying the lock itself could keep one from starting."""
    with suppress(OSError, ValueError):
        pid, lock = int((state / "lock").read_bytes()), (state / "lock").stat()
        found = identify([pid])
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                if found and os.path.samestat(descriptor.stat(), lock):
                    return found[0]
    return None


@contextmanager
def folder_lock(folder: Path) -> Iterator[None]:
    """Hold a lock on `folder`, waiting until no other process holds it."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


def wait_exited(pid: int, seconds: float | None) -> bool:
    """Block until the holder, which is not our child, has exited."""
    try:
        pidfd = libc.pidfd_open(pid)
    except ProcessLookupError:
        return True
    try:
        return bool(select.select([pidfd], [], [], seconds)[0])
    finally:
        os.close(pidfd)

"""Process identities, which tell a process from a later one that has its pid."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import NamedTuple

from gateway.system import libc

START_TIME = 22  # A field of proc_pid_stat(5).


class Identity(NamedTuple):
    """The lasting name of one process, within one boot. A pid alone may come to name another."""

    pid: int
    started: int  # In clock ticks since the boot, so unlike a wall-clock time it never shifts.

    def exists(self) -> bool:
        return identify([self.pid]) == [self]


def identify(pids: Iterable[int]) -> list[Identity]:
    """The identities of those of the `pids` that exist."""
    found = []
    for pid in pids:
        with suppress(FileNotFoundError, ProcessLookupError):
            found.append(Identity(pid, stat_field(pid, START_TIME)))
    return found


@cache
def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


@contextmanager
def opened(process: Identity) -> Iterator[int | None]:
    """A pidfd of the very process, or None if it has gone."""
    try:
        pidfd = libc.pidfd_open(process.pid)
    except OSError as error:
        if error.errno not in (errno.ESRCH, errno.EINVAL, errno.ENOENT):  # Or a thread has its pid.
            raise
        yield None
        return
    try:
        yield pidfd if process.exists() else None
    finally:
        os.close(pidfd)


def stat_field(pid: int, number: int) -> int:
    """One of the fields of proc_pid_stat(5), by its number there."""
    with open(f"/proc/{pid}/stat", "rb") as file:
        return int(file.read().rpartition(b")")[2].split()[number - 3])

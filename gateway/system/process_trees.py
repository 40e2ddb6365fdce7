"""Looking at processes that are not our children."""

import errno
import os
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import NamedTuple

import psutil
import trio

WRAPPER = "bwrap"
_FOREGROUND_GROUP, START_TIME = 8, 22  # Fields of proc_pid_stat(5).


class Process(NamedTuple):
    pid: int
    parent: int | None
    depth: int
    name: str
    executable: str
    argv: list[str]


class Foreground(NamedTuple):
    pid: int
    argv: list[str]
    cwd: str
    asleep: bool


def foreground(pid: int) -> Foreground | None:
    """The leader of the foreground job on the terminal of `pid`. Quick enough for the loop."""
    try:
        leader = psutil.Process(_stat_field(pid, _FOREGROUND_GROUP))
        asleep = leader.status() == psutil.STATUS_SLEEPING
        return Foreground(leader.pid, leader.cmdline(), leader.cwd(), asleep)
    except (OSError, ValueError, IndexError, psutil.Error):
        return None


class Identity(NamedTuple):
    """Names one process for good, within one boot. A pid alone may come to name another."""

    pid: int
    started: int  # In clock ticks since the boot, so unlike a wall-clock time it never shifts.

    def exists(self) -> bool:
        return identify([self.pid]) == [self]


def identify(pids: Iterable[int]) -> list[Identity]:
    """Those of the processes that exist."""
    found = []
    for pid in pids:
        with suppress(FileNotFoundError, ProcessLookupError):
            found.append(Identity(pid, _stat_field(pid, START_TIME)))
    return found


@cache
def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


@contextmanager
def opened(process: Identity) -> Iterator[int | None]:
    """A pidfd of the very process, or None if it has gone."""
    try:
        pidfd = os.pidfd_open(process.pid)
    except OSError as error:
        if error.errno not in (errno.ESRCH, errno.EINVAL, errno.ENOENT):  # Or a thread has its pid.
            raise
        yield None
        return
    try:
        yield pidfd if process.exists() else None
    finally:
        os.close(pidfd)


async def wait_gone(process: Identity) -> None:
    with opened(process) as pidfd:
        if pidfd is not None:
            await trio.lowlevel.wait_readable(pidfd)


def namespace_of(pid: int) -> str | None:
    """Its PID namespace, which the processes of one sandbox share."""
    try:
        return os.readlink(f"/proc/{pid}/ns/pid")
    except OSError:
        return None


def started_without(pid: int, variable: str) -> bool:
    """Whether its program is known to have begun without this in the environment."""
    try:
        environment = psutil.Process(pid).environ()  # Empty in the middle of an exec.
    except (OSError, psutil.Error):
        return False
    return bool(environment) and variable not in environment


def _stat_field(pid: int, number: int) -> int:
    """One of the fields of proc_pid_stat(5) that psutil does not give."""
    with open(f"/proc/{pid}/stat", "rb") as file:
        return int(file.read().rpartition(b")")[2].split()[number - 3])


def _children_by_parent() -> dict[int, list[psutil.Process]]:
    children = defaultdict(list)
    for pid in psutil.pids():
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            with process.oneshot():
                if process.status() != psutil.STATUS_ZOMBIE:
                    children[process.ppid()].append(process)
    return children


def tree(pid: int) -> list[Process]:
    """`pid` and its descendants, breadth first, with a sandbox's wrappers left out. It blocks."""
    children = _children_by_parent()
    rows: list[Process] = []
    with suppress(psutil.Error):
        root, orphans = psutil.Process(pid), list[psutil.Process]()
        while root.name() == WRAPPER and children[root.pid]:
            root, *orphans = children[root.pid]  # The sandbox's init adopts detached processes.
        children[root.pid] = sorted(children[root.pid] + orphans, key=lambda p: p.pid)
        queue: deque[tuple[psutil.Process, int | None, int]] = deque([(root, None, 0)])
        while queue:
            process, parent, depth = queue.popleft()
            with suppress(psutil.NoSuchProcess):
                found = process.as_dict(["name", "exe", "cmdline"])
                name = found["name"] or ""
                executable, argv = found["exe"] or name, found["cmdline"] or []
                rows.append(Process(process.pid, parent, depth, name, executable, argv))
            queue.extend((child, process.pid, depth + 1) for child in children[process.pid])
    return rows


def usage(pid: int) -> tuple[float, int]:
    """The CPU seconds and the resident bytes of a process and its descendants. It blocks."""
    seconds, resident = 0.0, 0
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                seconds += sum(process.cpu_times()[:4])  # With the children that it has reaped.
                resident += process.memory_info().rss
    return seconds, resident

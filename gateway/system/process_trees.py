"""Queries about processes that are not our children, and about their descendants."""

import os
from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import psutil

from gateway.system.process_identity import Identity, identify, stat_field

WRAPPER = "bwrap"
_FOREGROUND_GROUP = 8  # A field of proc_pid_stat(5).


class Process(NamedTuple):
    """One row of a process tree."""

    pid: int
    parent: int | None
    depth: int
    name: str
    executable: str
    argv: list[str]


class Foreground(NamedTuple):
    """The leader of a terminal's foreground job."""

    pid: int
    argv: list[str]
    cwd: str
    asleep: bool


def foreground(pid: int) -> Foreground | None:
    """The leader of the foreground job on the terminal of `pid`. Quick enough for the loop."""
    try:
        leader = psutil.Process(stat_field(pid, _FOREGROUND_GROUP))
        asleep = leader.status() == psutil.STATUS_SLEEPING
        return Foreground(leader.pid, leader.cmdline(), leader.cwd(), asleep)
    except (OSError, ValueError, IndexError, psutil.Error):
        return None


def namespace_of(pid: int) -> str | None:
    """The PID namespace of a process, which the processes of one sandbox share."""
    try:
        return os.readlink(f"/proc/{pid}/ns/pid")
    except OSError:
        return None


def first_children(parents: Iterable[Identity]) -> dict[Identity, Identity]:
    """A child of each of the `parents` that has one. It blocks."""
    children = _children_by_parent()
    return {
        parent: child
        for parent in parents
        for child in identify(process.pid for process in children.get(parent.pid, [])[:1])
        if parent.exists()
    }


def is_stopped(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False


def started_without(pid: int, variable: str) -> bool:
    """Whether a process's program is known to have begun without `variable` in its environment."""
    try:
        environment = psutil.Process(pid).environ()  # Empty in the middle of an exec.
    except (OSError, psutil.Error):
        return False
    return bool(environment) and variable not in environment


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

"""Looking at, and ending, processes that are not our children."""

import os
import signal
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import NamedTuple

import psutil
import trio

from gateway.system.errors import HostError

END_SECONDS = 10
_WRAPPER = "bwrap"
_FOREGROUND_GROUP, _START_TIME = 8, 22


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


def started_at(pid: int) -> str | None:
    """With the pid, names one process for good. Unlike a wall-clock time it never shifts."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return f"{boot.read().strip()}:{_stat_field(pid, _START_TIME)}"
    except OSError:
        return None


async def wait_gone(pid: int, started: str | None) -> None:
    """Until the process that `started_at` named has exited."""
    try:
        pidfd = os.pidfd_open(pid)
    except OSError:
        return
    try:
        if started is not None and started_at(pid) == started:
            await trio.lowlevel.wait_readable(pidfd)
    finally:
        os.close(pidfd)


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
        while root.name() == _WRAPPER and children[root.pid]:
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


async def end_processes(
    roots: Iterable[int] = (), *, below: Iterable[int] = (), marker: tuple[str, str] | None = None
) -> int:
    """Kill `roots`, the descendants of `roots` and `below`, and whatever has the environment
    variable `marker`. Returns how many there were, once they have all gone."""
    find = _finder(set(roots), set(below), marker)
    with ExitStack() as stack:
        pidfds = await trio.to_thread.run_sync(_freeze_and_kill, find, stack)
        with trio.move_on_after(END_SECONDS):
            # The init of a PID namespace exits only after all else in it has.
            for pidfd in pidfds:
                await trio.lowlevel.wait_readable(pidfd)
            return len(pidfds)
    raise HostError("process_stuck", f"a killed process was still there after {END_SECONDS} s")


class _Stat(NamedTuple):
    pid: int
    parent: int
    session: int
    started: int


def _living() -> list[_Stat]:
    """One read for each process. psutil takes far longer, and every revoke asks twice."""
    found = []
    for pid in psutil.pids():
        with suppress(OSError, IndexError):
            with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
                fields = file.read(4096).rpartition(b")")[2].split(None, _START_TIME - 2)
            if fields[0] != b"Z":
                found.append(
                    _Stat(pid, int(fields[1]), int(fields[3]), int(fields[_START_TIME - 3]))
                )
    return found


def _finder(
    roots: set[int], below: set[int], marker: tuple[str, str] | None
) -> Callable[[], list[_Stat]]:
    def is_root(process: _Stat) -> bool:
        if process.pid in roots or process.session in roots:
            return True
        if marker is not None:
            with suppress(psutil.Error, OSError):
                return psutil.Process(process.pid).environ().get(marker[0]) == marker[1]
        return False

    def find() -> list[_Stat]:
        others, children = [p for p in _living() if p.pid != os.getpid()], defaultdict(list)
        for process in others:
            children[process.parent].append(process)
        found = [process for process in others if process.parent in below or is_root(process)]
        for process in found:  # It grows as it goes.
            found += children.pop(process.pid, ())
        return found

    return find


def _freeze_and_kill(find: Callable[[], list[_Stat]], stack: ExitStack) -> list[int]:
    """Stopped first, so that none forks or loses its parent between being found and killed."""
    seen: set[int] = set()
    pidfds: list[int] = []
    try:
        for _ in range(10):
            fresh = {process.pid: process for process in find() if process.pid not in seen}
            if not fresh:
                break
            seen.update(fresh)
            for process in fresh.values():
                with suppress(ProcessLookupError, FileNotFoundError, PermissionError):
                    pidfd = os.pidfd_open(process.pid)
                    stack.callback(os.close, pidfd)
                    # The same process, not another with its pid.
                    if _stat_field(process.pid, _START_TIME) == process.started:
                        signal.pidfd_send_signal(pidfd, signal.SIGSTOP)
                        pidfds.append(pidfd)
    finally:
        for pidfd in pidfds:
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(pidfd, signal.SIGKILL)
    return pidfds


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

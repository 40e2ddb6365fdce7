"""The killing of processes that need not be our children, with a wait until they have gone."""

import os
import signal
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import psutil
import trio

from gateway.system import libc
from gateway.system.errors import HostError
from gateway.system.paths import GRANT_KEY_VARIABLE
from gateway.system.process_identity import START_TIME, Identity, opened
from gateway.system.process_trees import WRAPPER
from gateway.system.reasons import Reason

END_SECONDS = 10  # How long a caller waits for killed processes, before it is told of them.
_FREEZING_ROUNDS = 3
_MOST_NAMED = 8
_STATE, _PARENT, _SESSION, _THREADS = 3, 4, 6, 20  # Fields of proc_pid_stat(5).


class _Living(NamedTuple):
    identity: Identity
    parent: int
    session: int
    name: bytes


@dataclass
class Targets:
    """The processes to kill: `roots`, their sessions and descendants, and any with a grant's key.

    A sandbox is its root's descendants. Outside one a process can leave its parent and its session,
    and is then known only by the key in its environment.
    """

    roots: Collection[Identity]
    grant_keys: Collection[str] = ()
    found: dict[Identity, bytes] = field(default_factory=dict)  # Each so far, with its name.

    def survivors(self) -> list[str]:
        """The processes that have been found and are not gone, in words."""
        names = dict.fromkeys(self.roots, b"a process") | self.found
        left = [process for process in names if _read_living(process.pid, process.started)]
        words = [f"{names[p].decode(errors='replace')} (pid {p.pid})" for p in left[:_MOST_NAMED]]
        if len(left) > _MOST_NAMED:
            words.append(f"{len(left) - _MOST_NAMED} more")
        return words


async def end_processes(targets: Targets) -> int:
    """Kill the targets. Returns how many there were, once they have all gone.

    That may be never: a process can be stuck in the kernel, or be another user's.
    """
    sessions = {root.pid for root in targets.roots if root.exists()}
    if not sessions and not targets.grant_keys:
        return 0
    own_thread = trio.CapacityLimiter(1)  # The shared pool may be full of other grants' work.
    while signalled := await trio.to_thread.run_sync(
        _freeze_and_kill, targets, sessions, limiter=own_thread, abandon_on_cancel=True
    ):
        for process in signalled:  # The init of a sandbox exits only after all else in it has.
            await wait_gone(process)
    return len(targets.found)


async def end_in_time(targets: Targets) -> int:
    """As `end_processes`, but it fails rather than wait long."""
    with trio.move_on_after(END_SECONDS):
        return await end_processes(targets)
    raise still_running(targets.survivors())


def still_running(what: Iterable[str]) -> HostError:
    message = f"still running {END_SECONDS} s after being killed: {', '.join(what)}"
    return HostError(Reason.PROCESS_STUCK, message)


def find_sandboxes(variable: str) -> dict[str, set[Identity]]:
    """The outermost process of each sandbox, by the value that `variable` has inside. It blocks."""
    by_pid = {process.identity.pid: process for process in _all_processes()}
    found: dict[str, set[Identity]] = defaultdict(set)
    for init in by_pid.values():
        outer = by_pid.get(init.parent)
        if outer and init.name == outer.name == WRAPPER.encode():
            inside = (pid for pid, p in by_pid.items() if p.parent == init.identity.pid)
            if value := next(filter(None, (_variable(pid, variable) for pid in inside)), None):
                found[value].add(outer.identity)
    return found


def wrappers() -> list[Identity]:
    """Every bubblewrap process. It blocks.

    Each sandbox has one inside, which its programs can neither rename nor end.
    """
    return [process.identity for process in _all_processes() if process.name == WRAPPER.encode()]


def is_running(process: Identity) -> bool:
    """Whether it runs. Unlike `Identity.exists`, false once it has exited but is not reaped."""
    return _read_living(process.pid, process.started) is not None


def _read_living(pid: int, started: int | None = None) -> _Living | None:
    """The process with this pid, or None if it has exited or has another start time.

    It takes one read. psutil takes far longer, and every revoke asks several times.
    """
    try:
        fd = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
        try:
            head, _, rest = os.read(fd, 4096).rpartition(b")")
        finally:
            os.close(fd)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    fields = [b""] * _STATE + rest.split(None, START_TIME - _STATE + 1)
    # A process whose first thread has exited shows as a zombie while the others run.
    if fields[_STATE] in b"ZX" and int(fields[_THREADS]) <= 1:
        return None
    identity = Identity(pid, int(fields[START_TIME]))
    if started not in (None, identity.started):
        return None
    return _Living(identity, int(fields[_PARENT]), int(fields[_SESSION]), head.partition(b"(")[2])


def _all_processes() -> list[_Living]:
    return [
        process for pid in psutil.pids() if pid != os.getpid() and (process := _read_living(pid))
    ]


def _variable(pid: int, name: str) -> str | None:
    with suppress(psutil.Error, FileNotFoundError, ProcessLookupError, PermissionError):
        return psutil.Process(pid).environ().get(name)
    return None


def _find(targets: Targets, sessions: set[int]) -> list[_Living]:
    known, keys = {*targets.roots, *targets.found}, targets.grant_keys
    found, children = [], defaultdict(list)
    for process in _all_processes():
        if (
            process.identity in known
            or process.session in sessions
            or (keys and _variable(process.identity.pid, GRANT_KEY_VARIABLE) in keys)
        ):
            found.append(process)
        else:
            children[process.parent].append(process)
    for process in found:  # The list grows during the loop.
        found += children.pop(process.identity.pid, ())
    return found


def _freeze_and_kill(targets: Targets, sessions: set[int]) -> list[Identity]:
    """Stop the targets and then kill them, and return them.

    They are stopped first so that none forks or loses its parent between being found and killed.
    """
    frozen: dict[Identity, bytes] = {}
    try:
        for _ in range(_FREEZING_ROUNDS):
            fresh = [p for p in _find(targets, sessions) if p.identity not in frozen]
            if not fresh:
                break
            for process in fresh:
                frozen[process.identity] = process.name
                send_signal(process.identity, signal.SIGSTOP)
    finally:
        targets.found = targets.found | frozen
        for identity in frozen:
            send_signal(identity, signal.SIGKILL)
    return list(frozen)


def send_signal(process: Identity, number: int) -> None:
    """Signal a process, if it still exists and we may.

    One that we may not signal is waited for all the same, and so gets reported.
    """
    with opened(process) as pidfd, suppress(ProcessLookupError, PermissionError):
        if pidfd is not None:
            libc.pidfd_send_signal(pidfd, number)


async def wait_gone(process: Identity) -> None:
    with opened(process) as pidfd:
        if pidfd is not None:
            await trio.lowlevel.wait_readable(pidfd)

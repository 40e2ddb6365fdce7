"""Child processes that cannot outlive the block that started them."""

import ctypes
import os
import signal
import subprocess
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

import trio
from trio.lowlevel import FdStream

from gateway.system import libc
from gateway.system.command import Command
from gateway.system.kill import Targets, end_processes
from gateway.system.process_identity import identify

_CHUNK_BYTES = 65536
_PIPE_GRACE_SECONDS = 0.5
_PR_SET_PDEATHSIG = 1
_die_with_parent = partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGKILL))


@dataclass
class Child:
    """A running child process, with pipes to its three streams."""

    pid: int
    stdin: FdStream
    stdout: FdStream
    stderr: FdStream
    pidfd: int
    status: int | None = None  # Set when the block ends. Negative for a signal.

    async def wait_exited(self) -> None:
        await trio.lowlevel.wait_readable(self.pidfd)

    def has_exited(self) -> bool:
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def kill_group(self) -> None:
        """Kill the child's process group. No pid is reused: it is reaped only as the block ends."""
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)


@asynccontextmanager
async def spawn(command: Command) -> AsyncIterator[Child]:
    """Run `command` in a session of its own. Leaving the block kills and reaps its group.

    It forks on this thread: a sandbox dies with the thread that started it, and the worker
    thread of Trio's own `open_process` exits after ten idle seconds.
    """
    with ExitStack() as ours:
        with ExitStack() as theirs:
            streams, ends = [], []
            for child_reads in (True, False, False):
                read, write = os.pipe()
                mine, other = (write, read) if child_reads else (read, write)
                theirs.callback(os.close, other)
                streams.append(FdStream(mine))
                ours.callback(streams[-1].close)
                ends.append(other)
            process = subprocess.Popen(
                command.argv,
                stdin=ends[0],
                stdout=ends[1],
                stderr=ends[2],
                env=command.env,
                cwd=command.cwd,
                pass_fds=command.pass_fds,
                start_new_session=True,
                # One call into libc, so it needs no lock that another thread may have held.
                preexec_fn=_die_with_parent if command.dies_with_us else None,  # noqa: PLW1509
            )
        pidfd = libc.pidfd_open(process.pid)  # Three descriptors have just been freed.
        ours.callback(os.close, pidfd)
        child = Child(
            process.pid, stdin=streams[0], stdout=streams[1], stderr=streams[2], pidfd=pidfd
        )
        try:
            yield child
        finally:
            with trio.CancelScope(shield=True):
                if command.sandboxed and not child.has_exited():
                    # This waits for the detached ones too.
                    await end_processes(Targets(identify([child.pid])))
                child.kill_group()
                if not child.has_exited():
                    await child.wait_exited()
            child.status = process.wait()


@dataclass
class Capture:
    """The head of a stream, and how long the stream was."""

    limit: int
    head: bytearray = field(default_factory=bytearray)
    total: int = 0

    async def drain(self, stream: FdStream) -> None:
        while chunk := await stream.receive_some(_CHUNK_BYTES):
            self.total += len(chunk)
            self.head += chunk[: self.limit - len(self.head)]

    @property
    def truncated(self) -> bool:
        return self.total > len(self.head)

    @property
    def text(self) -> str:
        return self.head.decode(errors="replace")


@dataclass(frozen=True)
class Finished:
    """The exit status and the output of a child process that has ended."""

    status: int
    stdout: Capture
    stderr: Capture
    timed_out: bool


async def run(command: Command, *, seconds: float, limit: int, stdin: bytes = b"") -> Finished:
    """Run to the end or for `seconds`, keeping `limit` bytes of each output stream."""
    return await finish(spawn(command), seconds, limit, stdin)


async def finish(
    spawning: AbstractAsyncContextManager[Child], seconds: float, limit: int, stdin: bytes = b""
) -> Finished:
    """As `run`, for a child that is started in another way."""
    stdout, stderr = Capture(limit), Capture(limit)
    async with spawning as child, trio.open_nursery() as pipes:
        pipes.start_soon(_feed, child.stdin, stdin)
        pipes.start_soon(stdout.drain, child.stdout)
        pipes.start_soon(stderr.drain, child.stderr)
        with trio.move_on_after(seconds) as timer:
            await child.wait_exited()
        child.kill_group()
        # A process that left the group may hold the pipes open for ever.
        pipes.cancel_scope.relative_deadline = _PIPE_GRACE_SECONDS
    assert child.status is not None
    return Finished(child.status, stdout, stderr, timer.cancelled_caught)


async def _feed(stream: FdStream, data: bytes) -> None:
    with suppress(trio.BrokenResourceError):
        if data:
            await stream.send_all(data)
    stream.close()

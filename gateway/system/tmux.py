"""One control-mode client of a tmux server."""

import os
import secrets
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import trio

from gateway.system.errors import HostError
from gateway.system.heap import read_some
from gateway.system.processes import Child
from gateway.system.reasons import Reason
from gateway.system.tmux_protocol import ControlCodec, Notice, Output, Reply, Word

REPLY_SECONDS = 30
RESUMED = Notice("%resumed")  # Our own: tmux speaks again after a request timed out.
_MAX_UNSENT_BYTES = 16 << 20


class TmuxGone(HostError):
    """The failure when the tmux server has exited."""

    def __init__(self, message: str = "the tmux server has gone") -> None:
        super().__init__(Reason.RUNTIME_UNAVAILABLE, message)


class TmuxRefused(HostError):
    """The failure when tmux answers a command with an error."""

    def __init__(self, message: str) -> None:
        super().__init__(Reason.ACTION_FAILED, f"tmux: {message}")


class TmuxSilent(HostError):
    """The failure when tmux does not answer in time."""

    def __init__(self, message: str = f"tmux did not answer within {REPLY_SECONDS} s") -> None:
        super().__init__(Reason.RUNTIME_TIMEOUT, message)


@dataclass
class _Pending:
    done: trio.Event = field(default_factory=trio.Event)
    reply: Reply | None = None


class ControlClient:
    """A tmux client in control mode, which sends commands and receives replies and notices."""

    def __init__(self, child: Child) -> None:
        self._child = child
        self._codec = ControlCodec(secrets.token_hex(12))
        self._pending: deque[_Pending] = deque()
        self._unsent = bytearray()
        self._has_unsent = trio.Event()
        self.attached = trio.Event()  # Set on failure too.
        self.gone = self.has_attached = False
        self.has_answered = False  # Even if only to refuse.
        self._is_overdue = False

    async def pump(self, on_event: Callable[[Output | Notice], None]) -> None:
        """Read and write until tmux goes. It never waits for anyone: tmux buffers without bound."""
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._write_the_rest)
                await self._read_all(on_event)
                nursery.cancel_scope.cancel()
        finally:
            self.gone = True
            self.attached.set()
            for pending in self._pending:
                pending.done.set()

    async def _read_all(self, on_event: Callable[[Output | Notice], None]) -> None:
        while data := await self._receive():
            if self._is_overdue:
                self._is_overdue = False
                on_event(RESUMED)
            for event in self._codec.feed(data):
                self.has_answered |= event == Notice("%begin")
                if isinstance(event, Reply):
                    pending = self._pending.popleft()
                    pending.reply = event
                    pending.done.set()
                elif event == Notice("%exit"):
                    return
                elif event == Notice("%session-changed"):
                    self.has_attached = True
                    self.attached.set()
                elif self.has_attached:  # Otherwise it is the text of a refusal.
                    on_event(event)

    async def _receive(self) -> bytes:
        """Waiting first takes one turn of the event loop, where `receive_some` takes two."""
        await trio.lowlevel.wait_readable(self._child.stdout)
        return read_some(self._child.stdout.fileno())

    async def run(self, *commands: Sequence[Word]) -> list[list[bytes]]:
        """The lines that each command printed. They stop at the first that fails.

        The commands take their place in tmux's queue before this waits for anything. So what the
        caller has just checked still holds, and being cancelled does not take them back.
        """
        pending, request = _Pending(), self._codec.encode(commands)
        if self.gone:
            raise TmuxGone
        if len(self._unsent) < _MAX_UNSENT_BYTES and not self._is_overdue:
            self._pending.append(pending)
            self._unsent += request
            self._write_some()
            with trio.move_on_after(REPLY_SECONDS):
                await pending.done.wait()
                if pending.reply is None:
                    raise TmuxGone
                if pending.reply.error is not None:
                    raise TmuxRefused(pending.reply.error)
                return pending.reply.blocks
            self._is_overdue = True  # Until it stirs, nobody else need wait so long.
        raise TmuxSilent

    async def wait_attached(self) -> None:
        """Until it has attached, or has failed to."""
        with trio.move_on_after(0 if self._is_overdue else REPLY_SECONDS):
            await self.attached.wait()
        if not self.attached.is_set():
            self._is_overdue = True
            raise TmuxSilent

    def _write_some(self) -> None:
        try:
            del self._unsent[: os.write(self._child.stdin.fileno(), self._unsent)]
        except BlockingIOError:
            pass
        except OSError:  # It has gone, which the reader will find.
            self._unsent.clear()
        if self._unsent:
            self._has_unsent.set()

    async def _write_the_rest(self) -> None:
        while True:
            await self._has_unsent.wait()
            while self._unsent:
                await trio.lowlevel.wait_writable(self._child.stdin)
                self._write_some()
            self._has_unsent = trio.Event()

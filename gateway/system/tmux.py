"""One control-mode client of a tmux server."""

import os
import secrets
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import trio

from gateway.system.errors import HostError
from gateway.system.heap import read_some
from gateway.system.processes import Child
from gateway.system.tmux_protocol import ControlCodec, Notice, Output, Reply, Word

REPLY_SECONDS = 30


class TmuxGone(HostError):
    def __init__(self, message: str = "the tmux server has gone") -> None:
        super().__init__("runtime_unavailable", message)


class TmuxRefused(HostError):
    def __init__(self, message: str) -> None:
        super().__init__("action_failed", f"tmux: {message}")


@dataclass
class _Pending:
    done: trio.Event = field(default_factory=trio.Event)
    reply: Reply | None = None


class ControlClient:
    def __init__(self, child: Child) -> None:
        self._child = child
        self._codec = ControlCodec(secrets.token_hex(12))
        self._pending: deque[_Pending] = deque()
        self._writing = trio.StrictFIFOLock()
        self.attached = trio.Event()  # Set on failure too.
        self.gone = False

    async def pump(self, on_event: Callable[[Output | Notice], None]) -> None:
        """Read until tmux goes. It never waits for anyone: tmux buffers without bound."""
        try:
            while data := await self._receive():
                for event in self._codec.feed(data):
                    if isinstance(event, Reply):
                        pending = self._pending.popleft()
                        pending.reply = event
                        pending.done.set()
                    elif event == Notice("%exit"):
                        return
                    elif event == Notice("%session-changed"):
                        self.attached.set()
                    else:
                        on_event(event)
        finally:
            self.gone = True
            self.attached.set()
            for pending in self._pending:
                pending.done.set()

    async def _receive(self) -> bytes:
        """Waiting first takes one turn of the event loop, where `receive_some` takes two."""
        await trio.lowlevel.wait_readable(self._child.stdout)
        return read_some(self._child.stdout.fileno())

    async def run(self, *commands: Sequence[Word]) -> list[list[bytes]]:
        """The lines that each command printed. They stop at the first that fails."""
        pending, request = _Pending(), self._codec.encode(commands)
        if self.gone:
            raise TmuxGone
        await trio.lowlevel.checkpoint_if_cancelled()
        with trio.move_on_after(REPLY_SECONDS):
            self._pending.append(pending)
            await self._send(request)
            await pending.done.wait()
            if pending.reply is None:
                raise TmuxGone
            if pending.reply.error is not None:
                raise TmuxRefused(pending.reply.error)
            return pending.reply.blocks
        raise HostError("runtime_timeout", f"tmux did not answer within {REPLY_SECONDS} s")

    async def _send(self, request: bytes) -> None:
        """Half a request would garble every later one, so a caller cannot cancel this."""
        try:
            if not self._writing.locked():  # The pipe usually has room, and then nothing waits.
                with suppress(BlockingIOError):
                    request = request[os.write(self._child.stdin.fileno(), request) :]
            if request:
                with trio.fail_after(REPLY_SECONDS, shield=True):
                    async with self._writing:  # It is taken before the first checkpoint.
                        await self._child.stdin.send_all(request)
        except (OSError, trio.BrokenResourceError, trio.ClosedResourceError, trio.TooSlowError):
            raise TmuxGone from None

"""A connection that reads and writes whole frames, under deadlines."""

import math
import time
from collections.abc import Callable

import trio

from gateway.core.errors import Invalid
from gateway.planes.framing import Codec
from gateway.system.reasons import Reason
from gateway.system.sockets import Connection

STALL_SECONDS = 30
# Requests that are already buffered need no I/O, so a flood would never yield to other clients.
# Yielding after each one instead would make 16 reads in flight 15% slower.
_YIELD_EVERY_SECONDS = 0.001
_BATCH_BYTES = 32 * 1024

# Under --strict, checks a frame about to be sent, given the method that it answers.
Inspector = Callable[[object, str | None], None]


class Channel:
    """One client's connection with its plane's codec, which reads and writes whole frames."""

    def __init__(
        self,
        connection: Connection,
        codec: Codec,
        encode: Callable[[object], bytes],
        inspector: Inspector | None,
        stall_seconds: float = STALL_SECONDS,
    ) -> None:
        self.connection, self.peer = connection, connection.peer
        self._codec, self._encode, self._inspector = codec, encode, inspector
        self._stall_seconds = stall_seconds
        self._yield_at = math.inf
        self._batch: list[bytes] = []

    async def receive(self, idle_seconds: float = math.inf) -> bytes | None:
        """The next frame, or None when the client has left or stayed silent too long."""
        if (frame := self._codec.next_frame()) is not None:
            if time.monotonic() > self._yield_at:
                if sum(map(len, self._batch)) > _BATCH_BYTES:
                    await self.flush()
                await trio.lowlevel.checkpoint()
                self._yield_at = time.monotonic() + _YIELD_EVERY_SECONDS
            return frame
        if self._batch:
            await self.flush()
        deadline = None  # Blank lines do not put it off.
        if idle_seconds < math.inf:
            deadline = trio.current_time() + idle_seconds
        while frame is None:
            if self._codec.in_frame:
                frame = await self._finish_frame()
                continue
            data = b""
            if deadline is None:
                data = await self.connection.receive()
            else:
                with trio.move_on_at(deadline):
                    data = await self.connection.receive()
            if not data:
                return None
            self._codec.feed(data)
            frame = self._codec.next_frame()
        self._yield_at = time.monotonic() + _YIELD_EVERY_SECONDS
        return frame

    async def _finish_frame(self) -> bytes | None:
        """None when what had begun was only a blank line."""
        with trio.move_on_after(self._stall_seconds):
            while True:
                data = await self.connection.receive()
                self._codec.feed(data)
                frame = self._codec.next_frame()
                if frame is not None or not self._codec.in_frame:
                    return frame
                if not data:
                    raise Invalid(Reason.FRAME_INCOMPLETE, "the input ended inside a frame")
        raise Invalid(Reason.FRAME_STALLED, f"a frame took over {self._stall_seconds} s to arrive")

    def encode(self, frame: object, method: str | None = None) -> bytes:
        if self._inspector:
            self._inspector(frame, method)
        return self._encode(frame)

    async def send(self, data: bytes) -> None:
        if self._batch:
            data, self._batch = b"".join([*self._batch, data]), []
        await self.connection.send(data, self._stall_seconds)

    def send_soon(self, data: bytes) -> None:
        """Send it together with the replies to the other requests that have arrived already.

        Waking the client for each instead makes 16 reads in flight up to a fifth slower.
        """
        self._batch.append(data)

    async def flush(self) -> None:
        if self._batch:
            await self.send(self._batch.pop())

"""One end of an HTTP/1 connection: h11 over a stream."""

import re
from typing import Any

import h11
import trio

MAX_HEAD_BYTES = 64 << 10
MAX_HEAD_LINES = 256
_READ_BYTES = 64 << 10
# h11 parses all of a head or a trailer in one go, and limits only the bytes of an unfinished one.
# So it is fed a few lines at a time, which are counted.
_SOME_LINES = re.compile(rb"(?:[^\n]*+\n){64}")
_HEADS = (h11.Request, h11.Response, h11.InformationalResponse)


def _too_long() -> h11.RemoteProtocolError:
    return h11.RemoteProtocolError("the headers are too long", error_status_hint=431)


class HttpEnd:
    """One end of an HTTP/1 connection, in which we play `role`.

    Bad input raises `h11.RemoteProtocolError`.
    """

    def __init__(self, stream: trio.abc.Stream, role: Any) -> None:
        self.stream = stream
        self.state = h11.Connection(role, max_incomplete_event_size=MAX_HEAD_BYTES)
        self._unfed = b""

    async def receive(self) -> object:
        """Read the next h11 event."""
        if (event := self.state.next_event()) is not h11.NEED_DATA or self._unfed:
            await trio.lowlevel.cancel_shielded_checkpoint()  # One read can hold many events.
        lines = 0
        while event is h11.NEED_DATA:
            if lines > MAX_HEAD_LINES:
                raise _too_long()
            data = self._unfed or bytes(await self.stream.receive_some(_READ_BYTES))
            some = _SOME_LINES.match(data)
            end = some.end() if some else len(data)
            self._unfed = data[end:]
            lines += data.count(b"\n", 0, end)
            self.state.receive_data(data[:end])
            event = self.state.next_event()
        if isinstance(event, _HEADS):
            size = sum(len(name) + len(value) for name, value in event.headers)
            if size + len(getattr(event, "target", b"")) > MAX_HEAD_BYTES:
                raise _too_long()
        return event

    async def hangs_up(self) -> bool:
        """Wait, between two messages, for the peer to hang up.

        Returns False if more input comes instead; that input is kept.
        """
        if not self.unparsed:
            try:
                self._unfed = bytes(await self.stream.receive_some(_READ_BYTES))
            except trio.BrokenResourceError:
                return True
        return not self.unparsed

    async def send(self, *events: h11.Event) -> None:
        if data := b"".join(self.state.send(event) or b"" for event in events):
            await self.stream.send_all(data)

    @property
    def unparsed(self) -> bytes:
        """The bytes that were received after the last event."""
        return self.state.trailing_data[0] + self._unfed

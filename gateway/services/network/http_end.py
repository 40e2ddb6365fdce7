"""One end of an HTTP/1 connection: h11 over a stream."""

from typing import Any

import h11
import trio

MAX_HEAD_BYTES = 64 << 10
_READ_BYTES = 64 << 10
_HEADS = (h11.Request, h11.Response, h11.InformationalResponse)


class HttpEnd:
    """`role` is ours. Bad input raises `h11.RemoteProtocolError`."""

    def __init__(self, stream: trio.abc.Stream, role: Any) -> None:
        self.stream = stream
        self.state = h11.Connection(role, max_incomplete_event_size=MAX_HEAD_BYTES)

    async def receive(self) -> object:
        """The next event."""
        if (event := self.state.next_event()) is not h11.NEED_DATA:
            await trio.lowlevel.cancel_shielded_checkpoint()  # One read can hold thousands.
        while event is h11.NEED_DATA:
            self.state.receive_data(bytes(await self.stream.receive_some(_READ_BYTES)))
            event = self.state.next_event()
        if isinstance(event, _HEADS):  # h11 limits only what is still incomplete.
            size = sum(len(name) + len(value) for name, value in event.headers)
            if size + len(getattr(event, "target", b"")) > MAX_HEAD_BYTES:
                raise h11.RemoteProtocolError("the headers are too long", error_status_hint=431)
        return event

    async def send(self, *events: h11.Event) -> None:
        if data := b"".join(self.state.send(event) or b"" for event in events):
            await self.stream.send_all(data)

    @property
    def unparsed(self) -> bytes:
        """What came after the last event."""
        return self.state.trailing_data[0]

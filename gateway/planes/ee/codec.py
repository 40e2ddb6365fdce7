"""ee's frames: a 4-byte big-endian length, then that many bytes of JSON."""

from gateway.core.lines import FrameBuffer, FrameTooLarge
from gateway.planes.framing import encode_json

MAX_FRAME_BYTES = 4 << 20
_HEADER = 4


class EeCodec(FrameBuffer):
    """A buffer that splits incoming bytes into ee's length-prefixed frames."""

    def __init__(self, limit: int = MAX_FRAME_BYTES) -> None:
        super().__init__(limit)

    def next_frame(self) -> bytes | None:
        buffer = self._buffer
        if len(buffer) < _HEADER:
            return None
        size = int.from_bytes(buffer[:_HEADER], "big")
        if size > self.limit:  # On the header alone, before the body costs memory.
            raise FrameTooLarge(self.limit)
        if len(buffer) < _HEADER + size:
            return None
        frame = bytes(buffer[_HEADER : _HEADER + size])
        del buffer[: _HEADER + size]
        return frame


def encode_frame(frame: object) -> bytes:
    body = encode_json(frame)
    if len(body) > MAX_FRAME_BYTES:
        raise FrameTooLarge(MAX_FRAME_BYTES)
    return len(body).to_bytes(_HEADER, "big") + body

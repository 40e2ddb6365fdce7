"""The buffers that split a stream into frames, for the planes and for the pipes of providers."""

from gateway.core.errors import Invalid
from gateway.system.reasons import Reason


class FrameTooLarge(Invalid):
    """A frame that is over the limit. The stream cannot be read past it."""

    def __init__(self, limit: int) -> None:
        super().__init__(
            Reason.FRAME_TOO_LARGE, f"the frame is larger than the limit of {limit} bytes"
        )


class FrameBuffer:
    """The base of the codecs: a buffer of input that has not been taken as a frame yet."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._buffer = bytearray()

    @property
    def in_frame(self) -> bool:
        return bool(self._buffer)

    def feed(self, data: bytes) -> None:
        self._buffer += data


class Lines(FrameBuffer):
    """A codec for lines of at most `limit` bytes, line feed included. Blank lines are skipped."""

    _searched = 0  # So that a long line is not searched again for every chunk.

    def next_frame(self) -> bytes | None:
        buffer = self._buffer
        while (end := buffer.find(b"\n", self._searched, self.limit)) >= 0:
            line = bytes(memoryview(buffer)[:end]).removesuffix(b"\r")
            del buffer[: end + 1]
            self._searched = 0
            if line:
                return line
        if len(buffer) >= self.limit:
            raise FrameTooLarge(self.limit)
        self._searched = len(buffer)
        return None

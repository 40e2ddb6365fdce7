"""What the codecs share. Nothing here does I/O: bytes go in, frames come out."""

from typing import Any, Protocol, TypeVar

import msgspec

from gateway.core.errors import Invalid

T = TypeVar("T")
encode_json = msgspec.json.Encoder().encode


class FrameTooLarge(Invalid):
    """The stream cannot be read past this."""

    def __init__(self, limit: int) -> None:
        super().__init__("frame_too_large", f"the frame is larger than the limit of {limit} bytes")


class Codec(Protocol):
    def feed(self, data: bytes) -> None:
        """Take more input. Empty `data` is the end of it."""

    def next_frame(self) -> bytes | None:
        """None means that more input is needed. Raises `FrameTooLarge`."""

    @property
    def in_frame(self) -> bool:
        """Whether a frame has begun and not ended."""


class Lines:
    """Lines of at most `limit` bytes, line feed included. Blank ones are skipped."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._buffer = bytearray()
        self._searched = 0  # So that a long line is not searched again for every chunk.

    @property
    def in_frame(self) -> bool:
        return bool(self._buffer)

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next_frame(self) -> bytes | None:
        buffer = self._buffer
        while (end := buffer.find(b"\n", self._searched, self.limit)) >= 0:
            line = bytes(buffer[:end]).removesuffix(b"\r")
            del buffer[: end + 1]
            self._searched = 0
            if line:
                return line
        if len(buffer) >= self.limit:
            raise FrameTooLarge(self.limit)
        self._searched = len(buffer)
        return None


def encode_line(frame: object) -> bytes:
    return encode_json(frame) + b"\n"


def decode_json(
    decoder: msgspec.json.Decoder[T], data: bytes | msgspec.Raw, reason: str = "invalid_request"
) -> T:
    try:
        return decoder.decode(data)
    except msgspec.DecodeError as error:
        raise Invalid(reason, str(error)[:512]) from None
    except UnicodeDecodeError:
        raise Invalid(reason, "the JSON is not UTF-8") from None
    except RecursionError:
        raise Invalid(reason, "the JSON is nested too deeply") from None


_fields = msgspec.json.Decoder(dict[str, msgspec.Raw])


def salvage(data: bytes, *keys: str) -> dict[str, Any]:
    """What can be read of a frame that failed to decode, so that the error can name it."""
    try:
        fields = decode_json(_fields, data)
        return {key: msgspec.json.decode(fields[key]) for key in keys if key in fields}
    except (Invalid, ValueError, RecursionError):
        return {}

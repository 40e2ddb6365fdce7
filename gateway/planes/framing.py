"""What the codecs share. Nothing here does I/O: bytes go in, frames come out."""

from typing import Any, Protocol

import msgspec

from gateway.core.decoding import decode_json
from gateway.core.errors import Invalid

encode_json = msgspec.json.Encoder().encode


class Codec(Protocol):
    """A protocol's way of splitting a stream of bytes into frames."""

    def feed(self, data: bytes) -> None:
        """Take more input. Empty `data` is the end of it."""

    def next_frame(self) -> bytes | None:
        """None means that more input is needed. Raises `FrameTooLarge`."""

    @property
    def in_frame(self) -> bool:
        """Whether a frame has begun and not ended."""


def encode_line(frame: object) -> bytes:
    return encode_json(frame) + b"\n"


_fields = msgspec.json.Decoder(dict[str, msgspec.Raw])


def salvage(data: bytes, *keys: str) -> dict[str, Any]:
    """What can be read of a frame that failed to decode, so that the error can name it."""
    try:
        fields = decode_json(_fields, data)
        return {key: msgspec.json.decode(fields[key]) for key in keys if key in fields}
    except (Invalid, ValueError, RecursionError):
        return {}

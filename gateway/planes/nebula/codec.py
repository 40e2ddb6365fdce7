"""Nebula's framing: JSON Lines, with one request on each connection."""

from typing import NamedTuple

import msgspec

from gateway.core.decoding import decode_json
from gateway.core.errors import Invalid
from gateway.core.lines import Lines
from gateway.planes.nebula import wire
from gateway.system.reasons import Reason

MAX_REQUEST_BYTES = 131072


class NebulaCodec(Lines):
    """A buffer that splits incoming bytes into lines. The end of input ends a line too."""

    def __init__(self, limit: int = MAX_REQUEST_BYTES) -> None:
        super().__init__(limit)

    def feed(self, data: bytes) -> None:
        super().feed(data or b"\n")


class Legacy(NamedTuple):
    """A request in the form that came before JSON: `VERB TOKEN`."""

    verb: str
    token: str


class Claim(msgspec.Struct):
    """The fields of a request that are read before its token has been checked."""

    token: object = None
    id: object = None
    method: object = None


_claims = msgspec.json.Decoder(Claim)
_requests = msgspec.json.Decoder(wire.Envelope)


def read_claim(line: bytes) -> Claim | Legacy:
    try:
        text = line.decode().strip()
    except UnicodeDecodeError:
        raise Invalid(Reason.NOT_UTF8, "the request is not UTF-8") from None
    if text.startswith("{"):
        return decode_json(_claims, line)
    verb, _, token = text.partition(" ")
    return Legacy(verb, token.strip())


def decode_request(line: bytes) -> wire.Envelope:
    request = decode_json(_requests, line)
    if (request.protocol, request.version) != (wire.PROTOCOL, wire.VERSION):
        raise Invalid(
            Reason.PROTOCOL_VERSION_MISMATCH,
            f"this is {wire.PROTOCOL} version {wire.VERSION}",
            {"supported_versions": [wire.VERSION]},
        )
    return request

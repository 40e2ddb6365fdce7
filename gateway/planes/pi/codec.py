"""Pi's NDJSON."""

import json

import msgspec

from gateway.core.decoding import decode_json
from gateway.core.errors import Invalid
from gateway.core.lines import Lines
from gateway.planes.pi import wire

MAX_BIND_BYTES = 8192  # Until a bind has set the limit.
_requests: msgspec.json.Decoder[wire.Request] = msgspec.json.Decoder(wire.Request)


class PiCodec(Lines):
    """The codec of Pi's frames, which are lines of JSON."""

    def __init__(self, limit: int = MAX_BIND_BYTES) -> None:
        super().__init__(limit)


def decode_request(line: bytes) -> wire.Request:
    try:
        return decode_json(_requests, line)
    except Invalid:
        if invoke := _with_lone_surrogate(line):
            return invoke
        raise


def _with_lone_surrogate(line: bytes) -> wire.Invoke | None:
    """Pi passes on a model's half of an emoji. msgspec cannot even skip one, but the call must
    get an error result rather than cost the session its tools."""
    if b"\\ud" not in line.lower():
        return None
    try:
        frame = json.loads(line.decode())
        payload = json.dumps(frame["payload"]).encode()
        invoke = _requests.decode(json.dumps(frame | {"payload": {}}))
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    if not isinstance(invoke, wire.Invoke):
        return None
    return msgspec.structs.replace(invoke, payload=msgspec.Raw(payload))


def has_lone_surrogate(payload: msgspec.Raw) -> bool:
    try:
        json.dumps(json.loads(bytes(payload)), ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        return isinstance(error, UnicodeEncodeError)
    return False

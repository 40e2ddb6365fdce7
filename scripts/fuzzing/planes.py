"""The codecs agree with a plain reference however the stream is split. The request decoders raise
only `Invalid`, with a message that can be sent, and accept only JSON."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import msgspec

from fuzzing.target import pieces, target
from gateway.core.decoding import decode_json
from gateway.core.errors import Invalid
from gateway.core.lines import FrameTooLarge
from gateway.planes.ee import wire as ee_wire
from gateway.planes.ee.codec import EeCodec
from gateway.planes.ee.methods import METHODS as EE_METHODS
from gateway.planes.framing import Codec, encode_json, salvage
from gateway.planes.nebula import codec as nebula_codec
from gateway.planes.nebula.plane import METHODS as NEBULA_METHODS
from gateway.planes.pi import codec as pi_codec
from gateway.planes.pi import wire as pi_wire

LIMIT = 64
Frames = list[bytes | None]  # None stands for a frame that is too large.
WORDS = (
    rb'\ud83d \ude00 \u0000 \" null true NaN 1e999 -1 18446744073709551616 [[[[ {"a": ""'.split()
)
WORDS += [b"\r\n", b"\n", b"\xff", "\u2028".encode(), b"\0\0\0\2"]
_ee_requests = msgspec.json.Decoder(ee_wire.Request)
_payloads = [
    msgspec.json.Decoder(kind)
    for kind in (pi_wire.StatRequest, *pi_wire.StatRequest.__subclasses__())
]


def _seeds(envelope: dict[str, object], *bodies: dict[str, object]) -> list[bytes]:
    return [encode_json(envelope | body) for body in bodies]


def _frames(codec: Codec, chunks: list[bytes]) -> Frames:
    frames: Frames = []
    try:
        for chunk in [*chunks, b""]:
            codec.feed(chunk)
            while (frame := codec.next_frame()) is not None:
                frames.append(frame)
    except FrameTooLarge:
        frames.append(None)
    return frames


def _lines(data: bytes) -> Frames:
    frames: Frames = []
    lines = data.split(b"\n")
    for number, line in enumerate(lines, 1):
        if len(line) >= LIMIT:
            return [*frames, None]
        if number < len(lines) and line not in (b"", b"\r"):
            frames.append(line.removesuffix(b"\r"))
    return frames


def _prefixed(data: bytes) -> Frames:
    frames: Frames = []
    while len(data) >= 4:
        size, data = int.from_bytes(data[:4]), data[4:]
        if size > LIMIT:
            return [*frames, None]
        if size <= len(data):
            frames.append(data[:size])
        data = data[size:]
    return frames


def _check_framing(codec: Callable[[int], Codec], data: bytes, expected: Frames) -> None:
    assert _frames(codec(LIMIT), pieces(data)) == expected
    assert _frames(codec(LIMIT), [data]) == expected


@contextmanager
def _may_refuse() -> Iterator[None]:
    try:
        yield
    except Invalid as error:
        encode_json([error.reason, str(error), error.details])


def _require_json(data: bytes | msgspec.Raw) -> None:
    def refuse(word: str) -> None:
        raise AssertionError(f"{word} was taken for JSON")

    try:
        json.loads(bytes(data).decode("latin-1"), parse_constant=refuse)
    except RecursionError:
        return


_INVOKE = {"kind": "invoke", "requestId": "r", "idempotencyKey": "k", "operation": "fs.edit"}


@target(
    _seeds(
        {"protocolVersion": "1.0", "adapterId": "a", "adapterVersion": "1.0.0"}
        | {"hostInstanceId": "h", "sessionId": "s", "generation": 1},
        _INVOKE | {"payload": {"path": "a", "edits": [{"oldText": "b", "newText": "c"}]}},
        _INVOKE | {"payload": {"path": "a", "content": "b"}},
        _INVOKE | {"payload": msgspec.Raw(rb'{"path":"\ud83d","offset":1}')},
        {"kind": "abort", "requestId": "r", "targetRequestId": "q"},
        {"kind": "revoke", "requestId": "r"},
    ),
    WORDS,
)
def pi(data: bytes) -> None:
    _check_framing(pi_codec.PiCodec, data, _lines(data))
    with _may_refuse():
        request = pi_codec.decode_request(data)
        _require_json(data)
        if isinstance(request, pi_wire.Invoke):
            encode_json([request.request_id, request.idempotency_key])
            halved = pi_codec.has_lone_surrogate(request.payload)
            for decoder in _payloads:
                with _may_refuse():
                    encode_json(decode_json(decoder, request.payload))
                    assert not halved


@target(
    [
        b"PING token\n",
        *_seeds(
            {"protocol": "nebula.runtime", "version": 1, "id": "i", "token": "t"},
            {"method": "pane.exec", "params": {"pane_id": 1, "argv": ["a"], "timeout_ms": 5}},
            {"method": "pane.send_key", "params": {"pane_id": 1, "key": "c", "modifiers": {}}},
            {"method": "agent.fork", "params": {"name": "a", "kind": "pi", "source_cwd": "/"}},
            {"method": "runtime.orchestrate", "params": {"steps": [{"id": "a", "op": "new_tab"}]}},
        ),
    ],
    [*WORDS, *(name.encode() for name in NEBULA_METHODS)],
)
def nebula(data: bytes) -> None:
    _check_framing(nebula_codec.NebulaCodec, data, _lines(data + b"\n"))
    with _may_refuse():
        claim = nebula_codec.read_claim(data)
        encode_json(claim)
        if isinstance(claim, nebula_codec.Claim):
            request = nebula_codec.decode_request(data)
            _require_json(data)
            # What is authorized and logged is what runs.
            assert claim == nebula_codec.Claim(request.token, request.id, request.method)
            if method := NEBULA_METHODS.get(request.method):
                encode_json(method.decode(request.params))


@target(
    [
        b"\0\0\0\2{}\0\0\0\0\0\0\0\x40",
        *_seeds(
            {"schema": "ee.daemon.request.v1", "request_id": "r", "agent_id": "a"},
            {"method": "ee.daemon.write", "params": {"content": "a", "anchors": [{"path": "b"}]}},
            {"method": "ee.daemon.context", "params": {"task": "a", "maxTokens": 5}},
            {"method": "ee.daemon.echo", "workspace_id": "/w", "params": {"a": [1.5, None]}},
        ),
    ],
    [*WORDS, *(name.encode() for name in EE_METHODS)],
)
def ee(data: bytes) -> None:
    _check_framing(EeCodec, data, _prefixed(data))
    encode_json(salvage(data, "request_id", "agent_id", "workspace_id"))
    with _may_refuse():
        request = decode_json(_ee_requests, data)
        _require_json(data)
        if method := EE_METHODS.get(request.method):
            encode_json(method.decode(request.params))

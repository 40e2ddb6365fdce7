"""The request decoders accept and reject what the published schema does."""

import json
import re

import pytest

from gateway.core.errors import Invalid
from gateway.planes.pi import wire
from gateway.planes.pi.codec import decode_request
from gateway.planes.pi.operations import OPERATIONS
from gateway.services.files.paths import parse_path
from tests.support import contracts
from tests.support.mutations import ODD_VALUES, mutations

pytestmark = contracts.needs_contracts

IDENTITY = {
    "protocolVersion": "1.0",
    "adapterId": "gatewayd",
    "adapterVersion": "0.1.0-a",
    "hostInstanceId": "host",
    "sessionId": "a",
    "generation": 1,
}
LIMITS = {
    "maxRequestBytes": 4096,
    "maxResponseBytes": 4096,
    "maxConcurrentRequests": 4,
    "maxQueuedRequests": 16,
    "requestTimeoutMs": 1000,
    "maxIdempotencyKeys": 8,
    "idempotencyTtlMs": 5000,
}
FRAMES = {
    "bind": {"capabilityHandle": "h" * 40, "operations": ["fs.read"], "limits": LIMITS},
    "invoke": {
        "requestId": "r",
        "idempotencyKey": "k",
        "operation": "fs.stat",
        "payload": {"path": "a"},
    },
    "abort": {"requestId": "r", "targetRequestId": "t"},
    "revoke": {},
}
GUARD = {"expectedDigest": "0" * 64}
PAYLOADS = {
    "list": {"maxEntries": 5},
    "stat": {},
    "read": {"offset": 0, "maxBytes": 5},
    "search": {"query": "q", "maxResults": 5},
    "write": {"content": "c", "create": True, "overwrite": False} | GUARD,
    "edit": {"edits": [{"oldText": "o", "newText": "n"}]} | GUARD,
}
UNNORMALIZED = ("./a", "a//b", "a/./b", "a/.", "a//")
PATHS = (*UNNORMALIZED, ".", "./", "a/", "/a", "..", "a/../b", "..a", "a\\b", "a\x7f")
LONG_IN_BYTES, HALF_A_CHARACTER = "界" * 2000, "\ud83d"

# What the schema admits and gatewayd refuses. It never accepts what the schema refuses.
DEPARTURES = {
    "JavaScript never writes an integer with a fraction": lambda m: type(m.value) is float,
    "only Python's `$`, not JSON Schema's, matches before a line feed": lambda m: m.value == "a\n",
    "Pi demands normalized paths": lambda m: m.where == ("path",) and m.value in UNNORMALIZED,
    "Pi counts a path in bytes": lambda m: m.where == ("path",) and m.value == LONG_IN_BYTES,
    "half a character has no UTF-8": lambda m: m.value == HALF_A_CHARACTER,
}


def bounds_of(*definitions):
    text = json.dumps([contracts.schema(contracts.PI)["$defs"][name] for name in definitions])
    return {int(number) for number in re.findall(r'"m(?:in|ax)\w+": (\d+)', text)}


def decode_payload(operation, data):
    parse_path(OPERATIONS[operation].decode(data).path)


def decode_frame(data):
    frame = decode_request(data)
    if isinstance(frame, wire.Invoke):
        decode_payload(frame.operation, frame.payload)


def compare(definition, decode, cases):
    validator, verdicts = contracts.validator(contracts.PI, definition), set()
    for case in cases:
        try:
            decode(json.dumps(case.frame).encode())
            accepted = True
        except Invalid:
            accepted = False
        verdicts.add(accepted)
        if accepted != validator.is_valid(case.frame):
            assert not accepted, case
            assert any(applies(case) for applies in DEPARTURES.values()), case
    assert verdicts == {True, False}


@pytest.mark.parametrize("kind", FRAMES)
def test_frames(kind):
    frame = IDENTITY | {"kind": kind} | FRAMES[kind]
    bounds = {"bind": (32, 512), "abort": (512,), "revoke": (0, 64, 128, 256)}.get(kind, ())
    cases = mutations(frame, bounds=bounds)
    compare("invokeStat" if kind == "invoke" else kind, decode_frame, cases)


def test_limits():
    bind = IDENTITY | {"kind": "bind"} | FRAMES["bind"]
    compare(
        "limits",
        lambda data: decode_frame(json.dumps(bind | {"limits": json.loads(data)}).encode()),
        mutations(LIMITS, bounds=bounds_of("limits")),
    )


@pytest.mark.parametrize("name", PAYLOADS)
def test_payloads(name):
    values = (*ODD_VALUES, *PATHS, LONG_IN_BYTES, HALF_A_CHARACTER, "A" * 64)
    bounds = bounds_of(f"{name}Request", "relativePath") | {64}
    cases = mutations({"path": "a"} | PAYLOADS[name], values, bounds=bounds)
    compare(f"{name}Request", lambda data: decode_payload(f"fs.{name}", data), cases)

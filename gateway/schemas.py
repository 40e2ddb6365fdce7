"""JSON Schemas of the frames, the config and the log, made from the msgspec types."""

import sys
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec.json import Decoder

from gateway.core.audit import RequestEvent
from gateway.core.config import Config
from gateway.core.decoding import decode_json
from gateway.core.errors import InternalError, Invalid
from gateway.core.methods import Method
from gateway.planes.admin import plane as admin
from gateway.planes.admin import wire as admin_wire
from gateway.planes.channel import Inspector
from gateway.planes.ee import methods as ee
from gateway.planes.ee import wire as ee_wire
from gateway.planes.ee.codec import MAX_FRAME_BYTES
from gateway.planes.nebula import codec as nebula_codec
from gateway.planes.nebula import plane as nebula
from gateway.planes.nebula import wire as nebula_wire
from gateway.planes.pi import codec as pi_codec
from gateway.planes.pi import operations as pi
from gateway.planes.pi import wire as pi_wire
from gateway.system.reasons import Reason

Schema = dict[str, Any]
Methods = Mapping[str, Method[Any]]
_DIALECT = "https://json-schema.org/draft/2020-12/schema"


def _build(*types: Any) -> tuple[list[Schema], Schema]:
    references, definitions = msgspec.json.schema_components(types)
    return list(references), {"$schema": _DIALECT, "$defs": definitions}


def _plain(kind: Any) -> Schema:
    (reference,), schema = _build(kind)
    return {**reference, **schema}


def _has(key: str, value: object) -> Schema:
    return {"properties": {key: {"const": value}}, "required": [key]}


def _outcome(succeeded: Schema, body: str) -> Schema:
    """The rule that a reply holds its `body` or an error, never both."""
    return {
        "if": succeeded,
        "then": {"required": [body], "not": {"required": ["error"]}},
        "else": {"required": ["error"], "not": {"required": [body]}},
    }


def _by_method(envelope: Any, selector: str, body: str, bodies: Mapping[str, Any]) -> Schema:
    """The envelope, whose `selector` decides the type of its `body`."""
    (reference, *references), schema = _build(envelope, *bodies.values())
    cases = []
    for name, kind in zip(bodies, references, strict=True):
        then: Schema = {"properties": {body: kind}}
        definition = schema["$defs"].get(kind.get("$ref", "").rpartition("/")[2], {})
        if body == "params" and definition.get("required"):  # Left out, they count as `{}`.
            then["required"] = [body]
        cases.append({"if": _has(selector, name), "then": then})
    known = {"properties": {selector: {"enum": list(bodies)}}}
    return {"allOf": [reference, known, *cases], **schema}


def _request(envelope: Any, methods: Methods) -> Schema:
    return _by_method(envelope, "method", "params", {n: m.params for n, m in methods.items()})


def _response(envelope: Any, methods: Methods) -> Schema:
    """The schema of a response. It names no method, so the results are listed under `x-results`."""
    (reference, *references), schema = _build(envelope, *(m.result for m in methods.values()))
    has_flag = "ok" in envelope.__struct_fields__
    outcome = _outcome(_has("ok", True) if has_flag else {"not": {"required": ["error"]}}, "result")
    results = dict(zip(methods, references, strict=True))
    return {**reference, **outcome, "x-results": results, **schema}


def _pi(frames: Any, body: str, kind: str) -> Schema:
    bodies = {name: getattr(method, kind) for name, method in pi.OPERATIONS.items()}
    return _by_method(frames, "operation", body, bodies)


def _pi_response() -> Schema:
    outcome = {"if": _has("kind", "result"), "then": _outcome(_has("ok", True), "data")}
    return outcome | _pi(pi_wire.Reply, "data", "result")


def _nebula_request() -> Schema:
    """The schema of a Nebula request, with the protocol and version fixed.

    The envelope's type takes any version, so that the daemon can answer a mismatch.
    """
    spoken = {
        "protocol": {"const": nebula_wire.PROTOCOL},
        "version": {"const": nebula_wire.VERSION},
    }
    return {"properties": spoken} | _request(nebula_wire.Envelope, nebula.METHODS)


SCHEMAS: dict[str, Callable[[], Schema]] = {
    "pi-descriptor": lambda: _plain(pi_wire.Descriptor),
    "pi-request": lambda: _pi(pi_wire.Request, "payload", "params"),
    "pi-response": _pi_response,
    "nebula-request": _nebula_request,
    "nebula-response": lambda: _response(nebula_wire.Response, nebula.METHODS),
    "nebula-event": lambda: _plain(nebula_wire.Event),
    "ee-request": lambda: _request(ee_wire.Request, ee.METHODS),
    "ee-response": lambda: _response(ee_wire.Response, ee.METHODS),
    "admin-request": lambda: _request(admin_wire.Request, admin.METHODS),
    "admin-response": lambda: _response(admin_wire.Response, admin.METHODS),
    "config": lambda: _plain(Config),
    "log-request": lambda: _plain(RequestEvent),
}


def render(name: str) -> bytes:
    """The content of `schemas/NAME.schema.json`."""
    schema = {"title": f"gatewayd {name}", **SCHEMAS[name]()}
    return msgspec.json.format(msgspec.json.encode(schema), indent=1) + b"\n"


@cache
def validator(name: str, method: str | None = None) -> Any:
    """The validator of a schema. Given the `method` of a response, it checks the result too."""
    from jsonschema import Draft202012Validator  # Slow to load, and not on the default path.

    schema = SCHEMAS[name]()
    if result := schema.get("x-results", {}).get(method):
        schema["properties"] = {"result": result}
    return Draft202012Validator(schema)


def decode_as_daemon(name: str, frame: bytes) -> None:
    """Raise `Invalid` if the daemon's decoders refuse a request.

    They know rules that no schema states, such as sizes and fields that exclude each other.
    """
    match name:
        case "pi-request":
            request = pi_codec.decode_request(frame)
            is_bind = isinstance(request, pi_wire.Bind)
            limit = pi_codec.MAX_BIND_BYTES if is_bind else pi_wire.MAX_BYTES
            if isinstance(request, pi_wire.Invoke):
                pi.OPERATIONS.find(request.operation).decode(request.payload)
        case "nebula-request":
            limit = nebula_codec.MAX_REQUEST_BYTES
            envelope = nebula_codec.decode_request(frame)
            nebula.METHODS.find(envelope.method).decode(envelope.params)
        case "ee-request":
            limit = MAX_FRAME_BYTES
            call = decode_json(Decoder(ee_wire.Request), frame)
            ee.METHODS.find(call.method).decode(call.params)
        case "admin-request":
            limit = admin_wire.MAX_LINE_BYTES
            admin_request = decode_json(Decoder(admin_wire.Request), frame)
            admin.METHODS.find(admin_request.method).decode(admin_request.params)
        case _:
            return
    if len(frame) > limit:
        raise Invalid(Reason.FRAME_TOO_LARGE, f"it is {len(frame)} bytes, and the limit is {limit}")


def inspector(plane: str) -> Inspector:
    """The check of `--strict`, which stops any frame that breaks its schema from being sent."""

    def inspect(frame: object, method: str | None) -> None:
        document = msgspec.json.decode(msgspec.json.encode(frame))
        kind = "event" if isinstance(frame, nebula_wire.Event) else "response"
        for error in validator(f"{plane}-{kind}", method).iter_errors(document):
            raise InternalError(
                Reason.STRICT_VIOLATION, f"a reply breaks `{error.validator}` at {error.json_path}"
            )

    return inspect


if __name__ == "__main__":
    for schema_name in SCHEMAS:
        Path(sys.argv[1], f"{schema_name}.schema.json").write_bytes(render(schema_name))

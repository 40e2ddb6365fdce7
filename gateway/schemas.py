"""JSON Schemas of the frames, the config and the log, made from the msgspec types."""

import sys
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from gateway.core.audit import RequestEvent
from gateway.core.config import Config
from gateway.core.errors import InternalError
from gateway.planes.admin import plane as admin
from gateway.planes.admin import wire as admin_wire
from gateway.planes.channel import Inspector
from gateway.planes.ee import methods as ee
from gateway.planes.ee import wire as ee_wire
from gateway.planes.methods import Method
from gateway.planes.nebula import plane as nebula
from gateway.planes.nebula import wire as nebula_wire
from gateway.planes.pi import operations as pi
from gateway.planes.pi import wire as pi_wire

Schema = dict[str, Any]
Methods = Mapping[str, Method[Any]]
_DIALECT = "https://json-schema.org/draft/2020-12/schema"


def _build(*types: Any) -> tuple[list[Schema], Schema]:
    references, definitions = msgspec.json.schema_components(types)
    return list(references), {"$schema": _DIALECT, "$defs": definitions}


def _plain(kind: Any) -> Schema:
    (reference,), schema = _build(kind)
    return {**reference, **schema}


def _by_method(envelope: Any, selector: str, body: str, bodies: Mapping[str, Any]) -> Schema:
    """The envelope, whose `selector` decides the type of its `body`."""
    (reference, *references), schema = _build(envelope, *bodies.values())
    cases = [
        {
            "if": {"properties": {selector: {"const": name}}, "required": [selector]},
            "then": {"properties": {body: kind}},
        }
        for name, kind in zip(bodies, references, strict=True)
    ]
    known = {"properties": {selector: {"enum": list(bodies)}}}
    return {"allOf": [reference, known, *cases], **schema}


def _request(envelope: Any, methods: Methods) -> Schema:
    return _by_method(envelope, "method", "params", {n: m.params for n, m in methods.items()})


def _response(envelope: Any, methods: Methods) -> Schema:
    """A response does not name its method, so the results are listed under `x-results`."""
    (reference, *references), schema = _build(envelope, *(m.result for m in methods.values()))
    return {**reference, "x-results": dict(zip(methods, references, strict=True)), **schema}


def _pi(frames: Any, body: str, kind: str) -> Schema:
    bodies = {name: getattr(method, kind) for name, method in pi.OPERATIONS.items()}
    return _by_method(frames, "operation", body, bodies)


SCHEMAS: dict[str, Callable[[], Schema]] = {
    "pi-descriptor": lambda: _plain(pi_wire.Descriptor),
    "pi-request": lambda: _pi(pi_wire.Request, "payload", "params"),
    "pi-response": lambda: _pi(pi_wire.Reply, "data", "result"),
    "nebula-request": lambda: _request(nebula_wire.Envelope, nebula.METHODS),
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
def _validator(name: str, method: str | None) -> Any:
    from jsonschema import Draft202012Validator  # Slow to load, and not on the default path.

    schema = SCHEMAS[name]()
    if result := schema.get("x-results", {}).get(method):
        schema["properties"] = {"result": result}
    return Draft202012Validator(schema)


def inspector(plane: str) -> Inspector:
    """For `--strict`: a frame that breaks its schema is never sent."""

    def inspect(frame: object, method: str | None) -> None:
        document = msgspec.json.decode(msgspec.json.encode(frame))
        kind = "event" if isinstance(frame, nebula_wire.Event) else "response"
        for error in _validator(f"{plane}-{kind}", method).iter_errors(document):
            raise InternalError(
                "strict_violation", f"a reply breaks `{error.validator}` at {error.json_path}"
            )

    return inspect


if __name__ == "__main__":
    for schema_name in SCHEMAS:
        Path(sys.argv[1], f"{schema_name}.schema.json").write_bytes(render(schema_name))

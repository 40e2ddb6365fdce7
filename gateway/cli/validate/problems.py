"""The checks behind `gatewayd validate`.

Frames and configs are checked against their schemas, and then by the daemon's own decoders. This
module also finds the JSON values in a text, with the lines on which they stand, and puts
jsonschema's errors into plain words.
"""

import difflib
import json
import re
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from jsonschema import ValidationError

from gateway import schemas
from gateway.core.config_file import load_config
from gateway.core.errors import Invalid
from gateway.core.text import encodable
from gateway.system.reasons import Reason

MAX_PROBLEMS = 100  # Reading stops at the frame that reaches this.
_LIKE_A_SECRET = re.compile(r"[\w-]{32,}")  # It may be a key, or in a decoder's message.
_SPACE = re.compile(r"[ \t\r\n]*")
_SEPARATOR = re.compile(r"[ \t\r\n]*[:,]?[ \t\r\n]*")
_parser = json.JSONDecoder()  # Unlike msgspec, it tells where a value ends.

Steps = Sequence[str | int]  # The keys and indexes that lead to a value in a document.
_TYPES = {"integer": "a whole number", "boolean": "true or false", "null": "null"}
_TYPES |= {"string": "a string", "number": "a number", "array": "a list", "object": "an object"}
_FOUND = {bool: "a boolean", int: "a number", float: "a decimal", type(None): "null"}
_FOUND |= {str: "a string", list: "a list", dict: "an object"}
_BOUNDS = {
    "minimum": "must be at least {}",
    "maximum": "must be at most {}",
    "exclusiveMinimum": "must be more than {}",
    "exclusiveMaximum": "must be less than {}",
    "minLength": "is too short: its length must be at least {}",
    "maxLength": "is too long: its length must be at most {}",
    "minItems": "has too few items: it needs at least {}",
    "maxItems": "has too many items: it takes at most {}",
    "pattern": "must match the pattern {}",
}


class NotJson(NamedTuple):
    """A piece of the input that is not JSON: where it breaks, and why."""

    line: int
    why: str


def split_json_values(text: str) -> Iterator[tuple[int, str, object]]:
    """Each JSON value in the text, as its first line number, its source and its decoded form.

    A `NotJson` stands in for a value that cannot be decoded.
    """
    line, counted_to, end = 1, 0, 0
    while (start := _skip(_SPACE, text, end)) < len(text):
        line += text.count("\n", counted_to, start)
        counted_to = start
        try:
            frame, end = _parser.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            end = text.find("\n{", start) + 1 or len(text)  # Where the next frame seems to begin.
            if not isinstance(error, json.JSONDecodeError):
                at, why = line, "it is nested too deeply, or a number is too long"
            elif error.pos >= end:
                at, why = line, "it is cut short"
            else:
                at, why = error.lineno, f"{error.msg.removesuffix(' at')} at column {error.colno}"
            frame = NotJson(at, why)
        yield line, text[start:end], frame


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def line_offset_of(source: str, steps: Steps) -> int:
    """How many lines into `source` the value at `steps` begins; if it is missing, its parent."""
    position = 0
    for step in steps if "\n" in source else ():
        is_object, index = source[position] == "{", 0
        at = _skip(_SPACE, source, position + 1)
        while source[at] not in "]}":
            key: object = index
            if is_object:
                key, at = _parser.raw_decode(source, at)
                at = _skip(_SEPARATOR, source, at)
            if key == step:
                position = at
                break
            at = _skip(_SEPARATOR, source, _parser.raw_decode(source, at)[1])
            index += 1
    return source.count("\n", 0, position)


class Problem(msgspec.Struct):
    """One thing that is wrong with the input. Whatever looks like a secret is hidden."""

    line: int | None
    schema: str | None
    path: str
    message: str

    def __post_init__(self) -> None:
        self.path = _LIKE_A_SECRET.sub("<hidden>", encodable(self.path))
        self.message = _LIKE_A_SECRET.sub("<hidden>", encodable(self.message))


class Verdict(msgspec.Struct):
    """The result of validating one input."""

    ok: bool = True
    checked: dict[str, int] = {}  # How many frames, by schema.
    skipped: int = 0  # Log events that are not requests, which have no schema.
    problems: list[Problem] = []
    stopped_early: bool = False


def check_config(path: Path, text: str) -> Verdict:
    problems = []
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        problems.append(Problem(None, "config", "$", f"is not TOML: {error}"))
    else:
        for steps, message in explain_schema_errors(
            schemas.validator("config").iter_errors(document), MAX_PROBLEMS
        ):
            problems.append(Problem(None, "config", _json_path(steps), message))
    if not problems:
        try:
            load_config(path, required=True)
        except Invalid as error:
            problems.append(_refusal(None, "config", str(error).removeprefix(f"{path}: ")))
    return Verdict(checked={"config": 1}, problems=problems)


def check_frames(text: str, chosen: str | None) -> Verdict:
    verdict = Verdict()
    methods: dict[tuple[str, str], str] = {}  # Of the requests so far, by plane and id.
    for line, source, frame in split_json_values(text):
        if len(verdict.problems) >= MAX_PROBLEMS:
            verdict.stopped_early = True
            break
        fields = frame if isinstance(frame, dict) else {}
        if isinstance(frame, NotJson):
            verdict.problems.append(Problem(frame.line, None, "$", f"is not JSON: {frame.why}"))
        elif not chosen and "timestamp" in fields and fields.get("event", "request") != "request":
            verdict.skipped += 1
        elif name := chosen or _schema_of(fields):
            plane, _, kind = name.partition("-")
            key = plane, str(fields.get("id", fields.get("request_id")))
            if kind == "request" and isinstance(fields.get("method"), str):
                methods[key] = fields["method"]
            method = methods.pop(key, None) if kind == "response" else None
            verdict.checked[name] = verdict.checked.get(name, 0) + 1
            verdict.problems += _check_frame(name, method, line, source, frame)
        else:
            message = "is not like any known frame; name its schema with `--schema`"
            verdict.problems.append(Problem(line, None, "$", message))
    if not (verdict.checked or verdict.skipped or verdict.problems):
        verdict.problems.append(Problem(1, None, "$", "is missing: the input is empty"))
    return verdict


def _schema_of(frame: dict[str, Any]) -> str | None:
    """Guess a frame's schema from its fields.

    Several fields tell of each schema, so that one wrong or missing field does not hide the frame.
    """

    def has(*keys: str) -> bool:
        return any(key in frame for key in keys)

    kind = "response" if has("result", "error", "ok") and not has("method") else "request"
    if has("timestamp", "plane"):
        return "log-request"
    if has("binding", "endpoint"):
        return "pi-descriptor"
    if has("protocolVersion", "adapterId", "kind"):
        replies = "bound", "result", "aborted", "revoked"
        return "pi-response" if frame.get("kind") in replies or has("ok") else "pi-request"
    if has("jsonrpc"):
        return f"admin-{kind}"
    if has("schema", "request_id", "agent_id"):
        return f"ee-{kind}"
    if has("protocol", "token"):
        return "nebula-event" if has("event", "revision") else f"nebula-{kind}"
    return None


def _check_frame(
    name: str, method: str | None, line: int, source: str, frame: object
) -> list[Problem]:
    try:
        found = explain_schema_errors(
            schemas.validator(name, method).iter_errors(frame), MAX_PROBLEMS
        )
    except RecursionError:
        found = [((), "is nested too deeply")]
    if found:
        return [
            Problem(line + line_offset_of(source, steps), name, _json_path(steps), message)
            for steps, message in found
        ]
    try:
        schemas.decode_as_daemon(name, re.sub(r"\n\s*", "", source).encode())
    except Invalid as error:
        return [_refusal(line, name, str(error), _body_of(name, error))]
    return []


def _body_of(name: str, error: Invalid) -> str:
    """The path of the parameters, if the error is in them.

    They are decoded apart from their envelope, so the decoder's path starts at them.
    """
    if error.reason != Reason.INVALID_PARAMS:
        return ""
    return ".payload" if name == "pi-request" else ".params"


def _refusal(line: int | None, name: str, said: str, under: str = "") -> Problem:
    why, _, at = said.partition(" - at `$")
    message = f"fits the schema, but the daemon would refuse it: {why}"
    return Problem(line, name, f"${under}{at.rstrip('`')}", message)


def _json_path(steps: Steps) -> str:
    return "$" + "".join(f"[{s}]" if isinstance(s, int) else f".{s[:64]}" for s in steps)


def explain_schema_errors(errors: Iterable[ValidationError], limit: int) -> list[tuple[Steps, str]]:
    """jsonschema's errors in plain words. Only the first error at each place is kept."""
    found: dict[Steps, str] = {}
    for steps, message in islice((f for e in errors for f in _explain_error(e)), limit):
        found.setdefault(tuple(steps), message)
    return list(found.items())


def _explain_error(error: Any) -> Iterator[tuple[Steps, str]]:
    steps = tuple(error.absolute_path)
    rule = error.validator_value
    value = error.instance
    match error.validator:
        case "anyOf":
            yield from _explain_union(error)
        case "required":
            yield from (((*steps, key), "is missing") for key in rule if key not in value)
        case "additionalProperties":
            known = list(error.schema.get("properties", ()))
            for key in (key for key in value if key not in known):
                advice = (
                    _did_you_mean(key, known) or f"; the fields are: {', '.join(known) or 'none'}"
                )
                yield (*steps, key), f"is not a known field{advice}"
        case "not" if isinstance(value, dict):
            yield (*steps, *rule["required"]), "contradicts the outcome of this reply"
        case "type" | "not":
            yield steps, _wrong_type([rule if error.validator == "type" else "object"], value)
        case "enum" | "const":
            yield steps, _not_among(rule if error.validator == "enum" else [rule], value)
        case keyword:
            message = _BOUNDS.get(keyword, f"breaks the rule `{keyword}`")
            subject = "has a key that " if "propertyNames" in error.schema_path else ""
            yield steps, subject + message.format(str(rule).removesuffix(r"(?!\n)"))


def _explain_union(error: Any) -> Iterator[tuple[Steps, str]]:
    """Explain only the alternative that was meant, which its tag or else its type tells."""
    steps = tuple(error.absolute_path)
    value = error.instance
    mistyped = [e for e in error.context if e.validator == "type" and not e.relative_path]
    meant = set(range(len(error.validator_value))) - {e.schema_path[0] for e in mistyped}
    if not meant:
        yield steps, _wrong_type([e.validator_value for e in mistyped], value)
        return
    if union := error.schema.get("discriminator"):
        key = union["propertyName"]
        tags = list(union["mapping"])
        if value.get(key) not in tags:
            yield (*steps, key), _not_among(tags, value.get(key))
            return
        meant = {error.validator_value.index({"$ref": union["mapping"][value[key]]})}
    for inner in error.context:
        if inner.schema_path[0] == min(meant):
            yield from _explain_error(inner)


def _wrong_type(wanted: list[str], value: object) -> str:
    names = " or ".join(_TYPES[name] for name in dict.fromkeys(wanted))
    return f"must be {names}, not {_FOUND.get(type(value), 'a date')}"


def _not_among(allowed: list[object], value: object) -> str:
    names = [json.dumps(choice) for choice in allowed]
    if len(names) == 1:
        return f"must be {names[0]}"
    if advice := _did_you_mean(value, [choice for choice in allowed if isinstance(choice, str)]):
        return f"is not a known value{advice}"
    return f"must be one of {', '.join(names)}"


def _did_you_mean(word: object, known: list[str]) -> str:
    close = difflib.get_close_matches(word[:64], known, 1, 0.75) if isinstance(word, str) else []
    return f"; did you mean `{close[0]}`?" if close else ""

"""Holding frames and configs to their schemas, and to the daemon's own decoders."""

import re
import tomllib
from pathlib import Path
from typing import Any

import msgspec

from gateway import schemas
from gateway.cli.validate.explaining import Steps, explain_all
from gateway.cli.validate.locating import NotJson, lines_before, split_values
from gateway.core.config_file import load_config
from gateway.core.errors import Invalid
from gateway.core.text import encodable

MAX_PROBLEMS = 100  # Reading stops at the frame that reaches this.
_LIKE_A_SECRET = re.compile(r"[\w-]{32,}")  # For one that is a key, or in a decoder's message.


class Problem(msgspec.Struct):
    line: int | None
    schema: str | None
    path: str
    message: str

    def __post_init__(self) -> None:
        self.path = _LIKE_A_SECRET.sub("<hidden>", encodable(self.path))
        self.message = _LIKE_A_SECRET.sub("<hidden>", encodable(self.message))


class Verdict(msgspec.Struct):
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
        for steps, message in explain_all(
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
    for line, source, frame in split_values(text):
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
    """By several fields each, so that the one that is wrong or missing does not hide the frame."""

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
        found = explain_all(schemas.validator(name, method).iter_errors(frame), MAX_PROBLEMS)
    except RecursionError:
        found = [((), "is nested too deeply")]
    if found:
        return [
            Problem(line + lines_before(source, steps), name, _json_path(steps), message)
            for steps, message in found
        ]
    try:
        schemas.decode_as_daemon(name, re.sub(r"\n\s*", "", source).encode())
    except Invalid as error:
        return [_refusal(line, name, str(error), _body_of(name, error))]
    return []


def _body_of(name: str, error: Invalid) -> str:
    """Parameters are decoded apart from their envelope, and their paths start anew."""
    if error.reason != "invalid_params":
        return ""
    return ".payload" if name == "pi-request" else ".params"


def _refusal(line: int | None, name: str, said: str, under: str = "") -> Problem:
    why, _, at = said.partition(" - at `$")
    message = f"fits the schema, but the daemon would refuse it: {why}"
    return Problem(line, name, f"${under}{at.rstrip('`')}", message)


def _json_path(steps: Steps) -> str:
    return "$" + "".join(f"[{s}]" if isinstance(s, int) else f".{s[:64]}" for s in steps)

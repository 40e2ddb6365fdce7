"""The audit log: what its events hold, and how they are written."""

import os
import traceback
from typing import Any, Literal

import msgspec
import structlog

from gateway.core.errors import InternalError, Rule, explain
from gateway.core.log_file import NO_GRANT, Entry, LogFile, now

_encode = msgspec.json.Encoder().encode

Plane = Literal["pi", "nebula", "ee", "asp", "admin", "net"]


class RequestEvent(msgspec.Struct, omit_defaults=True, gc=False):
    """The event that each request ends in. Later releases may add fields."""

    event: Literal["request"]
    timestamp: str
    level: Literal["info", "warning", "error"]
    plane: Plane
    method: str
    request_id: str | None
    peer_uid: int | None
    peer_pid: int | None
    workspace: str | None
    grant: str | None
    generation: int | None
    outcome: Literal["ok", "denied", "error", "cancelled"]
    duration_ms: float
    target: str | None = None
    reason: str | None = None
    detail: str | None = None
    exception: str | None = None  # With `stack`, where a bug struck.
    stack: list[str] | None = None
    rule: Rule | None = None  # Of a denial.
    parent_request: str | None = None  # For a step, the id of its workflow's request.
    bytes_sent: int | None = None  # Of a connection that was made: to the host,
    bytes_received: int | None = None  # and from it.
    owner_read: bool = False  # The owner's call, and one that changes nothing.
    seq: int | None = None  # Set as it is written.


class AuditLog:
    """The log, as services write their events to it. Requests are logged by the dispatcher."""

    def __init__(self, file: LogFile) -> None:
        self._logger: structlog.typing.FilteringBoundLogger = structlog.wrap_logger(
            file, processors=[_render], wrapper_class=structlog.make_filtering_bound_logger("info")
        ).bind()
        self.info, self.warning = self._logger.info, self._logger.warning
        self.error = self._logger.error

    def request(self, event: RequestEvent, grant_key: str, *, was_served: bool) -> None:
        """A request goes as one struct: keywords make 16 reads in flight 11% slower."""
        self._logger.info("request", request=(event, grant_key, was_served))

    def report_fault(self, doing: str, error: BaseException) -> None:
        """Log a failure that no request will hear of."""
        problem = explain(error)
        if isinstance(problem, InternalError):
            self.error("fault", where=doing, **fault(error))
        else:
            self.error("fault", where=doing, reason=problem.reason, detail=str(problem))


def _render(
    _file: LogFile, level: str, fields: structlog.typing.EventDict
) -> tuple[tuple[Entry], dict[str, object]]:
    """The arguments with which structlog calls the file."""
    if request := fields.get("request"):
        event, grant_key, was_served = request
        return (Entry(_json(event), grant_key, event.outcome == "denied", was_served),), {}
    line = {"event": None, "timestamp": now(), "level": level, **fields}
    return (Entry(_json(line), NO_GRANT),), {}


def _json(event: object) -> bytes:
    try:
        return _encode(event)
    except UnicodeEncodeError:  # A lone surrogate from a client or a file name.
        return _encode(_escaped(msgspec.to_builtins(event)))


def _escaped(value: object) -> object:
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def fault(error: BaseException) -> dict[str, Any]:
    """Where a bug struck. The exception's own text is left out: it may quote content."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    frames = traceback.extract_tb(error.__traceback__)
    return {
        "exception": type(error).__name__,
        "stack": [f"{os.path.basename(f.filename)}:{f.lineno} {f.name}" for f in frames[-12:]],
    }

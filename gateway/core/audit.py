"""The log: structlog events as JSON lines, in a file that rotates by size."""

import os
import time
import traceback
from collections import deque
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import msgspec
import structlog

from gateway.core.config import Log
from gateway.core.errors import StorageError
from gateway.system.errors import HostError
from gateway.system.private_files import make_private_directory

_MAX_WAITING_EVENTS = 10_000
_ROOM_FOR_A_CHANGE = 64 * 1024
_LOOK_SECONDS = 1  # Between looks at where the file is, which cost as much as an event.
_encode = msgspec.json.Encoder().encode


Plane = Literal["pi", "nebula", "ee", "asp", "admin"]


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


class LogFile:
    """Events that the disk refuses wait in memory, and while any wait, changes are refused."""

    def __init__(self, path: Path, settings: Log) -> None:
        self.path, self.settings = path, settings
        self._waiting: deque[bytes] = deque(maxlen=_MAX_WAITING_EVENTS)
        self._next_look = 0.0
        self._open()

    def _open(self) -> None:
        make_private_directory(self.path.parent)
        self._fd = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        self._size = os.fstat(self._fd).st_size
        if self._size and os.pread(self._fd, 1, self._size - 1) != b"\n":
            self._waiting.appendleft(b"\n")  # A crash cut the last line short.

    def _reopen(self) -> None:
        previous = self._fd
        self._open()
        os.close(previous)

    def _put_in_place(self) -> bool:
        """Someone may have deleted the file, or moved it away. False if that cannot be mended."""
        self._next_look = time.monotonic() + _LOOK_SECONDS
        with suppress(OSError):
            if os.path.samestat(os.stat(self.path), os.fstat(self._fd)):
                return True
        with suppress(OSError, HostError):
            self._reopen()
            return True
        return False

    def append(self, line: bytes) -> None:
        self._waiting.append(line)
        # Where all of our state has been deleted, a mere event does not bring its folder back.
        if time.monotonic() >= self._next_look and self.path.parent.parent.exists():
            self._put_in_place()
        self._flush()

    info = warning = error = append  # The methods that structlog calls.

    def _flush(self) -> None:
        try:
            while self._waiting:
                line = self._waiting[0]
                if self._size and self._size + len(line) > self.settings.max_bytes:
                    self._rotate()
                if os.write(self._fd, line) < len(line):
                    os.ftruncate(self._fd, self._size)
                    return
                self._size += len(line)
                self._waiting.popleft()
        except OSError:
            return

    def _rotate(self) -> None:
        if self.path.exists():  # Else only the reopening failed, and a retry must not shift again.
            names = [str(self.path), *(f"{self.path}.{n + 1}" for n in range(self.settings.keep))]
            for age in reversed(range(self.settings.keep)):
                with suppress(FileNotFoundError):
                    os.replace(names[age], names[age + 1])
        self._reopen()

    def require_room(self) -> None:
        in_place = self._put_in_place()
        self._flush()
        disk = os.fstatvfs(self._fd)
        full = disk.f_blocks and disk.f_bavail * disk.f_frsize < _ROOM_FOR_A_CHANGE
        if self._waiting or full or not in_place:
            raise StorageError(
                "log_unavailable",
                f"changes are refused while {self.path} cannot be written; free some space there",
            )

    def close(self) -> None:
        self._flush()
        os.close(self._fd)


@lru_cache(maxsize=1)
def _second(epoch: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(epoch))


def now() -> str:
    seconds, micros = divmod(time.time_ns() // 1000, 1_000_000)
    return f"{_second(seconds)}.{micros:06}Z"


def _render(_file: LogFile, level: str, event: structlog.typing.EventDict) -> bytes:
    """A request comes as one struct, which costs half of what a dozen keywords do."""
    line = event.get("request") or {"event": None, "timestamp": now(), "level": level, **event}
    try:
        return _encode(line) + b"\n"
    except UnicodeEncodeError:  # A lone surrogate from a client or a file name.
        fields = msgspec.to_builtins(line)
        return _encode({key: _escaped(value) for key, value in fields.items()}) + b"\n"


def _escaped(value: object) -> object:
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def make_logger(file: LogFile) -> structlog.typing.FilteringBoundLogger:
    logger: structlog.typing.FilteringBoundLogger = structlog.wrap_logger(
        file, processors=[_render], wrapper_class=structlog.make_filtering_bound_logger("info")
    ).bind()
    return logger


def fault(error: BaseException) -> dict[str, Any]:
    """Where a bug struck. The exception's own text is left out: it may quote content."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    frames = traceback.extract_tb(error.__traceback__)
    return {
        "exception": type(error).__name__,
        "stack": [f"{os.path.basename(f.filename)}:{f.lineno} {f.name}" for f in frames[-12:]],
    }

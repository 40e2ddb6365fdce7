"""A scanner for the few escape sequences in a pane's output that gatewayd acts on."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_LONGEST = 96
_SEQUENCE = re.compile(
    rb"\x1b(?:\]133;(?P<phase>[CDR])(?:;(?P<status>\d{0,3}))?;gatewayd=(?P<mark>\w{1,32})\x07"
    rb"|\[\?(?P<modes>[\d;]{1,64})(?P<switch>[hl])"
    rb"|(?P<reset>c)"
    rb"|\][02];)"
)


class CommandStarted(NamedTuple):
    """The shell integration's report that a command has begun."""

    mark: str


class PromptShown(NamedTuple):
    """The shell integration's report that the shell is at its prompt."""

    mark: str
    status: int | None  # Of the command before it.


class LineRejected(NamedTuple):
    """The report that the shell could not parse a line, and keeps it for editing."""

    mark: str


class BracketedPaste(NamedTuple):
    """A program's switching of bracketed paste mode."""

    on: bool


class TitleSet(NamedTuple):
    """A program's change of the pane's title."""


Sequence = CommandStarted | PromptShown | LineRejected | BracketedPaste | TitleSet


class Scanner:
    """An incremental scanner of one pane's output. A sequence may be split across chunks."""

    def __init__(self) -> None:
        self._tail = b""

    @property
    def in_sequence(self) -> bool:
        return bool(self._tail)

    def feed(self, data: bytes) -> Iterator[Sequence]:
        data = self._tail + data
        end = 0
        for match in _SEQUENCE.finditer(data):
            end = match.end()
            if match["phase"] == b"C":
                yield CommandStarted(match["mark"].decode())
            elif match["phase"] == b"R":
                yield LineRejected(match["mark"].decode())
            elif match["phase"]:
                status = int(match["status"]) if match["status"] else None
                yield PromptShown(match["mark"].decode(), status)
            elif match["modes"]:
                if b"2004" in match["modes"].split(b";"):
                    yield BracketedPaste(match["switch"] == b"h")
            else:
                yield BracketedPaste(False) if match["reset"] else TitleSet()
        start = data.rfind(b"\x1b", max(end, len(data) - _LONGEST))
        self._tail = data[start:] if start >= 0 else b""

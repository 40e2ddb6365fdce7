"""Finding JSON values in a text, and the lines on which they stand."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from gateway.cli.validate.explaining import Steps

_SPACE = re.compile(r"[ \t\r\n]*")
_SEPARATOR = re.compile(r"[ \t\r\n]*[:,]?[ \t\r\n]*")
_parser = json.JSONDecoder()  # Unlike msgspec, it tells where a value ends.


class NotJson(NamedTuple):
    line: int
    why: str


def split_values(text: str) -> Iterator[tuple[int, str, object]]:
    """Each value with its first line and its text; `NotJson` stands for a broken one."""
    line, counted_to, end = 1, 0, 0
    while (start := _skip(_SPACE, text, end)) < len(text):
        line, counted_to = line + text.count("\n", counted_to, start), start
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


def lines_before(source: str, steps: Steps) -> int:
    """How far into a frame the value at `steps` begins, or else what should hold it."""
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
            at, index = _skip(_SEPARATOR, source, _parser.raw_decode(source, at)[1]), index + 1
    return source.count("\n", 0, position)

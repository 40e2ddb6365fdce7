"""Reading the log's files. It needs no daemon."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

Event = dict[str, Any]
_events = msgspec.json.Decoder(Event)


def read_events(log_file: Path) -> Iterator[Event]:
    """Every event, oldest first, across the rotated files."""
    with ExitStack() as stack:
        for file in _open_all(log_file, stack):
            yield from _complete_lines(file)


def _open_all(log_file: Path, stack: ExitStack) -> list[BinaryIO]:
    """Newest first, and reversed at the end: a rotation meanwhile then repeats a file, which can
    be seen, rather than hiding one."""
    numbered = re.compile(re.escape(log_file.name) + r"\.(\d+)")
    ages = [int(m[1]) for p in log_file.parent.glob("*") if (m := numbered.fullmatch(p.name))]
    names = [log_file, *(Path(f"{log_file}.{age}") for age in range(1, max(ages, default=0) + 2))]
    files: dict[int, BinaryIO] = {}
    for name in names:
        with suppress(FileNotFoundError):
            file = stack.enter_context(name.open("rb"))
            files.setdefault(os.fstat(file.fileno()).st_ino, file)
    return list(reversed(files.values()))


def _complete_lines(file: BinaryIO) -> Iterator[Event]:
    for line in file:
        if not line.endswith(b"\n"):
            file.seek(-len(line), os.SEEK_CUR)
            return
        try:
            event = _events.decode(line)
        except ValueError:
            continue  # A crash cut it short.
        yield event

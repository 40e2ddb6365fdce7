"""The reader of the log's files, which needs no daemon."""

import os
import re
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from gateway.core.log_file import DENIALS_PREFIX
from gateway.system import inotify
from gateway.system.private_files import make_private_directory

Event = dict[str, Any]
_MAX_SCANS = 10
_BLOCK_BYTES = 64 << 10
_AFTER_ALL = "~"  # It sorts after every timestamp.
_events = msgspec.json.Decoder(Event)


def read_events(log_file: Path, since: str = "") -> Iterator[Event]:
    """Every event, oldest first: those in the rotated files, and the denials kept beyond them.

    With the timestamp `since`, most of those before it are passed over unread.
    """
    with ExitStack() as stack:
        denials = _KeptDenials(log_file)
        yield from denials.merged_with(_skip_to(since, _open_all(log_file, stack), denials))


def _skip_to(since: str, files: list[BinaryIO], denials: "_KeptDenials") -> list[BinaryIO]:
    """The files from a little before that time on, the first of them opened at that place."""
    for index in reversed(range(len(files))) if since else ():
        file = files[index]
        blocks = range(0, os.fstat(file.fileno()).st_size, _BLOCK_BYTES)
        older = bisect_left(blocks, since, key=partial(_first_timestamp, file))
        _seek_to_line(file, blocks[older - 1] if older else 0)
        if older:
            denials.last_seq = None
            return files[index:]
    return files


def _seek_to_line(file: BinaryIO, offset: int) -> None:
    file.seek(offset)
    if offset:
        file.readline()  # The rest of the line that the offset is in.


def _first_timestamp(file: BinaryIO, offset: int) -> str:
    _seek_to_line(file, offset)
    return str(next(_complete_lines(file), {}).get("timestamp", _AFTER_ALL))


class _KeptDenials:
    """A reader that fills each gap in the events' numbers from the grants' files of denials."""

    def __init__(self, log_file: Path) -> None:
        self._folder = log_file.parent
        self.last_seq: int | None = 0  # None if what lies before the next event is not wanted.

    def merged_with(self, files: list[BinaryIO]) -> Iterator[Event]:
        for event in chain.from_iterable(map(_complete_lines, files)):
            if seq := event.get("seq"):
                if self.last_seq is not None and seq > self.last_seq + 1:
                    yield from self._between(self.last_seq, seq)
                self.last_seq = seq
            yield event

    def _between(self, last_seq: int, seq: int) -> Iterator[Event]:
        kept: dict[int, Event] = {}
        for path in sorted(self._folder.glob(f"{DENIALS_PREFIX}*")):
            with suppress(FileNotFoundError), path.open("rb") as file:
                kept |= {e["seq"]: e for e in _complete_lines(file) if last_seq < e["seq"] < seq}
        return (kept[number] for number in sorted(kept))


def _open_all(log_file: Path, stack: ExitStack) -> list[BinaryIO]:
    """Open the log's files, oldest first.

    One scan copes with a rotation that is under way. It is repeated if a whole rotation came in
    between.
    """
    for _ in range(_MAX_SCANS):
        stack.close()
        newest = _inode(log_file)
        files = _scan(log_file, stack)
        if _inode(log_file) == newest:
            break
    return files


def _inode(path: Path) -> int | None:
    with suppress(FileNotFoundError):
        return path.stat().st_ino
    return None


def _scan(log_file: Path, stack: ExitStack) -> list[BinaryIO]:
    """Open each of the log's files once, and return them oldest first.

    They are opened newest first: a rotation meanwhile then repeats a file, which can be detected,
    instead of hiding one.
    """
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


def follow_events(log_file: Path) -> Iterator[Event]:
    return chain.from_iterable(follow_batches(log_file))


def follow_batches(log_file: Path, since: str = "") -> Iterator[Iterator[Event]]:
    """The events that are there as one batch, and then a batch for each change of the log.

    Finish a batch before taking the next.
    """
    make_private_directory(log_file.parent)
    with inotify.Watch() as watch:
        watch.add(log_file.parent, inotify.WRITTEN)
        denials = _KeptDenials(log_file)
        place = None  # The inode of the last file read, and how far.
        while True:
            with ExitStack() as stack:
                files = _open_all(log_file, stack)
                inodes = [os.fstat(file.fileno()).st_ino for file in files]
                if place and place[0] in inodes:
                    files = files[inodes.index(place[0]) :]
                    files[0].seek(place[1])
                elif not place:
                    files = _skip_to(since, files, denials)
                yield denials.merged_with(files)
                place = (inodes[-1], files[-1].tell()) if files else None
                watch.wait()  # Meanwhile the open files keep their inodes from reuse.

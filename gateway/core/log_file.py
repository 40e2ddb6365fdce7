"""The log's files: numbered events, rotated by size, and a copy of each grant's denials.

Events are numbered as they are written. Wherever some are lost, a `log.gap` event says which and
why. Rotation treats all events alike, so a flood would push everyone's denials out. Each denial is
therefore also written to a small file of its own grant, which no other grant's events touch.
"""

import errno
import os
import re
import time
from collections import Counter, deque
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from gateway.core.config import Log
from gateway.core.errors import StorageError
from gateway.system.errors import HostError
from gateway.system.private_files import make_private_directory
from gateway.system.reasons import Reason

DENIALS_PREFIX = "denials-"
DENIALS_BYTES = 1 << 20  # Of one file. Each grant has the current one and the one before.
DENIALS_KEPT_SECONDS = 30 * 86400
MAX_WAITING_EVENTS = 10_000
WAITING_EVENTS_OF_EACH_GRANT = 16  # A grant has these even when others have used up the rest.
NO_GRANT = "none"  # Stands for a grant's key, in an event that has none.
_ROOM_FOR_A_CHANGE = 64 * 1024
_LOOK_SECONDS = 1  # Between checks that the file is in place. One costs as much as an event.
_LONGEST_EVENT = 64 * 1024
_SEQUENCE_NUMBER = re.compile(rb',"seq":(\d+)}\n')


class Entry(NamedTuple):
    """An event on its way to the file."""

    json: bytes
    grant_key: str = NO_GRANT
    is_denial: bool = False
    was_served: bool = False  # The event of a call that was served is never dropped.


class LogFile:
    """The writer of the log's files.

    Events that the disk refuses wait in memory. While any wait, changes are refused.

    `position` is a small file that outlasts the log's own. From it the next daemon learns how far
    the numbers had got, and whether events were still waiting.
    """

    def __init__(self, path: Path, position: Path, settings: Log) -> None:
        self.path, self.settings = path, settings
        self._waiting: deque[Entry] = deque()
        self._waiting_of: Counter[str] = Counter()
        self._dropped = 0
        self._last_seq = self._rotated_out = 0
        self._is_behind_on_disk = False  # Whether `position` says that events are waiting.
        self._next_look = self._next_pruning = 0.0
        self._open()
        self._position = os.open(position, os.O_RDWR | os.O_CREAT, 0o600)
        stored = [*map(int, re.findall(rb"\d+", os.pread(self._position, 64, 0))), 0, 0]
        written = self._last_seq or _last_seq_in(f"{path}.1")
        self._last_seq = max(written, stored[0])
        if stored[0] > written:
            self._note_gap("file_removed", first_seq=written + 1, last_seq=stored[0])
        if stored[1]:
            self._note_gap("unwritable", lost=stored[1])
        self._prune_denials()

    def append(self, entry: Entry) -> None:
        if self._waiting:
            self._flush()
        if entry.was_served or not self._is_full_for(entry.grant_key):
            self._waiting.append(entry)
            self._waiting_of[entry.grant_key] += 1
        else:
            self._dropped += 1
        self._flush()

    info = warning = error = append  # The methods that structlog calls.

    def require_room_for_call(self, grant_key: str) -> None:
        """Refuse a call whose event could not even wait."""
        if self._waiting:
            self._flush()
            if self._is_full_for(grant_key):
                raise self._unavailable("calls")

    def require_room_for_change(self) -> None:
        in_place = self._reopen_if_moved()
        self._flush()
        disk = os.fstatvfs(self._fd)
        full = disk.f_blocks and disk.f_bavail * disk.f_frsize < _ROOM_FOR_A_CHANGE
        if self._waiting or full or not in_place:
            raise self._unavailable("changes")

    def close(self) -> None:
        self._flush()
        self._store_position()
        os.close(self._fd)
        os.close(self._position)

    def _unavailable(self, what: str) -> StorageError:
        return StorageError(
            Reason.LOG_UNAVAILABLE,
            f"{what} are refused while {self.path} cannot be written; free some space there",
        )

    def _is_full_for(self, grant_key: str) -> bool:
        return (
            len(self._waiting) >= MAX_WAITING_EVENTS
            and self._waiting_of[grant_key] >= WAITING_EVENTS_OF_EACH_GRANT
        )

    def _open(self) -> None:
        make_private_directory(self.path.parent)
        self._fd = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        self._read_end()

    def _reopen(self) -> None:
        previous = self._fd
        self._open()
        os.close(previous)

    def _read_end(self) -> None:
        self._size = os.fstat(self._fd).st_size
        tail = _tail(self._fd)
        self._is_cut_short = bool(tail) and not tail.endswith(b"\n")  # By a crash.
        self._last_seq = max([self._last_seq, *map(int, _SEQUENCE_NUMBER.findall(tail))])

    def _reopen_if_moved(self) -> bool:
        """Reopen the file if someone has deleted or moved it. False if that fails."""
        self._next_look = time.monotonic() + _LOOK_SECONDS
        with suppress(OSError):
            if os.path.samestat(os.stat(self.path), os.fstat(self._fd)):
                return True
        with suppress(OSError, HostError):
            first = _first_seq_in(self._fd)
            self._reopen()
            if first:
                self._note_gap("file_removed", first_seq=first, last_seq=self._last_seq)
            return True
        return False

    def _note_gap(self, reason: str, **which: int) -> None:
        """Queue a `log.gap` event, ahead of whatever is waiting."""
        self._waiting.appendleft(_gap(reason, **which))
        self._waiting_of[NO_GRANT] += 1

    def _flush(self) -> None:
        is_due = time.monotonic() >= self._next_look
        try:
            self._follow_file(is_due)
            while self._waiting:
                self._write_first()
                if self._dropped and not self._waiting:
                    self._note_gap("unwritable", lost=self._dropped)
                    self._dropped = 0
        except (OSError, HostError):
            pass  # The events go on waiting.
        if is_due or self._waiting or self._is_behind_on_disk:
            self._store_position()

    def _follow_file(self, is_due: bool) -> None:
        found = os.fstat(self._fd)
        # Where all of our state has been deleted, a mere event does not bring its folder back.
        if (is_due or not found.st_nlink) and self.path.parent.parent.exists():
            if not self._reopen_if_moved() and not found.st_nlink:
                raise FileNotFoundError(errno.ENOENT, "the log has been deleted")
            found = os.fstat(self._fd)
        if found.st_size != self._size:  # It was truncated, or something else wrote to it.
            if found.st_size < self._size:
                first = _last_seq_in(f"{self.path}.1") + 1
                self._note_gap("file_removed", first_seq=first, last_seq=self._last_seq)
            self._read_end()

    def _write_first(self) -> None:
        entry = self._waiting[0]
        line = _numbered(entry, self._last_seq + 1)
        if self._size and self._size + len(line) > self.settings.max_bytes:
            self._rotate()
            line = _numbered(entry, self._last_seq + 1)
        if entry.is_denial:
            self._keep_denial(entry.grant_key, line)
            # The denial is copied only once, however often the write below fails.
            self._waiting[0] = entry._replace(is_denial=False)
        self._write(line)
        self._waiting.popleft()
        self._waiting_of[entry.grant_key] -= 1
        if not self._waiting:
            self._waiting_of.clear()

    def _write(self, line: bytes) -> None:
        self._size += _append_whole(self._fd, b"\n" + line if self._is_cut_short else line)
        self._is_cut_short = False
        self._last_seq += 1

    def _rotate(self) -> None:
        names = [str(self.path), *(f"{self.path}.{n + 1}" for n in range(self.settings.keep))]
        if self.path.exists():  # Else only the reopening failed, and a retry must not shift again.
            self._rotated_out = _last_seq_in(names[-1]) or self._rotated_out
            for age in reversed(range(self.settings.keep)):
                with suppress(FileNotFoundError):
                    os.replace(names[age], names[age + 1])
        self._reopen()
        if self._rotated_out:  # From 1 each time, since the earlier notes are rotated out too.
            gap = _gap("rotated", first_seq=1, last_seq=self._rotated_out)
            self._write(_numbered(gap, self._last_seq + 1))
            self._rotated_out = 0
        self._prune_denials()

    def _keep_denial(self, grant_key: str, line: bytes) -> None:
        path = self.path.with_name(f"{DENIALS_PREFIX}{grant_key}.jsonl")
        with suppress(FileNotFoundError):
            if path.stat().st_size + len(line) > DENIALS_BYTES:
                path.replace(f"{path}.1")
        with suppress(FileNotFoundError):  # All of our state has been deleted.
            fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            try:
                _append_whole(fd, line)
            finally:
                os.close(fd)

    def _prune_denials(self) -> None:
        """Delete old files of denials, by age alone so that no grant can push out another's."""
        now = time.time()
        if now >= self._next_pruning:
            self._next_pruning = now + 86400
            for path in self.path.parent.glob(f"{DENIALS_PREFIX}*"):
                with suppress(OSError):
                    if now - path.stat().st_mtime > DENIALS_KEPT_SECONDS:
                        path.unlink()

    def _store_position(self) -> None:
        """Overwrite the `position` file in place, which works on a full disk."""
        unwritten = len(self._waiting) + self._dropped
        self._is_behind_on_disk = bool(unwritten)
        with suppress(OSError):
            os.pwrite(self._position, b"%20d %20d\n" % (self._last_seq, unwritten), 0)


def _numbered(entry: Entry, seq: int) -> bytes:
    return b'%b,"seq":%d}\n' % (entry.json[:-1], seq)


def _gap(reason: str, **which: int) -> Entry:
    event = {"event": "log.gap", "timestamp": now(), "level": "warning", "reason": reason, **which}
    return Entry(msgspec.json.encode(event))


def _append_whole(fd: int, line: bytes) -> int:
    if (written := os.write(fd, line)) < len(line):
        os.ftruncate(fd, os.fstat(fd).st_size - written)
        raise OSError(errno.ENOSPC, "only part of the event fitted")
    return written


def _tail(fd: int) -> bytes:
    return os.pread(fd, _LONGEST_EVENT, max(0, os.fstat(fd).st_size - _LONGEST_EVENT))


def _first_seq_in(fd: int) -> int:
    found = _SEQUENCE_NUMBER.search(os.pread(fd, _LONGEST_EVENT, 0))
    return int(found[1]) if found else 0


def _last_seq_in(path: str) -> int:
    """The number of a file's last event. 0 if it is absent, or older than the numbering."""
    try:
        with open(path, "rb") as file:
            return max(map(int, _SEQUENCE_NUMBER.findall(_tail(file.fileno()))), default=0)
    except FileNotFoundError:
        return 0


@lru_cache(maxsize=1)
def _second(epoch: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(epoch))


def now() -> str:
    """The timestamp of an event."""
    seconds, micros = divmod(time.time_ns() // 1000, 1_000_000)
    return f"{_second(seconds)}.{micros:06}Z"

"""The record by which symlinks and other pointers are followed only where no agent chose."""

import json
import os
import threading
from contextlib import suppress
from pathlib import Path

import msgspec

from gateway.system.private_files import write_private_file
from gateway.system.writable_places import WritablePlaces

MAX_RECORDED = 10_000
_Pointer = tuple[str, str, str]  # The file that names a path, that path, and the real one.


class RecordedTargets:
    """The targets that pointers had while no agent could have changed them, kept in `file`."""

    def __init__(self, file: Path, writable: WritablePlaces) -> None:
        self._file, self._writable, self._lock = file, writable, threading.Lock()
        self._recorded: set[_Pointer] = set()
        with suppress(OSError, ValueError):  # Then fewer pointers are trusted, never more.
            self._recorded = set(msgspec.convert(json.loads(file.read_bytes()), list[_Pointer]))

    def follow(self, path: str, named_in: str | None = None) -> str | None:
        """The real path of the absolute `path`, or None if an agent may have chosen that.

        `named_in` is the file in which `path` was read. Open the result without following
        symlinks, since it may be swapped afterwards. It is safe in a thread.
        """
        real, may_be_planted = self._writable.resolve(path)
        pointer = named_in or "", path, real
        if pointer in self._recorded:
            return real
        if may_be_planted or (named_in and self._writable.resolve(named_in, content=True)[1]):
            return None
        if named_in or real != path:
            self._record(pointer)
        return real

    def _record(self, pointer: _Pointer) -> None:
        with self._lock, suppress(OSError):  # A full disk must not stop a launch.
            if len(self._recorded) >= MAX_RECORDED:
                self._recorded = {row for row in self._recorded if os.path.lexists(row[1])}
            if len(self._recorded) < MAX_RECORDED:
                self._recorded.add(pointer)
                write_private_file(self._file, json.dumps(sorted(self._recorded)).encode())

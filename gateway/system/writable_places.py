"""The folders and files that agents can write, or once could. Nothing is run from them."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from gateway.system.private_files import write_private_file

_MAX_LINK_HOPS = 40  # As in the kernel.


class WritablePlaces:
    """What an agent wrote outlasts its grant, so the places are kept in `file`, one a line."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self._suspected: set[str] = set()
        self._remembered: set[str] = set()
        with suppress(FileNotFoundError, NotADirectoryError):
            lines = file.read_bytes().splitlines()
            stored = (
                os.fsdecode(line.decode("unicode_escape").encode("latin-1")) for line in lines
            )
            self._remembered = set(filter(os.path.exists, stored))

    def suspect(self, paths: Iterable[str]) -> None:
        """Add places that agents may be given at any time. They are not stored."""
        self._suspected.update(map(os.path.realpath, paths))

    def remember(self, paths: Iterable[str]) -> None:
        """Add places that an agent is about to be given."""
        fresh = {path for path in map(os.path.realpath, paths) if not self.given_with(path)}
        if fresh:
            self.suspect(fresh)  # Even if they cannot be stored.
            places = sorted(map(os.fsencode, self._remembered | fresh))
            lines = [place.decode("latin-1").encode("unicode_escape") + b"\n" for place in places]
            write_private_file(self.file, b"".join(lines))
            self._remembered |= fresh

    def given_with(self, path: str) -> str | None:
        """The outermost place at or above a real `path` that an agent has really been given."""
        return next((place for place in _from_the_top(path) if place in self._remembered), None)

    def holding(self, path: str) -> str | None:
        """The place in which an agent could change what the absolute `path` leads to."""
        for step in _steps_to(path):
            for place in _from_the_top(step):
                if (place in self._suspected or place in self._remembered) and _can_alter(step):
                    return place
        return None


def _from_the_top(path: str) -> Iterator[str]:
    yield "/"
    end = 0
    while (end := path.find("/", end + 1)) > 0:
        yield path[:end]
    yield path


def _steps_to(path: str) -> Iterator[str]:
    """Each folder, symlink and file that the kernel passes on its way to `path`."""
    here, ahead, hops = "/", path.split("/")[::-1], 0
    while ahead and hops < _MAX_LINK_HOPS:
        step = os.path.normpath(os.path.join(here, ahead.pop()))
        yield step
        try:
            target = os.readlink(step)
        except OSError:
            here = step
        else:
            here, hops = "/" if target.startswith("/") else here, hops + 1
            ahead += target.split("/")[::-1]


def _can_alter(path: str) -> bool:
    """A workspace may hold files that are not this user's to change, such as /usr/bin in `/`."""
    try:
        return os.lstat(path).st_uid == os.geteuid() or os.access(path, os.W_OK)
    except OSError:
        return False

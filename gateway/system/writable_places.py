"""The folders and files that agents can write, or once could. Nothing is run from them."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from gateway.system.private_files import write_private_file

MAX_LINK_HOPS = 40  # As in the kernel.
_CLOCK_OF_FILES = 5  # CLOCK_REALTIME_COARSE


class WritablePlaces:
    """The places that agents can write, or once could.

    What an agent wrote outlasts its grant, so the places are kept in `file`, one a line.
    """

    def __init__(self, file: Path) -> None:
        self.file = file
        self._suspected: set[str] = set()
        self._remembered: set[str] = set()
        self._given_at: dict[str, int] = {}  # Only for those that this process has added.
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
            self._given_at |= dict.fromkeys(fresh, time.clock_gettime_ns(_CLOCK_OF_FILES))
            self._remembered = self._remembered | fresh  # A new set, since threads read it.

    def given(self) -> list[str]:
        """The places that agents have really been given."""
        return list(self._remembered)

    def given_with(self, path: str) -> str | None:
        """The outermost place at or above a real `path` that an agent has really been given."""
        return next((place for place in _from_the_top(path) if place in self._remembered), None)

    def resolve(self, path: str, *, content: bool = False) -> tuple[str, bool]:
        """The real path, and whether an agent can have chosen it, or with `content` what it holds.

        Both come from one walk, so a link that is there only for a moment cannot slip between.
        """
        steps = list(steps_to(path))
        real = steps[-1][0]
        given = [step for step in steps if self.given_with(step[0])]
        # Moving a folder changes where the relative links in it lead.
        if any(is_link for _, is_link in given):
            return real, steps[-1][1] or any(self._changed_since_given(step) for step, _ in given)
        return real, content and bool(self.given_with(real)) and self._changed_since_given(real)

    def _changed_since_given(self, step: str) -> bool:
        places = self._remembered.intersection(_from_the_top(step))
        try:
            return os.lstat(step).st_ctime_ns >= min(self._given_at.get(p, 0) for p in places)
        except OSError:
            return True

    def can_be_swapped(self, path: str) -> bool:
        """Whether an agent could make `path` lead elsewhere. It cannot replace a place itself."""
        folders = {os.path.dirname(step) for step, _ in steps_to(path)}
        places = {place for folder in folders for place in _from_the_top(folder)}
        return any(place in self._suspected or place in self._remembered for place in places)

    def holding(self, path: str) -> str | None:
        """The place in which an agent could change what the absolute `path` leads to."""
        for step, _ in steps_to(path):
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


def steps_to(path: str) -> Iterator[tuple[str, bool]]:
    """Each folder, symlink and file on the kernel's way to `path`, and whether it is a symlink."""
    here, ahead, hops = "/", path.split("/")[::-1], 0
    while ahead and hops < MAX_LINK_HOPS:
        step = os.path.normpath(os.path.join(here, ahead.pop()))
        try:
            target = os.readlink(step)
        except OSError:
            here = step
            yield step, False
        else:
            yield step, True
            if target.startswith("/"):
                here = "/"
            hops += 1
            ahead += target.split("/")[::-1]


def _can_alter(path: str) -> bool:
    """Whether this user can change `path`.

    A workspace may hold files that are not this user's to change, such as /usr/bin in `/`.
    """
    try:
        return os.lstat(path).st_uid == os.geteuid() or os.access(path, os.W_OK)
    except OSError:
        return False

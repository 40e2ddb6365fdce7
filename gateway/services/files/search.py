"""Literal search. ripgrep only nominates files: every match is read through the confined opener."""

import errno
import math
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

import trio

from gateway.core.authority import Authority
from gateway.core.errors import Refused
from gateway.services.files.paths import is_clean
from gateway.services.files.reads import stat_path
from gateway.services.repo import layout
from gateway.system import processes
from gateway.system.command import Command
from gateway.system.directories import read_file
from gateway.system.programs import Programs
from gateway.system.reasons import Reason

MAX_FILE_BYTES = 64 << 20
MAX_NOMINATED_BYTES = 32 << 20
MAX_LINE_UNITS = 4096  # UTF-16 code units, as JavaScript counts.
_RIPGREP_OPTIONS = (
    "--no-config",
    "--files-with-matches",
    "--null",
    "--no-messages",
    "--no-ignore-messages",
    "--fixed-strings",
    "--case-sensitive",
    "--encoding=none",
    "--file=-",
    "--hidden",
    "--glob=!.git",
)
# Searches use every core, so more of them at once only slows everyone.
_SEARCHES_IN_A_ROOT = 4
# A FIFO named `.gitignore` holds ripgrep until the timeout, which must not stop the other roots.
_SEARCHES_AT_ONCE = 16


class Match(NamedTuple):
    """One line that holds the text."""

    path: str
    line: int
    column: int  # In characters, from 1.
    text: str


class Matches(NamedTuple):
    """The result of a search."""

    matches: list[Match]
    truncated: bool


class Searcher:
    """The runner of searches. It bounds how many are under way, in each root and in all."""

    def __init__(self, programs: Programs) -> None:
        self._programs = programs
        self._slots = trio.CapacityLimiter(_SEARCHES_AT_ONCE)
        self._by_root: WeakValueDictionary[str, trio.Semaphore] = WeakValueDictionary()

    async def search(self, authority: Authority, path: str, query: str, limit: int) -> Matches:
        is_directory = stat.S_ISDIR(stat_path(authority, path).st_mode)
        needle = query.encode()
        share = self._by_root.setdefault(authority.root.path, trio.Semaphore(_SEARCHES_IN_A_ROOT))
        async with share, self._slots:
            if is_directory:
                names = await _nominate(self._programs, authority, path, needle)
                listed, cut = bytes(names.head), names.truncated
            else:
                listed, cut = os.fsencode(path) + b"\0", False
            found = await trio.to_thread.run_sync(_collect, authority, listed, needle, limit)
        return Matches(found.matches, found.truncated or cut)


async def _nominate(
    programs: Programs, authority: Authority, path: str, needle: bytes
) -> processes.Capture:
    # ripgrep matches within lines, and a file that holds the query holds its longest line.
    longest = max(needle.replace(b"\0", b"\n").splitlines(), key=len)
    options = *_RIPGREP_OPTIONS, *_ignore_options(authority.root.path, path)
    argv = [programs.require("rg"), *options, "--", f"./{path}"]
    command = Command(argv, programs.environment(), authority.root.path)
    done = await processes.run(
        command, seconds=math.inf, limit=MAX_NOMINATED_BYTES, stdin=longest + b"\n"
    )
    # Status 2 without a message is a file that could not be read, or nothing to search.
    if done.status < 0 or (done.status == 2 and done.stderr.total and not done.stdout.total):
        raise Refused(Reason.SEARCH_FAILED, f"ripgrep ended with status {done.status}")
    return done.stdout


def _ignore_options(root: str, path: str) -> list[str]:
    """So that the `.gitignore` files of the project count, and none above it.

    The home directory's often holds just `*`, for a repository of dotfiles.
    """
    top = layout.top_level(root)
    if top and (top == root or not Path.home().resolve().is_relative_to(top)):
        return []  # With the option below, ripgrep 14 and later would not stop at `top`.
    if not any(os.path.lexists(above / ".gitignore") for above in Path(root).parents):
        return ["--no-require-git"]
    # To a search of a subfolder, the root is a parent too.
    own = ["--ignore-file=.gitignore"] if path and os.path.isfile(f"{root}/.gitignore") else []
    return ["--no-require-git", "--no-ignore-parent", *own]


def _collect(authority: Authority, listed: bytes, needle: bytes, limit: int) -> Matches:
    matches: list[Match] = []
    skipped = False
    for name in sorted(listed.split(b"\0")[:-1]):
        trio.from_thread.check_cancelled()
        path = os.fsdecode(name.removeprefix(b"./"))
        if not is_clean(path) or not authority.can_read(path):
            continue
        try:
            content = read_file(authority.root.fd, path, MAX_FILE_BYTES)
        except OSError as error:
            skipped |= error.errno in (errno.EFBIG, errno.EMFILE, errno.ENFILE)
            continue
        if b"\0" not in content:
            for match in _matches_in(path, content, needle):
                if len(matches) == limit:
                    return Matches(matches, True)
                matches.append(match)
    return Matches(matches, skipped)


def _matches_in(path: str, content: bytes, needle: bytes) -> Iterator[Match]:
    """The first match on each line."""
    line, counted_to, position = 1, 0, 0
    while (at := content.find(needle, position)) >= 0:
        start = content.rfind(b"\n", 0, at) + 1
        end = content.find(b"\n", at)
        end = len(content) if end < 0 else end
        line += content.count(b"\n", counted_to, start)
        counted_to, position = start, end + 1
        encoding = "utf-8" if start else "utf-8-sig"
        column = len(content[start:at].decode(encoding, "replace")) + 1
        head = content[start : min(end, start + 4 * MAX_LINE_UNITS)].removesuffix(b"\r")
        yield Match(path, line, column, _clip(head.decode(encoding, "replace")))


def _clip(text: str) -> str:
    if len(text) <= MAX_LINE_UNITS // 2:
        return text
    return text.encode("utf-16-le")[: 2 * MAX_LINE_UNITS].decode("utf-16-le", "ignore")

"""Patches and line counts, made by `git diff` from numbered copies of the contents.

The sandbox has nothing but those copies, so no attribute or setting of the project's can hide a
change, or run a program.
"""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import trio

from gateway.core.errors import Refused
from gateway.services.repo.git import SCRATCH, Git, complaint
from gateway.system.reasons import Reason

_SECTION = re.compile(rb"^(?=diff --git [ab]/\d+ [ab]/\d+$)", re.MULTILINE)
_START_OF_CONTENT = re.compile(rb"^(@@ |GIT binary patch$)", re.MULTILINE)
_NUMBERED = re.compile(rb"[ab]/(\d+)")
_NEEDS_QUOTES = re.compile(rb'[\x00-\x1f"\\\x7f]')


class Version(NamedTuple):
    """One side of a changed file."""

    read: Callable[[], bytes]  # It may block.
    is_executable: bool = False
    is_link: bool = False


class Pair(NamedTuple):
    """A changed file, before and after. None stands for no file."""

    path: str
    before: Version | None
    after: Version | None


async def count_lines(git: Git, pairs: Sequence[Pair]) -> list[tuple[int, int] | None]:
    """How many lines each file gained and lost. None for a binary file."""
    counts: list[tuple[int, int] | None] = [(0, 0)] * len(pairs)
    for added, removed, names in re.findall(
        rb"(\d+|-)\t(\d+|-)\t\0([^\0]*\0[^\0]*)\0", await _diff(git, pairs, "--numstat", "-z")
    ):
        number = int(_NUMBERED.findall(names)[0])
        counts[number] = None if added == b"-" else (int(added), int(removed))
    return counts


async def patch(git: Git, pairs: Sequence[Pair], *, binary: bool) -> bytes:
    """A patch of the files, in the order given and fit for `git apply`."""
    options = ["--binary"] if binary else []
    numbered = await _diff(git, pairs, *options)
    return await trio.to_thread.run_sync(_with_names, numbered, pairs)


async def _diff(git: Git, pairs: Sequence[Pair], *options: str) -> bytes:
    if not pairs:
        return b""
    async with git.scratch() as (folder, scratch):
        await trio.to_thread.run_sync(_write_copies, folder, pairs)
        options = "--no-index", "--no-renames", "--no-prefix", *options
        done = await git.run([scratch], SCRATCH, "diff", *options, "a", "b")
    if done.status not in (0, 1) or done.stderr.total or done.stdout.truncated:
        raise Refused(Reason.GIT_QUERY_FAILED, f"git diff failed: {complaint(done)}")
    return bytes(done.stdout.head)


def _write_copies(folder: Path, pairs: Sequence[Pair]) -> None:
    for side in "ab":
        (folder / side).mkdir()
    for number, pair in enumerate(pairs):
        trio.from_thread.check_cancelled()
        for side, version in (("a", pair.before), ("b", pair.after)):
            copy = folder / side / f"{number:08}"
            if version and version.is_link:
                os.symlink(version.read(), copy)
            elif version:
                copy.write_bytes(version.read())
                copy.chmod(0o700 if version.is_executable else 0o600)


def _with_names(numbered: bytes, pairs: Sequence[Pair]) -> bytes:
    sections = []
    for section in filter(None, _SECTION.split(numbered)):
        content = _START_OF_CONTENT.search(section)
        end = content.start() if content else len(section)
        first, *lines = section[:end].split(b"\n")
        path = os.fsencode(pairs[int(_NUMBERED.findall(first)[0])].path)
        old, new = _quoted(b"a/" + path), _quoted(b"b/" + path)
        header = [b"diff --git %b %b" % (old, new)]
        for line in lines:
            if line.startswith((b"--- a/", b"+++ b/")):
                name = old if line.startswith(b"-") else new
                header.append(line[:4] + name + (b"\t" if b" " in name else b""))
            elif line.startswith(b"Binary files "):
                header.append(b"Binary files %b and %b differ" % (old, new))
            else:
                header.append(line)
        sections.append(b"\n".join(header) + section[end:])
    return b"".join(sections)


def _quoted(name: bytes) -> bytes:
    if not _NEEDS_QUOTES.search(name):
        return name
    return b'"%b"' % _NEEDS_QUOTES.sub(lambda found: b"\\%03o" % found[0][0], name)

"""Reports of the read-only files that Git in a sandbox could not update, and how to finish.

A merge that stops halfway leaves no sign of where it was going, so this reads Git's own trace.
The sandbox can write that too: only paths that are pinned, and only plain commands, are quoted.
"""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec

from gateway.services.repo.contents import file_is_object
from gateway.system import nofollow
from gateway.system.paths import is_within

MAX_TRACE_BYTES = 8 << 20
MAX_PATHS = 32
_VERB = re.compile("unlink|rmdir|create|remove")
_PLAIN_COMMAND = re.compile(
    r"(merge|pull|rebase|cherry-pick|revert|switch|checkout)"
    r"( (--(ff-only|no-ff|no-edit|rebase|no-rebase|quiet)|-q|\w[\w./@~^-]*))*",
    re.ASCII,
)


class _Event(msgspec.Struct):
    event: str
    sid: str
    argv: list[str] = []
    msg: str = ""
    code: int = 0


class Failure(NamedTuple):
    """One Git command that failed to update pinned (read-only) paths."""

    paths: list[str]
    command: str  # Empty unless it is safe to suggest.
    has_stopped: bool


def read_trace(file: str, start: int, pinned: Sequence[str]) -> tuple[list[Failure], int]:
    """The failures past the offset `start`, and the next offset. It blocks."""
    try:
        with nofollow.open_regular(file) as trace:
            size = os.fstat(trace.fileno()).st_size
            trace.seek(max(start if start <= size else 0, size - MAX_TRACE_BYTES))
            text, end = trace.read(MAX_TRACE_BYTES), trace.tell()
        if end > MAX_TRACE_BYTES:
            nofollow.remove(file)
            end = 0
    except OSError:
        return [], 0
    events = defaultdict(list)
    for line in text.splitlines() if b'"event":"error"' in text else ():
        if line.startswith((b'{"event":"error"', b'{"event":"start"', b'{"event":"exit"')):
            with suppress(ValueError, RecursionError):
                event = msgspec.json.decode(line, type=_Event)
                events[event.sid].append(event)
    failures = (_failure(of_one, pinned) for of_one in events.values())
    return [failure for failure in failures if failure.paths][-MAX_PATHS:], end


def _path_in(message: str) -> str:
    """The path in "unable to unlink old 'PATH': ..." or "unable to create file PATH: ..."."""
    if not (verb := _VERB.search(message)):
        return ""
    rest = message[verb.end() :]
    before_quote, _, after_quote = rest.partition("'")
    unquoted = rest.partition("file ")[2].rpartition(": ")[0] if "file " in before_quote else ""
    return unquoted or after_quote.rpartition("'")[0]


def _failure(events: list[_Event], pinned: Sequence[str]) -> Failure:
    paths = {os.path.normpath(path) for event in events if (path := _path_in(event.msg[:4096]))}
    paths = {p for p in paths if p.isprintable() and any(is_within(p, pin) for pin in pinned)}
    command = " ".join(events[0].argv[1:])
    is_plain = len(command) < 200 and _PLAIN_COMMAND.fullmatch(command)
    return Failure(sorted(paths)[:MAX_PATHS], command if is_plain else "", bool(events[-1].code))


def explain(root: str, failure: Failure, index: Mapping[str, str]) -> str | None:
    """Tell the user how to finish a failed command, or return None if nothing is left to do.

    `index` has the object ids by path. It blocks.
    """
    old = [p for p in failure.paths if p in index and not file_is_object(f"{root}/{p}", index[p])]
    is_over = not failure.has_stopped
    extra = [p for p in failure.paths if is_over and p not in index and _is_file(f"{root}/{p}")]
    steps = []
    if old:
        steps.append(f"git restore -- {shlex.join(old)}")
    if extra:
        steps.append(f"rm -- {shlex.join(extra)}")
    if steps:
        named, advice = old + extra, f"To finish, run `{' && '.join(steps)}`"
    elif failure.has_stopped:
        again = f" && git {failure.command}`" if failure.command else "` and then the command again"
        named = failure.paths
        advice = f"It stopped halfway. To finish, run `git stash --include-untracked{again}"
    else:
        return None
    return (
        f"Git could not update {shlex.join(named)}, which a sandbox may not write. {advice} in "
        f"{root}, outside the sandbox"
    )


def _is_file(path: str) -> bool:
    return bool(nofollow.status(path)) and not nofollow.is_folder(path)

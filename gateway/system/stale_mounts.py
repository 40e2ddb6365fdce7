"""Mounts of a running sandbox that still show a folder which has since been made anew outside."""

import os
import re
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gateway.system import processes
from gateway.system.command import Command
from gateway.system.errors import HostError
from gateway.system.process_identity import Identity
from gateway.system.reasons import Reason

# Both are taken now, since a reinstall may remove them.
_SCRIPT = Path(__file__).with_name("remount.py").read_text()
_PYTHON = os.path.realpath(sys.executable)
_SECONDS = 10


class Changes(NamedTuple):
    """What `remount.py` is to do in one sandbox."""

    inside: Identity  # A process in it.
    steps: list[tuple[str, str]]
    covers: Mapping[str, str] = {}  # By path, the content of a file to put there instead.


class Mounted(NamedTuple):
    """A line of proc_pid_mountinfo(5)."""

    id: str
    source: str
    path: str
    options: str


def mounts_of(inside: Identity) -> list[Mounted]:
    lines = Path(f"/proc/{inside.pid}/mountinfo").read_bytes().splitlines()
    rows = (line.split(b" ") for line in lines)
    return [Mounted(*map(_unescaped, (row[0], *row[3:6]))) for row in rows]


def find_stale(inside: Identity, paths: Collection[str]) -> Changes | None:
    """The changes that renew the stale read-only mounts at `paths` in a sandbox. It blocks.

    `inside` is a process in that sandbox.
    """
    stale = []
    with suppress(OSError):  # It has exited.
        if os.path.samefile(f"/proc/{inside.pid}/ns/mnt", "/proc/self/ns/mnt"):
            return None
        for mount_id, source, path, options in mounts_of(inside):
            if path in paths and options.startswith("ro") and _is_stale(inside, path, source):
                stale.append((mount_id, path))
    return Changes(inside, stale) if stale else None


def _unescaped(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), field))


def _is_stale(inside: Identity, path: str, source: str) -> bool:
    """Whether the mount at `path` shows something else than is at that path outside.

    A mask is read-only and differs from the outside too, but its source has another name.
    """
    with suppress(OSError):  # It has not been made again yet.
        name = os.path.basename(os.path.realpath(path))
        if source.removesuffix("//deleted").endswith(f"/{name}"):
            return not os.path.samefile(path, f"/proc/{inside.pid}/root{path}")
    return False


async def remount(changes: Changes) -> None:
    try:
        namespace = os.open(f"/proc/{changes.inside.pid}/ns/mnt", os.O_RDONLY)
    except (FileNotFoundError, ProcessLookupError):
        return
    try:
        if not changes.inside.exists():  # Its pid has gone to another.
            return
        covers = changes.covers
        steps = [("cover" if path in covers else what, path) for what, path in changes.steps]
        contents = "".join(f"{covers[path]}\0" for _, path in steps if path in covers)
        words = [word for step in steps for word in step]
        argv = [_PYTHON, "-I", "-S", "-c", _SCRIPT, str(namespace), *words]
        command = Command(argv, env={}, cwd="/", pass_fds=[namespace])
        stdin = os.fsencode(contents)
        done = await processes.run(command, seconds=_SECONDS, limit=512, stdin=stdin)
    finally:
        os.close(namespace)
    if done.status != 0:
        said = done.stderr.text.strip()
        raise HostError(Reason.REMOUNT_FAILED, f"a sandbox's mounts could not be renewed: {said}")

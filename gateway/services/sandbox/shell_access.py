"""What a sandbox's mounts let a shell do with one path, for `gatewayd why`."""

import json
from contextlib import suppress
from typing import NamedTuple

from gateway.core.grants import Grant
from gateway.core.text import readable
from gateway.system.paths import is_within
from gateway.system.sandbox import Mount

# Among the grant's files. An agent runs in the first sandbox, and later ones may mask more.
_FIRST, _LAST = "first-mounts.json", "last-mounts.json"


class ShellAccess(NamedTuple):
    """Whether a shell may read or write a path, with the reason in words."""

    allowed: bool
    rule: str


def note_mounts(grant: Grant, mounts: list[Mount]) -> None:
    # Unlike msgspec, the standard library carries a name that is not UTF-8.
    rows = [(mount.kind, mount.path, mount.source, mount.guarded) for mount in mounts]
    name = _LAST if (grant.directory.path / _FIRST).exists() else _FIRST
    grant.files.write(name, json.dumps(rows).encode())


def noted_mounts(grant: Grant) -> list[list[Mount]]:
    """The mounts of the grant's first sandbox and of its last."""
    found = []
    for name in (_FIRST, _LAST):
        with suppress(OSError):
            found.append([Mount(*row) for row in json.loads(grant.files.read(name))])
    return found


def nearest_mount(mounts: list[Mount], path: str) -> Mount | None:
    """The mount that decides what is at `path`. Of two at one place, that is the later."""
    above = [mount for mount in reversed(mounts) if is_within(path, mount.path)]
    return max(above, key=lambda mount: len(mount.path), default=None)


def decide(mounts: list[Mount], root: str, operation: str, path: str) -> ShellAccess:
    nearest = nearest_mount(mounts, path)
    if nearest is None or nearest.kind in ("hide-folder", "scratch", "link"):
        return ShellAccess(False, "it is not mounted in the sandbox")
    place = readable(nearest.path)
    if nearest.kind == "hide-file":
        return ShellAccess(False, "it is masked, and reads as empty")
    if nearest.kind == "text" or (nearest.source and not nearest.guarded):
        return ShellAccess(False, f"the sandbox has a {place} of its own, in place of yours")
    if operation == "write" and nearest.kind == "read":
        return ShellAccess(False, f"{place} is mounted read-only")
    rule = f"{place} is mounted {'writable' if nearest.kind == 'write' else 'read-only'}"
    if is_within(path, root):
        rule += ", and mounts protect only untracked secrets and settings that exist at launch"
    return ShellAccess(True, rule)

"""Pins and masks that a running sandbox has lost.

When a file is replaced or deleted outside, as Git and editors do, Linux unmounts whatever other
namespaces have mounted on it.
"""

import os
import stat
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from gateway.system import nofollow
from gateway.system.kill import wrappers
from gateway.system.process_identity import Identity
from gateway.system.sandbox import Mount, mount_point_above
from gateway.system.stale_mounts import Changes, mounts_of


class Pin(NamedTuple):
    """A mount that covers one of the user's files or folders, inside a mount that shows it."""

    path: str
    shown: str  # The folder that the outer mount shows.
    on_host: str
    cover: str | None  # What the sandbox reads there. None for the real thing.


def pins_among(mounts: Sequence[Mount]) -> list[Pin]:
    by_path, pins = {mount.path: mount for mount in mounts}, []
    for path, mount in by_path.items():
        above = mount_point_above(path, by_path)
        outer = by_path.get(above)
        # A source that is not guarded is gatewayd's own folder.
        if outer and outer.kind in ("read", "write") and (outer.guarded or not outer.source):
            cover = mount.content if mount.kind in ("hide-file", "text") else None
            if cover is not None or (mount.kind, outer.kind) == ("read", "write"):
                shown = outer.source or above
                pins.append(Pin(path, shown, on_host=shown + path.removeprefix(above), cover=cover))
    return pins


def find_lifted(pins: Mapping[str, Sequence[Pin]]) -> list[tuple[str, Changes]]:
    """The changes that put back the pins that running sandboxes have lost. It blocks.

    The keys of `pins` are folders that only the sandboxes in question have mounted. Each result
    comes with its key.
    """
    found, seen = [], {os.stat("/proc/self/ns/mnt").st_ino}
    for inside in wrappers():
        with suppress(OSError):  # It has exited, or is another user's.
            if (namespace := os.stat(f"/proc/{inside.pid}/ns/mnt").st_ino) not in seen:
                seen.add(namespace)
                mounted = {mount.path for mount in mounts_of(inside)}
                for mark in mounted.intersection(pins):
                    lifted = [p for p in pins[mark] if p.path not in mounted and _shows(inside, p)]
                    if lifted:
                        steps = [("pin", pin.path) for pin in lifted]
                        covers = {p.path: p.cover for p in lifted if p.cover is not None}
                        found.append((mark, Changes(inside, steps, covers)))
    return found


def _shows(inside: Identity, pin: Pin) -> bool:
    """Whether the sandbox now sees the user's own file or folder at the pin's path."""
    real = nofollow.status(pin.on_host)
    if real and (stat.S_ISREG(real.st_mode) or (stat.S_ISDIR(real.st_mode) and pin.cover is None)):
        with suppress(OSError):
            return os.path.samestat(real, os.lstat(f"/proc/{inside.pid}/root{pin.path}"))
    return False

"""A sandbox's own home and /tmp."""

import hashlib
import os
from pathlib import Path

import msgspec

from gateway.core.grants import Grant
from gateway.system.paths import Paths, is_within, workspace_hash
from gateway.system.private_files import make_private_directory
from gateway.system.sandbox import Mount


def home_of(paths: Paths, grant: Grant) -> Path:
    """It lasts across generations. Other rights get another home, or a narrow grant could leave a
    start-up file for a wide one to run."""
    rights = msgspec.json.encode([(g.name, g.record.profile.identity()) for g in grant.lineage])
    label = "".join(c for c in grant.name if c.isalnum())[:24]
    name = f"{label}-{hashlib.sha256(rights).hexdigest()[:12]}"
    return paths.cache / "homes" / workspace_hash(grant.workspace.path) / name


def tmp_of(paths: Paths, grant: Grant) -> Path:
    """A real folder, so that a pane and its execs share it."""
    return paths.cache / "tmp" / grant.record.key


def private_mounts(paths: Paths, grant: Grant, home: str) -> list[Mount]:
    places = {"/tmp": tmp_of(paths, grant), home: home_of(paths, grant)}
    for directory in (paths.cache, *places.values()):
        make_private_directory(directory)
    return [Mount("write", path, str(directory)) for path, directory in places.items()]


def clear_mount_points(mounts: list[Mount]) -> None:
    """bubblewrap makes mount points in these folders, and must find no symlink on the way."""
    for private in (m for m in mounts if m.kind == "write" and m.source):
        for mount in mounts:
            if mount is not private and is_within(mount.path, private.path):
                path = private.source
                for name in mount.path.removeprefix(private.path).strip("/").split("/"):
                    path = f"{path}/{name}"
                    if os.path.islink(path):
                        os.unlink(path)

"""The folders that a sandbox has in place of the user's: its home, /tmp and package stores."""

import dataclasses
import hashlib
import os
from contextlib import suppress
from pathlib import Path

import msgspec

from gateway.core.config import KEYS_THAT_OPEN_NOTHING
from gateway.core.grants import Grant
from gateway.core.rules import Rules
from gateway.system import mount_points
from gateway.system.paths import Paths
from gateway.system.private_files import make_private_directory
from gateway.system.sandbox import Mount, mount_point_above


def home_of(paths: Paths, grant: Grant) -> Path:
    """The folder that is the grant's home directory. It lasts across generations.

    Other rights get another home, or a narrow grant could leave a start-up file for a wide one to
    run.
    """
    profiles = (
        (g.name, g.record.amendment.extras.added_to(g.record.profile)) for g in grant.lineage
    )
    rights = msgspec.json.encode([(name, profile.identity()) for name, profile in profiles])
    label = "".join(c for c in grant.name if c.isalnum())[:24]
    name = f"{label}-{hashlib.sha256(rights).hexdigest()[:12]}"
    return paths.sandbox_homes(grant.workspace.path) / name


def stores_of(paths: Paths, grant: Grant, rules: Rules) -> Path:
    """The folder for package stores and agents' settings, which grants of equal rights share.

    If grants with different rights shared it, one could leave code for another.
    """
    rights = {field.name: getattr(rules, field.name) for field in dataclasses.fields(rules)}
    for key in (*KEYS_THAT_OPEN_NOTHING, "allow_secrets", "hosts", "keys"):
        del rights[key]
    if rules.hosts:  # As they were at the start: a host that is allowed later moves nothing.
        profiles = (g.record.amendment.extras.added_to(g.record.profile) for g in grant.lineage)
        rights["hosts"] = {profile.hosts for profile in profiles if profile.hosts}
        rights["keys"] = rules.keys
    if rules.allow_secrets:
        rights["allow_secrets"] = {globs.patterns for _, globs in rules.allow_secrets}
    rights["read"] = {globs.patterns for _, globs in rules.read}
    rights["write"] = {globs.patterns for _, globs in rules.write}
    digest = hashlib.sha256(msgspec.json.encode(rights, order="sorted")).hexdigest()
    # No home has such a name, since a home's label has no dot.
    return paths.sandbox_homes(grant.workspace.path) / f"stores.{digest[:16]}"


def tmp_of(paths: Paths, grant: Grant) -> Path:
    """The grant's /tmp. It is a real folder, so that a pane and its execs share it."""
    return paths.cache / "tmp" / grant.record.key


def private_mounts(paths: Paths, grant: Grant, home: str) -> list[Mount]:
    places = {"/tmp": tmp_of(paths, grant), home: home_of(paths, grant)}
    for directory in (paths.cache, *places.values()):
        make_private_directory(directory)
    return [Mount("write", path, str(directory)) for path, directory in places.items()]


def clear_mount_points(mounts: list[Mount]) -> None:
    """Clear the places in the private folders where bubblewrap will make mount points.

    It must find no symlink on the way, and nothing of another type, with which one grant could stop
    the launches of the others.
    """
    by_path = {mount.path: mount for mount in mounts}
    for path, mount in by_path.items():
        above = mount_point_above(path, by_path)
        outer = by_path.get(above)
        # A guarded source is the user's own folder.
        if not outer or outer.kind != "write" or not outer.source or outer.guarded:
            continue
        if mount.kind in ("read", "write"):
            if not os.path.exists(mount.source or path):
                continue
            is_folder = os.path.isdir(mount.source or path)
        else:
            is_folder = mount.kind in ("hide-folder", "scratch")
        inside = path.removeprefix(f"{above}/")
        with (
            suppress(OSError),  # It is being changed just now. bubblewrap says so if that matters.
            mount_points.parent_of(outer.source, inside, make=True) as (parent, name),
        ):
            mount_points.make_way(parent, name, is_folder=is_folder)

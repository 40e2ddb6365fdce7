"""The folders of a project, such as `node_modules`, that a provider is given as they are."""

import glob
import os
from typing import NamedTuple

from gateway.core.authority import Authority
from gateway.core.config import Action, ProviderSettings
from gateway.core.globs import Globs, compiled
from gateway.services.checks.sanitize import Failure
from gateway.services.sandbox.protection import walk
from gateway.system.paths import is_within
from gateway.system.sandbox import Mount, guarded, hidden

MAX_FOLDERS = 512


class Dependencies(NamedTuple):
    """The dependency folders of one root. Two values differ once a folder has been made anew."""

    root: str = ""
    inodes: dict[str, int] = {}  # By absolute path.


def find(caller: Authority, settings: ProviderSettings) -> Dependencies:
    """The dependency folders that both the caller and the provider may read whole.

    It reads the disk, so call it in a worker thread.
    """
    root = caller.root
    inodes: dict[str, int] = {}
    scopes = [compiled(settings.read), *(globs for _, globs in caller.rules.read)]
    patterns = settings.dependencies if Action.FILES_READ in caller.rules.actions else ()
    for pattern in patterns:
        for folder in sorted(glob.glob(f"{pattern.rstrip('/')}/", root_dir=root.path)):
            path = os.path.normpath(f"{root.path}/{folder}")
            relative = os.path.relpath(path, root.path)
            if (
                path != root.path
                and guarded(path)
                and ".git" not in relative.split("/")
                and not any(is_within(path, outer) for outer in inodes)
                and all(_covers_whole(globs, relative) for globs in scopes)
                and not caller.policy.is_secret(root, f"{relative}/")
                and not any(is_within(own, path) for own in caller.policy.own_places)
                and caller.can_read(relative, directory=True)
            ):
                inodes[path] = os.lstat(path).st_ino
            if len(inodes) > MAX_FOLDERS:
                raise Failure("unavailable", "health", f"it has over {MAX_FOLDERS} dependencies")
    return Dependencies(root.path, inodes) if inodes else Dependencies()


def _covers_whole(globs: Globs, folder: str) -> bool:
    left_out = tuple(pattern[1:] for pattern in globs.patterns if pattern.startswith("!"))
    return globs.covers(f"{folder}/") and not (left_out and compiled(left_out).reaches(folder))


def mounts(caller: Authority, found: Dependencies, scratch_bytes: int) -> list[Mount]:
    """The mounts that show the folders, in an otherwise empty root, with secrets hidden.

    Each is at its own path, which its scripts and symlinks name. This reads the disk, so call it in
    a worker thread.
    """
    if not found.inodes:
        return []
    protection = walk(caller.policy, caller.root, list(found.inodes)).protection
    return [
        Mount("scratch", found.root, size=scratch_bytes),
        *(mount for folder in found.inodes for mount in guarded(folder)),
        *(hidden(f"{found.root}/{path}") for path in (*protection.secrets, *protection.unlisted)),
    ]

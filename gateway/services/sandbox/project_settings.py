"""An agent's settings in the project, such as `.claude`, which are read-only in a sandbox.

The program must still save "don't ask again" there, or take a lock. So it gets a private folder
in that place, in which the project's entries are read-only.
"""

import os
import stat
from pathlib import Path

from gateway.core.config import AgentKind
from gateway.services.sandbox.followed_files import Followed, PrivateFolder
from gateway.system import nofollow
from gateway.system.paths import workspace_hash
from gateway.system.private_files import make_private_directory
from gateway.system.sandbox import Mount, guarded
from gateway.system.settings_copy import Copy

MAX_ENTRIES = 64  # A folder with more stays read-only as a whole.
_MAX_COPIED_BYTES = 1 << 20


def with_private_settings(
    mounts: list[Mount], kind: AgentKind, root: str, stores: Path, followed: Followed
) -> list[Mount]:
    """The root's `mounts`, with a private folder over the agent's settings. It blocks.

    The files that must be kept in step with the user's are added to `followed`.
    """
    by_path, copies = {mount.path: mount for mount in mounts}, followed.copies
    for path in (f"{root}/{name}" for name in kind.project_writable):
        folder = os.path.dirname(path)
        own = f"{os.path.realpath(stores)}/project-{workspace_hash(folder)}"
        names = nofollow.names(folder, MAX_ENTRIES + 1)
        writable = Copy(path, f"{own}/{os.path.basename(path)}", f"{own}.base/.writable")
        if _is_pinned(by_path.get(path)) and os.path.isfile(path):  # As in a linked worktree.
            by_path[path] = Mount("write", path, writable.own)
        elif _is_pinned(by_path.get(folder)) and len(names) <= MAX_ENTRIES:
            by_path[folder] = Mount("write", folder, own)
            followed.folders.append(PrivateFolder(own, folder, os.path.basename(path)))
            for name in nofollow.names(own, 2 * MAX_ENTRIES):
                if name not in names and f"{own}/{name}" != writable.own:
                    _remove_mount_point(f"{own}/{name}")
            for entry in (f"{folder}/{name}" for name in names):
                if entry != path and entry not in by_path:
                    by_path |= {m.path: m for m in _read_only(entry, own, copies)}
        else:
            continue
        make_private_directory(Path(own))
        if path not in by_path or by_path[path].kind == "write":  # Not if it is masked.
            copies.append(writable)
    return list(by_path.values())


def _is_pinned(mount: Mount | None) -> bool:
    return mount is not None and mount.kind == "read"


def _read_only(path: str, own: str, copies: list[Copy]) -> list[Mount]:
    """The mounts that show one of the project's entries read-only in the private folder.

    A file is a copy, since a mount would go on showing it after Git has replaced it outside.
    """
    name, found = os.path.basename(path), os.lstat(path)
    if stat.S_ISLNK(found.st_mode):
        nofollow.link(f"{own}/{name}", os.readlink(path))
        return []
    if not stat.S_ISREG(found.st_mode) or found.st_size > _MAX_COPIED_BYTES:
        return guarded(path)
    copies.append(Copy(path, f"{own}.shown/{name}", f"{own}.base/{name}"))
    return [Mount("read", path, copies[-1].own)]


def _remove_mount_point(path: str) -> None:
    """Remove what an earlier mount left, or Git inside would find a file that the project lacks."""
    found = nofollow.status(path)
    if found and (stat.S_ISLNK(found.st_mode) or not found.st_size):
        nofollow.remove(path)

"""A writable folder of gatewayd's that also has the entries of one of the user's.

A version manager installs new versions beside the old ones, and looks in one folder for both.
An overlay file system would need a newer kernel and bubblewrap, and cannot be shared by running
sandboxes. So the user's symlinks and small files are copied, and the rest is mounted one by one.
"""

import json
import os
import stat
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gateway.system import mount_points
from gateway.system.private_files import write_private_file
from gateway.system.toolchains import read_real_file

MAX_ENTRIES = 8192
MAX_COPIED_BYTES = 64 << 10
_updating = threading.Lock()


class Entry(NamedTuple):
    """One of the user's entries, and how the private folder gets it."""

    kind: str  # `folder`, `link`, `copy` or `mount`.
    version: str  # A link's target, or what changes when a copied file does.


def entries_of(folder: str, depth_of: Callable[[str], int]) -> dict[str, Entry] | None:
    """The entries of the user's `folder` by relative path, or None if there are too many.

    `depth_of` says how many names a whole entry's path has, or 0 for a path to leave out.
    """
    found: dict[str, Entry] = {}
    ahead = [""]
    while ahead:
        above = ahead.pop()
        with suppress(OSError), os.scandir(f"{folder}/{above}") as listing:
            for entry in listing:
                path = above + entry.name
                if len(found) >= MAX_ENTRIES:
                    return None
                if not (depth := depth_of(path)):
                    continue
                if entry.is_symlink():
                    found[path] = Entry("link", os.readlink(entry.path))
                elif entry.is_dir() and path.count("/") + 1 < depth:
                    found[path] = Entry("folder", "")
                    ahead.append(path + "/")
                elif entry.is_file() and (state := entry.stat()).st_size <= MAX_COPIED_BYTES:
                    found[path] = Entry("copy", f"{state.st_size} {state.st_ctime_ns}")
                elif entry.is_dir() or entry.is_file():
                    found[path] = Entry("mount", "")
    return found


def update(own: Path, users: str, entries: dict[str, Entry]) -> None:
    """Give `own` the `entries` of the real folder `users`, and take away those that have gone."""
    record = own.with_name(f"{own.name}.json")  # Beside it, where no sandbox can write.
    with _updating:
        before: dict[str, Entry] = {}
        with suppress(OSError, ValueError, TypeError, AttributeError):
            before = {path: Entry(*row) for path, row in json.loads(record.read_bytes()).items()}
        for path, entry in reversed(before.items()):  # A folder after its entries.
            if entries.get(path) != entry:
                with suppress(OSError):  # A sandbox has put something of its own there.
                    _remove(str(own), path)
        for path, entry in entries.items():
            is_current = before.get(path) == entry and os.path.lexists(f"{own}/{path}")
            if entry.kind != "mount" and not is_current:
                with suppress(OSError):  # The same, or the user has just removed it.
                    _copy(str(own), users, path, entry)
        if entries != before:
            write_private_file(record, json.dumps(entries).encode())


def _remove(own: str, path: str) -> None:
    with mount_points.parent_of(own, path, make=False) as (parent, name):
        if stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode):
            os.rmdir(name, dir_fd=parent)
        else:
            os.unlink(name, dir_fd=parent)


def _copy(own: str, users: str, path: str, entry: Entry) -> None:
    with mount_points.parent_of(own, path, make=True) as (parent, name):
        mount_points.make_way(parent, name, is_folder=entry.kind == "folder")
        if entry.kind == "folder":
            os.mkdir(name, 0o700, dir_fd=parent)
            return
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=parent)
        if entry.kind == "link":
            os.symlink(entry.version, name, dir_fd=parent)
            return
        content = read_real_file(f"{users}/{path}", MAX_COPIED_BYTES)
        mode = 0o700 if os.access(f"{users}/{path}", os.X_OK) else 0o600
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with open(os.open(name, flags, mode, dir_fd=parent), "wb") as file:
            file.write(content)

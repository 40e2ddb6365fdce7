"""The ids of content, on disk. A file is hashed again only if it changed."""

import errno
import hashlib
import os
import time
from collections.abc import Iterable
from typing import NamedTuple

import trio

from gateway.core.workspaces import Root
from gateway.services.checks.asp import blob_id
from gateway.services.files.paths import STAGING_PREFIX, is_clean
from gateway.services.repo.contents import object_header
from gateway.system import directories

_OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)
_SALT = os.urandom(16)
_SETTLED_NS = 50_000_000  # A file newer than this could change again within one clock tick.


class Hashed(NamedTuple):
    signature: tuple[int, ...] | None
    blob: str
    git_object: str


async def blobs_on_disk(root: Root, paths: Iterable[str]) -> dict[str, str | None]:
    """By content, never by time. None for a path that holds no file."""
    hashed = await trio.to_thread.run_sync(hash_all, root, list(paths), {}, "sha1")
    return {path: hashed[path].blob if path in hashed else None for path in paths}


def _is_content(path: str) -> bool:
    """Not a write's temporary file, and not a way out of the root that a forged index names."""
    *folders, name = path.split("/")
    is_temporary = name.startswith(STAGING_PREFIX) and name.endswith(".tmp")
    return is_clean(path) or not (is_temporary or {"", ".", ".."} & {*folders, name})


def _unreadable(path: str, found: os.stat_result | None) -> Hashed:
    """An id that no content has. Only a check that needs this file is then incomplete."""
    blob = blob_id(_SALT + os.fsencode(f"{path}\0{found and directories.signature(found)}"))
    return Hashed(None, blob, blob)


def hash_all(
    root: Root, paths: list[str], known: dict[str, Hashed], algorithm: str
) -> dict[str, Hashed]:
    hashed, settled = {}, time.time_ns() - _SETTLED_NS
    for path in paths:
        found = None
        try:
            # Only the comparison uses this lookup. Content is read without following symlinks.
            entry, found = known.get(path), os.lstat(path, dir_fd=root.fd)
            if entry and entry.signature == directories.signature(found):
                hashed[path] = entry
                continue
            if not _is_content(path):
                continue
            trio.from_thread.check_cancelled()
            fd, found = directories.open_file(root.fd, path)
        except OSError as error:
            if error.errno in _OUT_OF_DESCRIPTORS:
                raise
            if isinstance(error, PermissionError) and _is_content(path):
                hashed[path] = _unreadable(path, found)
            continue  # Otherwise deleted, or not a regular file.
        ours, gits = hashlib.sha256(), hashlib.new(algorithm, object_header(found.st_size))
        with open(fd, "rb", buffering=0) as file:
            while chunk := file.read(1 << 16):
                trio.from_thread.check_cancelled()
                ours.update(chunk)
                gits.update(chunk)
        signature = directories.signature(found) if found.st_ctime_ns < settled else None
        hashed[path] = Hashed(signature, f"blob:sha256:{ours.hexdigest()}", gits.hexdigest())
    return hashed

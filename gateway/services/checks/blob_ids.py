"""The blob ids of files on disk. A file is hashed again only if it has changed."""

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
from gateway.system import directories

_OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)
_SALT = os.urandom(16)
_SETTLED_NS = 50_000_000  # A file newer than this could change again within one clock tick.


class Hashed(NamedTuple):
    """A file's blob id, and its `stat` signature if that can be trusted to show a change."""

    signature: tuple[int, ...] | None
    blob: str


async def blobs_on_disk(root: Root, paths: Iterable[str]) -> dict[str, str | None]:
    """Each path's blob id, from its content and never its times. None if it holds no file."""
    hashed = await trio.to_thread.run_sync(hash_all, root, list(paths), {})
    return {path: hashed[path].blob if path in hashed else None for path in paths}


def is_content(path: str) -> bool:
    """Whether a path is a real file's: not a write's temporary file, nor outside the root.

    A forged Git index can name a path that leads out of the root.
    """
    *folders, name = path.split("/")
    is_temporary = name.startswith(STAGING_PREFIX) and name.endswith(".tmp")
    return is_clean(path) or not (is_temporary or {"", ".", ".."} & {*folders, name})


def unknown_blob(name: str) -> str:
    """An id that no content has. Only a check that needs this file is then incomplete."""
    return blob_id(_SALT + os.fsencode(name))


def hash_all(root: Root, paths: list[str], known: dict[str, Hashed]) -> dict[str, Hashed]:
    hashed = {}
    settled = time.time_ns() - _SETTLED_NS
    for path in paths:
        found = None
        try:
            # Only the comparison uses this lookup. Content is read without following symlinks.
            entry, found = known.get(path), os.lstat(path, dir_fd=root.fd)
            if entry and entry.signature == directories.signature(found):
                hashed[path] = entry
                continue
            if not is_content(path):
                continue
            trio.from_thread.check_cancelled()
            fd, found = directories.open_file(root.fd, path)
        except OSError as error:
            if error.errno in _OUT_OF_DESCRIPTORS:
                raise
            if isinstance(error, PermissionError) and is_content(path):
                state = found and directories.signature(found)
                hashed[path] = Hashed(None, unknown_blob(f"{path}\0{state}"))
            continue  # Otherwise deleted, or not a regular file.
        digest = hashlib.sha256()
        with open(fd, "rb", buffering=0) as file:
            while chunk := file.read(1 << 16):
                trio.from_thread.check_cancelled()
                digest.update(chunk)
        signature = directories.signature(found) if found.st_ctime_ns < settled else None
        hashed[path] = Hashed(signature, f"blob:sha256:{digest.hexdigest()}")
    return hashed

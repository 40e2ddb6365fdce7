"""Anchors, which tie a memory to files and tell when those have changed.

These functions read the disk, so call them in a worker thread.
"""

import hashlib
import os
from functools import lru_cache

from gateway.core.authority import Authority
from gateway.core.errors import invalid_params
from gateway.services.files.paths import parse_path
from gateway.services.memory.model import Anchor, Memory, Place
from gateway.services.memory.store import Record, StoredAnchor
from gateway.system import directories
from gateway.system.paths import is_within

_MAX_HASHED_BYTES = 64 << 20
_FOLDER, _ABSENT = "folder", "absent"


def relative_path(authority: Authority, path: str) -> str:
    """The path relative to the root. Callers may give it absolute, or with a leading `./`."""
    path = os.path.normpath(path)
    if os.path.isabs(path):
        roots = authority.root.path, authority.grant.workspace.path
        root = next((root for root in roots if is_within(path, root)), None)
        if root is None:
            raise invalid_params(f"{path} is outside the workspace")
        path = os.path.relpath(path, root)
    return parse_path(path)


def pin(authority: Authority, place: Place) -> StoredAnchor:
    """The anchor to store for a place, with the fingerprint that its file has now."""
    path = relative_path(authority, place.path)
    fingerprint = _fingerprint(authority, path)
    authority.require_read(path, directory=fingerprint == _FOLDER)
    return StoredAnchor(path or ".", place.symbol, fingerprint)


def missing(pinned: list[StoredAnchor]) -> list[str]:
    return list(dict.fromkeys(a.path for a in pinned if a.fingerprint == _ABSENT))


def may_see(authority: Authority, anchor: StoredAnchor) -> bool:
    return authority.can_read(parse_path(anchor.path), directory=anchor.fingerprint == _FOLDER)


def to_memory(authority: Authority, record: Record) -> Memory:
    """The memory as this grant is shown it, with each anchor marked stale or not.

    Anchors outside the grant's read scope are left out, since staleness tells about the file.
    """
    anchors = [
        Anchor(a.path, a.symbol, stale=_fingerprint(authority, parse_path(a.path)) != a.fingerprint)
        for a in record.anchors
        if may_see(authority, a)
    ]
    return Memory(
        id=record.id,
        content=record.content,
        kind=record.kind,
        tags=record.tags,
        anchors=anchors,
        created_at=record.created_at,
        agent_id=record.agent_id,
        grant=record.grant,
        generation=record.generation,
    )


def _fingerprint(authority: Authority, path: str) -> str:
    try:
        found = directories.require_regular(directories.stat_beneath(authority.root.fd, path))
        if found.st_size > _MAX_HASHED_BYTES:
            return f"{found.st_size}:{found.st_mtime_ns}"
        return _hash(authority.root.fd, path, directories.signature(found))
    except IsADirectoryError:
        return _FOLDER
    except OSError:
        return _ABSENT


@lru_cache(maxsize=4096)
def _hash(root: int, path: str, _signature: tuple[int, ...]) -> str:
    return hashlib.sha256(directories.read_file(root, path, _MAX_HASHED_BYTES)).hexdigest()

"""Git's lock files, for the files that the daemon replaces by itself."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from gateway.core.errors import Refused
from gateway.system import nofollow
from gateway.system.reasons import Reason

_OURS = b"held by gatewayd "
_THIS_DAEMON = _OURS + os.urandom(8).hex().encode()


def is_locked(path: str) -> bool:
    """Whether `path` has a lock file, other than one that a killed daemon left behind."""
    holder = nofollow.read(f"{path}.lock", len(_THIS_DAEMON)) or b""
    is_stale = holder.startswith(_OURS) and holder != _THIS_DAEMON
    return os.path.lexists(f"{path}.lock") and not is_stale


def remove_if_stale(path: str) -> None:
    """Remove the lock on `path` if a killed daemon left it behind."""
    if nofollow.read(f"{path}.lock", len(_THIS_DAEMON)) and not is_locked(path):
        nofollow.remove(f"{path}.lock")


def busy(path: str) -> Refused:
    return Refused(Reason.GIT_BUSY, f"{path}.lock exists; if no Git is running, remove it")


@contextmanager
def locked(path: str) -> Iterator[None]:
    """Hold Git's lock on `path` for the block.

    Hold it only for a rename or two: after a crash, Git refuses to work until a daemon starts.
    """
    remove_if_stale(path)
    try:
        nofollow.create(f"{path}.lock", _THIS_DAEMON)
    except FileExistsError:
        raise busy(path) from None
    try:
        yield
    finally:
        nofollow.remove(f"{path}.lock")

"""Git's lock files, for the files that the daemon replaces by itself."""

from collections.abc import Iterator
from contextlib import contextmanager

from gateway.core.errors import Refused
from gateway.system import nofollow


@contextmanager
def locked(path: str) -> Iterator[None]:
    """Hold it only for a rename or two: a crash would leave it, and Git would then refuse."""
    try:
        nofollow.create(f"{path}.lock")
    except FileExistsError:
        raise Refused("git_busy", f"{path}.lock exists; if no Git is running, remove it") from None
    try:
        yield
    finally:
        nofollow.remove(f"{path}.lock")

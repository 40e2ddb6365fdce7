"""Changes to the user's index, made on a copy so that Git needs no write access to `.git`."""

import os
from pathlib import Path

from gateway.core.errors import Refused
from gateway.services.repo.index_rows import MAX_INDEX_BYTES
from gateway.services.repo.locks import locked, remove_if_stale
from gateway.system import nofollow
from gateway.system.directories import signature
from gateway.system.reasons import Reason

_STAGED = "gatewayd-index"
_MAX_NAMES = 4096


def version_of(git_dir: str) -> str:
    """A string that changes whenever the index does."""
    found = nofollow.status(f"{git_dir}/index")
    return str(signature(found)) if found else "none"


def copy_out(git_dir: str, copy: Path) -> str:
    """Copy the index, and return the version that was copied.

    It blocks.

    The copy keeps the time, by which Git knows the entries that it cannot trust.
    """
    if not nofollow.status(file := f"{git_dir}/index"):
        return "none"
    with nofollow.open_regular(file) as source:
        found = os.fstat(source.fileno())
        if found.st_size > MAX_INDEX_BYTES:
            raise Refused(Reason.GIT_QUERY_FAILED, f"{file} is over 1 GiB")
        copy.write_bytes(source.read(found.st_size))
    os.utime(copy, ns=(found.st_atime_ns, found.st_mtime_ns))
    return str(signature(found))


def install(copy: Path, git_dir: str, version: str) -> str:
    """Put the copy in the index's place if that is still `version`.

    Returns the new version. It blocks.
    """
    staged = f"{git_dir}/{_STAGED}"
    with nofollow.open_regular(os.path.realpath(copy.parent) + f"/{copy.name}") as source:
        built = os.fstat(source.fileno())
        with nofollow.replacing(staged) as file:
            file.write(source.read())
            file.flush()
            os.utime(file.fileno(), ns=(built.st_atime_ns, built.st_mtime_ns))
    try:
        with locked(f"{git_dir}/index"):
            if version_of(git_dir) != version:
                raise Refused(Reason.GIT_BUSY, f"{git_dir}/index is changing")
            nofollow.rename(staged, "index")
            return version_of(git_dir)
    finally:
        nofollow.remove(staged)


def clear_after_crash(git_dir: str) -> None:
    """Remove the lock and the half-written files of a killed daemon. Call it before any change."""
    remove_if_stale(f"{git_dir}/index")
    for name in nofollow.names(git_dir, _MAX_NAMES):
        if name == _STAGED or nofollow.is_staging_name(name):
            nofollow.remove(f"{git_dir}/{name}")

"""Changes to a folder that a running sandbox can write, made without being led out of it."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_FLAGS = os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY


@contextmanager
def parent_of(top: str, path: str, *, make: bool) -> Iterator[tuple[int, str]]:
    """The open folder that holds the relative `path`, and its name there.

    With `make`, each folder on the way is made, or put right.
    """
    *folders, name = path.split("/")
    here = os.open(top, _FLAGS)
    try:
        for folder in folders:
            if make:
                _let_owner_in(here)
                make_way(here, folder, is_folder=True)
                with suppress(FileExistsError):
                    os.mkdir(folder, 0o700, dir_fd=here)
            child = os.open(folder, _FLAGS, dir_fd=here)
            os.close(here)
            here = child
        if make:
            _let_owner_in(here)
        yield here, name
    finally:
        os.close(here)


def _let_owner_in(folder: int) -> None:
    if (mode := stat.S_IMODE(os.fstat(folder).st_mode)) & 0o700 != 0o700:
        os.chmod(f"/proc/self/fd/{folder}", mode | 0o700)


def make_way(parent: int, name: str, *, is_folder: bool) -> None:
    """Remove a symlink there, and rename whatever else is of the wrong type."""
    with suppress(FileNotFoundError):
        mode = os.lstat(name, dir_fd=parent).st_mode
        if stat.S_ISLNK(mode):
            os.unlink(name, dir_fd=parent)
        elif not (stat.S_ISDIR(mode) if is_folder else stat.S_ISREG(mode)):
            aside = f"{name[:50]}.moved-{os.urandom(4).hex()}"
            os.rename(name, aside, src_dir_fd=parent, dst_dir_fd=parent)


def remove_placeholder(top: str, path: str) -> None:
    """Remove the empty read-only file that an earlier mount left at `path`, if there is one."""
    with suppress(OSError):
        found = os.lstat(f"{top}/{path}")
        if stat.S_ISREG(found.st_mode) and not found.st_size and not found.st_mode & 0o222:
            with parent_of(top, path, make=False) as (parent, name):
                os.unlink(name, dir_fd=parent)

"""gatewayd's own directories and files, which no other user may open."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from gateway.system.errors import HostError
from gateway.system.reasons import Reason


def make_private_directory(path: Path) -> None:
    """Create `path` with mode 0700, or check that the one found there is this user's."""
    if not path.parent.exists():
        make_private_directory(path.parent)
    with suppress(FileExistsError):
        path.mkdir(mode=0o700)
    found = path.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
        raise HostError(
            Reason.INSECURE_DIRECTORY,
            f"{path} is not a directory that you own (its owner is uid {found.st_uid}); "
            "remove it, or set GATEWAYD_HOME to another place",
        )
    if found.st_mode & 0o077:
        path.chmod(0o700)


def write_private_file(path: Path, content: bytes, mode: int = 0o600) -> None:
    """Replace `path` in one step, so that a reader never sees half of it."""
    staged = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)

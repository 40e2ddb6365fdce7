"""A login file that a sandbox and the user both keep fresh.

Agents refresh a token by renaming a new file over the old one. That needs a writable folder, and
the user's own holds their settings too. So the sandbox gets a folder beside the login that has
only a hard link to it. When one side renames, `keep_in_step` links the other to the new file.

Codex refuses to replace a file that has two links, inside and outside alike. A mount cannot be
renamed over, and a symlink from the user's side would let the sandbox choose what the user's Codex
overwrites. So for Codex that folder has a twin of the file, for as long as a sandbox needs it.
"""

import hashlib
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from gateway.system import nofollow

FOLDER = ".gatewayd-login"  # In the agent's own folder, which is on the login's file system.
INSIDE = f"/{FOLDER}"
MAX_BYTES = 1 << 20


class Login(NamedTuple):
    """A login file of the user's and the places where a sandbox has it, by their real paths."""

    users: str
    folder: str  # The `FOLDER` of the user's.
    symlink: str  # Where the agent looks for it, in its private settings folder.
    can_be_linked: bool

    @property
    def shared(self) -> str:
        return f"{mounted_part(self.folder)}/{os.path.basename(self.symlink)}"

    @property
    def record(self) -> str:
        """The file with the version that both sides last had, which tells whose is the new one."""
        return f"{self.folder}/{os.path.basename(self.symlink)}.version"

    def version_of(self, path: str) -> bytes:
        """A file's inode number, or its digest if it is copied.

        Empty for all but a regular file.
        """
        if not self.can_be_linked:
            return _digest(nofollow.read(path, MAX_BYTES))
        found = nofollow.status(path)
        return b"%d" % found.st_ino if found and stat.S_ISREG(found.st_mode) else b""


def mounted_part(folder: str) -> str:
    return f"{folder}/shared"


def keep_in_step(login: Login) -> None:
    """Pass a new login file to the other side. If both have one, the user's stays. It blocks."""
    for folder in (login.folder, mounted_part(login.folder)):
        nofollow.make_folder(folder)
    pass_on = _link if login.can_be_linked else _copy
    version_of = login.version_of
    users = version_of(login.users)
    agreed = nofollow.read(login.record, 64) or b""

    def is_unchanged() -> bool:
        return version_of(login.users) == users

    # Only a version that was passed on is recorded, since either file may be replaced meanwhile.
    if users != agreed:
        if users:
            agreed = pass_on(login.users, login.shared)
        else:
            agreed = b""
            nofollow.remove(login.shared)
    elif nofollow.read(login.symlink, MAX_BYTES):  # Some programs rename over the symlink itself.
        _copy(login.symlink, login.users, is_unchanged)
        agreed = pass_on(login.users, login.shared)
    elif version_of(login.shared) != agreed and nofollow.read(login.shared, MAX_BYTES):
        agreed = pass_on(login.shared, login.users, is_unchanged) or agreed
    elif users and not _is_file(login.shared):
        agreed = pass_on(login.users, login.shared)
    nofollow.write(login.record, agreed, 0o600)
    nofollow.link(login.symlink, f"{INSIDE}/{os.path.basename(login.symlink)}")


def _is_file(path: str) -> bool:
    found = nofollow.status(path)
    return found is not None and stat.S_ISREG(found.st_mode)


def _digest(content: bytes | None) -> bytes:
    return hashlib.sha256(content).hexdigest().encode() if content else b""


def _copy(source: str, target: str, may_replace: Callable[[], bool] = lambda: True) -> bytes:
    """Copy `source` over `target`. Returns the version that `target` has got, if any."""
    content = nofollow.read(source, MAX_BYTES)
    if not content or not may_replace():
        return b""
    with nofollow.replacing(target, 0o600) as file:
        file.write(content)
    return _digest(content)


def _link(source: str, target: str, may_replace: Callable[[], bool] = lambda: True) -> bytes:
    """As `_copy`, with a hard link. The file is held open, so it cannot be swapped meanwhile."""
    staged = f".gatewayd-{os.urandom(6).hex()}"
    with nofollow.open_regular(source) as file, nofollow.parent_of(target) as (folder, name):
        os.fchmod(file.fileno(), 0o600)
        os.link(f"/proc/self/fd/{file.fileno()}", staged, dst_dir_fd=folder)
        try:
            if nofollow.is_folder(target):
                nofollow.remove(target)
            if not may_replace():
                return b""
            os.rename(staged, name, src_dir_fd=folder, dst_dir_fd=folder)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(staged, dir_fd=folder)
        return b"%d" % os.fstat(file.fileno()).st_ino

"""The root directory of a workspace or worktree, known by its inode and not only by its name."""

import os
from contextlib import suppress

from gateway.core.errors import Denied, Rule
from gateway.system.directories import DIRECTORY_FLAGS, DirectoryId
from gateway.system.reasons import Reason


class Root:
    """A directory held open: a workspace, or one of its linked worktrees.

    With `expected`, a directory that is missing or has another identity gives a root that refuses
    every call, so that a restart neither forgets it nor adopts another directory.
    """

    def __init__(self, path: str, expected: str | None = None) -> None:
        self.path = path
        self.fd = -1
        self._inode: tuple[int, int] | None = None
        try:
            self.fd = os.open(path, DIRECTORY_FLAGS)
        except OSError:
            if expected is None:
                raise
            self.identity = expected
            return
        self.identity = expected or str(DirectoryId.of(self.fd))
        if DirectoryId.parse(self.identity).matches(DirectoryId.of(self.fd)):
            found = os.fstat(self.fd)
            self._inode = found.st_dev, found.st_ino
        else:
            self.close()

    def is_in_place(self) -> bool:
        try:
            found = os.stat(self.path)
        except OSError:
            return False
        return (found.st_dev, found.st_ino) == self._inode

    def has_moved_to(self, path: str) -> bool:
        """Whether the directory that was granted is now at another canonical path."""
        if path == self.path or (self.is_in_place() and os.path.realpath(self.path) == self.path):
            return False
        with suppress(OSError):  # While it is held open, no other can get its inode.
            if self.fd >= 0:
                return os.path.samestat(os.fstat(self.fd), os.stat(path))
        return DirectoryId.parse(self.identity).matches_anywhere(DirectoryId.at(path))

    def require_in_place(self) -> None:
        if not self.is_in_place():
            raise Denied(
                Reason.WORKSPACE_REPLACED,
                f"{self.path} is no longer the directory that was granted; "
                "run `gatewayd workspace add` there and grant again",
                Rule("root", subject=self.path),
            )

    def close(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)
        self.fd, self._inode = -1, None

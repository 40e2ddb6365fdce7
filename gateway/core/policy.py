"""Which paths a grant may read and write. A path is relative to the root, whose own is empty."""

import errno
import os
from collections.abc import Callable
from functools import lru_cache

from gateway.core.config import Protected
from gateway.core.errors import Denied
from gateway.core.globs import Globs, compiled
from gateway.core.grants import Grant
from gateway.core.workspaces import Root
from gateway.system.directories import read_file
from gateway.system.paths import is_within

_MAX_KEY_FILE_BYTES = 1 << 20
# Listings deny often and explain never, so the explanation is made on demand.
Objection = Callable[[], Denied]


@lru_cache(maxsize=1024)
def _beneath(root: str, places: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(os.path.relpath(p, root) + "/" for p in places if is_within(p, root))


class PathPolicy:
    def __init__(self, protected: Protected, own_places: tuple[str, ...]) -> None:
        # Without regard to case, for file systems on which `.GIT` is `.git`.
        self.secrets = compiled(protected.secrets, ignore_case=True)
        self.key_files = compiled(protected.key_files, ignore_case=True)
        self.read_only = compiled(protected.read_only, ignore_case=True)
        self.own_places = own_places

    def against_reading(
        self, grant: Grant, root: Root, path: str, *, directory: bool = False
    ) -> Objection | None:
        if self._is_own(root, path):
            return lambda: _own(path)
        for holder, globs in grant.read_limits:
            if not (globs.reaches(path) if directory else globs.covers(path)):
                return lambda: _out_of_scope("read", path, holder, globs)
        if not grant.trusted and self.is_secret(root, path + "/" if directory else path):
            return lambda: self._secret(path + "/" if directory else path)
        return None

    def in_doubt(self, grant: Grant, root: Root, folder: str, names: list[str]) -> list[str]:
        """The entries of a readable folder that `against_reading` might object to."""
        if grant.read_limits or _beneath(root.path, self.own_places):
            return names
        if grant.trusted:
            return []
        return self.secrets.candidates(folder, names) + self.key_files.candidates(folder, names)

    def against_writing(self, grant: Grant, root: Root, path: str) -> Objection | None:
        if self._is_own(root, path):
            return lambda: _own(path)
        for holder, globs in grant.write_limits:
            if not globs.covers(path):
                return lambda: _out_of_scope("write", path, holder, globs)
        if grant.trusted:
            return None
        if self.read_only.covers(path):
            rule = f"protected.read_only: {self.read_only.deciding(path)}"
            return lambda: _protected(f"{path} can make other programs run code", rule)
        if self.is_secret(root, path):  # Nobody should overwrite what they cannot see.
            return lambda: self._secret(path)
        return None

    def is_secret(self, root: Root, path: str) -> bool:
        if self.secrets.covers(path):
            return True
        if not self.key_files.covers(path):
            return False
        try:
            return b"PRIVATE KEY-----" in read_file(root.fd, path, _MAX_KEY_FILE_BYTES)
        except OSError as error:
            return error.errno not in (errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.ELOOP)

    def _is_own(self, root: Root, path: str) -> bool:
        own = _beneath(root.path, self.own_places)
        return bool(own) and (path + "/").startswith(own)

    def _secret(self, path: str) -> Denied:
        if self.secrets.covers(path):
            rule = f"protected.secrets: {self.secrets.deciding(path)}"
            return _protected(f"{path} is a secret", rule)
        rule = f"protected.key_files: {self.key_files.deciding(path)}"
        return _protected(f"{path} holds a private key", rule)


def _own(path: str) -> Denied:
    return Denied(
        "gatewayd_directory",
        f"{path} belongs to gatewayd (rule: its own directories are closed); no grant opens it",
    )


def _protected(finding: str, rule: str) -> Denied:
    return Denied(
        "protected_path",
        f"{finding} (rule {rule}); to allow it, change that list in the config "
        "or grant with `--profile trusted`",
    )


def _out_of_scope(operation: str, path: str, holder: Grant, globs: Globs) -> Denied:
    patterns = " ".join(globs.patterns) or "nothing"
    return Denied(
        "out_of_scope",
        f"{path or '.'} is outside what {holder.name!r} may {operation} (rule --{operation}: "
        f"{patterns}); to allow it, grant {holder.name!r} again with a wider `--{operation}`",
    )

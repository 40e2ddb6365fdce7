"""Which paths a grant may read and write. Paths are relative to its root, which itself is empty."""

import errno
import os
from collections.abc import Callable
from functools import lru_cache

from gateway.core.config import Protected
from gateway.core.errors import Denied, Rule
from gateway.core.globs import Globs, compiled, quick_test
from gateway.core.rules import Rules
from gateway.core.workspaces import Root
from gateway.system.directories import read_file
from gateway.system.paths import is_within
from gateway.system.reasons import Reason

_MAX_KEY_FILE_BYTES = 1 << 20
_CHANGE_LIST = "change that list in the config or grant with `--profile trusted`"
_ALLOW_SECRET = "grant with `--allow-secret`, or list it in the workspace's `allow_secrets`"
# A denial that is put into words only when it is called. Listings deny often and explain never:
# with the words made at once, one by a narrow grant takes half as long again.
LazyDenial = Callable[[], Denied]


@lru_cache(maxsize=1024)
def _beneath(root: str, places: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(os.path.relpath(p, root) + "/" for p in places if is_within(p, root))


class PathPolicy:
    """The policy on paths: a grant's globs, together with the protected paths.

    `own_places` are gatewayd's directories, which are closed to all. `installation` is read-only.
    """

    def __init__(
        self, protected: Protected, own_places: tuple[str, ...], installation: tuple[str, ...] = ()
    ) -> None:
        # Without regard to case, for file systems on which `.GIT` is `.git`.
        self.secrets = compiled(protected.secrets, ignore_case=True)
        self.key_files = compiled(protected.key_files, ignore_case=True)
        self.may_be_secret = quick_test(self.secrets, self.key_files)
        self.read_only = compiled(protected.read_only, ignore_case=True)
        self.own_places, self._installation = own_places, installation

    def read_denial(
        self, rules: Rules, root: Root, path: str, *, directory: bool = False
    ) -> LazyDenial | None:
        if self._is_own(root, path):
            return lambda: _own("read", path)
        for holder, globs in rules.read:
            if not (globs.reaches(path) if directory else globs.covers(path)):
                return lambda: _out_of_scope("read", path, holder, globs)
        if not rules.trusted and self.hides(rules, root, path + "/" if directory else path):
            return lambda: self._secret("read", path + "/" if directory else path)
        return None

    def needing_check(self, rules: Rules, root: Root, folder: str, names: list[str]) -> list[str]:
        """The entries of a readable folder that `read_denial` might object to."""
        if rules.read or _beneath(root.path, self.own_places):
            return names
        if rules.trusted:
            return []
        if not self.may_be_secret("/".join([folder, *names])):
            return []
        return [name for name in names if self.may_be_secret(f"{folder}/{name}")]

    def write_denial(self, rules: Rules, root: Root, path: str) -> LazyDenial | None:
        if self._is_own(root, path):
            return lambda: _own("write", path)
        for holder, globs in rules.write:
            if not globs.covers(path):
                return lambda: _out_of_scope("write", path, holder, globs)
        if rules.trusted:
            return None
        if (path + "/").startswith(_beneath(root.path, self._installation)):
            return lambda: _installed(path)
        if self.read_only.covers(path):
            rule = Rule("protected.read_only", None, "write", path, self.read_only.deciding(path))
            return lambda: _protected("can make other programs run code", rule, _CHANGE_LIST)
        if self.hides(rules, root, path):  # Nobody should overwrite what they cannot see.
            return lambda: self._secret("write", path)
        return None

    def hides(self, rules: Rules, root: Root, path: str) -> bool:
        return self.is_secret(root, path) and not rules.allows_secret(path)

    def is_secret(self, root: Root, path: str) -> bool:
        if not self.may_be_secret(path):
            return False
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

    def _secret(self, operation: str, path: str) -> Denied:
        if self.secrets.covers(path):
            rule = Rule("protected.secrets", None, operation, path, self.secrets.deciding(path))
            return _protected("is a secret", rule, _ALLOW_SECRET)
        rule = Rule("protected.key_files", None, operation, path, self.key_files.deciding(path))
        return _protected("holds a private key", rule, _ALLOW_SECRET)


def _own(operation: str, path: str) -> Denied:
    return Denied(
        Reason.GATEWAYD_DIRECTORY,
        f"{path} belongs to gatewayd (rule: its own directories are closed); no grant opens it",
        Rule("gatewayd_directory", None, operation, path),
    )


def _installed(path: str) -> Denied:
    return Denied(
        Reason.PROTECTED_PATH,
        f"{path} is part of gatewayd's installation (rule: what runs outside the sandbox is "
        "read-only); to allow it, install gatewayd outside the workspace",
        Rule("installation", None, "write", path),
    )


def _protected(finding: str, rule: Rule, remedy: str) -> Denied:
    return Denied(
        Reason.PROTECTED_PATH,
        f"{rule.subject} {finding} (rule {rule.name}: {rule.pattern}); to allow it, {remedy}",
        rule,
    )


def _out_of_scope(operation: str, path: str, holder: str, globs: Globs) -> Denied:
    patterns = " ".join(globs.patterns) or "nothing"
    return Denied(
        Reason.OUT_OF_SCOPE,
        f"{path or '.'} is outside what {holder!r} may {operation} (rule --{operation}: "
        f"{patterns}); to allow it, give {holder!r} a wider `--{operation}` with `gatewayd amend`",
        Rule(operation, holder, operation, path or "."),
    )

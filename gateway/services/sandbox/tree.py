"""The mounts of a grant's root: the folders that it may use, and the protected paths in them."""

import os
from pathlib import Path
from typing import NamedTuple

import msgspec

from gateway.core.config import Action
from gateway.core.errors import Denied, Rule
from gateway.core.rules import Rules, Scope
from gateway.services.sandbox.mount_limit import fit
from gateway.services.sandbox.protection import Protection, is_too_deep
from gateway.system.paths import is_within
from gateway.system.reasons import Reason
from gateway.system.sandbox import Mount, guarded


class RootAccess(NamedTuple):
    """The folders that a grant may read, and those of them that it may write."""

    root: str
    readable: list[str]
    writable: list[str]

    @classmethod
    def of(cls, root: str, rules: Rules) -> "RootAccess":
        whole = [root] if Action.FILES_READ in rules.actions else []
        readable = _subtrees(root, whole, "read", rules.read)
        may_write = readable if Action.FILES_WRITE in rules.actions else []
        return cls(root, readable, _subtrees(root, may_write, "write", rules.write))

    def can_read(self, path: str) -> bool:
        return any(is_within(path, folder) for folder in self.readable)

    def can_write(self, path: str) -> bool:
        return any(is_within(path, folder) for folder in self.writable)


class Tree(NamedTuple):
    """The mounts of a root, with the folders to pin and what the user must be told."""

    mounts: list[Mount]
    pinned: list[str]
    masked: list[str]  # The secrets among the mounts, relative to the root.
    notices: list[str]


def _subtrees(root: str, trees: list[str], operation: str, scopes: tuple[Scope, ...]) -> list[str]:
    """Narrow `trees` to the folders that every one of the `scopes` allows."""
    for holder, globs in scopes:
        allowed = globs.subtrees()
        if allowed is None:
            raise Denied(
                Reason.GLOBS_NOT_SUBTREES,
                f"mounts cannot express {' '.join(globs.patterns)} (rule: a terminal needs whole "
                f"folders); grant {holder!r} again with globs such as `src/**`",
                Rule(operation, holder, Action.TERMINAL),
            )
        theirs = [f"{root}/{tree}".rstrip("/") for tree in allowed]
        inner = [a for a in trees for b in theirs if is_within(a, b)]
        trees = list(dict.fromkeys(inner + [b for b in theirs for a in trees if is_within(b, a)]))
    return trees


def mount_tree(access: RootAccess, found: Protection, git: list[Mount], tracked: list[str]) -> Tree:
    """Choose the mounts of a root. It blocks.

    `found` has only readable paths, and `git` are the Git directories' mounts. `tracked` matters
    only in a root that is crowded.
    """
    root = access.root
    read_only = [path for path in found.read_only if access.can_write(f"{root}/{path}")]
    protected, crowded = fit(root, found._replace(read_only=read_only), tracked)
    notices = [folder.notice for folder in crowded]
    if git and any(folder.misses_tracked for folder in crowded):
        git = [msgspec.structs.replace(m, kind="read") if m.kind == "write" else m for m in git]
        notices.append("Git is read-only here, since a commit would delete what is missing")
    mounts = [Mount("hide-folder", root)]
    mounts += [mount for path in access.readable for mount in guarded(path)]
    mounts += [mount for path in access.writable for mount in guarded(path, write=True)]
    for folder in crowded:
        mounts = [mount for mount in mounts if not folder.leaves_out(mount.path)]
        mounts.append(Mount("hide-folder", folder.path))
        mounts += [
            m
            for name in folder.kept
            for m in _mounts_for_kept_entry(f"{folder.path}/{name}", access)
        ]
    mounts += git
    mounts += [mount for path in protected.read_only for mount in guarded(f"{root}/{path}")]
    mounts += [Mount("hide-file", f"{root}/{path}") for path in protected.secrets]
    mounts += [Mount("hide-folder", f"{root}/{path}") for path in protected.unlisted]
    fixed = [f"{root}/{path}" for paths in protected for path in paths]
    pinned = folders_above([*fixed, *(folder.path for folder in crowded)], access.writable)
    if deep := next((path for path in protected.unlisted if is_too_deep(f"{path}/")), None):
        notices.append(f"{deep[:60]!a}... is too deep to search for secrets, so it appears empty")
    return Tree(mounts, pinned, protected.secrets, notices)


def _mounts_for_kept_entry(path: str, access: RootAccess) -> list[Mount]:
    if not access.can_read(path):
        return []
    if os.path.islink(path):
        return [Mount("link", path, os.readlink(path))]
    return guarded(path, write=access.can_write(path))


def folders_above(paths: list[str], writable: list[str]) -> list[str]:
    """The folders above `paths` and inside `writable`, which must be pinned.

    Renaming one would carry a protected path to where the next launch does not look.
    """
    above = {str(up) for path in paths for up in Path(path).parents}
    return sorted(f for f in above if any(f != w and is_within(f, w) for w in writable))

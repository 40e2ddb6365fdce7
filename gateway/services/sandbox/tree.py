"""How a grant's root and its Git directories are mounted."""

import os
from contextlib import suppress

from gateway.core.config import Action
from gateway.core.errors import Denied, Rule
from gateway.core.grants import Grant
from gateway.core.rules import Scope
from gateway.system import repository
from gateway.system.paths import is_within
from gateway.system.sandbox import Mount

# What tells Git to run programs, or where to find that.
_GIT_SETTINGS = ("config", "config.worktree", "hooks", "modules", "worktrees")
_WORKTREE_SETTINGS = ("commondir", "gitdir", "config.worktree")
_SHARED_BY_WORKTREES = ("objects", "refs", "logs", "lfs", "reftable")


def guarded(path: str, *, write: bool = False) -> list[Mount]:
    """Nothing for what is absent, since mounting there would create it, nor for a symlink."""
    if os.path.realpath(path) != path or not (os.path.isdir(path) or os.path.isfile(path)):
        return []
    return [Mount("write" if write else "read", path, guarded=True)]


def _intersect(ours: list[str], theirs: list[str]) -> list[str]:
    inner = [a for a in ours for b in theirs if is_within(a, b)]
    return inner + [b for b in theirs for a in ours if is_within(b, a)]


def _subtrees(root: str, trees: list[str], operation: str, limits: tuple[Scope, ...]) -> list[str]:
    for holder, globs in limits:
        allowed = globs.subtrees()
        if allowed is None:
            raise Denied(
                "globs_not_subtrees",
                f"mounts cannot express {' '.join(globs.patterns)} (rule: a terminal needs whole "
                f"folders); grant {holder!r} again with globs such as `src/**`",
                Rule(operation, holder, Action.TERMINAL),
            )
        trees = _intersect(trees, [f"{root}/{tree}".rstrip("/") for tree in allowed])
    return trees


def scope(grant: Grant) -> tuple[list[str], list[str]]:
    """The folders that the grant may read, and those of them that it may write."""
    root = grant.root.path
    readable = _subtrees(
        root, [root] * (Action.FILES_READ in grant.rules.actions), "read", grant.rules.read
    )
    writable = readable * (Action.FILES_WRITE in grant.rules.actions)
    return readable, _subtrees(root, writable, "write", grant.rules.write)


def may_commit(grant: Grant) -> bool:
    return grant.root.path in scope(grant)[1] and not grant.rules.git_read_only


def root_mounts(grant: Grant) -> list[Mount]:
    root, (readable, writable) = grant.root.path, scope(grant)
    mounts = [Mount("hide-folder", root)]
    mounts += [mount for path in readable for mount in guarded(path)]
    mounts += [mount for path in writable for mount in guarded(path, write=True)]
    if root in readable:
        mounts += git_mounts(root, grant.workspace.path, write=may_commit(grant))
    return mounts


def git_mounts(root: str, workspace: str, *, write: bool) -> list[Mount]:
    """`.git` is a mount point even when writable, so that it cannot be renamed away."""
    dot_git = f"{root}/.git"
    if os.path.isdir(dot_git):
        if write and not os.path.islink(dot_git):
            with suppress(OSError):
                os.mkdir(f"{dot_git}/hooks")  # Or the sandbox could make it.
        settings = [mount for name in _GIT_SETTINGS for mount in guarded(f"{dot_git}/{name}")]
        return guarded(dot_git, write=write) + settings * write
    linked = repository.linked_worktree(root)
    if linked is None or (linked.main_checkout or root) != workspace:
        return guarded(dot_git)
    mounts = guarded(dot_git) + guarded(linked.common_dir)
    if write:
        writable = [linked.git_dir, *(f"{linked.common_dir}/{n}" for n in _SHARED_BY_WORKTREES)]
        mounts += [mount for path in writable for mount in guarded(path, write=True)]
        mounts += [m for name in _WORKTREE_SETTINGS for m in guarded(f"{linked.git_dir}/{name}")]
    return mounts

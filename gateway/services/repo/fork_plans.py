"""Where a fork would go, and whether it may. Nothing here changes anything."""

import os
import re
from functools import partial

from gateway.core.authority import Authority
from gateway.core.errors import Denied, Refused, Rule, invalid_params
from gateway.core.text import CONTROL_CHARACTER
from gateway.services.repo import layout
from gateway.services.repo.model import ForkRequest, Worktree
from gateway.services.repo.worktrees import MAX_DETAIL, Worktrees, require_success
from gateway.system.paths import is_within

_MAX_SLUG_BYTES = 48


def slug(name: str) -> str:
    kept = re.sub(r"[^\w.-]+", "-", name.lower()).encode()[:_MAX_SLUG_BYTES]
    if cleaned := kept.decode(errors="ignore").strip("-_."):
        return cleaned
    fnv = 0x811C9DC5
    for byte in name.encode():
        fnv = (fnv ^ byte) * 0x01000193 & 0xFFFFFFFF
    return f"agent-{fnv:08x}"


async def plan_fork(
    worktrees: Worktrees,
    caller: Authority,
    name: str,
    source: str,
    request: ForkRequest,
) -> Worktree:
    branch, base, path = request.branch, request.base, request.path
    for given in (branch, base, path):
        if given is not None and (not given.strip() or CONTROL_CHARACTER.search(given)):
            raise invalid_params("`branch`, `base` and `path` are not blank, and have no controls")
    workspace, root = caller.grant.workspace.path, _source_root(caller, source)
    path = _destination(caller, path or f"{workspace}-worktrees/{slug(name)}")
    git = partial(worktrees.read, root, workspace)
    if not request.allow_dirty:
        options = "--porcelain", "--untracked-files=normal"
        found = await worktrees.read_with_files(root, workspace, "status", *options)
        if not caller.rules.trusted:  # Git may quote a secret, which it could see and they cannot.
            found.stderr.head.clear()
        if status := require_success(found, "git_query_failed", cwd=root):
            details = {"source_root": root, "status": status[:MAX_DETAIL]}
            raise Refused("dirty_source", f"{root} has uncommitted changes", details)
    revision = f"{base or 'HEAD'}^{{commit}}"
    found = await git("rev-parse", "--verify", "--end-of-options", revision)
    commit = require_success(found, "invalid_base", cwd=root)
    if not re.fullmatch("[0-9a-f]{40,64}", commit):
        raise Refused("invalid_base", "`base` does not name one commit")
    branch = branch or f"pebrel/{slug(name)}"
    found = await git("check-ref-format", "--branch", branch)
    if require_success(found, "invalid_branch", branch=branch) != branch:
        raise Refused("invalid_branch", "`branch` must be a plain name")
    if (await git("show-ref", "--verify", f"refs/heads/{branch}")).status == 0:
        raise Refused("branch_conflict", f"the branch {branch} exists", {"branch": branch})
    if os.path.lexists(path):
        raise Refused("worktree_path_conflict", f"{path} exists", {"path": path})
    return Worktree(workspace, root, path, branch, commit)


def _destination(caller: Authority, path: str) -> str:
    if not os.path.isabs(path):
        raise invalid_params("`path` must be absolute")
    parent, name = os.path.split(os.path.normpath(path))
    parent, grant = os.path.realpath(parent), caller.grant
    usual = f"{grant.workspace.path}-worktrees"
    path = os.path.join(parent, name)
    if any(is_within(path, own) for own in caller.policy.own_places) or (
        not grant.rules.trusted and parent != os.path.realpath(usual)
    ):
        raise Denied(
            "outside_workspace",
            f"no worktree may go to {path} (rule: a sandboxed grant forks into {usual}); "
            "leave `path` out",
            Rule("root", subject=path),
        )
    # Tools that run in the worktrees beside it would load `../.git`, `../.cargo` and the like.
    if not grant.rules.trusted and (name.startswith(".") or name == "node_modules"):
        raise Denied(
            "protected_path",
            f"no worktree may be called {name} (rule: tools read settings and code from such "
            "a folder); choose another name",
            Rule("worktree_name", subject=path),
        )
    return path


def _source_root(caller: Authority, source: str) -> str:
    grant, root = caller.grant, layout.top_level(source)
    workspace = grant.workspace.path
    if root is None:
        raise Refused(
            "not_a_git_worktree", f"{source} is not in a Git checkout", {"context": {"cwd": source}}
        )
    if layout.main_checkout(root) != workspace or not os.path.isdir(f"{workspace}/.git"):
        raise Refused("unsupported_repository", "only the workspace's own repository can be forked")
    if not grant.rules.trusted and (root != grant.root.path or not grant.rules.may_commit):
        raise Denied(
            "out_of_scope",
            f"{grant.name!r} may not make branches (rule: a fork needs to write the whole root and "
            "its Git directory); fork as the owner",
            Rule("write", grant.name, "write", ".git"),
        )
    return root

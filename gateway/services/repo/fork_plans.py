"""The planning of a fork: where it would go, and whether it may. Nothing here changes anything."""

import os
import re
from functools import partial

from gateway.core.authority import Authority
from gateway.core.errors import Denied, Refused, Rule, invalid_params
from gateway.core.tasks import together
from gateway.core.text import CONTROL_CHARACTER
from gateway.services.repo import layout
from gateway.services.repo.model import ForkRequest, Worktree
from gateway.services.repo.ref_names import mistaken_for
from gateway.services.repo.worktrees import MAX_DETAIL, Worktrees, require_success
from gateway.system.paths import is_within
from gateway.system.processes import Finished
from gateway.system.reasons import Reason

_MAX_SLUG_BYTES = 48

_MAX_NAMED = 5


def slug(name: str) -> str:
    """An agent's name in a form that is fit for a branch and a folder."""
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
    branch_prefix: str,
) -> Worktree:
    branch, base, path = request.branch, request.base, request.path
    for given in (branch, base, path):
        if given is not None and (not given.strip() or CONTROL_CHARACTER.search(given)):
            raise invalid_params("`branch`, `base` and `path` are not blank, and have no controls")
    workspace, root = caller.grant.workspace.path, _source_root(caller, source)
    path = _destination(caller, path or f"{_usual_folder(workspace)}/{slug(name)}")
    if layout.top_level(workspace) != workspace and not await worktrees.tracks(workspace, root):
        raise Refused(
            Reason.UNSUPPORTED_REPOSITORY, f"Git tracks no file in {root}, so it has no fork"
        )
    branch = branch or branch_prefix + slug(name)
    answers: dict[str, Finished] = {}

    async def ask(command: str, *args: str) -> None:
        answers[command] = await worktrees.read(root, workspace, command, *args)

    async def ask_for_status() -> None:
        if not request.allow_dirty:
            answers["status"] = await worktrees.status_before_fork(
                root, workspace, is_trusted=caller.rules.trusted
            )

    questions = [
        ("rev-parse", "--verify", "--end-of-options", f"{base or 'HEAD'}^{{commit}}"),
        ("check-ref-format", "--branch", branch),
        ("show-ref", "--", branch, f"{branch}/HEAD"),  # All refs whose names end so.
    ]
    await together(ask_for_status, *(partial(ask, *question) for question in questions))
    if found := answers.get("status"):
        if not caller.rules.trusted:  # Git may quote a secret, which it could see and they cannot.
            found.stderr.head[:] = b"`git status` may say why"
        if status := require_success(found, Reason.GIT_QUERY_FAILED, cwd=root):
            details = {"source_root": root, "status": status[:MAX_DETAIL]}
            message = _describe_changes(root, status)
            if not caller.rules.trusted and await worktrees.has_other_filter_than_lfs(
                root, workspace
            ):
                message += (
                    ". No Git filter runs for you here, so a filtered file may only look changed"
                )
            raise Refused(Reason.DIRTY_SOURCE, message, details)
    commit = require_success(answers["rev-parse"], Reason.INVALID_BASE, cwd=root)
    if not re.fullmatch("[0-9a-f]{40,64}", commit):
        raise Refused(Reason.INVALID_BASE, "`base` does not name one commit")
    if require_success(answers["check-ref-format"], Reason.INVALID_BRANCH, branch=branch) != branch:
        raise Refused(Reason.INVALID_BRANCH, "`branch` must be a plain name")
    alike = {line.partition(" ")[2] for line in answers["show-ref"].stdout.text.split("\n")}
    other = mistaken_for(f"refs/heads/{branch}", lambda name: name in alike)
    if other and not caller.rules.trusted:
        raise Refused(Reason.INVALID_BRANCH, f"the name {branch} can be mistaken for {other}")
    if f"refs/heads/{branch}" in alike:
        message = f"the branch {branch} exists; choose another name, or `gatewayd agent discard` it"
        raise Refused(Reason.BRANCH_CONFLICT, message, {"branch": branch})
    if os.path.lexists(path):
        raise Refused(Reason.WORKTREE_PATH_CONFLICT, f"{path} exists", {"path": path})
    return Worktree(
        repo_root=workspace, source_root=root, path=path, branch=branch, base_commit=commit
    )


def _usual_folder(workspace: str) -> str:
    return f"{layout.top_level(workspace)}{layout.FORKS_SUFFIX}"


def _destination(caller: Authority, path: str) -> str:
    if not os.path.isabs(path):
        raise invalid_params("`path` must be absolute")
    parent, name = os.path.split(os.path.normpath(path))
    parent, grant = os.path.realpath(parent), caller.grant
    usual = _usual_folder(grant.workspace.path)
    path = os.path.join(parent, name)
    if any(is_within(path, own) for own in caller.policy.own_places) or (
        not grant.rules.trusted and parent != os.path.realpath(usual)
    ):
        raise Denied(
            Reason.OUTSIDE_WORKSPACE,
            f"no worktree may go to {path} (rule: a sandboxed grant forks into {usual}); "
            "leave `path` out",
            Rule("root", subject=path),
        )
    top = layout.top_level(grant.workspace.path)
    is_ordinary = top and layout.git_directory(top) == f"{top}/.git"
    if not is_ordinary and parent != os.path.realpath(usual):
        raise invalid_params(f"a fork of this repository is known as one only in {usual}")
    # Tools that run in the worktrees beside it would load `../.git`, `../.cargo` and the like.
    if not grant.rules.trusted and (name.startswith(".") or name == "node_modules"):
        raise Denied(
            Reason.PROTECTED_PATH,
            f"no worktree may be called {name} (rule: tools read settings and code from such "
            "a folder); choose another name",
            Rule("worktree_name", subject=path),
        )
    return path


def _source_root(caller: Authority, source: str) -> str:
    grant = caller.grant
    if layout.top_level(source) is None:
        raise Refused(
            Reason.NOT_A_GIT_WORKTREE,
            f"{source} is not in a Git checkout",
            {"context": {"cwd": source}},
        )
    if (root := layout.checkout_within(grant.workspace.path, source)) is None:
        raise Refused(
            Reason.UNSUPPORTED_REPOSITORY, "only the workspace's own repository can be forked"
        )
    if not grant.rules.trusted and (root != grant.root.path or not grant.rules.may_commit):
        raise Denied(
            Reason.OUT_OF_SCOPE,
            f"{grant.name!r} may not make branches (rule: a fork needs to write the whole root and "
            "its Git directory); fork as the owner",
            Rule("write", grant.name, "write", ".git"),
        )
    return root


def _describe_changes(root: str, status: str) -> str:
    names = [line.split(maxsplit=1)[-1][:100] for line in status.splitlines() if line.strip()]
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return (
        f"{root} has uncommitted changes: {', '.join(names[:_MAX_NAMED])}{more}. "
        "Commit them, or leave them behind with `--allow-dirty`"
    )

"""Making and removing the worktrees that agents are forked into."""

import os
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec
import trio

from gateway.core.authority import Authority
from gateway.core.errors import Denied, Refused, explain, invalid_params
from gateway.core.gate import Gate
from gateway.core.registry import CONTROL_CHARACTER
from gateway.core.state import State
from gateway.services.sandbox import tree
from gateway.services.sandbox.confined_git import confined_git
from gateway.services.sandbox.planner import Planner
from gateway.services.sandbox.private import remove_folders
from gateway.services.terminal.views import Worktree
from gateway.system import repository
from gateway.system.paths import is_within
from gateway.system.processes import Finished
from gateway.system.sandbox import Mount

# Locked, or a `git worktree prune` that cannot see it would unregister it. It marks ours, too.
LOCK_REASON = "made by gatewayd"
_RECORD_KIND = "fork"
_MAX_SLUG_BYTES = 48
_MAX_DETAIL = 4096


def slug(name: str) -> str:
    kept = re.sub(r"[^\w.-]+", "-", name.lower()).encode()[:_MAX_SLUG_BYTES]
    if cleaned := kept.decode(errors="ignore").strip("-_."):
        return cleaned
    fnv = 0x811C9DC5
    for byte in name.encode():
        fnv = (fnv ^ byte) * 0x01000193 & 0xFFFFFFFF
    return f"agent-{fnv:08x}"


def require_success(done: Finished, reason: str, **context: str) -> str:
    if done.status != 0:
        stdout, stderr = done.stdout.text[:_MAX_DETAIL], done.stderr.text[:_MAX_DETAIL]
        details = {"status": done.status, "stdout": stdout, "stderr": stderr, "context": context}
        raise Refused(reason, f"git failed ({reason.replace('_', ' ')})", details)
    return done.stdout.text.rstrip("\n")


class Worktrees:
    def __init__(self, gate: Gate, state: State, planner: Planner) -> None:
        self._gate, self._state, self._planner = gate, state, planner
        self.changing = trio.Lock()  # Git fails rather than waits when two change its files.

    async def read(self, root: str, workspace: str, *args: str) -> Finished:
        mounts = [*tree.guarded(root), *tree.git_mounts(root, workspace, write=False)]
        return await confined_git(self._planner, mounts, root, *args)

    async def _change(self, workspace: str, *args: str, also: Sequence[Mount] = ()) -> Finished:
        """All of `.git` is writable here, so this is only for commands that run no filter."""
        mounts = [*tree.guarded(f"{workspace}/.git", write=True), *also]
        return await confined_git(self._planner, mounts, workspace, *args)

    async def plan(
        self,
        caller: Authority,
        name: str,
        source: str,
        *,
        branch: str | None,
        base: str | None,
        path: str | None,
        allow_dirty: bool,
    ) -> Worktree:
        """Check everything, and change nothing."""
        for given in (branch, base, path):
            if given is not None and (not given.strip() or CONTROL_CHARACTER.search(given)):
                raise invalid_params(
                    "`branch`, `base` and `path` are not blank, and have no controls"
                )
        workspace, root = caller.grant.workspace.path, _source_root(caller, source)
        path = self._destination(caller, path or f"{workspace}-worktrees/{slug(name)}")
        if not allow_dirty:
            found = await self.read(
                root, workspace, "status", "--porcelain", "--untracked-files=normal"
            )
            if status := require_success(found, "git_query_failed", cwd=root):
                details = {"source_root": root, "status": status[:_MAX_DETAIL]}
                raise Refused(
                    "dirty_source",
                    f"{root} has uncommitted changes",
                    details,
                )
        revision = f"{base or 'HEAD'}^{{commit}}"
        found = await self.read(
            root, workspace, "rev-parse", "--verify", "--end-of-options", revision
        )
        commit = require_success(found, "invalid_base", cwd=root)
        if not re.fullmatch("[0-9a-f]{40,64}", commit):
            raise Refused("invalid_base", "`base` does not name one commit")
        branch = branch or f"pebrel/{slug(name)}"
        found = await self.read(root, workspace, "check-ref-format", "--branch", branch)
        if require_success(found, "invalid_branch", branch=branch) != branch:
            raise Refused("invalid_branch", "`branch` must be a plain name")
        if (
            await self.read(root, workspace, "show-ref", "--verify", f"refs/heads/{branch}")
        ).status == 0:
            raise Refused("branch_conflict", f"the branch {branch} exists", {"branch": branch})
        if os.path.lexists(path):
            raise Refused("worktree_path_conflict", f"{path} exists", {"path": path})
        return Worktree(workspace, root, path, branch, commit)

    def _destination(self, caller: Authority, path: str) -> str:
        if not os.path.isabs(path):
            raise invalid_params("`path` must be absolute")
        parent, name = os.path.split(os.path.normpath(path))
        parent, grant = os.path.realpath(parent), caller.grant
        usual = f"{grant.workspace.path}-worktrees"
        path = os.path.join(parent, name)
        if any(is_within(path, own) for own in caller.policy.own_places) or (
            not grant.trusted and parent != os.path.realpath(usual)
        ):
            raise Denied(
                "outside_workspace",
                f"no worktree may go to {path} (rule: a sandboxed grant forks into {usual}); "
                "leave `path` out",
            )
        return path

    @asynccontextmanager
    async def creating(self, worktree: Worktree) -> AsyncIterator[None]:
        """Make the branch and the worktree. If the block fails or the daemon dies, both go."""
        made = _Made(worktree)
        try:
            async with self.changing:
                await self._create(made)
            yield
        except BaseException as error:
            with trio.CancelScope(shield=True):
                await self._roll_back(made, error)
            raise
        with trio.CancelScope(shield=True):
            await self._state.delete_record(_RECORD_KIND, worktree.path)

    async def _create(self, made: "_Made") -> None:
        workspace, _, path, branch, commit, _ = msgspec.structs.astuple(made.worktree)
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.mkdir(path)
        except OSError as error:
            exists = isinstance(error, FileExistsError) and error.filename == path
            reason = "worktree_path_conflict" if exists else "worktree_parent_create_failed"
            raise Refused(
                reason, f"{path}: {error.strerror}", {"path": path, "reason": error.strerror}
            ) from None
        made.folder = True
        with trio.CancelScope(shield=True):  # A Git that is killed leaves its lock files.
            await self._state.put_record(_RECORD_KIND, path, msgspec.json.encode(made.worktree))
            done = await self._change(workspace, "update-ref", f"refs/heads/{branch}", commit, "")
            require_success(done, "branch_create_failed", branch=branch, base_commit=commit)
            made.branch = True
            add = "worktree", "add", "--no-checkout", "--lock", "--reason", LOCK_REASON
            done = await self._change(
                workspace, *add, "--", path, branch, also=tree.guarded(path, write=True)
            )
            require_success(done, "worktree_create_failed", path=path, branch=branch)
        mounts = [*tree.guarded(path, write=True), *tree.git_mounts(path, workspace, write=True)]
        done = await confined_git(self._planner, mounts, path, "read-tree", "--reset", "-u", "HEAD")
        require_success(done, "worktree_create_failed", path=path, branch=branch)

    async def _roll_back(self, made: "_Made", cause: BaseException) -> None:
        if not made.folder:
            return
        worktree = made.worktree
        try:
            async with self.changing:
                await self.remove(
                    worktree.repo_root,
                    worktree.path,
                    worktree.branch if made.branch else None,
                    worktree.base_commit,
                )
            await self._state.delete_record(_RECORD_KIND, worktree.path)
        except Exception as error:
            if not isinstance(cause, Exception):
                self._gate.report_fault("undoing a fork", error)
                return
            first, second = explain(cause), explain(error)
            rollback = {"code": second.reason, "message": str(second), "details": second.details}
            raise Refused(
                first.reason, str(first), {"operation": first.details, "rollback": rollback}
            ) from None

    async def remove(self, workspace: str, path: str, branch: str | None, commit: str) -> None:
        """The branch goes only if it is still at `commit`."""
        await trio.to_thread.run_sync(remove_folders, [Path(path)])
        done = await self._change(workspace, "worktree", "remove", "--force", "--force", "--", path)
        if "not a working tree" not in done.stderr.text:
            require_success(done, "worktree_rollback_failed", path=path)
        if branch:
            done = await self._change(workspace, "update-ref", "-d", f"refs/heads/{branch}", commit)
            require_success(done, "branch_rollback_failed", branch=branch)

    async def undo_interrupted(self, in_use: set[str]) -> None:
        """Roll back the forks that a crash cut short before their agent had a pane."""
        for raw in await self._state.records(_RECORD_KIND):
            fork = msgspec.json.decode(raw, type=Worktree)
            try:
                if fork.path not in in_use:
                    await self.remove(fork.repo_root, fork.path, fork.branch, fork.base_commit)
            except Exception as error:
                self._gate.report_fault("undoing an interrupted fork", error)
            await self._state.delete_record(_RECORD_KIND, fork.path)


class _Made:
    """How far a fork got."""

    def __init__(self, worktree: Worktree) -> None:
        self.worktree, self.folder, self.branch = worktree, False, False


def _source_root(caller: Authority, source: str) -> str:
    grant, root = caller.grant, repository.top_level(source)
    workspace = grant.workspace.path
    if root is None:
        raise Refused(
            "not_a_git_worktree", f"{source} is not in a Git checkout", {"context": {"cwd": source}}
        )
    if repository.main_checkout(root) != workspace or not os.path.isdir(f"{workspace}/.git"):
        raise Refused("unsupported_repository", "only the workspace's own repository can be forked")
    if not grant.trusted and (root != grant.root.path or not tree.may_commit(grant)):
        raise Denied(
            "out_of_scope",
            f"{grant.name!r} may not make branches (rule: a fork needs to write the whole root and "
            "its Git directory); fork as the owner",
        )
    return root

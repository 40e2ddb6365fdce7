"""Making and removing the worktrees that agents are forked into."""

import os
import re
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec
import trio

from gateway.core.authority import Authority
from gateway.core.errors import Denied, Refused, explain, invalid_params
from gateway.core.gate import Gate
from gateway.core.state import State
from gateway.core.text import CONTROL_CHARACTER
from gateway.services.sandbox import tree
from gateway.services.sandbox.confined_git import confined_git
from gateway.services.sandbox.planner import Planner
from gateway.services.terminal.views import Worktree
from gateway.system import repository
from gateway.system.paths import is_within
from gateway.system.private_files import remove_folders
from gateway.system.processes import Finished
from gateway.system.sandbox import Mount

# Locked, or a `git worktree prune` that cannot see it would unregister it. It marks ours, too.
LOCK_REASON = "made by gatewayd"
_RECORD_KIND = "fork"
_MAX_SLUG_BYTES = 48
_MAX_DETAIL = 4096
_UNFINISHED = ("rebase-merge", "rebase-apply", "sequencer", "MERGE_HEAD")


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


class Listed(NamedTuple):
    path: str
    branch: str | None
    head: str
    ours: bool


class _Fork(msgspec.Struct):
    """How far a fork got. It is stored before the first step, so a recovery must check."""

    worktree: Worktree
    mark: str  # In the reflog of the branch, if this fork made it.
    folder: bool = False
    branch: bool = False
    registered: bool = False


class Worktrees:
    def __init__(self, gate: Gate, state: State, planner: Planner) -> None:
        self._gate, self._state, self._planner = gate, state, planner
        self.changing = trio.Lock()  # Git fails rather than waits when two change its files.
        self.under_way: set[str] = set()  # Made, and with no agent in them yet.

    async def read(self, root: str, workspace: str, *args: str) -> Finished:
        mounts = [*tree.guarded(root), *tree.git_mounts(root, workspace, write=False)]
        return await confined_git(self._planner, mounts, root, *args)

    async def _change(self, workspace: str, *args: str, also: Sequence[Mount] = ()) -> Finished:
        """Most of `.git` is writable here, so this is only for commands that run no filter."""
        mounts = [*tree.guarded(f"{workspace}/.git", write=True), *also]
        # Git would append to these through a reflog that an agent has made a symlink.
        for name in ("config", "config.worktree", "hooks", "modules"):
            mounts += tree.guarded(f"{workspace}/.git/{name}")
        return await confined_git(self._planner, mounts, workspace, *args)

    async def listed(self, workspace: str) -> list[Listed]:
        """The main checkout comes first."""
        done = await self.read(workspace, workspace, "worktree", "list", "--porcelain")
        found = []
        for block in require_success(done, "not_a_git_worktree", cwd=workspace).split("\n\n"):
            fields = dict(line.partition(" ")[::2] for line in block.split("\n"))
            branch = fields.get("branch", "").removeprefix("refs/heads/") or None
            ours = fields.get("locked") == LOCK_REASON
            found.append(Listed(fields.get("worktree", ""), branch, fields.get("HEAD", ""), ours))
        return found

    async def work_in(self, workspace: str, path: str, *, unused: bool = False) -> str | None:
        """What removing the folder would lose.

        In an `unused` one a missing file has not been checked out yet, and an ignored one is work.
        """
        # An agent can write the list of worktrees, so it may name any folder.
        linked = repository.linked_worktree(path)
        if linked is None or linked.main_checkout != workspace:
            return "not a worktree of this repository"
        if any(os.path.lexists(f"{linked.git_dir}/{name}") for name in _UNFINISHED):
            return "unfinished merge or rebase"
        if os.path.lexists(f"{linked.git_dir}/modules") or await trio.to_thread.run_sync(
            _holds_a_repository, path
        ):
            return "holds another repository"
        options = ["--porcelain", "--untracked-files=normal", "--ignore-submodules=none"]
        status = await self.read(path, workspace, "status", *options, *["--ignored"] * unused)
        rows = status.stdout.text.split("\n")[:-1]
        if status.status != 0 or any(not (unused and row.startswith(" D ")) for row in rows):
            return "uncommitted changes"
        index = await self.read(path, workspace, "ls-files", "-v", "-z")
        unwatched = re.findall(rb"(?:^|\0)[a-zS] ([^\0]+)", index.stdout.head)
        present = (os.path.lexists(f"{path}/{os.fsdecode(name)}") for name in unwatched)
        if index.status != 0 or await trio.to_thread.run_sync(any, present):
            return "files that Git is told not to check"
        return None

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
        # Tools that run in the worktrees beside it would load `../.git`, `../.cargo` and the like.
        if not grant.trusted and (name.startswith(".") or name == "node_modules"):
            raise Denied(
                "protected_path",
                f"no worktree may be called {name} (rule: tools read settings and code from such "
                "a folder); choose another name",
            )
        return path

    @asynccontextmanager
    async def creating(self, worktree: Worktree) -> AsyncIterator[None]:
        """Make the branch and the worktree. If the block fails or the daemon dies, both go."""
        made = _Fork(worktree, f"gatewayd fork {secrets.token_hex(8)}")
        try:
            async with self.changing:
                await self._create(made)
            yield
        except BaseException as error:
            with trio.CancelScope(shield=True):
                await self._roll_back(made, error)
            raise
        finally:
            if made.folder:
                self.under_way.discard(worktree.path)
        with trio.CancelScope(shield=True):
            await self._state.delete_record(_RECORD_KIND, made.mark)

    async def _create(self, made: _Fork) -> None:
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
        self.under_way.add(path)
        with trio.CancelScope(shield=True):  # A Git that is killed leaves its lock files.
            await self._state.put_record(_RECORD_KIND, made.mark, msgspec.json.encode(made))
            create = "update-ref", "--no-deref", "--create-reflog", "-m", made.mark
            done = await self._change(workspace, *create, f"refs/heads/{branch}", commit, "")
            require_success(done, "branch_create_failed", branch=branch, base_commit=commit)
            made.branch = True
            add = "worktree", "add", "--no-checkout", "--lock", "--reason", LOCK_REASON
            done = await self._change(
                workspace, *add, "--", path, branch, also=tree.guarded(path, write=True)
            )
            require_success(done, "worktree_create_failed", path=path, branch=branch)
            made.registered = True
        mounts = [*tree.guarded(path, write=True), *tree.git_mounts(path, workspace, write=True)]
        # The index comes first, so that a recovery can tell half a checkout from work.
        for options in ((), ("--reset", "-u")):
            done = await confined_git(self._planner, mounts, path, "read-tree", *options, "HEAD")
            require_success(done, "worktree_create_failed", path=path, branch=branch)

    async def _roll_back(self, made: _Fork, cause: BaseException) -> None:
        if not made.folder:
            return
        try:
            async with self.changing:
                await self._undo(made)
            await self._state.delete_record(_RECORD_KIND, made.mark)
        except Exception as error:
            if not isinstance(cause, Exception):
                self._gate.report_fault("undoing a fork", error)
                return
            first, second = explain(cause), explain(error)
            rollback = {"code": second.reason, "message": str(second), "details": second.details}
            raise Refused(
                first.reason, str(first), {"operation": first.details, "rollback": rollback}
            ) from None

    async def _undo(self, made: _Fork) -> None:
        workspace, _, path, branch, commit, _ = msgspec.structs.astuple(made.worktree)
        if made.registered:
            await self.remove(workspace, path)
        elif made.folder:
            await trio.to_thread.run_sync(remove_folders, [Path(path)])
        if made.branch:
            await self.delete_branch(workspace, branch, commit)

    async def remove(self, workspace: str, path: str) -> None:
        await trio.to_thread.run_sync(remove_folders, [Path(path)])
        done = await self._change(workspace, "worktree", "remove", "--force", "--force", "--", path)
        require_success(done, "worktree_rollback_failed", path=path)

    async def delete_branch(self, workspace: str, branch: str, commit: str) -> None:
        """Only if it is still at `commit`, and nobody has it checked out."""
        if all(entry.branch != branch for entry in await self.listed(workspace)):
            delete = "update-ref", "--no-deref", "-d", f"refs/heads/{branch}", commit
            done = await self._change(workspace, *delete)
            require_success(done, "branch_rollback_failed", branch=branch)

    async def undo_interrupted(self, in_use: set[str]) -> None:
        """Roll back the forks that a crash cut short before their agent had a pane."""
        for raw in await self._state.records(_RECORD_KIND):
            made = msgspec.json.decode(raw, type=_Fork)
            try:
                if made.worktree.path not in in_use:
                    await self._recover(made)
            except Exception as error:
                self._gate.report_fault("undoing an interrupted fork", error)
            await self._state.delete_record(_RECORD_KIND, made.mark)

    async def _recover(self, made: _Fork) -> None:
        """Anything may have happened since the crash, so only what is provably untouched goes."""
        workspace, _, path, branch, commit, _ = msgspec.structs.astuple(made.worktree)
        if not os.path.isdir(f"{workspace}/.git") or os.path.realpath(path) != path:
            return
        log = "log", "--walk-reflogs", "--no-show-signature", "--format=%gs", f"refs/heads/{branch}"
        made.branch = (await self.read(workspace, workspace, *log, "--")).stdout.text == (
            f"{made.mark}\n"
        )
        entry = next((e for e in await self.listed(workspace) if e.path == path), None)
        made.registered = made.branch and entry == Listed(path, branch, commit, ours=True)
        names = os.listdir(path) if os.path.lexists(path) else []
        if not names or (made.registered and names == [".git"]):
            kept_because = None
        elif made.registered:
            kept_because = await self.work_in(workspace, path, unused=True)
        else:
            kept_because = "changed since the fork"
        if kept_because:
            self._gate.log.info("fork.kept", target=path, reason=kept_because)
        else:
            await self._undo(made)


def _holds_a_repository(root: str) -> bool:
    """Its commits are in no branch of ours, and `status` is silent if it is ignored or added."""
    for parent, folders, files in os.walk(root):
        trio.from_thread.check_cancelled()
        if parent != root and (".git" in folders or ".git" in files):
            return True
    return False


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

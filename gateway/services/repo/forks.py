"""The making of a fork's branch and worktree as one step, which a failure or a crash undoes.

After a crash this also removes what a killed Git left in `.git`.
"""

import os
import secrets
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from math import inf
from pathlib import Path
from weakref import WeakValueDictionary

import msgspec
import trio

from gateway.core.audit import AuditLog
from gateway.core.errors import Refused, explain
from gateway.core.state import State
from gateway.core.tasks import Tasks
from gateway.services.repo import layout
from gateway.services.repo.model import Worktree
from gateway.services.repo.worktrees import LOCK_REASON, ListedWorktree, Worktrees, require_success
from gateway.system.directories import DIRECTORY_FLAGS, open_directory, read_file, stat_beneath
from gateway.system.reasons import Reason
from gateway.system.sandbox import guarded

MARK = "gatewayd fork"  # The reflog of a branch that a fork made begins with this.
_RECORD_KIND = "fork"
_LINGER_SECONDS = 2  # How long a cancelled fork waits for its rollback, which then goes on.

_MAX_NOTE_BYTES = 8192
# Ends what was started in a worktree. Returns False if that must stay.
Abandon = Callable[[Worktree], Awaitable[bool]]


class _Fork(msgspec.Struct):
    """How far a fork got. It is stored before the first step, so a recovery must check."""

    worktree: Worktree
    mark: str  # In the reflog of the branch, if this fork made it.
    folder: bool = False
    branch: bool = False
    registered: bool = False


class Forks:
    """The forks under way. Each is in the state store until it is whole or undone."""

    def __init__(self, log: AuditLog, state: State, worktrees: Worktrees, tasks: Tasks) -> None:
        self._log, self._state, self._worktrees, self._tasks = log, state, worktrees, tasks
        self._checkout_locks: WeakValueDictionary[str, trio.Lock] = WeakValueDictionary()

    @asynccontextmanager
    async def creating(self, worktree: Worktree) -> AsyncIterator[list[str]]:
        """Make the branch and the worktree. If the block fails or the daemon dies, both go.

        It yields what the user should know of the worktree.
        What must not be cut short is done by a task of the daemon's, so it holds up no revoke.
        """
        made = _Fork(worktree, f"{MARK} {secrets.token_hex(8)}")
        wanted = trio.CancelScope()
        workspace = worktree.repo_root

        async def create() -> None:
            with wanted:
                async with self._worktrees.lock_for(workspace):
                    await self._create(made)

        try:
            await self._tasks.run_to_completion("making a worktree", create)
            async with self._checkout_locks.setdefault(workspace, trio.Lock()):
                notices = await self._worktrees.check_out(workspace, worktree.path, worktree.branch)
            yield notices
        except BaseException as error:
            wanted.cancel()
            was_cancelled = not isinstance(error, Exception)
            with trio.move_on_after(
                _LINGER_SECONDS if was_cancelled else inf, shield=was_cancelled
            ):
                await self._tasks.run_to_completion(
                    "undoing a fork", partial(self._roll_back, made, error)
                )
            raise
        self._worktrees.under_way.discard(worktree.path)
        with trio.CancelScope(shield=True):
            await self._state.delete_record(_RECORD_KIND, made.mark)

    async def _create(self, made: _Fork) -> None:
        workspace, path = made.worktree.repo_root, made.worktree.path
        branch, commit = made.worktree.branch, made.worktree.base_commit
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.mkdir(path)
        except OSError as error:
            exists = isinstance(error, FileExistsError) and error.filename == path
            reason = (
                Reason.WORKTREE_PATH_CONFLICT if exists else Reason.WORKTREE_PARENT_CREATE_FAILED
            )
            raise Refused(
                reason, f"{path}: {error.strerror}", {"path": path, "reason": error.strerror}
            ) from None
        made.folder = True
        self._worktrees.under_way.add(path)
        with trio.CancelScope(shield=True):  # A Git that is killed leaves its lock files.
            await self._state.put_record(_RECORD_KIND, made.mark, msgspec.json.encode(made))
            create = "update-ref", "--no-deref", "--create-reflog", "-m", made.mark
            done = await self._worktrees.change(
                workspace, *create, f"refs/heads/{branch}", commit, ""
            )
            require_success(done, Reason.BRANCH_CREATE_FAILED, branch=branch, base_commit=commit)
            made.branch = True
            add = "worktree", "add", "--no-checkout", "--lock", "--reason", LOCK_REASON
            done = await self._worktrees.change(
                workspace, *add, "--", path, branch, also=guarded(path, write=True)
            )
            require_success(done, Reason.WORKTREE_CREATE_FAILED, path=path, branch=branch)
            made.registered = True

    async def _roll_back(self, made: _Fork, cause: BaseException) -> None:
        try:
            with trio.CancelScope(shield=True):
                async with self._worktrees.lock_for(made.worktree.repo_root):
                    if made.folder:  # Known only now, since `_create` had the lock.
                        self._worktrees.under_way.discard(made.worktree.path)
                        await self._undo(made)
                        await self._state.delete_record(_RECORD_KIND, made.mark)
        except Exception as error:
            if not isinstance(cause, Exception):
                self._log.report_fault("undoing a fork", error)
                return
            first, second = explain(cause), explain(error)
            rollback = {"code": second.reason, "message": str(second), "details": second.details}
            raise Refused(
                first.reason, str(first), {"operation": first.details, "rollback": rollback}
            ) from None

    async def _undo(self, made: _Fork) -> None:
        workspace, path = made.worktree.repo_root, made.worktree.path
        branch, commit = made.worktree.branch, made.worktree.base_commit
        if made.registered:
            await self._worktrees.remove(workspace, path)
        elif made.folder:
            await self._worktrees.remove_folder(path)
        if made.branch:
            await self._worktrees.delete_branch(workspace, branch, commit)

    async def undo_interrupted(self, abandon: Abandon) -> None:
        """Roll back the forks that a crash cut short before their agent ran."""
        for raw in await self._state.records(_RECORD_KIND):
            made = msgspec.json.decode(raw, type=_Fork)
            try:
                if await abandon(made.worktree):
                    await self._recover(made)
            except Exception as error:
                self._log.report_fault("undoing an interrupted fork", error)
            await self._state.delete_record(_RECORD_KIND, made.mark)

    async def _recover(self, made: _Fork) -> None:
        """Undo an interrupted fork.

        Anything may have happened since the crash, so only what is provably untouched is removed.
        """
        workspace, path = made.worktree.repo_root, made.worktree.path
        branch, commit = made.worktree.branch, made.worktree.base_commit
        if not layout.top_level(workspace) or os.path.realpath(path) != path:
            return
        common = self._worktrees.checkout(workspace, workspace).common
        await trio.to_thread.run_sync(_remove_git_leftovers, common, made.worktree, made.mark)
        reflog = await self._worktrees.reflog_messages(workspace, branch)
        made.branch = reflog == f"{made.mark}\n"
        entry = next((e for e in await self._worktrees.listed(workspace) if e.path == path), None)
        made.registered = made.branch and entry == ListedWorktree(path, branch, commit, ours=True)
        if not _names_in_folder(path):
            kept_because = None
        elif made.registered:
            kept_because = await self._worktrees.work_in(workspace, path, unused=True)
        else:
            kept_because = "changed since the fork"
        if kept_because:
            self._log.info("fork.kept", target=path, reason=kept_because)
        else:
            await self._undo(made)


def _names_in_folder(folder: str) -> list[str]:
    return os.listdir(folder) if os.path.lexists(folder) else []


def _remove_git_leftovers(common: str, worktree: Worktree, mark: str) -> None:
    """Remove what a Git that was killed during a fork left in `.git`, and cannot remove itself.

    Agents write there too, so no symlink is followed. `mark` is the reflog message with which the
    branch was being made. It blocks.
    """
    git_dir = os.open(common, DIRECTORY_FLAGS)
    try:
        _unlock_branch(git_dir, worktree, mark)
        has_worktrees = not _is_missing_beneath(git_dir, "worktrees")
        if has_worktrees and set(_names_in_folder(worktree.path)) <= {".git"}:
            _unregister_unused(git_dir, common, worktree)
    finally:
        os.close(git_dir)


def _unlock_branch(git_dir: int, worktree: Worktree, mark: str) -> None:
    """Remove the lock file and the reflog of a branch that was only half made.

    Git fills the lock with the commit, writes the reflog, and renames the lock to the branch.
    """
    lock, reflog = f"refs/heads/{worktree.branch}.lock", f"logs/refs/heads/{worktree.branch}"
    locked_for = _read_text_beneath(git_dir, lock)
    if locked_for not in ("", worktree.base_commit):
        return
    history = _read_text_beneath(git_dir, reflog)
    if locked_for and history is not None and history.partition("\t")[2] in ("", mark):
        _unlink_beneath(git_dir, reflog)
    _unlink_beneath(git_dir, lock)


def _unregister_unused(git_dir: int, common: str, worktree: Worktree) -> None:
    """Remove our entry if no checkout began. Half of one can make every `git worktree` fail."""
    path = worktree.path
    entries = os.open("worktrees", DIRECTORY_FLAGS, dir_fd=git_dir)
    try:
        for name in os.listdir(entries):
            reason = _read_text_beneath(entries, f"{name}/locked")
            pointer = _read_text_beneath(entries, f"{name}/gitdir")
            if reason == LOCK_REASON:
                entry = f"{common}/worktrees/{name}"  # A pointer may be relative.
                ours = not pointer or os.path.normpath(Path(entry, pointer)) == f"{path}/.git"
            else:  # Git makes the folder, and then `locked` before anything else.
                ours = name == os.path.basename(path) and not reason and pointer is None
            if ours and _is_missing_beneath(entries, f"{name}/index"):
                if pointer:
                    Path(path, ".git").unlink(missing_ok=True)
                shutil.rmtree(name, dir_fd=entries)
    finally:
        os.close(entries)


def _read_text_beneath(folder: int, path: str) -> str | None:
    try:
        return os.fsdecode(read_file(folder, path, _MAX_NOTE_BYTES)).removesuffix("\n")
    except OSError:
        return None


def _is_missing_beneath(folder: int, path: str) -> bool:
    try:
        stat_beneath(folder, path)
    except FileNotFoundError:
        return True
    return False


def _unlink_beneath(folder: int, path: str) -> None:
    above, name = os.path.split(path)
    parent = open_directory(folder, above)
    try:
        os.unlink(name, dir_fd=parent)
    finally:
        os.close(parent)

"""Git's commands on a workspace's worktrees, each run in a sandbox."""

import errno
import os
import re
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

import trio

from gateway.core.errors import Refused
from gateway.services.repo import layout
from gateway.services.repo.for_sandboxes import git_mounts
from gateway.services.repo.git import Git
from gateway.system.directories import DIRECTORY_FLAGS, read_file
from gateway.system.processes import Finished
from gateway.system.programs import Programs
from gateway.system.removal import remove_folder
from gateway.system.sandbox import Mount, guarded

# Locked, or a `git worktree prune` that cannot see it would unregister it. It marks ours, too.
LOCK_REASON = "made by gatewayd"
MAX_DETAIL = 4096
_UNFINISHED = ("rebase-merge", "rebase-apply", "sequencer", "MERGE_HEAD")


def require_success(done: Finished, reason: str, **context: str) -> str:
    if done.status != 0:
        stdout, stderr = done.stdout.text[:MAX_DETAIL], done.stderr.text[:MAX_DETAIL]
        details = {"status": done.status, "stdout": stdout, "stderr": stderr, "context": context}
        raise Refused(reason, f"git failed ({reason.replace('_', ' ')})", details)
    return done.stdout.text.rstrip("\n")


class Listed(NamedTuple):
    path: str
    branch: str | None
    head: str
    ours: bool


class Worktrees:
    """The commands that forks and cleaning are made of."""

    def __init__(self, git: Git, programs: Programs) -> None:
        self._git, self._programs = git, programs
        self._locks: WeakValueDictionary[str, trio.Lock] = WeakValueDictionary()
        self.under_way: set[str] = set()  # Made, and with no agent in them yet.

    def changing(self, workspace: str) -> trio.Lock:
        """Git fails rather than waits when two change one repository's files."""
        return self._locks.setdefault(workspace, trio.Lock())

    async def read(self, root: str, workspace: str, *args: str) -> Finished:
        """Without the working tree, whose secrets a symlink in `.git` could have Git quote."""
        return await self._git.run(git_mounts(root, workspace, write=False), root, *args)

    async def read_with_files(self, root: str, workspace: str, *args: str) -> Finished:
        mounts = [*guarded(root), *git_mounts(root, workspace, write=False)]
        return await self._git.run(
            [*mounts, *await self._git.ignore_file_mounts(None)], root, *args
        )

    async def change(self, workspace: str, *args: str, also: Sequence[Mount] = ()) -> Finished:
        """Most of `.git` is writable here, so this is only for commands that run no filter."""
        mounts = [*guarded(f"{workspace}/.git", write=True), *also]
        # Git would append to these through a reflog that an agent has made a symlink.
        for name in ("config", "config.worktree", "hooks", "modules"):
            mounts += guarded(f"{workspace}/.git/{name}")
        return await self._git.run(mounts, workspace, *args)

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

        In an `unused` one an ignored file is work, and a missing or half-written one is not.
        """
        # An agent can write the list of worktrees, so it may name any folder.
        linked = layout.linked_worktree(path)
        if linked is None or linked.main_checkout != workspace:
            return "not a worktree of this repository"
        if any(os.path.lexists(f"{linked.git_dir}/{name}") for name in _UNFINISHED):
            return "unfinished merge or rebase"
        if os.path.lexists(f"{linked.git_dir}/modules") or await trio.to_thread.run_sync(
            _holds_a_repository, path
        ):
            return "holds another repository"
        options = ["--porcelain", "-z", "--untracked-files=normal", "--ignore-submodules=none"]
        status = await self.read_with_files(
            path, workspace, "status", *options, *["--ignored"] * unused
        )
        rows = os.fsdecode(bytes(status.stdout.head)).split("\0")[:-1]
        if unused:
            rows = [row for row in rows if not row.startswith(" D ")]
            cut_short = os.path.lexists(f"{linked.git_dir}/index.lock")  # The checkout held it.
            while cut_short and rows and await self._is_half_written(workspace, path, rows[-1]):
                rows.pop()
        if status.status != 0 or rows:
            return "uncommitted changes"
        index = await self.read_with_files(path, workspace, "ls-files", "-v", "-z")
        unwatched = re.findall(rb"(?:^|\0)[a-zS] ([^\0]+)", index.stdout.head)
        present = (os.path.lexists(f"{path}/{os.fsdecode(name)}") for name in unwatched)
        if index.status != 0 or await trio.to_thread.run_sync(any, present):
            return "files that Git is told not to check"
        return None

    async def _is_half_written(self, workspace: str, path: str, row: str) -> bool:
        """Whether the file in a row of `git status` is only the start of what a checkout writes."""
        state, name = row[:3], row[3:]
        if state != " M ":
            return False
        whole = await self.read_with_files(path, workspace, "cat-file", "--filters", f"HEAD:{name}")
        return whole.status == 0 and await trio.to_thread.run_sync(
            _falls_short_of, whole.stdout.head, path, name
        )

    async def check_out(self, workspace: str, path: str, branch: str) -> None:
        mounts = [*guarded(path, write=True), *git_mounts(path, workspace, write=True)]
        # The index comes first, so that a recovery can tell half a checkout from work.
        for options in ((), ("--reset", "-u")):
            done = await self._git.run(mounts, path, "read-tree", *options, "HEAD")
            require_success(done, "worktree_create_failed", path=path, branch=branch)

    async def remove_folder(self, path: str) -> None:
        await remove_folder(self._programs, path)

    async def remove(self, workspace: str, path: str) -> None:
        await self.remove_folder(path)
        done = await self.change(workspace, "worktree", "remove", "--force", "--force", "--", path)
        require_success(done, "worktree_rollback_failed", path=path)

    async def delete_branch(self, workspace: str, branch: str, commit: str) -> None:
        """Only if it is still at `commit`, and nobody has it checked out."""
        if all(entry.branch != branch for entry in await self.listed(workspace)):
            delete = "update-ref", "--no-deref", "-d", f"refs/heads/{branch}", commit
            done = await self.change(workspace, *delete)
            require_success(done, "branch_rollback_failed", branch=branch)


def _falls_short_of(whole: bytearray, root: str, name: str) -> bool:
    folder = os.open(root, DIRECTORY_FLAGS)
    try:
        return whole.startswith(read_file(folder, name, len(whole) - 1))
    except OSError:
        return False
    finally:
        os.close(folder)


def _holds_a_repository(root: str) -> bool:
    """Its commits are in no branch of ours, and `status` is silent if it is ignored or added."""
    folders = [root]
    while folders:
        trio.from_thread.check_cancelled()
        folder = folders.pop()
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.name == ".git" and folder != root:
                        return True
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:  # Too deep to look into, so it may hold one.
                return True
    return False

"""A fork whose agent is done: what it holds, and removing it."""

import os
from collections.abc import Container

from gateway.core.errors import Refused
from gateway.services.repo import layout
from gateway.services.repo.forks import MARK
from gateway.services.repo.git import Git
from gateway.services.repo.merging import Tip
from gateway.services.repo.model import Worktree
from gateway.services.repo.private.service import PrivateDirectories
from gateway.services.repo.states import States
from gateway.services.repo.worktrees import Worktrees


class FinishedFork:
    """The user may have removed, or made anew, its worktree or its branch since."""

    def __init__(
        self, git: Git, worktrees: Worktrees, private: PrivateDirectories, made: Worktree
    ) -> None:
        self._git, self._worktrees, self._private = git, worktrees, private
        self._workspace, self.path, self.branch = made.repo_root, made.path, made.branch
        top = layout.top_level(made.repo_root) or ""
        self.root = made.path + made.repo_root.removeprefix(top)

    async def tip(self) -> Tip | None:
        """Of its worktree, with what its sandboxes have done. None if that has been removed."""
        await self._private.settle(self.root, "inside")
        listed = await self._worktrees.listed(self._workspace)
        entry = next((entry for entry in listed if entry.path == self.path), None)
        if os.path.lexists(self.path) and not (entry and entry.ours):
            message = (
                f"{self.path} is no longer the worktree that gatewayd made, so it is left alone"
            )
            raise Refused("not_a_git_worktree", message)
        return Tip(entry.branch, entry.head if entry.head.strip("0") else None) if entry else None

    async def branch_commit(self) -> str | None:
        """None if the branch has gone."""
        states = States(self._git, self._worktrees.checkout(self._workspace, self._workspace))
        branches = (await states.read(with_index=False)).branches
        return branches.get(os.fsencode(f"refs/heads/{self.branch}"), b"").decode() or None

    async def reason_to_keep_branch(self) -> str | None:
        listed = await self._worktrees.listed(self._workspace)
        if other := next(
            (e for e in listed if e.branch == self.branch and e.path != self.path), None
        ):
            return f"it is checked out in {other.path}"
        log = "log", "--walk-reflogs", "--no-show-signature", "--format=%gs"
        done = await self._worktrees.read(
            self._workspace, self._workspace, *log, f"refs/heads/{self.branch}", "--"
        )
        is_ours = done.stdout.text.rstrip("\n").rpartition("\n")[2].startswith(MARK)
        return None if is_ours else "its reflog does not show that gatewayd made it"

    async def uncommitted(self, but: Container[str]) -> list[str]:
        if self._private.is_out_of_step(self.root):
            raise Refused(
                "uncommitted_work",
                "some of its Git work has not come out of the sandbox; `gatewayd logs` says why",
            )
        if (rows := await self._worktrees.uncommitted(self._workspace, self.path)) is None:
            raise Refused("git_query_failed", f"`git status` fails in {self.path}")
        return [row[3:] for row in rows if row[3:].removesuffix("/") not in but]

    async def work_left(self, but: Container[str] = ()) -> str | None:
        """What removing the worktree would lose."""
        if not os.path.lexists(self.path):
            return None
        return await self._worktrees.work_in(self._workspace, self.path, but=but)

    async def remove(self, *, has_worktree: bool, branch_at: str | None) -> None:
        """The branch goes only if it is still at that commit."""
        async with self._worktrees.changing(self._workspace):
            if has_worktree:
                await self._worktrees.remove(self._workspace, self.path)
            for root in {self.path, self.root}:
                await self._private.forget(root)
            if branch_at:
                await self._worktrees.delete_branch(self._workspace, self.branch, branch_at)

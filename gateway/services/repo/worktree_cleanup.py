"""The survey of the worktrees that forks made, and the removal of those that hold no work."""

import os
from collections.abc import Callable

from gateway.services.repo.model import Survey
from gateway.services.repo.private.service import PrivateDirectories
from gateway.services.repo.worktrees import ListedWorktree, Worktrees, is_branch_of_fork
from gateway.system.paths import is_within


async def survey(
    worktrees: Worktrees,
    private: PrivateDirectories,
    workspace: str,
    in_use: Callable[[], list[str]],
    branch_prefix: str,
    *,
    clean: bool,
) -> list[Survey]:
    """List the forks' worktrees, and with `clean` remove those that nothing keeps.

    `in_use` gives the folders that grants and panes are in at that moment.
    """
    async with worktrees.lock_for(workspace):
        first, *linked = await worktrees.listed(workspace)
        top = worktrees.checkout(workspace, workspace).top
        main = next((entry for entry in linked if entry.path == top), first)
        found = [Survey(entry.path, entry.branch, entry.head) for entry in linked if entry.ours]
        for entry in found:
            entry.kept_because = await _reason_to_keep(worktrees, workspace, entry, main)
            root = entry.path + workspace.removeprefix(top)
            if private.holds_work(entry.path) or private.holds_work(root):
                entry.kept_because = "work that has not come out of the sandbox's Git"
            if any(is_within(place, entry.path) for place in (*in_use(), *worktrees.under_way)):
                entry.kept_because = "in use"
            if clean and not entry.kept_because:
                await worktrees.remove(workspace, entry.path)
                for removed in {entry.path, root}:
                    await private.forget(removed)
                # A branch that the agent switched to is not ours to delete.
                if entry.branch and is_branch_of_fork(entry.branch, entry.path, branch_prefix):
                    await worktrees.delete_branch(workspace, entry.branch, entry.head)
                entry.removed = True
    return found


async def _reason_to_keep(
    worktrees: Worktrees, workspace: str, entry: Survey, main: ListedWorktree
) -> str | None:
    if os.path.lexists(entry.path) and (work := await worktrees.work_in(workspace, entry.path)):
        return work
    if main.branch is None:  # Looking at a commit does not merge it.
        return "the main checkout is on no branch"
    merged = await worktrees.read(
        workspace, workspace, "merge-base", "--is-ancestor", entry.head, main.head
    )
    return "unmerged commits" if merged.status != 0 else None

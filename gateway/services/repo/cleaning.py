"""Listing the worktrees that forks made, and removing those that hold no work."""

import os
from collections.abc import Callable

from gateway.services.repo.model import Survey
from gateway.services.repo.worktrees import Listed, Worktrees
from gateway.system.paths import is_within


async def survey(
    worktrees: Worktrees, workspace: str, in_use: Callable[[], list[str]], *, clean: bool
) -> list[Survey]:
    """`in_use` gives the folders that grants and panes are in at that moment."""
    async with worktrees.changing(workspace):
        main, *linked = await worktrees.listed(workspace)
        found = [Survey(entry.path, entry.branch, entry.head) for entry in linked if entry.ours]
        for entry in found:
            entry.kept_because = await _reason_to_keep(worktrees, workspace, entry, main)
            if any(is_within(place, entry.path) for place in (*in_use(), *worktrees.under_way)):
                entry.kept_because = "in use"
            if clean and not entry.kept_because:
                await worktrees.remove(workspace, entry.path)
                # A branch that the agent switched to is not ours to delete.
                if entry.branch and entry.branch.startswith("pebrel/"):
                    await worktrees.delete_branch(workspace, entry.branch, entry.head)
                entry.removed = True
    return found


async def _reason_to_keep(
    worktrees: Worktrees, workspace: str, entry: Survey, main: Listed
) -> str | None:
    if os.path.lexists(entry.path) and (work := await worktrees.work_in(workspace, entry.path)):
        return work
    if main.branch is None:  # Looking at a commit does not merge it.
        return "the main checkout is on no branch"
    merged = await worktrees.read(
        workspace, workspace, "merge-base", "--is-ancestor", entry.head, main.head
    )
    return "unmerged commits" if merged.status != 0 else None

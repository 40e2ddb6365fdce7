"""Listing the worktrees that forks made, and removing those that hold no work."""

import os

import msgspec

from gateway.core.authority import Authority
from gateway.core.registry import Registry
from gateway.services.agents.worktrees import LOCK_REASON, Worktrees, require_success
from gateway.services.terminal.world import World
from gateway.system import repository
from gateway.system.paths import is_within


class Survey(msgspec.Struct):
    path: str
    branch: str | None
    head: str
    kept_because: str | None = None
    removed: bool = False


async def survey(
    worktrees: Worktrees, registry: Registry, world: World, authority: Authority, *, clean: bool
) -> list[Survey]:
    workspace = authority.grant.workspace.path
    async with worktrees.changing:
        done = await worktrees.read(workspace, workspace, "worktree", "list", "--porcelain")
        found = []
        for block in require_success(done, "not_a_git_worktree", cwd=workspace).split("\n\n"):
            fields = dict(line.partition(" ")[::2] for line in block.splitlines())
            if fields.get("locked") == LOCK_REASON:
                branch = fields.get("branch", "").removeprefix("refs/heads/") or None
                found.append(Survey(fields["worktree"], branch, fields.get("HEAD", "")))
        for entry in found:
            entry.kept_because = await _reason_to_keep(worktrees, workspace, entry)
            places = [g.root.path for g in registry.grants()] + [
                p.cwd for p in world.panes.values()
            ]
            if any(is_within(place, entry.path) for place in places):
                entry.kept_because = "in use"
            if clean and not entry.kept_because:
                # A branch that the agent switched to is not ours to delete.
                ours = entry.branch if entry.branch and entry.branch.startswith("pebrel/") else None
                await worktrees.remove(workspace, entry.path, ours, entry.head)
                entry.removed = True
    return found


async def _reason_to_keep(worktrees: Worktrees, workspace: str, entry: Survey) -> str | None:
    if os.path.lexists(entry.path):
        # An agent can write the list of worktrees, so it may name any folder.
        if entry.path == workspace or repository.main_checkout(entry.path) != workspace:
            return "not a worktree of this repository"
        status = await worktrees.read(
            entry.path,
            workspace,
            "status",
            "--porcelain",
            "--untracked-files=normal",
            "--ignore-submodules=none",
        )
        if status.status != 0 or status.stdout.total:
            return "uncommitted changes"
    merged = await worktrees.read(
        workspace, workspace, "merge-base", "--is-ancestor", entry.head, "HEAD"
    )
    return "unmerged commits" if merged.status != 0 else None

"""`gatewayd worktree`: listing and cleaning up the agents' worktrees."""

from typing import Any

import msgspec

from gateway.cli.changes import summarize
from gateway.cli.options import Json, Workspace
from gateway.cli.output import complain, print_json, print_table, working
from gateway.client import AdminClient
from gateway.services.history.views import Summary


def _survey(workspace: str, *, clean: bool, json: bool) -> None:
    with working("looking at the worktrees"):
        found = AdminClient(workspace).call_here(
            "worktrees", {"clean": clean}, list[dict[str, Any]]
        )
    if json:
        print_json(found)
        return
    rows = [
        (
            w["path"],
            w["branch"],
            w.get("agent"),
            summarize(msgspec.convert(w.get("changes"), Summary | None)),
            "removed" if w["removed"] else w["kept_because"] or "merged",
        )
        for w in found
    ]
    print_table([("WORKTREE", "BRANCH", "AGENT", "CHANGES", "STATE"), *rows])
    if clean and not any(worktree["removed"] for worktree in found):
        complain("nothing was removed")


def list_all(*, workspace: Workspace = ".", json: Json = False) -> None:
    """List the agents' worktrees, each with the reason why `clean` would keep it."""
    _survey(workspace, clean=False, json=json)


def clean(*, workspace: Workspace = ".", json: Json = False) -> None:
    """Remove the worktrees that are unused, have no uncommitted change and are merged into HEAD."""
    _survey(workspace, clean=True, json=json)

"""`gatewayd agent merge` and `gatewayd agent discard`."""

from typing import Any

import msgspec

from gateway.cli import check
from gateway.cli.agent_log import contacts_of, describe_contacts
from gateway.cli.changes import (
    confirm,
    describe_files,
    noted_section,
    print_lines,
    section,
    summarize,
)
from gateway.cli.history import call_daemon
from gateway.cli.options import Json, Workspace, Yes
from gateway.cli.output import complain, print_json, say
from gateway.client import ClientError
from gateway.services.history.views import CommitInfo, Diffstat, FileChange, Noted, Summary


def merge(
    name: str,
    /,
    *,
    squash: bool = False,
    allow_gitlinks: bool = False,
    skip_checks: bool = False,
    yes: Yes = False,
    workspace: Workspace = ".",
    json: Json = False,
) -> None:
    """Show, check and merge an agent's branch. Then stop it, and remove its worktree and branch.

    On a conflict, uncommitted work or a failed check, nothing changes.

    Args:
        name: The agent's name.
        squash: Merge the branch as a single commit.
        allow_gitlinks: Merge even if the branch adds, moves or removes a submodule.
        skip_checks: Merge without asking the check providers.
    """
    params: dict[str, object] = {"name": name, "squash": squash}
    params |= {"allow_gitlinks": allow_gitlinks, "skip_checks": skip_checks}
    plan = call_daemon(workspace, "agent.merge", params | {"dry_run": True}, dict[str, Any])
    plan["hosts"] = contacts_of(plan["workspace"], plan["name"], plan["started_at"])
    if not (json and yes):
        print_lines(_describe_merge(plan), beside_json=json)
    if obstacle := plan["obstacle"]:
        if json:
            print_json(plan)
        raise ClientError(obstacle["code"], obstacle["message"])
    if not yes:
        confirm(f"Merge into {plan['into']}, and remove {name} with its worktree and branch?")
    params["confirmed"] = plan["onto"], plan["tip"]
    done = call_daemon(workspace, "agent.merge", params, dict[str, Any]) | {"hosts": plan["hosts"]}
    if done["is_unsigned"]:
        complain("the commit is unsigned. `git commit --amend --no-edit` signs it")
    if json:
        print_json(done)
        return
    is_new = done["commit"] != done["onto"]
    say(
        f"merged into {done['into']}, now at {done['commit'][:10]}"
        if is_new
        else "there was nothing to merge"
    )
    _say_what_was_removed(done)


def _describe_merge(plan: dict[str, Any]) -> list[str]:
    lines = describe_files(
        msgspec.convert(plan["flagged"], list[Noted]),
        msgspec.convert(plan["commits"], list[CommitInfo]),
        msgspec.convert(plan["files"], list[FileChange]),
        msgspec.convert(plan["diffstat"], Diffstat),
    )
    verdict = []
    if report := plan["check"]:
        verdict = [*check.describe_coverage(report), *check.describe(report).split("\n")]
    lines += describe_contacts(plan["hosts"])
    return lines + section("Checks", ([line] for line in verdict))


def discard(
    name: str, /, *, yes: Yes = False, workspace: Workspace = ".", json: Json = False
) -> None:
    """Stop an agent, and remove its worktree and branch, after a last checkpoint.

    Args:
        name: The agent's name.
    """
    if not yes:
        plan = call_daemon(
            workspace, "agent.discard", {"name": name, "dry_run": True}, dict[str, Any]
        )
        changes = summarize(msgspec.convert(plan["changes"], Summary | None))
        lines = [f"Its changes: {changes}"] if changes else []
        print_lines(lines + _lost("Would be lost", plan), beside_json=json)
        branch = "" if plan["kept_because"] else f" and the branch {plan['branch']}"
        confirm(f"Stop {name}, and remove {plan['worktree']}{branch}?")
    done = call_daemon(workspace, "agent.discard", {"name": name}, dict[str, Any])
    if json:
        print_json(done)
        return
    print_lines(_lost("Lost", done))
    _say_what_was_removed(done)
    if commit := done["uncommitted"]:
        say(f"{commit[:12]} has what it had not committed, on top of the rest")


def _lost(title: str, done: dict[str, Any]) -> list[str]:
    return noted_section(
        f"{title}, beside ignored files", msgspec.convert(done["lost"], list[Noted])
    )


def _say_what_was_removed(done: dict[str, Any]) -> None:
    removed = [done[what] for what in ("worktree", "branch") if done[f"{what}_removed"]]
    say(f"stopped {done['name']}" + (f", and removed {' and '.join(removed)}" if removed else ""))
    if done["kept_because"]:
        what = "branch" if done["checkpoint"] else "worktree"
        say(f"{done[what]} stays: {done['kept_because']}")
    for ref in done["kept_refs"]:
        say(f"kept {ref}, for as long as checkpoint {done['checkpoint']}")

"""`gatewayd checkpoints`, `diff` and `undo`."""

import shlex
import sys
from collections.abc import Sequence
from typing import TypeVar

import msgspec

from gateway.cli.changes import confirm, describe_changes, print_lines, section, summarize
from gateway.cli.first_use import on_first_use
from gateway.cli.logs import local_time
from gateway.cli.options import Json, Workspace, Yes, resolve_path
from gateway.cli.output import complain, counted, plain, print_json, print_table, say, working
from gateway.client import AdminClient
from gateway.core.text import listed
from gateway.services.history.views import CheckpointInfo, Diff, Undo, UndoItem

T = TypeVar("T")
_MAX_SHOWN = 200  # Of each list. `--json` has them all.


def call_daemon(workspace: str, method: str, params: dict[str, object], result: type[T]) -> T:
    """Call an admin method without a timeout, showing the time that it takes.

    This starts the daemon if need be: after a reboot there is still something to undo.
    """
    admin = AdminClient(workspace, timeout=None)

    def call() -> T:
        with working(method.replace(".", " ")):
            return admin.call_here(method, params, result)

    return on_first_use(workspace, call)


def checkpoints(
    name: str | None = None, /, *, workspace: Workspace = ".", json: Json = False
) -> None:
    """List the checkpoints, oldest first, each with what changed since the one before.

    Args:
        name: List only the checkpoints of this grant or agent, whether live or ended.
    """
    found = call_daemon(workspace, "checkpoints", {"name": name}, list[CheckpointInfo])
    if json:
        print_json(found)
        return
    rows = [
        (c.id, c.name, c.reason, c.turn, local_time({"timestamp": c.time}), summarize(c.diffstat))
        for c in found
    ]
    print_table([("ID", "NAME", "REASON", "TURN", "TIME", "CHANGES"), *rows])
    if left_out := dict.fromkeys(f"{n.path} ({n.why})" for c in found for n in c.left_out):
        say(f"\nLeft out of some: {listed(list(left_out))}")


def _absolute(workspace: str, paths: Sequence[str]) -> list[str]:
    admin = AdminClient(workspace)
    return on_first_use(workspace, lambda: [resolve_path(admin, path) for path in paths])


def diff(
    name: str,
    /,
    *paths: str,
    turn: int | None = None,
    stat: bool = False,
    workspace: Workspace = ".",
    json: Json = False,
) -> None:
    """Show what a grant or an agent has changed since it started, committed or not.

    Files that could run on the host later are listed first. When piped, the output is a patch that
    `git apply` takes.

    Args:
        name: The name of the grant or agent, whether it is live or has ended.
        paths: Only these files and folders.
        turn: Only what changed in this turn.
        stat: Print only the lists of files and commits, and no patch.
    """
    is_for_a_person = json or sys.stdout.isatty()
    patch_format = "text" if is_for_a_person else "binary"
    patch = None if stat else patch_format
    params = {"name": name, "turn": turn, "paths": _absolute(workspace, paths), "patch": patch}
    found = call_daemon(workspace, "diff", dict(params), Diff)
    text = None if found.patch is None else found.patch.decode(errors="replace")
    if json:
        print_json(msgspec.structs.asdict(found) | {"patch": text})
        return
    if not found.is_whole:
        complain(f"its first checkpoints have gone, so this begins at checkpoint {found.since}")
    lines = describe_changes(found)
    print_lines(lines)
    if not lines:
        complain("nothing has changed")
    if found.patch and text:
        print(flush=True)
        if is_for_a_person:
            print(plain(text, keep="\n\t"), end="")
        else:
            sys.stdout.buffer.write(found.patch)


def undo(
    name: str,
    /,
    *paths: str,
    to: int | None = None,
    force: bool = False,
    dry_run: bool = False,
    yes: Yes = False,
    workspace: Workspace = ".",
    json: Json = False,
) -> int:
    """Undo the last turn of an agent or the last run of a grant: files, branch and index.

    A checkpoint is taken first, so an undo can itself be undone, with `--to`.

    Args:
        name: The name of the grant or agent, whether it is live or has ended.
        paths: Only these files and folders, and their entries in the index.
        to: Go back to this checkpoint instead.
        force: Also undo files that someone else has changed since.
        dry_run: List what would be undone, and change nothing.
    """
    params: dict[str, object] = {"name": name, "to": to, "force": force}
    params["paths"] = _absolute(workspace, paths)
    done = call_daemon(workspace, "undo", params | {"dry_run": dry_run or not yes}, Undo)
    must_ask = bool(done.changes) and not (yes or dry_run)
    if done.warning:
        complain(done.warning)
    if must_ask or not json:
        print_lines(_describe_undo(done), beside_json=json)
    if must_ask:
        confirm("Undo?")
        done = call_daemon(workspace, "undo", params | {"confirmed": done.digest}, Undo)
    if json:
        print_json(done)
    elif done.checkpoint:
        print_lines(_items("Failed", done.failed))
        back = f"gatewayd undo {shlex.quote(name)} --to {done.checkpoint}"
        count = counted(len(done.changes), "changes")
        say(f"{'partly ' if done.failed else ''}undone, with {count}. `{back}` takes that back")
    elif done.skipped and not done.changes:
        say("nothing was undone: all of it is skipped" + (f". {done.hint}" if done.hint else ""))
    elif not done.changes:
        say("there is nothing to undo" + (f". {done.hint}" if done.hint else ""))
    return 1 if done.failed else 0


def _items(title: str, items: list[UndoItem]) -> list[str]:
    lines = section(title, ((item.kind, item.name, item.detail) for item in items[:_MAX_SHOWN]))
    more = len(items) - _MAX_SHOWN
    return lines + ([f"  and {more} more, which `--dry-run --json` lists"] if more > 0 else [])


def _describe_undo(plan: Undo) -> list[str]:
    title = f"Back to checkpoint {plan.to}, {plan.description}"
    return _items(title, plan.changes) + _items("Skipped", plan.skipped)

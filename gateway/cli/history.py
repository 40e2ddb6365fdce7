"""`gatewayd checkpoints`, `diff` and `undo`."""

import shlex
import sys
from collections.abc import Sequence
from typing import TypeVar

import msgspec

from gateway.cli.changes import confirm, describe, section, show, summarize
from gateway.cli.first_use import on_first_use
from gateway.cli.logs import local_time
from gateway.cli.options import Json, Workspace, Yes, located
from gateway.cli.output import complain, counted, plain, print_json, print_table, say, working
from gateway.client import AdminClient
from gateway.core.text import listed
from gateway.services.history.views import CheckpointInfo, Diff, Undo, UndoItem

T = TypeVar("T")
_MAX_SHOWN = 200  # Of each list. `--json` has them all.


def ask(workspace: str, method: str, params: dict[str, object], result: type[T]) -> T:
    """It starts the daemon if need be: after a reboot there is still something to undo."""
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
        name: Only those of this grant or agent, live or ended.
    """
    found = ask(workspace, "checkpoints", {"name": name}, list[CheckpointInfo])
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
    return on_first_use(workspace, lambda: [located(admin, path) for path in paths])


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

    What could run on the host later comes first. In a pipe it is a patch that `git apply` takes.

    Args:
        name: Its name, live or ended.
        paths: Only these files and folders.
        turn: Only what changed in this turn.
        stat: Only the lists, and no patch.
    """
    is_for_a_person = json or sys.stdout.isatty()
    patch = None if stat else "text" if is_for_a_person else "binary"
    params = {"name": name, "turn": turn, "paths": _absolute(workspace, paths), "patch": patch}
    found = ask(workspace, "diff", dict(params), Diff)
    text = None if found.patch is None else found.patch.decode(errors="replace")
    if json:
        print_json(msgspec.structs.asdict(found) | {"patch": text})
        return
    if not found.is_whole:
        complain(f"its first checkpoints have gone, so this begins at checkpoint {found.since}")
    lines = describe(found)
    show(lines)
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
    """Go back to before a grant's or an agent's last turn or run, with the branch and the index.

    It takes a checkpoint first, so it can itself be undone, with `--to`.

    Args:
        name: Its name, live or ended.
        paths: Only these files and folders, and their entries in the index.
        to: Go back to this checkpoint instead.
        force: Also put back what someone else has changed afterwards.
        dry_run: Show the list, and change nothing.
    """
    params: dict[str, object] = {"name": name, "to": to, "force": force}
    params["paths"] = _absolute(workspace, paths)
    done = ask(workspace, "undo", params | {"dry_run": dry_run or not yes}, Undo)
    must_ask = bool(done.changes) and not (yes or dry_run)
    if done.warning:
        complain(done.warning)
    if must_ask or not json:
        show(_describe_undo(done), beside_json=json)
    if must_ask:
        confirm("Undo?")
        done = ask(workspace, "undo", params | {"confirmed": done.digest}, Undo)
    if json:
        print_json(done)
    elif done.checkpoint:
        show(_items("Failed", done.failed))
        back = f"gatewayd undo {shlex.quote(name)} --to {done.checkpoint}"
        count = counted(len(done.changes), "changes")
        say(f"{'partly ' if done.failed else ''}undone, with {count}. `{back}` takes that back")
    elif done.skipped and not done.changes:
        say("nothing was undone: all of it is skipped")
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

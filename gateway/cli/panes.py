"""`gatewayd pane` and `gatewayd attach`."""

import os
import sys
from typing import NoReturn

from gateway.cli.first_use import on_first_use
from gateway.cli.options import Json, Timeout, Workspace, milliseconds, refuse_stray_words
from gateway.cli.output import print_json, print_table, say
from gateway.cli.terminals import last_lines, pane_in, rows_for, terminals, typing_method
from gateway.client import AdminClient, ClientError
from gateway.core.errors import invalid_params
from gateway.services.terminal.views import WaitState
from gateway.system.paths import Paths
from gateway.system.programs import Programs
from gateway.system.writable_places import WritablePlaces


def attach(pane: str | None = None, /, *, workspace: Workspace = ".") -> NoReturn:
    """Watch the panes in this terminal, and type in them. Ctrl-b d detaches.

    Args:
        pane: The pane to show first: an agent's name, or a pane's id.
    """
    if not sys.stdin.isatty():
        raise ClientError("no_terminal", "attaching needs a terminal; try `gatewayd pane read`")
    pane_id = int(pane) if pane and pane.isdecimal() else None
    if pane and pane_id is None:
        pane_id = terminals(workspace).call("agent.get", agent=pane)["agent"]["pane_id"]
    argv = AdminClient(workspace).call_here("attach", {"pane_id": pane_id}, list[str])
    env = Programs(WritablePlaces(Paths().writable_places)).environment()
    os.execve(argv[0], argv, {k: v for k, v in env.items() if k != "TMUX"})


def list_all(*, workspace: Workspace = ".", json: Json = False) -> None:
    """List the panes."""
    panes = terminals(workspace).panes()
    if json:
        print_json(panes)
        return
    keys = "id", "window_id", "label", "task_state", "running_program", "cwd"
    rows = [[pane[key] for key in keys] for pane in panes]
    print_table([("PANE", "WINDOW", "TAB", "STATE", "RUNNING", "DIRECTORY"), *rows])


def new(
    *,
    cwd: str | None = None,
    shell: str | None = None,
    workspace: Workspace = ".",
    json: Json = False,
) -> None:
    """Open a pane in a new tab, and print its id.

    Args:
        cwd: Where its shell starts. By default, here.
        shell: A shell's name, such as `zsh`.
    """
    directory = os.path.abspath(cwd or workspace)
    client = on_first_use(workspace, lambda: terminals(workspace))
    action = client.call("tab.new", cwd=directory, shell=shell)["action"]
    if json:
        print_json(action)
    else:
        print(action["pane_id"])


def run(
    pane: int,
    /,
    *command: str,
    show: bool = False,
    timeout: Timeout = "1h",
    workspace: Workspace = ".",
    json: Json = False,
) -> int:
    """Run a command line in the pane's shell, and exit with its status.

    Args:
        pane: The pane's id.
        command: The command line.
        show: Print the command's output as the pane shows it. On a terminal that is the default.
    """
    refuse_stray_words(command)
    client = terminals(workspace)
    line = " ".join(command)
    reply = client.call("pane.run", pane_id=pane, command=line, timeout_ms=milliseconds(timeout))
    ended = reply["run"]
    if json:
        print_json(ended)
    elif show or sys.stdout.isatty():
        rows = client.call("pane.read", pane_id=pane, lines=2000)["text"].rstrip().splitlines()
        typed_at = max(
            (at for at, row in enumerate(rows) if row.endswith(line.strip())), default=-1
        )
        for row in rows[typed_at + 1 : -1]:  # The last one is the next prompt.
            say(row)
    return int(ended["exit_code"])


def send(
    pane: int,
    text: str | None = None,
    /,
    *,
    key: str | None = None,
    no_enter: bool = False,
    workspace: Workspace = ".",
    json: Json = False,
) -> None:
    """Type text into a pane, and press Enter. Text of several lines is pasted.

    Args:
        pane: The pane's id.
        text: What to type.
        key: Press this key instead, such as `up`, `escape` or `control-c`.
        no_enter: Do not press Enter after the text.
    """
    if (text is None) == (key is None):
        raise invalid_params("give either the text or `--key`")
    client = terminals(workspace)
    if key:
        *held, name = key.lower().replace("+", "-").replace("ctrl-", "control-").split("-")
        sent = client.call(
            "pane.send_key", pane_id=pane, key=name, modifiers=dict.fromkeys(held, True)
        )
    else:
        method = f"pane.{typing_method(text)}" if text else "pane.paste"
        sent = client.call(method, pane_id=pane, text=text, submit=not no_enter)
    if json:
        seq = pane_in(sent["snapshot"], pane)["state_change_seq"]
        print_json(sent["action"] | {"state_change_seq": seq})


def read(pane: int, /, *, lines: int = 120, workspace: Workspace = ".", json: Json = False) -> None:
    """Print the pane's last lines.

    Args:
        pane: The pane's id.
        lines: How many lines to print. By default, 120.
    """
    found = terminals(workspace).call(
        "pane.read", pane_id=pane, lines=lines if json else rows_for(lines)
    )
    if json:
        print_json(found)
    else:
        say(last_lines(found, lines))


def wait(
    pane: int,
    /,
    *,
    state: WaitState = "settled",
    after_seq: int | None = None,
    timeout: Timeout = "1h",
    workspace: Workspace = ".",
    json: Json = False,
) -> None:
    """Wait until the pane is in a state, by default any but `running`, and print it.

    Args:
        pane: The pane's id.
        state: The state to wait for. By default `settled`, which is any but `running`.
        after_seq: Ignore the states up to this `state_change_seq`, which `send --json` prints.
    """
    snapshot = terminals(workspace).call(
        "pane.wait",
        pane_id=pane,
        state=state,
        after_seq=after_seq,
        timeout_ms=milliseconds(timeout),
    )
    found = pane_in(snapshot, pane)
    if json:
        print_json(found)
    else:
        print(found["task_state"])


def close(pane: int, /, *, workspace: Workspace = ".", json: Json = False) -> None:
    """Close a pane, unless a program is running in it.

    Args:
        pane: The pane's id.
    """
    action = terminals(workspace).call("pane.close", pane_id=pane)["action"]
    if json:
        print_json(action)

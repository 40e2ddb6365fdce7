"""`gatewayd watch`: a live view of the daemon.

The log says when something has changed, so nothing is polled.
"""

import os
import sys
import time
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from threading import Thread

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from gateway.cli.agents import agents_with_changes, last_turn, state_since
from gateway.cli.changes import summarize
from gateway.cli.logs import local_time, log_file
from gateway.cli.output import plain
from gateway.client import AdminClient, ClientError
from gateway.client.log import Event, follow_batches
from gateway.planes.admin.wire import GrantInfo
from gateway.system.lock import wait_exited

_DENIALS = 8
_QUESTIONS = 16
_HEADING_ROWS = 8  # Of the three tables, with the gaps between them.
_PAUSE_SECONDS = 0.2  # Between redraws, so that a burst of events costs one.
_AGENT_COLUMNS = (
    "NAME",
    "KIND",
    "STATE",
    "PANE",
    "BRANCH",
    "CHANGES",
    "PROJECT",
    "SINCE",
    "LAST TURN",
)
_STYLES = {"attention": "bold red", "running": "yellow", "finished": "green"}


def watch(*, once: bool = False) -> None:
    """Show a live view of the open questions, the agents, the grants and the latest denials.

    Ctrl-C leaves it.

    Args:
        once: Print the view and exit, as it does when the output is not a terminal.
    """
    denials: deque[Event] = deque(maxlen=_DENIALS)

    def take_events(events: Iterable[Event]) -> bool:
        """Keep the denials among the events, and say whether any event changes the view."""
        has_changed = False
        for event in events:
            if event.get("outcome") == "denied" and event["peer_pid"] != os.getpid():
                denials.append(event)
            has_changed |= event["event"] != "request" or (bool(denials) and event is denials[-1])
        return has_changed

    batches = follow_batches(log_file())
    console = Console()
    take_events(next(batches))
    if once or not sys.stdout.isatty():
        console.print(view(denials)[0])
        return
    watched: set[int] = set()

    def redraw() -> None:
        shown, pid = view(denials, console.height)
        live.update(shown, refresh=True)
        if pid and pid not in watched:
            watched.add(pid)
            Thread(target=redraw_at_exit, args=(pid,), daemon=True).start()

    def redraw_at_exit(pid: int) -> None:
        """Redraw when the daemon exits, since one that is killed logs nothing."""
        wait_exited(pid, None)
        redraw()

    with (
        Live(console=console, screen=True, auto_refresh=False) as live,
        suppress(KeyboardInterrupt),
    ):
        redraw()
        for batch in batches:
            if take_events(batch):
                redraw()
            time.sleep(_PAUSE_SECONDS)


def _table(title: str, heading: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(
        *heading,
        title=title,
        title_justify="left",
        title_style="bold",
        box=None,
        header_style="dim",
    )
    for row in rows:
        cells = [plain("-" if cell is None else cell) for cell in row]
        table.add_row(
            *(
                Text(cell, _STYLES.get(cell, "") if name == "STATE" else "")
                for name, cell in zip(heading, cells, strict=True)
            )
        )
    return table


def view(denials: deque[Event], height: int = sys.maxsize) -> tuple[RenderableType, int | None]:
    """The tables to show, and the pid of the daemon. Grants are cut to fit into `height`."""
    try:
        status = AdminClient().status()
    except ClientError as error:
        return Text(str(error)), None
    agents = []
    for workspace in status.workspaces:
        with suppress(ClientError):  # It may have been replaced or removed.
            found = agents_with_changes(workspace.path)
            project = os.path.basename(workspace.path)
            agents += [
                (
                    a.name,
                    a.kind,
                    a.state,
                    a.pane_id,
                    a.branch,
                    summarize(a.changes),
                    project,
                    state_since(a),
                    last_turn(a),
                )
                for a in found
                if a.active
            ]
    denied = [
        (local_time(e), e["grant"], e["method"], e.get("target"), e["reason"])
        for e in denials.copy()
    ]
    grants = list(map(_grant_row, status.grants))
    asked = [
        (q.grant, os.path.basename(q.workspace), q.target, q.command)
        for q in status.questions[:_QUESTIONS]
    ]
    heading = ("GRANT", "PROJECT", "HOST", "TO ALLOW IT")
    questions = [Group(_table("Waiting for you", heading, asked), "")] if asked else []
    room = height - _HEADING_ROWS - len(agents) - len(denied) - (len(asked) + 3 if asked else 0)
    room = max(1, room)
    if len(grants) > room:
        grants[room - 1 :] = [(f"… {len(grants) - room + 1} more", *[""] * 5)]
    tables = Group(
        *questions,
        _table("Agents", _AGENT_COLUMNS, agents),
        "",
        _table("Grants", ("NAME", "GEN", "PROFILE", "WRITES", "EXPIRES", "ROOT"), grants),
        "",
        _table("Denied", ("TIME", "GRANT", "METHOD", "TARGET", "REASON"), denied),
    )
    return tables, status.pid


def _grant_row(grant: GrantInfo) -> Sequence[object]:
    writes = " ".join(grant.write) or None
    root = os.path.basename(grant.root)
    return grant.name, grant.generation, grant.profile, writes, grant.expires_at, root

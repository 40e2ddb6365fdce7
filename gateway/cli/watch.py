"""`gatewayd watch`. The log says when something has changed, so nothing is polled."""

import os
import sys
import time
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from gateway.cli.agents import agents_in
from gateway.cli.logs import local_time, log_file
from gateway.cli.output import plain
from gateway.client import AdminClient, ClientError, NotRunning
from gateway.client.log import Event, follow_batches

_DENIALS = 8
_PAUSE_SECONDS = 0.2  # Between redraws, so that a burst of events costs one.
_STYLES = {"attention": "bold red", "running": "yellow", "finished": "green"}


def watch(*, once: bool = False) -> None:
    """A live view of the agents, the grants and the latest denials. Ctrl-C leaves it.

    Args:
        once: Print the view and exit, as it does when the output is not a terminal.
    """
    denials: deque[Event] = deque(maxlen=_DENIALS)

    def is_news(events: Iterable[Event]) -> bool:
        news = False
        for event in events:
            if event.get("outcome") == "denied" and event["peer_pid"] != os.getpid():
                denials.append(event)
            news |= event["event"] != "request" or (bool(denials) and event is denials[-1])
        return news

    batches, console = follow_batches(log_file()), Console()
    is_news(next(batches))
    if once or not sys.stdout.isatty():
        console.print(view(denials))
        return
    with (
        Live(view(denials), console=console, screen=True, auto_refresh=False) as live,
        suppress(KeyboardInterrupt),
    ):
        for batch in batches:
            if is_news(batch):
                live.update(view(denials), refresh=True)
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


def view(denials: Iterable[Event]) -> RenderableType:
    try:
        status = AdminClient().status()
    except NotRunning as error:
        return Text(str(error))
    agents = []
    for workspace in status.workspaces:
        with suppress(ClientError):  # It may have been replaced or removed.
            agents += [agent for agent in agents_in(workspace.path) if agent.active]
    grants = [
        (
            g.name,
            g.generation,
            g.profile,
            " ".join(g.write) or None,
            g.expires_at,
            os.path.basename(g.root),
        )
        for g in status.grants
    ]
    return Group(
        _table(
            "Agents",
            ("NAME", "KIND", "STATE", "PANE", "BRANCH"),
            ((a.name, a.kind, a.state, a.pane_id, a.branch) for a in agents),
        ),
        "",
        _table("Grants", ("NAME", "GEN", "PROFILE", "WRITES", "EXPIRES", "ROOT"), grants),
        "",
        _table(
            "Denied",
            ("TIME", "GRANT", "METHOD", "TARGET", "REASON"),
            (
                (local_time(e), e["grant"], e["method"], e.get("target"), e["reason"])
                for e in denials
            ),
        ),
    )

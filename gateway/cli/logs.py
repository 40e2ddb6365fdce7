"""`gatewayd logs`, and the one-line form in which an event is printed."""

import os
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from itertools import chain
from pathlib import Path
from typing import Annotated, Literal

from gateway.cli.arguments import Parameter
from gateway.cli.options import Json, seconds
from gateway.cli.output import plain, print_json, print_table
from gateway.client import ClientError
from gateway.client.log import Event, follow_batches, read_events
from gateway.core.errors import Invalid, invalid_params
from gateway.system.paths import GRANT_DIR_VARIABLE, Paths
from gateway.system.timestamps import timestamp

_OUTCOMES = ("ok", "denied", "error", "cancelled")
_COLOURS = {"denied": 31, "error": 33, "cancelled": 2}
_SHOWN_FIRST = {"event", "timestamp", "level", "workspace", "grant", "generation", "target"}


def log_file() -> Path:
    if GRANT_DIR_VARIABLE in os.environ:
        raise ClientError("owner_only", "the log is the owner's; read it outside this grant")
    return Paths().log_file


def logs(
    *,
    follow: Annotated[bool, Parameter(short="-f")] = False,
    lines: Annotated[int | None, Parameter(short="-n")] = None,
    since: str | None = None,
    grant: str | None = None,
    plane: Literal["pi", "nebula", "ee", "asp", "admin", "net"] | None = None,
    denied: bool = False,
    all: bool = False,
    summary: bool = False,
    json: Json = False,
) -> None:
    """Print the log, oldest event first. It needs no daemon.

    Args:
        follow: Go on printing events as they come.
        lines: Print only this many of the latest events, before any that `--follow` adds.
        since: Start this long ago, as in `10m`, or at a time such as `2030-01-31T09:00`.
        grant: Print only the events of the grant with this name.
        plane: Print only the requests that came over this protocol.
        denied: Print only the requests that were denied.
        all: Also print your own calls that changed nothing, such as `status`. `--json` always has
            them.
        summary: Count each grant's requests by outcome.
    """
    if follow and summary:
        raise invalid_params("a summary needs an end, so it cannot go with `--follow`")
    wanted = {"grant": grant, "plane": plane, "outcome": "denied" if denied else None}
    wanted = {key: value for key, value in wanted.items() if value}
    start = _earliest(since) if since else ""
    if lines is not None and lines < 0:
        raise invalid_params("`--lines` is not negative")

    def selected(events: Iterable[Event]) -> Iterable[Event]:
        for event in events:
            is_routine = event.get("owner_read") and event["outcome"] == "ok"
            is_shown = all or json or summary or not is_routine
            if is_shown and event.get("timestamp", "") >= start and wanted.items() <= event.items():
                yield event

    file = log_file()
    batches = follow_batches(file, start) if follow else iter([read_events(file, start)])
    earlier = selected(next(batches))
    events = chain(
        earlier if lines is None else deque(earlier, lines), selected(chain.from_iterable(batches))
    )
    if summary:
        _summarize(events, json=json)
        return
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    for event in events:
        if json:
            print_json(event)
        elif colour and (code := _COLOURS.get(event.get("outcome", ""))):
            print(f"\x1b[{code}m{describe(event)}\x1b[m")
        else:
            print(describe(event))
        if follow:
            sys.stdout.flush()


def _earliest(since: str) -> str:
    try:
        try:
            moment = datetime.now(UTC) - timedelta(seconds=seconds(since))
        except Invalid:
            moment = datetime.fromisoformat(since).astimezone(UTC)
    except (ValueError, OverflowError):
        raise invalid_params(
            f"{since!r} is neither a duration such as 10m nor an ISO date"
        ) from None
    return timestamp(moment, "microseconds")


def local_time(event: Event) -> str:
    return f"{datetime.fromisoformat(event['timestamp']).astimezone():%m-%d %H:%M:%S}"


def describe(event: Event) -> str:
    who = (
        f"{event['grant']}#{event['generation']}" if event.get("generation") else event.get("grant")
    )
    target = f" {event['target']}" if event.get("target") else ""
    if event["event"] == "request":
        what = f"{event['outcome']:9} {event['plane']:6} {event['method']}{target}"
        if "bytes_sent" in event:
            what += f"  sent {event['bytes_sent']} B, received {event['bytes_received']} B"
        if event["outcome"] != "ok":
            what += f"  {event.get('reason')}: {event.get('detail', '')}"
            what += f" (id {event['request_id']})" if event["request_id"] else ""
    else:
        rest = "".join(
            f" {k}={v}" for k, v in event.items() if k not in _SHOWN_FIRST and v is not None
        )
        what = f"{event['event']}{target}{rest}"
    return plain(f"{local_time(event)} {who or '-':12} {what}")


def _summarize(events: Iterable[Event], *, json: bool) -> None:
    counts: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for event in events:
        if event.get("event") == "request":
            counts[event["workspace"] or "", event["grant"] or ""][event["outcome"]] += 1
    rows = [
        {
            "grant": grant or None,
            **{key: tally[key] for key in _OUTCOMES},
            "workspace": workspace or None,
        }
        for (workspace, grant), tally in sorted(counts.items())
    ]
    if json:
        print_json(rows)
    else:
        heading = [name.upper() for name in ("grant", *_OUTCOMES, "workspace")]
        print_table([heading, *(list(row.values()) for row in rows)])

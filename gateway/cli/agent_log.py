"""`gatewayd agent log`: an agent's turns, its denials and the hosts that it has contacted."""

from collections import Counter, defaultdict
from typing import Any

import msgspec

from gateway.cli.changes import describe_changes, print_lines, section
from gateway.cli.history import call_daemon
from gateway.cli.logs import local_time, log_file
from gateway.cli.options import Json, Workspace
from gateway.cli.output import counted, plain, print_json
from gateway.client.log import read_events
from gateway.planes.admin.wire import NetworkStatus
from gateway.services.history.views import AgentLog, TurnInfo

_MAX_DENIALS = 200  # In each turn.
Denial = dict[str, Any]

_MAX_SHOWN = 50  # Hosts. `--json` has them all.


def log(name: str, /, *, workspace: Workspace = ".", json: Json = False) -> None:
    """Show turn by turn what an agent said it did, and what gatewayd saw it do.

    Args:
        name: The agent's name, whether it is live or has ended. That of a `gatewayd run` works too.
    """
    found = call_daemon(workspace, "agent.log", {"name": name}, AgentLog)
    denials = _denials_by_turn(found)
    contacts = contacts_of(found.workspace, found.name, found.started_at)
    if json:
        document = msgspec.to_builtins(found) | {"denials": denials[0], "hosts": contacts}
        for turn in document["turns"]:
            turn["denials"] = denials[turn["turn"]]
        print_json(document)
        return
    lines = _describe_denials(denials[0])
    for turn in found.turns:
        lines += [*_describe_turn(turn, denials[turn.turn]), ""]
    if not found.turns:
        lines.append("It has had no turn. `gatewayd diff` shows what it has changed.")
    lines += describe_contacts(contacts)
    lines += section("Last screen", ([row] for row in found.screen.splitlines()))
    print_lines(lines + ([f"Transcript: {plain(found.transcript)}"] if found.transcript else []))


def _denials_by_turn(found: AgentLog) -> dict[int, list[Denial]]:
    """The agent's denials in the audit log, by the turn that had last begun; 0 if none had."""
    denials: dict[int, list[Denial]] = {0: [], **{turn.turn: [] for turn in found.turns}}
    for event in read_events(log_file()):
        is_own = (event.get("grant"), event.get("workspace")) == (found.name, found.workspace)
        if is_own and event.get("outcome") == "denied" and event["timestamp"] >= found.started_at:
            begun = (turn.turn for turn in found.turns if turn.started_at <= event["timestamp"])
            in_turn = denials[max(begun, default=0)]
            if len(in_turn) < _MAX_DENIALS:
                keys = "plane", "method", "target", "reason"
                in_turn.append({"time": event["timestamp"]} | {key: event.get(key) for key in keys})
    return denials


def _describe_denials(denials: list[Denial]) -> list[str]:
    return section("Denied", ((d["method"], d["target"] or "", d["reason"]) for d in denials))


def _describe_turn(turn: TurnInfo, denials: list[Denial]) -> list[str]:
    outcome = turn.outcome or ("ended" if turn.ended_at else "under way")
    checkpoint = f", from checkpoint {turn.checkpoint}" if turn.checkpoint else ""
    reported = [("prompt", turn.reported.prompt)] if turn.reported.prompt else []
    reported += [(call.tool, call.command or call.path or "") for call in turn.reported.tools]
    if turn.reported.tools_not_kept:
        reported.append(("", f"and {turn.reported.tools_not_kept} more"))
    observed = describe_changes(turn.observed) if turn.observed else ["No checkpoint was taken."]
    observed = [*(observed or ["Nothing changed."]), *_describe_denials(denials)]
    parts = [
        *section("Reported by the agent", reported),
        "Observed by gatewayd:",
        *(f"  {line}" for line in observed),
    ]
    began = local_time({"timestamp": turn.started_at})
    return [f"Turn {turn.turn}, {began}, {outcome}{checkpoint}", *(f"  {line}" for line in parts)]


class Contact(msgspec.Struct):
    """The totals of one grant's connections to one `HOST:PORT`."""

    target: str
    connections: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0
    denied: int = 0


def contacts_of(workspace: str, name: str, since: str) -> list[Contact]:
    """The hosts that a grant has contacted, those that it sent the most to first.

    A connection is logged when it ends, so the daemon is asked for those that are still open.
    """
    tallies: defaultdict[str, Counter[str]] = defaultdict(Counter)
    wanted = {"plane": "net", "grant": name, "workspace": workspace}
    for event in read_events(log_file()):
        if wanted.items() <= event.items() and event["timestamp"] >= since and "target" in event:
            tally = tallies[event["target"]]
            tally["denied"] += event["outcome"] == "denied"
            tally["connections"] += "bytes_sent" in event
            tally.update({key: event.get(key, 0) for key in ("bytes_sent", "bytes_received")})
    for grant in call_daemon(workspace, "network", {}, NetworkStatus).grants:
        for each in grant.connections if grant.name == name else ():
            sizes = {"bytes_sent": each.bytes_sent, "bytes_received": each.bytes_received}
            tallies[each.target].update(sizes, connections=1)
    found = [Contact(target, **+tally) for target, tally in tallies.items()]
    return sorted(found, key=lambda contact: (-contact.bytes_sent, contact.target))


def describe_contacts(contacts: list[Contact]) -> list[str]:
    rows = [
        (
            c.target,
            counted(c.connections, "connections"),
            f"sent {c.bytes_sent:,} B, received {c.bytes_received:,} B" if c.connections else "",
            f"{c.denied} denied" if c.denied else "",
        )
        for c in contacts[:_MAX_SHOWN]
    ]
    more = [f"  and {len(contacts) - _MAX_SHOWN} more"] if len(contacts) > _MAX_SHOWN else []
    return section("Hosts contacted", rows) + more

"""The hosts that an agent has contacted, for `agent log` and `agent merge`."""

from collections import Counter, defaultdict

import msgspec

from gateway.cli.changes import section
from gateway.cli.history import ask
from gateway.cli.logs import log_file
from gateway.cli.output import counted
from gateway.client.log import read_events
from gateway.planes.admin.wire import NetworkStatus

_MAX_SHOWN = 50  # `--json` has them all.


class Contact(msgspec.Struct):
    target: str
    connections: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0
    denied: int = 0


def contacts_of(workspace: str, name: str, since: str) -> list[Contact]:
    """A connection is logged when it ends, so the daemon is asked for those that are open."""
    tallies: defaultdict[str, Counter[str]] = defaultdict(Counter)
    wanted = {"plane": "net", "grant": name, "workspace": workspace}
    for event in read_events(log_file()):
        if wanted.items() <= event.items() and event["timestamp"] >= since and "target" in event:
            tally = tallies[event["target"]]
            tally["denied"] += event["outcome"] == "denied"
            tally["connections"] += "bytes_sent" in event
            tally.update({key: event.get(key, 0) for key in ("bytes_sent", "bytes_received")})
    for grant in ask(workspace, "network", {}, NetworkStatus).grants:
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

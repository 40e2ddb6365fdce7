"""`gatewayd logs`."""

from gateway.cli.options import Json
from gateway.cli.output import plain, print_json
from gateway.client.log import Event, read_events
from gateway.system.paths import Paths


def logs(*, json: Json = False) -> None:
    """Print the log, oldest event first. Works without a daemon."""
    for event in read_events(Paths().log_file):
        print_json(event) if json else print(describe(event))


def describe(event: Event) -> str:
    keys = "timestamp", "outcome", "grant", "plane", "method", "target", "reason", "detail"
    name = [] if event.get("event") == "request" else [event.get("event")]
    return plain(" ".join(str(part) for part in (*map(event.get, keys), *name) if part))

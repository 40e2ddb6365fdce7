"""`gatewayd why`."""

from typing import Literal

from gateway.cli.logs import describe, log_file
from gateway.cli.options import Json, Workspace, located
from gateway.cli.output import plain, print_json, until_the_reader_leaves
from gateway.client import AdminClient, ClientError
from gateway.client.log import read_events
from gateway.core.errors import invalid_params
from gateway.planes.admin.wire import Explanation


def why(
    name: str,
    operation: Literal["read", "write", "connect"] | None = None,
    path: str | None = None,
    /,
    *,
    workspace: Workspace = ".",
    json: Json = False,
) -> int:
    """Name the rule that decides a file call or a connection, or that decided a request.

    Exits with 0 if it is allowed, or else 1. Where the grant's shell gets another answer than a
    file call, it gives that too.

    Args:
        name: A grant's name; or alone, a request id from the log.
        operation: `read`, `write` or `connect`.
        path: Relative to `--workspace`, by default the current directory. Or else `HOST:PORT`.
    """
    if operation is None:
        return _why_logged(name, json=json)
    if path is None:
        usage = "connect HOST:PORT" if operation == "connect" else "read|write PATH"
        what = "host" if operation == "connect" else "path"
        raise invalid_params(f"give a {what} too: `gatewayd why NAME {usage}`")
    admin = AdminClient(workspace)
    if operation == "connect":
        found = admin.call_here("why.connect", {"name": name, "host": path}, Explanation)
    else:
        params = {"name": name, "operation": operation, "path": located(admin, path)}
        found = admin.call_here("why", params, Explanation)
    verdict = "allowed" if found.allowed else "denied"
    with until_the_reader_leaves():
        print_json(found) if json else print(f"{verdict}: {plain(found.rule)}")
        if found.shell and not json:
            verdict = "allowed" if found.shell.allowed else "denied"
            print(
                f"That is for file calls. In its shell it is {verdict}: {plain(found.shell.rule)}"
            )
    return 0 if found.allowed else 1


def _why_logged(request_id: str, *, json: bool) -> int:
    """Clients choose their ids, so several may match. The last decides the exit status."""
    events = [
        event
        for event in read_events(log_file())
        if request_id in (event.get("request_id"), event.get("parent_request"))
    ]
    if not events:
        raise ClientError("unknown_request", f"no logged request has the id {request_id!r}")
    with until_the_reader_leaves():
        for event in events:
            print_json(event) if json else print(describe(event))
    return 0 if events[-1]["outcome"] == "ok" else 1

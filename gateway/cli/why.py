"""`gatewayd why`: the rule that allows or denies something."""

from typing import Literal

from gateway.cli.logs import describe, log_file
from gateway.cli.options import Json, Workspace, resolve_path
from gateway.cli.output import ignoring_broken_pipe, plain, print_json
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
    """Name the rule that decides a file call or a connection, or that decided a logged request.

    Exits with 0 if it is allowed, or else 1. If the answer for the grant's shell differs from that
    for a file call, both are given.

    Args:
        name: A grant's name or, without an operation, the id of a request in the log.
        operation: What the grant would do.
        path: The path, relative to `--workspace` or the current directory. For `connect`,
            `HOST:PORT`.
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
        params = {"name": name, "operation": operation, "path": resolve_path(admin, path)}
        found = admin.call_here("why", params, Explanation)
    verdict = "allowed" if found.allowed else "denied"
    with ignoring_broken_pipe():
        if json:
            print_json(found)
        else:
            print(f"{verdict}: {plain(found.rule)}")
        if found.shell and not json:
            verdict = "allowed" if found.shell.allowed else "denied"
            print(
                f"That is for file calls. In its shell it is {verdict}: {plain(found.shell.rule)}"
            )
    return 0 if found.allowed else 1


def _why_logged(request_id: str, *, json: bool) -> int:
    """Print the logged requests with this id.

    Clients choose their ids, so several may match. The last decides the exit status.
    """
    events = [
        event
        for event in read_events(log_file())
        if request_id in (event.get("request_id"), event.get("parent_request"))
    ]
    if not events:
        raise ClientError("unknown_request", f"no logged request has the id {request_id!r}")
    with ignoring_broken_pipe():
        for event in events:
            if json:
                print_json(event)
            else:
                print(describe(event))
    return 0 if events[-1]["outcome"] == "ok" else 1

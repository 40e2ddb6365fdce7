"""`gatewayd workspace`."""

import os

from cyclopts import App

from gateway.cli.grants import describe_ended
from gateway.cli.options import Json
from gateway.cli.output import print_json, say
from gateway.cli.serve import default_workspaces
from gateway.client import AdminClient
from gateway.core.errors import invalid_params
from gateway.planes.admin.wire import Revoked, WorkspaceInfo

app = App(name="workspace", help="Add, list or remove the directories that the daemon serves.")


def _chosen(directory: str | None) -> str:
    if directory is not None:
        return os.path.abspath(directory)
    for default in default_workspaces():
        return default
    raise invalid_params("to use the home directory or one above it, name it")


@app.command
def add(directory: str | None = None, /, *, json: Json = False) -> None:
    """Serve a directory; by default the current Git checkout."""
    added = AdminClient().call("workspace.add", {"path": _chosen(directory)}, WorkspaceInfo)
    print_json(added) if json else say(f"serving {added.path}")


@app.command(name="list")
def list_all(*, json: Json = False) -> None:
    """List the workspaces."""
    workspaces = AdminClient().status().workspaces
    if json:
        print_json(workspaces)
        return
    for workspace in workspaces:
        say(workspace.path + " (replaced: add it again)" * workspace.replaced)


@app.command
def remove(directory: str | None = None, /, *, json: Json = False) -> None:
    """Stop serving a directory and end its grants. Its files and memories are kept."""
    path = _chosen(directory)
    removed = AdminClient().call("workspace.remove", {"path": path}, Revoked)
    print_json(removed) if json else say(f"removed {path}: {describe_ended(removed)}")

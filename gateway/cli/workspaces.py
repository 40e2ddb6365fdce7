"""`gatewayd workspace`: adding, listing and removing the directories that are served."""

import os

from gateway.cli.grants import describe_ended
from gateway.cli.options import Json
from gateway.cli.output import print_json, say
from gateway.cli.serve import default_workspaces, describe_workspace
from gateway.client import AdminClient
from gateway.core.errors import invalid_params
from gateway.planes.admin.wire import Revoked, WorkspaceInfo
from gateway.system.paths import Paths


def _directory_or_default(directory: str | None) -> str:
    if directory is not None:
        return os.path.abspath(directory)
    for default in default_workspaces():
        return default
    raise invalid_params("to use the home directory or one above it, name it")


def describe_added(added: WorkspaceInfo) -> str:
    if added.moved_from is None:
        return f"serving {added.path}"
    return (
        f"serving {added.path}, with its memories from {added.moved_from}, whose grants have ended"
    )


def add(
    directory: str | None = None, /, *, moved_from: str | None = None, json: Json = False
) -> None:
    """Serve a directory as a workspace.

    Args:
        directory: The directory. By default, the current Git checkout.
        moved_from: The directory's former path, from which its memories are brought. Needed only if
            gatewayd does not recognize the move.
    """
    params = {"path": _directory_or_default(directory)}
    if moved_from is not None:
        params["moved_from"] = os.path.abspath(moved_from)
    added = AdminClient().call("workspace.add", params, WorkspaceInfo)
    if json:
        print_json(added)
    else:
        say(describe_added(added))


def list_all(*, json: Json = False) -> None:
    """List the workspaces."""
    workspaces = AdminClient().status().workspaces
    if json:
        print_json(workspaces)
        return
    for workspace in workspaces:
        say(describe_workspace(workspace))


def remove(directory: str | None = None, /, *, homes: bool = False, json: Json = False) -> None:
    """Stop serving a directory and end its grants. Its files and memories are kept.

    Args:
        directory: The directory. By default, the current Git checkout.
        homes: Also delete the private homes of its sandboxes.
    """
    path = _directory_or_default(directory)
    params: dict[str, object] = {"path": path, "homes": True} if homes else {"path": path}
    removed = AdminClient().call("workspace.remove", params, Revoked)
    if json:
        print_json(removed)
        return
    say(f"removed {path}: {describe_ended(removed)}")
    if not homes and (kept := Paths().sandbox_homes(os.path.realpath(path))).exists():
        say(f"the homes of its sandboxes are kept in {kept}")

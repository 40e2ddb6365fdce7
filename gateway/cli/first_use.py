"""Setup on first use: a command starts the daemon, and adds its workspace, if either is missing."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from gateway.cli.output import complain
from gateway.cli.serve import default_workspaces
from gateway.client import AdminClient, ClientError, NotRunning
from gateway.planes.admin.wire import Launched, WorkspaceInfo
from gateway.system.paths import Paths, is_inside_a_grant

T = TypeVar("T")


def on_first_use(workspace: str, call: Callable[[], T]) -> T:
    """Return `call()`. If the daemon or the workspace is missing, set that up and call again."""
    try:
        return call()
    except ClientError as error:
        was_running = not isinstance(error, NotRunning)
        is_missing = not was_running or error.code == "unknown_workspace"
        if not is_missing or is_inside_a_grant() or not _is_autostart_on():
            raise
    _set_up(workspace, was_running=was_running)
    return call()


def _daemon_options() -> Launched:
    """The options of the running daemon, or else those that the last one was started with."""
    with suppress(ClientError):
        return AdminClient().call("launched", {}, Launched)
    with suppress(FileNotFoundError, NotADirectoryError):
        return msgspec.json.decode(Paths().last_options.read_bytes(), type=Launched)
    return Launched(None, nebula_tcp=False, strict=False)


def _is_autostart_on() -> bool:
    from gateway.core.config_file import load_config

    named = _daemon_options().config_file
    return load_config(Path(named or Paths().config_file), required=bool(named)).daemon.autostart


def _set_up(workspace: str, *, was_running: bool) -> None:
    from gateway.cli import background

    paths, done = Paths(), []
    with background.startup_lock(paths):
        try:
            if not background.is_serving(paths):
                done.append(_start(paths))
            if added := _add_if_missing(workspace, paths, was_running=was_running):
                done.append(added)
        finally:
            if done:
                complain("; ".join(done))


def _start(paths: Paths) -> str:
    """Start the daemon, through systemd if it is installed there. Returns a line for the user."""
    from gateway.cli import background, service

    arguments = _daemon_options().arguments()
    has_service = not arguments and service.is_installed_for(paths)
    if has_service and background.start_service(paths):
        return "started the user service"
    background.spawn(paths, arguments)
    if has_service:
        return "started the daemon, since the user service would not start"
    if arguments:
        return f"started the daemon, with {' '.join(arguments)} as before"
    return "started the daemon"


def _add_if_missing(workspace: str, paths: Paths, *, was_running: bool) -> str | None:
    """Add the workspace unless it is served.

    Returns a line for the user if it was added. A new directory at an old workspace's path is added
    only along with starting the daemon, as `gatewayd start` there would add it.
    """
    from gateway.cli.workspaces import describe_added

    admin = AdminClient(workspace)
    try:
        admin.access()
    except ClientError as error:
        is_replaced = error.code == "workspace_replaced" and not was_running
        if not admin.directory or not (is_replaced or error.code == "unknown_workspace"):
            raise
    else:
        return None
    added = admin.call("workspace.add", _project_at(workspace, paths), WorkspaceInfo)
    return describe_added(added) + (" anew, which ends its old grants" if is_replaced else "")


def _project_at(workspace: str, paths: Paths) -> dict[str, object]:
    """The parameters of `workspace.add` for the project that `workspace` is in.

    A sandbox sees all of its workspace, so a folder that may hold more than one project is refused
    unless the user names it.
    """
    from gateway.services.repo.layout import main_checkout, top_level

    here = os.path.realpath(workspace)
    home = Path.home().resolve()
    found = next(iter(default_workspaces(here)), None)
    if workspace != ".":
        return {"path": found or here}
    if found and not home.is_relative_to(main_checkout(found)):
        if found == top_level(here):
            return {"path": found}
        is_private = here.startswith(f"{home}/.")  # Such as ~/.ssh.
        is_wide = _is_shared(here) or _holds_a_repository(here)
        # An earlier release kept memories for any folder, with no daemon and no workspace.
        if paths.memory_store(here).exists() or not (is_private or is_wide):
            return {"path": found, "by_first_use": True}
    raise ClientError(
        "unknown_workspace",
        f"{here} does not look like one project; go into one, or add it with "
        "`gatewayd workspace add .`",
    )


def _is_shared(folder: str) -> bool:
    """Whether the folder is another user's or is open to all, as /usr/bin and /tmp are."""
    found = os.stat(folder)
    return found.st_uid != os.geteuid() or bool(found.st_mode & stat.S_ISVTX)


def _holds_a_repository(folder: str) -> bool:
    return any(os.path.lexists(f"{folder}/{name}/.git") for name in os.listdir(folder))

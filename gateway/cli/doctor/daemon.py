"""The doctor's checks of the running daemon, its tmux server and its systemd unit."""

import os
import pwd
import shlex
from contextlib import suppress
from functools import partial
from pathlib import Path

import trio

from gateway import __version__
from gateway.cli import service
from gateway.cli.doctor.findings import SECONDS, Failed, Finding, Note, attempt
from gateway.client import AdminClient, ClientError, NotRunning
from gateway.planes.admin.wire import Health, Status
from gateway.system import installation, tmux_server
from gateway.system.lock import lock_holder
from gateway.system.paths import Paths, is_inside_a_grant
from gateway.system.process_trees import is_stopped

_RESTART = "run `gatewayd restart`; panes keep running"
_LINGERING_USERS = Path("/var/lib/systemd/linger")


def served_workspaces() -> list[str] | None:
    with suppress(ClientError):
        return [workspace.path for workspace in AdminClient(timeout=SECONDS).status().workspaces]
    return None


async def examine(paths: Paths) -> list[Finding]:
    admin = AdminClient(timeout=SECONDS)
    answers = await attempt("daemon", partial(_check_answers, admin, paths), _RESTART)
    if answers.result != "ok" or is_inside_a_grant():
        return [answers, await attempt("panes", partial(_check_panes_left, paths), _RESTART)]
    try:
        status = admin.status()
        health = admin.call("health", {}, Health)
    except ClientError as error:
        detail = (
            "the daemon is of an earlier release" if error.code == "method_not_found" else error
        )
        return [Finding("daemon", "failed", str(detail), _RESTART)]
    found = {
        "daemon": answers,
        "sockets": Finding(
            "sockets", "ok", f"all are in place, in {os.path.dirname(status.sockets.admin)}"
        ),
        "panes": Finding("panes", "ok", "tmux answers, or is not needed yet"),
        "workspaces": await attempt("workspaces", partial(_check_workspaces, status), _RESTART),
    }
    if health.code != installation.code_digest():
        detail = (
            f"the daemon (pid {status.pid}) runs other code than this command, as after an upgrade"
        )
        found["daemon"] = Finding("daemon", "failed", detail, _RESTART)
    for problem in health.problems:
        found[problem.check] = Finding(problem.check, "failed", problem.detail, problem.fix)
    return list(found.values())


async def _check_answers(admin: AdminClient, paths: Paths) -> str:
    try:
        status = admin.call("status", {}, dict[str, object])
    except ClientError as error:
        if holder := lock_holder(paths.state):
            raise Failed(
                f"the daemon (pid {holder.pid}) is running, but cannot be reached",
                "run `gatewayd stop`, then `gatewayd start`; panes keep running",
            ) from None
        if isinstance(error, NotRunning):
            raise Note("not running", "run `gatewayd start`") from None
        raise
    # Read loosely: another version's status may have other fields.
    pid = status.get("pid")
    version = status.get("version")
    if version != __version__:
        raise Failed(
            f"the daemon (pid {pid}) is version {version}, and this command is {__version__}"
        )
    return f"pid {pid}, version {version}, the same as this command"


async def _check_panes_left(paths: Paths) -> str:
    """Check the tmux server directly, for when there is no daemon to ask."""
    socket = paths.tmux_socket
    with suppress(OSError):
        socket = tmux_server.last_socket(paths)
    server = await trio.to_thread.run_sync(tmux_server.started_for, socket)
    if server is None:
        return "none are running"
    if is_stopped(server.pid):
        raise Failed(f"their tmux (pid {server.pid}) is stopped", f"run `kill -CONT {server.pid}`")
    if not socket.exists():
        raise Failed(
            f"their tmux (pid {server.pid}) has lost its socket in {socket.parent}",
            "log in again if you have logged out, and run `gatewayd restart`",
        )
    return f"their tmux is pid {server.pid}"


async def _check_workspaces(status: Status) -> str:
    for workspace in status.workspaces:
        path = shlex.quote(workspace.path)
        if workspace.replaced and os.path.isdir(workspace.path):
            raise Failed(
                f"{workspace.path} is not the directory that was added, so its grants are refused",
                f"run `gatewayd workspace add {path}`, which ends them and keeps the memories",
            )
        if workspace.replaced:
            raise Failed(
                f"{workspace.path} is gone",
                f"if it has moved, run `gatewayd workspace add --moved-from {path}` in its new "
                f"place; if not, `gatewayd workspace remove {path}`",
            )
    return f"{len(status.workspaces)}, each in its place"


async def check_service(paths: Paths) -> str:
    if not service.is_installed_for(paths):
        return "none is installed"
    unit = service.unit_file()
    program = next(iter(service.unit_settings("ExecStart")), "")
    if program.startswith("/") and not os.access(program, os.X_OK):
        raise Failed(f"{unit} starts {program}, which is gone")
    if service.unit_settings("Type")[-1:] != ["notify"]:
        raise Failed(f"{unit} is not Type=notify, so systemctl returns before gatewayd is serving")
    return str(unit)


async def check_logout(paths: Paths) -> str:
    if not paths.runtime.is_relative_to("/run/user"):
        return "the sockets' directory does not depend on a login"
    with suppress(KeyError):
        if (_LINGERING_USERS / pwd.getpwuid(os.geteuid()).pw_name).exists():
            return "you linger, so the sockets and the service outlast a logout"
    raise Note("while you are logged out, agents cannot reach gatewayd, and a service is stopped")

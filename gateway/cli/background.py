"""Serving in the background: `gatewayd start` and `restart`."""

import os
import select
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from gateway.cli.daemon import stop
from gateway.cli.serve import (
    READY_VARIABLE,
    ConfigFile,
    NebulaTcp,
    Strict,
    Workspaces,
    default_workspaces,
    print_summary,
)
from gateway.client import AdminClient, ClientError, NotRunning
from gateway.core.config_file import load_config
from gateway.planes.admin.wire import Launched, WorkspaceInfo
from gateway.system.paths import Paths
from gateway.system.private_files import make_private_directory
from gateway.system.programs import Programs
from gateway.system.writable_places import WritablePlaces

_START_SECONDS = 120


def start(
    *,
    workspace: Workspaces = (),
    config: ConfigFile = None,
    nebula_tcp: NebulaTcp = False,
    strict: Strict = False,
) -> None:
    """Serve in the background. If a daemon is running already, it gets this workspace too."""
    workspaces = [os.path.realpath(path) for path in workspace] or default_workspaces()
    admin = AdminClient()
    try:
        admin.status()
    except NotRunning:
        options = [f"--workspace={path}" for path in workspaces]
        launched = Launched(str(config.resolve()) if config else None, nebula_tcp, strict)
        _spawn(options + _arguments(launched))
    else:
        if config or nebula_tcp or strict:
            raise ClientError(
                "already_running", "gatewayd is running; stop it to change its options"
            )
        for path in workspaces:
            admin.call("workspace.add", {"path": path}, WorkspaceInfo)
    print_summary(admin.status())


def restart() -> None:
    """Stop the daemon, and start it in the background with the same options. Panes keep running."""
    admin = AdminClient()
    try:
        launched = admin.call("launched", {}, Launched)
    except NotRunning:
        start()
        return
    # A mistake must show while the old daemon still serves.
    load_config(
        Path(launched.config_file or Paths().config_file), required=bool(launched.config_file)
    )
    if launched.by_systemd:
        os.execv(
            Programs(WritablePlaces(Paths().writable_places)).require("systemctl"),
            ["systemctl", "--user", "restart", "gatewayd"],
        )
    stop()
    _spawn(_arguments(launched))
    print_summary(admin.status())


def _arguments(launched: Launched) -> list[str]:
    flags = ["--nebula-tcp"] * launched.nebula_tcp + ["--strict"] * launched.strict
    return flags + [f"--config={launched.config_file}"] * bool(launched.config_file)


def _spawn(arguments: Sequence[str]) -> None:
    paths = Paths()
    make_private_directory(paths.state)
    errors, (ready, theirs) = paths.state / "stderr", os.pipe()
    env = os.environ | {READY_VARIABLE: str(theirs)}
    if paths.home:  # It may have been given as a relative path.
        env["GATEWAYD_HOME"] = str(paths.home)
    with errors.open("wb") as output:
        daemon = subprocess.Popen(
            [sys.executable, "-P", "-m", "gateway", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd="/",
            env=env,
            pass_fds=[theirs],
            start_new_session=True,
        )
    os.close(theirs)
    if not select.select([ready], [], [], _START_SECONDS)[0]:
        raise ClientError("not_ready", f"pid {daemon.pid} is not serving yet; see {errors}")
    if not os.read(ready, 1):
        daemon.wait()
        raise ClientError(
            "not_started", errors.read_text(errors="replace").strip().removeprefix("gatewayd: ")
        )

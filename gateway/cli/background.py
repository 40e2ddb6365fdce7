"""Serving in the background: `gatewayd start` and `restart`."""

import os
from pathlib import Path

from gateway.cli.daemon import stop
from gateway.cli.launching import is_serving, sole_starter, spawn, systemctl
from gateway.cli.serve import (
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
from gateway.system.lock import lock_holder
from gateway.system.paths import Paths


def start(
    *,
    workspace: Workspaces = (),
    config: ConfigFile = None,
    nebula_tcp: NebulaTcp = False,
    strict: Strict = False,
) -> None:
    """Serve in the background. If a daemon is running already, it gets this workspace too."""
    workspaces = [os.path.realpath(path) for path in workspace] or default_workspaces()
    admin, paths = AdminClient(), Paths()
    wanted = Launched(str(config.resolve()) if config else None, nebula_tcp, strict).arguments()
    with sole_starter(paths):
        if not is_serving(paths):
            spawn(paths, [*(f"--workspace={path}" for path in workspaces), *wanted])
        else:
            if not set(wanted) <= set(admin.call("launched", {}, Launched).arguments()):
                raise ClientError(
                    "already_running", "gatewayd is running; stop it to change its options"
                )
            for path in workspaces:
                admin.call("workspace.add", {"path": path}, WorkspaceInfo)
    print_summary(admin.status())


def restart() -> None:
    """Stop the daemon, and start it in the background with the same options. Panes keep running."""
    admin, paths = AdminClient(), Paths()
    try:
        launched = admin.call("launched", {}, Launched)
    except NotRunning as error:
        if not (holder := lock_holder(paths.state)):
            start()
            return
        _require_no_options(holder.pid, error)
        launched = Launched(None, nebula_tcp=False, strict=False)
    # A mistake must show while the old daemon still serves.
    load_config(
        Path(launched.config_file or paths.config_file), required=bool(launched.config_file)
    )
    if launched.by_systemd:
        os.execv(systemctl(paths), ["systemctl", "--user", "restart", "gatewayd"])
    with sole_starter(paths):  # Or a first use in between would start one without the options.
        stop()
        if not is_serving(paths):
            spawn(paths, launched.arguments())
    print_summary(admin.status())


def _require_no_options(pid: int, cause: NotRunning) -> None:
    """A daemon that cannot be asked for its options must not come back without them."""
    words = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
    if any(word.startswith((b"--config", b"--strict", b"--nebula-tcp")) for word in words):
        message = f"gatewayd (pid {pid}) does not answer; run `gatewayd stop`, and start it again"
        raise ClientError(cause.code, message)

"""The bare command: serve in the foreground."""

import os
import sys
from pathlib import Path

from gateway.cli.output import complain, print_table
from gateway.planes.admin.wire import Status


def serve(
    *,
    workspace: tuple[str, ...] = (),
    config: Path | None = None,
    nebula_tcp: bool = False,
    strict: bool = False,
) -> None:
    """Give coding agents files, terminals, memory and checks, under grants that you can revoke.

    With no command, serves in the foreground.

    Args:
        workspace: A directory to serve. Repeatable. By default, the current Git checkout.
        config: A TOML file to read instead of the usual one.
        nebula_tcp: Also listen on loopback, for stock Nebula clients.
        strict: Check every frame against its schema before sending it. Slow.
    """
    from gateway import daemon

    workspaces = [os.path.realpath(path) for path in workspace] or default_workspaces()
    daemon.serve(daemon.Options(workspaces, config, strict, nebula_tcp), _announce)


def default_workspaces(directory: str = ".") -> list[str]:
    """The Git top level, else the directory; but never `/` or the home directory unasked."""
    from gateway.system.repository import top_level

    here = os.path.realpath(directory)
    too_wide = Path.home().resolve()
    for candidate in (top_level(here), here):
        if candidate and not too_wide.is_relative_to(candidate):
            return [candidate]
    return []


def _announce(status: Status) -> None:
    if not status.workspaces:
        complain("serving no workspace yet; add one with `gatewayd workspace add DIR`")
    if sys.stdout.isatty():
        print_summary(status)
        print("\nNext, in another terminal: gatewayd grant my-agent", flush=True)


def print_summary(status: Status) -> None:
    print(f"gatewayd {status.version} is serving (pid {status.pid})")
    rows = [
        ("  workspace", workspace.path + " (replaced: add it again)" * workspace.replaced)
        for workspace in status.workspaces
    ]
    rows += [("  files", status.sockets.pi), ("  terminals", status.sockets.nebula)]
    rows += [("  memory", workspace.ee_socket) for workspace in status.workspaces]
    print_table([*rows, ("  log", status.log_file)])

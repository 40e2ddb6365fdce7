"""`gatewayd` without a command, which runs the daemon in the foreground."""

import gc
import os
import sys
from pathlib import Path
from typing import Annotated

from gateway.cli.arguments import Parameter
from gateway.cli.output import complain, print_table
from gateway.planes.admin.wire import Status, WorkspaceInfo

# Names a descriptor that gets a byte when the daemon is serving.
READY_VARIABLE = "GATEWAYD_READY_FD"
Workspaces = Annotated[
    tuple[str, ...],
    Parameter(help="A directory to serve. Repeatable. By default, this Git checkout."),
]
ConfigFile = Annotated[Path | None, Parameter(help="A TOML file to read instead of the usual one.")]
NebulaTcp = Annotated[bool, Parameter(help="Also listen on loopback, for stock Nebula clients.")]
Strict = Annotated[bool, Parameter(help="Check every frame against its schema first. Slow.")]


def serve(
    *,
    workspace: Workspaces = (),
    config: ConfigFile = None,
    nebula_tcp: NebulaTcp = False,
    strict: Strict = False,
) -> None:
    """Give coding agents files, terminals, memory and checks, under grants that you can revoke.

    With no command, serves in the foreground.
    """
    gc.disable()  # Loading makes little garbage, and looking for it is a quarter of the time.
    _import_structlog_without_rich()
    from gateway import daemon

    gc.enable()
    workspaces = [os.path.realpath(path) for path in workspace] or default_workspaces()
    options = daemon.Options(
        workspaces=workspaces,
        config_file=config.resolve() if config else None,
        strict=strict,
        nebula_tcp=nebula_tcp,
    )
    daemon.serve(options, _announce)


def _import_structlog_without_rich() -> None:
    """structlog would load rich, which takes 3 MiB, for a console format that we never use."""
    if "rich" not in sys.modules:
        sys.modules["rich"] = None  # type: ignore[assignment]  # This makes its import fail.
        try:
            import structlog  # noqa: F401
        finally:
            del sys.modules["rich"]


def default_workspaces(directory: str = ".") -> list[str]:
    """The workspace to serve when none is named: the Git top level, or else the directory.

    The list is empty if that would be the home directory or one above it.
    """
    from gateway.services.repo.layout import top_level

    here = os.path.realpath(directory)
    too_wide = Path.home().resolve()
    for candidate in (top_level(here), here):
        if candidate and not too_wide.is_relative_to(candidate):
            return [candidate]
    return []


def _announce(status: Status) -> None:
    if ready := os.environ.pop(READY_VARIABLE, None):
        with open(int(ready), "wb") as pipe:
            pipe.write(b".")
    if not status.workspaces:
        complain("serving no workspace yet; add one with `gatewayd workspace add DIR`")
    if sys.stdout.isatty():
        print_summary(status)
        print("\nNext, in another terminal: gatewayd run -- bash", flush=True)
    else:  # Or it would look hung.
        print(f"gatewayd {status.version} is serving (pid {status.pid})", file=sys.stderr)


def describe_workspace(workspace: WorkspaceInfo) -> str:
    if not workspace.replaced:
        return workspace.path
    if os.path.isdir(workspace.path):
        return f"{workspace.path} (replaced: add it again)"
    return f"{workspace.path} (gone; to bring its memories: `workspace add --moved-from`)"


def print_summary(status: Status) -> None:
    print(f"gatewayd {status.version} is serving (pid {status.pid})")
    rows = [("  workspace", describe_workspace(workspace)) for workspace in status.workspaces]
    rows += [("  files", status.sockets.pi), ("  terminals", status.sockets.nebula)]
    rows += [("  memory", workspace.ee_socket) for workspace in status.workspaces]
    print_table([*rows, ("  log", status.log_file)])

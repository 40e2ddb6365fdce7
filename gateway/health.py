"""The daemon's checks of itself, for `gatewayd doctor`."""

import os
import sys

from gateway.core.errors import GatewayError, explain
from gateway.core.settings import Settings
from gateway.planes.admin.wire import Health, Problem
from gateway.services.sandbox.daemon_access import DaemonAccess
from gateway.services.terminal.service import Terminals
from gateway.system.errors import HostError
from gateway.upkeep import Upkeep

_PROGRAMS = ("tmux", "bwrap", "rg", "git")


async def examine(
    settings: Settings, upkeep: Upkeep, daemon_access: DaemonAccess, terminals: Terminals, code: str
) -> Health:
    """Restore what can be restored, and then report the problems that remain."""
    await upkeep.restore()
    problems = [
        _problem_of_start(settings),
        await _problem_of_sockets(settings, upkeep, daemon_access),
        await _problem_of_panes(terminals),
    ]
    return Health(code, [problem for problem in problems if problem])


def _problem_of_start(settings: Settings) -> Problem | None:
    if not os.path.exists(sys.executable):
        detail = f"the daemon was started from {sys.executable}, which has been removed"
        return Problem("daemon", detail, "run `gatewayd restart`; panes keep running")
    if missing := [name for name in _PROGRAMS if not settings.programs.find(name)]:
        reinstall = "`gatewayd service install`, `systemctl --user daemon-reload` and "
        first = reinstall if settings.by_systemd else ""
        fix = f"where they are on the PATH, run {first}`gatewayd restart`"
        return Problem("daemon", f"the daemon's own PATH lacks {', '.join(missing)}", fix)
    return None


async def _problem_of_sockets(
    settings: Settings, upkeep: Upkeep, daemon_access: DaemonAccess
) -> Problem | None:
    if upkeep.failure:
        detail = f"the daemon cannot make its sockets in {settings.paths.runtime}: {upkeep.failure}"
        fix = "log in again; `loginctl enable-linger` keeps that directory through a logout"
        return Problem("sockets", detail, fix)
    for workspace, cause in upkeep.unopened.items():
        detail = f"a socket of {workspace} is not served: {cause}"
        return Problem("sockets", detail, "end or remove what is in its way")
    if names := sorted({grant.name for grant in await daemon_access.grants_cut_off()}):
        detail = f"running sandboxes can no longer reach gatewayd: {', '.join(names)}"
        return Problem("sockets", detail, "end what runs in them, and start it again")
    return None


async def _problem_of_panes(terminals: Terminals) -> Problem | None:
    try:
        await terminals.require_working()
    except (GatewayError, HostError, OSError) as error:
        detail, _, fix = str(explain(error)).partition("; ")
        return Problem("panes", detail, fix or "see `gatewayd logs`")
    return None

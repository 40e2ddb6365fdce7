"""The commands, sockets and installation through which a sandboxed program reaches gatewayd.

A logout, a cleaner of temporary files or a reinstall removes these under running agents. Once they
are back, a sandbox still has the deleted folders mounted, so it is given the new ones.
"""

import os
import shlex
import sys
from pathlib import Path

import trio

import gateway
from gateway.core.audit import AuditLog
from gateway.core.grants import Grant
from gateway.core.registry import Registry
from gateway.core.settings import Settings
from gateway.services.grant_processes import GrantProcesses
from gateway.system import installation, toolchains
from gateway.system.errors import HostError
from gateway.system.kill import is_running
from gateway.system.paths import is_within
from gateway.system.private_files import make_private_directory, write_private_file
from gateway.system.process_identity import Identity
from gateway.system.process_trees import first_children
from gateway.system.stale_mounts import Changes, find_stale, remount

_HOOK = """\
#!/bin/sh
python={python}
[ -x "$python" ] || python=/usr/bin/python3  # A sandbox may be older than our interpreter.
"$python" -I -S {program} "$@" 2>/dev/null
exit 0
"""


class DaemonAccess:
    """The keeper of gatewayd's commands on disk, and of their mounts in running sandboxes."""

    def __init__(
        self, settings: Settings, log: AuditLog, registry: Registry, processes: GrantProcesses
    ) -> None:
        self._settings, self._paths, self._log = settings, settings.paths, log
        self._registry, self._processes = registry, processes
        self.installed = toolchains.outermost(installation.needed_paths(), str(Path.home()))
        paths = self._paths
        command = shlex.join([sys.executable, "-P", "-m", "gateway"])
        # The hook needs nothing of the virtual environment, and succeeds even without a Python:
        # to an agent, a hook's exit status can mean "block this".
        hook = _HOOK.format(
            python=shlex.quote(os.path.realpath(sys.executable)),
            program=shlex.quote(str(paths.hook_program)),
        )
        self.files = {
            paths.command: os.fsencode(f'#!/bin/sh\nexec {command} "$@"\n'),
            paths.hook: os.fsencode(hook),
            paths.hook_program: Path(gateway.__file__).with_name("hook.py").read_bytes(),
        }

    def install_commands(self) -> None:
        """Write gatewayd's two commands to a directory that can go on PATH without our Python."""
        for path, content in self.files.items():
            make_private_directory(path.parent)
            if not path.is_file() or path.read_bytes() != content:
                write_private_file(path, content, 0o700)

    async def renew_mounts(self) -> None:
        for grant, stale in await self._find_stale():
            try:
                await remount(stale)
            except (OSError, HostError) as error:
                self._log.report_fault(f"renewing the mounts of {grant.name!r}", error)
            else:
                self._log.info(
                    "sandbox.remounted", workspace=grant.workspace.path, grant=grant.name
                )

    async def grants_cut_off(self) -> set[Grant]:
        """The grants with a sandbox that lacks our sockets, or the installation as it is now."""
        holders, package = self._sandboxes(), gateway.__file__

        def reaches_us(inside: Identity, grant: Grant) -> bool:
            root = f"/proc/{inside.pid}/root"
            needed = self._paths.nebula_socket, grant.control_socket, sys.executable, package
            has_all = all(os.path.lexists(f"{root}{path}") for path in needed)
            return has_all or not is_running(inside)

        def find() -> set[Grant]:
            found = first_children(holders).items()
            return {
                holders[first] for first, inside in found if not reaches_us(inside, holders[first])
            }

        return await trio.to_thread.run_sync(find)

    def _sandboxes(self) -> dict[Identity, Grant]:
        """The grant of each running sandbox, by the sandbox's first process."""
        grants = [grant for grant in self._registry.grants() if not grant.rules.trusted]
        return {first: grant for grant in grants for first in self._processes.running(grant)}

    async def _find_stale(self) -> list[tuple[Grant, Changes]]:
        # A new mount would lack the masks that hide these, and an agent could choose its source.
        closed = [*self._settings.policy.own_places, *self._registry.owners]
        shared = [str(self._paths.api)] + [
            path
            for path in self.installed
            if not self._settings.writable.holding(path)
            and not any(is_within(place, path) for place in closed)
        ]
        holders = self._sandboxes()

        def find() -> list[tuple[Grant, Changes]]:
            return [
                (holders[first], stale)
                for first, inside in first_children(holders).items()
                if (stale := find_stale(inside, [*shared, str(holders[first].directory.path)]))
            ]

        return await trio.to_thread.run_sync(find) if holders else []

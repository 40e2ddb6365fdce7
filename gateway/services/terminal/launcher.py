"""The command line and environment with which a grant's programs start."""

import os
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from gateway import __version__
from gateway.core.authority import Authority
from gateway.core.errors import Denied, Refused, Rule
from gateway.core.gate import Gate
from gateway.core.grants import Grant
from gateway.core.registry import Registry
from gateway.services.sandbox.planner import Planner
from gateway.services.sandbox.private import clear_mount_points
from gateway.services.terminal.pane import Pane
from gateway.system import repository, sandbox
from gateway.system.command import Command
from gateway.system.paths import GRANT_DIR_VARIABLE, Paths, is_within
from gateway.system.private_files import make_private_directory, write_private_file
from gateway.system.sandbox import Mount, Sandbox

PANE_VARIABLE = "PEBREL_PANE_ID"
# Lets a revoke find the unsandboxed processes of a grant that have left their pane.
KEY_VARIABLE = "GATEWAYD_GRANT_KEY"
_OF_ANOTHER_TERMINAL = ("TMUX", "TERM_", "PEBREL_", "NEBULA_", "GATEWAYD_GRANT", "GATEWAYD_NEBULA")
_SET_BY_SHELLS = frozenset({"TERM", "PWD", "OLDPWD", "SHLVL", "COLUMNS", "LINES", "_"})
TERMINAL_TYPE = "tmux-256color"


def host_environment() -> dict[str, str]:
    """The daemon's own, without what describes the terminal that it was started in."""
    return {
        name: value
        for name, value in os.environ.items()
        if name not in _SET_BY_SHELLS and not name.startswith(_OF_ANOTHER_TERMINAL)
    }


class Needs(NamedTuple):
    """What a program needs in its sandbox beyond the usual."""

    mounts: Sequence[Mount] = ()
    pass_env: Sequence[str] = ()
    env: Mapping[str, str] = {}


@dataclass
class Launch:
    """`resources` must stay open until the program has started."""

    command: Command
    sandbox: Sandbox | None = None
    resources: ExitStack = field(default_factory=ExitStack)


class Launcher:
    def __init__(self, gate: Gate, registry: Registry, paths: Paths, planner: Planner) -> None:
        self._gate, self._registry, self._paths, self._planner = gate, registry, paths, planner
        self.tcp_port: int | None = None
        self.needs_of: Callable[[Grant], Needs] = lambda grant: Needs()
        self.cli = paths.api / "bin" / "gatewayd"

    def install_command(self) -> None:
        """A directory with only `gatewayd` in it, to put on PATH without our Python beside it."""
        make_private_directory(self.cli.parent)
        script = f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -P -m gateway "$@"\n'
        write_private_file(self.cli, os.fsencode(script), 0o700)

    def directory_for(self, authority: Authority, cwd: str | None) -> str:
        """A directory in the grant's root. An unsandboxed grant may use any worktree too."""
        root = authority.root.path
        if cwd is None:
            return root
        path = os.path.realpath(os.path.join(root, cwd.replace("\0", "?")))
        if not is_within(path, root) and not checkout_at(authority.grant, path):
            raise Denied(
                "outside_workspace",
                f"{cwd} is outside {root} (rule: a grant's terminals start in its root); "
                "use a grant of that workspace",
                Rule("root", subject=cwd),
            )
        if path != root and not authority.rules.trusted:
            authority.require_read(os.path.relpath(path, root), directory=True)
        if not os.path.isdir(path):
            raise Refused("action_failed", f"{cwd} is not a directory")
        return path

    def _identity(self, grant: Grant, pane_id: int | None, path: str) -> dict[str, str]:
        """What tells a program whose it is, and how to reach gatewayd."""
        token, workspace = self._registry.credentials.token_of(grant), grant.workspace.path
        env = {
            "PATH": ":".join(dict.fromkeys([str(self.cli.parent), *path.split(":")])),
            KEY_VARIABLE: grant.record.key,
            "GATEWAYD_WORKSPACE": workspace,
            "GATEWAYD_NEBULA_SOCKET": str(self._paths.nebula_socket),
            "GATEWAYD_NEBULA_TOKEN": token,
            "GATEWAYD_EE_SOCKET": str(grant.ee_socket),
            "PEBREL_PROCESS_ID": str(os.getpid()),
        }
        if not grant.is_owner:
            env[GRANT_DIR_VARIABLE] = str(grant.directory.path)
        if self.tcp_port:
            env["PEBREL_RUNTIME_ENDPOINT"] = f"{self.tcp_port} {token}"
        if pane_id is not None:
            env |= {"TERM": TERMINAL_TYPE, "TERM_PROGRAM": "pebrel"}
            env["TERM_PROGRAM_VERSION"] = __version__
            for prefix in ("PEBREL_", "NEBULA_"):
                env[prefix + "PANE_ID"] = str(pane_id)
                env[prefix + "CLI"] = str(self.cli)
                env[prefix + "BIN_DIR"] = str(self.cli.parent)
        return env

    async def surroundings(
        self, grant: Grant, pane_id: int | None, environ: Mapping[str, str], needs: Needs
    ) -> Sandbox | dict[str, str]:
        """The grant's sandbox, or for a trusted grant just its environment."""
        if grant.rules.trusted:
            env = {**environ, **needs.env, **grant.rules.env}
            return env | self._identity(grant, pane_id, env.get("PATH", os.defpath))
        authority = self._gate.authorize(grant)
        plan = await self._planner.plan(authority, environ, needs.mounts, needs.pass_env)
        plan.env.update(
            {**needs.env, **self._identity(grant, pane_id, plan.env.get("PATH", os.defpath))}
        )
        clear_mount_points(plan.mounts)
        return plan

    async def for_exec(self, pane: Pane, argv: Sequence[str]) -> Launch:
        """With the pane's own plan: the same files, and no new search of the tree for secrets."""
        grant = pane.grant
        found: Sandbox | dict[str, str] | None = pane.sandbox
        if pane.sandbox and self._planner.is_current(pane.sandbox):
            clear_mount_points(pane.sandbox.mounts)
        else:
            found = await self.surroundings(
                grant, pane.id, host_environment(), self.needs_of(grant)
            )
        if not isinstance(found, Sandbox):
            return Launch(Command(argv, found, pane.cwd))
        pane.sandbox = found
        return _sandboxed(found, argv, pane.cwd)

    async def for_pane(
        self, grant: Grant, pane_id: int, argv: Sequence[str], env: dict[str, str], cwd: str
    ) -> Launch:
        found = await self.surroundings(grant, pane_id, host_environment(), self.needs_of(grant))
        marked = f"{PANE_VARIABLE}={pane_id}"  # Tells our panes from a person's after a crash.
        if not isinstance(found, Sandbox):
            # tmux expands formats in `-c` and overrides TERM_PROGRAM, so `env` sets those.
            late = [f"{name}={found[name]}" for name in ("TERM_PROGRAM", "TERM_PROGRAM_VERSION")]
            return Launch(
                Command(["env", "-C", cwd, f"PWD={cwd}", marked, *late, *argv], found | env)
            )
        for_shell = msgspec.structs.replace(found, env=found.env | env | {"GATEWAYD_ZDOTDIR": ""})
        launch = _sandboxed(for_shell, [*sandbox.RESTORE_SIGNALS, marked, *argv], cwd)
        return Launch(sandbox.for_another_parent(launch.command), found, launch.resources)


def _sandboxed(plan: Sandbox, argv: Sequence[str], cwd: str) -> Launch:
    with ExitStack() as resources:
        return Launch(sandbox.build(plan, argv, cwd, resources), plan, resources.pop_all())


def checkout_at(grant: Grant, path: str) -> str | None:
    """The checkout of the grant's workspace that holds `path`. Only a trusted grant may roam."""
    top = repository.top_level(path) if grant.rules.trusted else None
    return top if top and repository.main_checkout(top) == grant.workspace.path else None

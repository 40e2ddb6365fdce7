"""The command line and environment with which a grant's programs start."""

import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from gateway import __version__
from gateway.core.authority import Authority
from gateway.core.errors import Denied, Refused
from gateway.core.grants import Grant
from gateway.core.registry import Registry
from gateway.system import repository
from gateway.system.paths import (
    GRANT_DIR_VARIABLE,
    Paths,
    is_within,
    make_private_directory,
    write_private_file,
)
from gateway.system.processes import Command

PANE_VARIABLE = "PEBREL_PANE_ID"
# Lets a revoke find the unsandboxed processes of a grant that have left their pane.
KEY_VARIABLE = "GATEWAYD_GRANT_KEY"
_OF_ANOTHER_TERMINAL = ("TMUX", "TERM", "PEBREL_", "NEBULA_", "GATEWAYD_GRANT", "GATEWAYD_MARK")


def host_environment() -> dict[str, str]:
    """The daemon's own, without what describes the terminal that it was started in."""
    stale = {"PWD", "OLDPWD", "SHLVL", "COLUMNS", "LINES", "_"}
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith("TERMINFO")
        or not (name in stale or name.startswith(_OF_ANOTHER_TERMINAL))
    }


@dataclass
class Launch:
    """`resources` must stay open until the program has started."""

    command: Command
    resources: ExitStack = field(default_factory=ExitStack)


class Launcher:
    def __init__(self, registry: Registry, paths: Paths) -> None:
        self._registry, self._paths = registry, paths
        self.tcp_port: int | None = None
        self._cli = paths.api / "bin" / "gatewayd"

    def install_command(self) -> None:
        """A directory with only `gatewayd` in it, to put on PATH without our Python beside it."""
        make_private_directory(self._cli.parent)
        script = f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -P -m gateway "$@"\n'
        write_private_file(self._cli, os.fsencode(script), 0o700)

    def _environment(self, grant: Grant, pane_id: int | None) -> dict[str, str]:
        env = host_environment() | self.identity(grant, pane_id)
        path = [str(self._cli.parent), *env.get("PATH", os.defpath).split(":")]
        return env | {"PATH": ":".join(dict.fromkeys(path))}

    def directory_for(self, authority: Authority, cwd: str | None) -> str:
        """A directory in the grant's root. An unsandboxed grant may use any worktree too."""
        root = authority.root.path
        if cwd is None:
            return root
        path = os.path.realpath(os.path.join(root, cwd.replace("\0", "?")))
        if not is_within(path, root) and not self._is_in_worktree(authority.grant, path):
            raise Denied(
                "outside_workspace",
                f"{cwd} is outside {root} (rule: a grant's terminals start in its root); "
                "use a grant of that workspace",
            )
        if not os.path.isdir(path):
            raise Refused("action_failed", f"{cwd} is not a directory")
        return path

    def _is_in_worktree(self, grant: Grant, path: str) -> bool:
        top = repository.top_level(path) if grant.trusted else None
        return top is not None and repository.main_checkout(top) == grant.workspace.path

    def identity(self, grant: Grant, pane_id: int | None) -> dict[str, str]:
        """What tells a program whose it is, and how to reach gatewayd."""
        env = {KEY_VARIABLE: grant.record.key, "PEBREL_PROCESS_ID": str(os.getpid())}
        if grant is not grant.owner:
            env[GRANT_DIR_VARIABLE] = str(grant.directory.path)
        if port := self.tcp_port:
            env["PEBREL_RUNTIME_ENDPOINT"] = f"{port} {self._registry.credentials.token_of(grant)}"
        if pane_id is not None:
            env |= {"TERM_PROGRAM": "pebrel", "TERM_PROGRAM_VERSION": __version__}
            for prefix in ("PEBREL_", "NEBULA_"):
                env[prefix + "PANE_ID"] = str(pane_id)
                env[prefix + "CLI"] = str(self._cli)
                env[prefix + "BIN_DIR"] = str(self._cli.parent)
        return env

    async def for_exec(self, grant: Grant, pane_id: int, argv: Sequence[str], cwd: str) -> Launch:
        _require_trusted(grant)
        return Launch(Command(argv, self._environment(grant, pane_id), cwd))

    async def for_pane(
        self, grant: Grant, pane_id: int, argv: Sequence[str], env: dict[str, str], cwd: str
    ) -> Launch:
        """tmux expands formats in `-c` and overrides some variables, so `env` sets those."""
        _require_trusted(grant)
        env = self._environment(grant, pane_id) | env
        late = [f"{n}={env[n]}" for n in (PANE_VARIABLE, "TERM_PROGRAM", "TERM_PROGRAM_VERSION")]
        return Launch(Command(["env", "-C", cwd, f"PWD={cwd}", *late, *argv], env))


def _require_trusted(grant: Grant) -> None:
    if not grant.trusted:
        raise Denied("sandbox_unavailable", "only a grant with `--profile trusted` gets terminals")

"""Making, amending and revoking grants by name, and the daemon's half of `gatewayd run`."""

import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

from gateway.core.audit import AuditLog
from gateway.core.authority import Authority
from gateway.core.errors import Denied, Invalid, Refused, Rule
from gateway.core.grants import OWNER, Grant, Tally, check_name
from gateway.core.registry import NewGrant, Registry
from gateway.core.settings import Settings
from gateway.core.state import State
from gateway.core.tasks import open_tasks
from gateway.services.agents.kinds import kind_called
from gateway.services.agents.wiring import Wired, Wiring
from gateway.services.files.explaining import beneath, explain_access
from gateway.services.grants.runs import RunGrants
from gateway.services.sandbox.processes import GrantProcesses
from gateway.services.sandbox.service import Sandboxes
from gateway.services.terminal.service import Terminals
from gateway.system.launcher import Launcher
from gateway.system.paths import PANE_VARIABLE
from gateway.system.sandbox import Surroundings


class GrantRequest(NamedTuple):
    """The options of `gatewayd grant` and `gatewayd run`."""

    profile: str
    read: Sequence[str]
    write: Sequence[str]
    ttl: float | None
    replace: bool


class Run(NamedTuple):
    """All that `gatewayd run` needs in order to start its command."""

    grant: Grant
    surroundings: Surroundings
    records: Path
    programs: dict[str, str]
    arguments: list[str]  # Those that wire an agent, to go before the user's own.


class Grants:
    """What the owner's commands do to grants."""

    def __init__(
        self,
        settings: Settings,
        registry: Registry,
        launcher: Launcher,
        sandboxes: Sandboxes,
        processes: GrantProcesses,
        terminals: Terminals,
        runs: RunGrants,
    ) -> None:
        self._settings, self._registry, self._launcher = settings, registry, launcher
        self._sandboxes, self._processes = sandboxes, processes
        self._terminals, self._runs = terminals, runs

    def vet(self, owner: Authority, name: str, request: GrantRequest) -> NewGrant:
        """Refuses what `make` would. Nothing is made or ended."""
        owner.require_owner("making a grant")
        check_name(name)
        if name == OWNER:
            message = f"{OWNER!r} is the workspace's own grant; choose another name"
            raise Invalid("name_taken", message)
        profile = self._settings.config.profile(request.profile)
        profile = profile.narrowed(request.read, request.write)
        if earlier := self._registry.by_name(owner.grant, name):
            self._require_replaceable(request, earlier)
        return NewGrant(name, request.profile, profile, owner.root.path, request.ttl)

    def _require_replaceable(self, request: GrantRequest, earlier: Grant) -> None:
        if not request.replace and self.has_sandboxes_or_panes(earlier):
            message = f"{earlier.name!r} has live panes; `--replace` ends them"
            raise Refused("grant_has_panes", message)

    def has_sandboxes_or_panes(self, grant: Grant) -> bool:
        return grant in self._runs or self._terminals.has_panes(grant)

    async def make(self, owner: Authority, name: str, request: GrantRequest) -> Authority:
        new = self.vet(owner, name, request)
        return await self._registry.grant(owner, new, partial(self._require_replaceable, request))

    def name_for_run(self, owner: Authority) -> str:
        """Nobody else takes it, if `begin_run` is called before anything is awaited."""
        names = (f"run-{number}" if number > 1 else "run" for number in count(1))
        return self._registry.first_unused(owner.grant, names)

    async def begin_run(
        self,
        owner: Authority,
        name: str,
        request: GrantRequest,
        client_pid: int,
        command: Sequence[str],
        environ: Mapping[str, str],
    ) -> Run:
        """Make a grant that ends with the client. A known agent is set up as in a pane."""
        made = await self.make(owner, name, request)
        try:
            with made.grant.hold("run.begin"):
                await self._runs.attach(made.grant, client_pid)
                config, grant, wired = self._settings.config, made.grant, Wired()
                kind = kind_called(config, os.path.basename(command[0])) if command else None
                self._sandboxes.remember_environment(grant, environ)
                found = await self._sandboxes.surroundings(made, environ, agent_kind=kind)
                if kind:
                    wiring = Wiring(self._settings.paths, grant, kind, found.env)
                    wired = wiring.of(config.kinds[kind], command[1:])
                    found.env.update(wired.env)
                    found.env.pop(PANE_VARIABLE, None)  # It is not that pane's agent.
                programs, records = (
                    self._launcher.programs_for(found),
                    self._processes.records_for(made),
                )
                return Run(grant, found, records, programs, wired.arguments)
        except Exception:
            await self._registry.end(made.grant, "finished")
            raise

    async def revoke(self, caller: Authority, name: str) -> tuple[list[Grant], Tally]:
        """End a descendant. Returns it and its own descendants, and what their ending closed."""
        target = self._registry.governed_by(caller, name)
        if target.is_owner:
            message = "to end the owner's grant, use `gatewayd workspace remove`"
            raise Refused("owner_grant", message)
        if target is caller.grant:
            message = "a grant ends only its descendants; revoke it from outside"
            raise Denied("own_grant", message, Rule("no_way_up", subject=name))
        return target.family(), await self._registry.end(target, "revoked")

    def explain(self, caller: Authority, name: str, operation: str, path: str) -> str:
        """The rule that lets the grant do it. Raises what its own call would, if none does."""
        target = self._registry.governed_by(caller, name)
        # A path in the caller's checkout stands for the same path in the grant's worktree.
        relative = beneath(path, target.root.path, caller.root.path)
        return explain_access(caller.as_descendant(target), operation, relative)


@asynccontextmanager
async def open_grants(
    settings: Settings,
    log: AuditLog,
    registry: Registry,
    state: State,
    launcher: Launcher,
    sandboxes: Sandboxes,
    processes: GrantProcesses,
    terminals: Terminals,
) -> AsyncIterator[Grants]:
    async with open_tasks(log) as tasks:
        runs = RunGrants(registry, state, processes, tasks)
        with registry.followed_by(runs):
            await runs.restore()
            yield Grants(settings, registry, launcher, sandboxes, processes, terminals, runs)

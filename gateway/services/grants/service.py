"""The grants service: making and revoking grants by name, and the daemon's half of `run`.

A grant made by `gatewayd run` lasts as long as that command does.
"""

import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil
import trio

from gateway.core.audit import AuditLog
from gateway.core.authority import Authority
from gateway.core.config import Extras
from gateway.core.errors import Denied, Invalid, Refused, Rule
from gateway.core.grants import OWNER, Amendment, Grant, Tally, check_name
from gateway.core.progress import Progress
from gateway.core.registry import GrantObserver, NewGrant, Registry
from gateway.core.settings import Settings
from gateway.core.state import State
from gateway.core.tasks import Tasks, open_tasks
from gateway.services.agents.kinds import kind_called
from gateway.services.agents.wiring import AgentLaunch, Wiring
from gateway.services.files.why import beneath, explain_access
from gateway.services.grant_processes import GrantProcesses
from gateway.services.history.service import History
from gateway.services.network.service import check_network_options
from gateway.services.sandbox.service import Sandboxes
from gateway.services.sandbox.shell_access import ShellAccess
from gateway.services.terminal.service import Terminals
from gateway.system.kill import Targets, end_in_time, wait_gone
from gateway.system.launcher import Launcher
from gateway.system.paths import PANE_VARIABLE, is_within
from gateway.system.process_identity import Identity, boot_id, identify
from gateway.system.reasons import Reason
from gateway.system.sandbox import LaunchPlan

_RECORD_KIND = "tether"


class _Run(msgspec.Struct):
    """The stored record of a run: a grant's key, and the `gatewayd run` process it ends with."""

    grant: str
    pid: int
    started: str | None  # The boot's id and the start time.

    def client(self) -> Identity | None:
        boot, _, started = (self.started or "").partition(":")
        return Identity(self.pid, int(started)) if boot == boot_id() else None


class RunGrants(GrantObserver):
    """The grants that last as long as one `gatewayd run`, even across a restart of the daemon.

    A grant's end kills the command but spares the client, which must put its terminal right.
    """

    def __init__(
        self, registry: Registry, state: State, processes: GrantProcesses, tasks: Tasks
    ) -> None:
        self._registry, self._state, self._processes = registry, state, processes
        self._tasks = tasks
        self._watches: dict[Grant, trio.CancelScope] = {}

    def __contains__(self, grant: Grant) -> bool:
        return grant in self._watches

    async def attach(self, grant: Grant, pid: int) -> None:
        """End the grant when this process exits."""
        started = next((f"{boot_id()}:{process.started}" for process in identify([pid])), None)
        run = _Run(grant.record.key, pid, started)
        self._watch(grant, run.client())
        await self._state.put_record(_RECORD_KIND, run.grant, msgspec.json.encode(run))

    async def restore(self) -> None:
        for raw in await self._state.records(_RECORD_KIND):
            run = msgspec.json.decode(raw, type=_Run)
            commands = _children_of(run.client())  # An earlier release did not record them.
            if grant := self._registry.by_key(run.grant):
                for pid in commands:
                    self._processes.add(grant, pid)
                self._watch(grant, run.client())
            else:
                await end_in_time(Targets(identify(commands), [run.grant]))
                await self._state.delete_record(_RECORD_KIND, run.grant)

    def _watch(self, grant: Grant, client: Identity | None) -> None:
        async def end_with_client() -> None:
            with scope:
                if client:
                    await wait_gone(client)
                self._registry.begin_ending(grant, "finished")

        scope = self._watches[grant] = trio.CancelScope()
        self._tasks.spawn("watching a `gatewayd run`", end_with_client)

    async def release(self, grant: Grant) -> None:
        if scope := self._watches.pop(grant, None):
            scope.cancel()
            forget = self._state.delete_record
            self._tasks.spawn("forgetting a run", forget, _RECORD_KIND, grant.record.key)


def _children_of(client: Identity | None) -> list[int]:
    with suppress(psutil.Error):
        if client and client.exists():
            return [child.pid for child in psutil.Process(client.pid).children()]
    return []


class GrantRequest(NamedTuple):
    """The options of `gatewayd grant` and `gatewayd run`."""

    profile: str | None  # By default the project's, or else `agent`.
    read: Sequence[str]
    write: Sequence[str]
    ttl: float | None
    replace: bool
    extras: Extras
    publishes: bool = False  # Whether it publishes ports as soon as it is made.
    run_kind: str | None = None


class Run(NamedTuple):
    """All that `gatewayd run` needs in order to start its command."""

    grant: Grant
    launch_plan: LaunchPlan
    records: Path
    programs: dict[str, str]
    arguments: list[str]  # Those that connect an agent to gatewayd, to go before the user's own.
    warnings: list[str]  # About its checkpoint.


class Grants:
    """The service behind the commands that make, revoke and explain grants."""

    def __init__(
        self,
        settings: Settings,
        registry: Registry,
        launcher: Launcher,
        sandboxes: Sandboxes,
        processes: GrantProcesses,
        terminals: Terminals,
        history: History,
        runs: RunGrants,
    ) -> None:
        self._settings, self._registry, self._launcher = settings, registry, launcher
        self._sandboxes, self._processes = sandboxes, processes
        self._terminals, self._history, self._runs = terminals, history, runs

    def validate(self, owner: Authority, name: str, request: GrantRequest) -> NewGrant:
        """Check a request, and refuse what `make` would. Nothing is made or ended."""
        owner.require_owner("making a grant")
        check_name(name)
        if name == OWNER:
            message = f"{OWNER!r} is the workspace's own grant; choose another name"
            raise Invalid(Reason.NAME_TAKEN, message)
        config, workspace = self._settings.config, owner.grant.workspace.path
        profile_name = request.profile or config.project(workspace).profile or "agent"
        profile = config.profile_in(workspace, profile_name).narrowed(request.read, request.write)
        amendment = Amendment(extras=request.extras)
        amendment.check()
        check_network_options(profile_name, profile, request.extras, publishes=request.publishes)
        if earlier := self._registry.by_name(owner.grant, name):
            self._require_replaceable(request, earlier)
        return NewGrant(
            name,
            profile_name,
            profile,
            owner.root.path,
            request.ttl,
            amendment=amendment,
            run_kind=request.run_kind,
        )

    def _require_replaceable(self, request: GrantRequest, earlier: Grant) -> None:
        if not request.replace and self.has_sandboxes_or_panes(earlier):
            message = f"{earlier.name!r} has live panes; `--replace` ends them"
            raise Refused(Reason.GRANT_HAS_PANES, message)

    def has_sandboxes_or_panes(self, grant: Grant) -> bool:
        return grant in self._runs or self._terminals.has_panes(grant)

    async def make(self, owner: Authority, name: str, request: GrantRequest) -> Authority:
        new = self.validate(owner, name, request)
        return await self._registry.grant(owner, new, partial(self._require_replaceable, request))

    def name_for_run(self, owner: Authority) -> str:
        """An unused name for a run. It stays free if `begin_run` is called before any await."""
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
        progress: Progress,
        *,
        dry_run: bool,
    ) -> Run:
        """Make a grant that ends with the client. A known agent is set up as in a pane."""
        config = self._settings.config
        kind = kind_called(config, os.path.basename(command[0])) if command else None
        made = await self.make(owner, name, request._replace(run_kind=kind))
        try:
            with made.grant.hold("run.begin"):
                await self._runs.attach(made.grant, client_pid)
                grant, agent_launch = made.grant, AgentLaunch()
                self._sandboxes.remember_environment(grant, environ)
                plan = await self._sandboxes.plan_launch(made, environ, agent_kind=kind)
                if kind:
                    wiring = Wiring(self._settings.paths, grant, kind, plan.env)
                    agent_launch = wiring.of(config.kinds[kind], command[1:])
                    plan.env.update(agent_launch.env)
                    plan.env.pop(PANE_VARIABLE, None)  # It is not that pane's agent.
                programs = self._launcher.programs_for(plan)
                records = self._processes.records_for(made)
                warnings = []
                if not dry_run:
                    warnings = await self._history.before_work(grant, progress, is_run=True)
                return Run(
                    grant=grant,
                    launch_plan=plan,
                    records=records,
                    programs=programs,
                    arguments=agent_launch.arguments,
                    warnings=warnings,
                )
        except Exception:
            await self._registry.end(made.grant, "finished")
            raise

    async def revoke(self, caller: Authority, name: str) -> tuple[list[Grant], Tally]:
        """End a descendant. Returns it and its own descendants, and what their ending closed."""
        target = self._registry.governed_by(caller, name)
        if target.is_owner:
            message = "to end the owner's grant, use `gatewayd workspace remove`"
            raise Refused(Reason.OWNER_GRANT, message)
        if target is caller.grant:
            message = "a grant ends only its descendants; revoke it from outside"
            raise Denied(Reason.OWN_GRANT, message, Rule("no_way_up", subject=name))
        return target.family(), await self._registry.end(target, "revoked")

    def explain(self, caller: Authority, name: str, operation: str, path: str) -> str:
        """The rule that lets the grant do it. Raises what its own call would, if none does."""
        target = self._registry.governed_by(caller, name)
        # A path in the caller's checkout stands for the same path in the grant's worktree.
        relative = beneath(path, target.root.path, caller.root.path)
        rule = explain_access(caller.as_descendant(target), operation, relative)
        if not is_within(path, target.root.path):
            rule += f"; that is for its own copy in {target.root.path}, as it does not see yours"
        return rule

    async def explain_shell(
        self, caller: Authority, name: str, operation: str, path: str
    ) -> ShellAccess | None:
        """What the grant's shell can do with `path`. None for a grant that gets no shell."""
        target = self._registry.governed_by(caller, name)
        if is_within(path, caller.root.path) and not is_within(path, target.root.path):
            path = target.root.path + path.removeprefix(caller.root.path)
        is_running = self.has_sandboxes_or_panes(target)
        return await self._sandboxes.explain_shell(
            caller.as_descendant(target), operation, path, is_running=is_running
        )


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
    history: History,
) -> AsyncIterator[Grants]:
    async with open_tasks(log) as tasks:
        runs = RunGrants(registry, state, processes, tasks)
        with registry.observed_by(runs):
            await runs.restore()
            yield Grants(
                settings, registry, launcher, sandboxes, processes, terminals, history, runs
            )

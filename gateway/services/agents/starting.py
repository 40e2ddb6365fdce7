"""Starting an agent: a child grant, a shell under that grant, and the command typed into it."""

import os
import shlex
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count

import trio

from gateway.core.authority import Authority
from gateway.core.config import Profile
from gateway.core.errors import Denied, Refused, Rule
from gateway.core.gate import Gate
from gateway.core.grants import Grant, check_name
from gateway.core.registry import Registry
from gateway.core.state import State
from gateway.core.text import readable
from gateway.services.agents.detection import Detection
from gateway.services.agents.kinds import launch_command
from gateway.services.agents.roster import Agent, Roster
from gateway.services.agents.wiring import Wiring
from gateway.services.terminal.launcher import checkout_at
from gateway.services.terminal.pane import Pane
from gateway.services.terminal.service import Terminals
from gateway.services.terminal.views import Worktree


@dataclass(frozen=True)
class Order:
    """A request to start an agent, found sound."""

    caller: Authority
    name: str
    kind: str
    command: list[str]
    session_id: str | None
    profile_name: str
    profile: Profile


class Starter:
    def __init__(
        self,
        gate: Gate,
        registry: Registry,
        state: State,
        terminals: Terminals,
        roster: Roster,
        detection: Detection,
        wiring: Wiring,
    ) -> None:
        self._gate, self._registry, self._state, self._terminals = gate, registry, state, terminals
        self._roster, self._detection, self._wiring = roster, detection, wiring
        self._numbers = count(1)
        self._naming = trio.Lock()
        self._claimed: set[Pane] = set()  # An agent is being started in each.

    def order(
        self, caller: Authority, name: str, kind: str, session_id: str | None, profile: str | None
    ) -> Order:
        check_name(name)
        config, grant = self._gate.config, caller.grant
        kind, command = launch_command(config, kind, session_id)
        caller.require_kind(kind)
        self._require_free(grant, name)
        if grant.is_owner:
            profile = profile or config.agents.profile
            return Order(caller, name, kind, command, session_id, profile, config.profile(profile))
        if profile not in (None, grant.record.profile_name):
            raise Denied(
                "owner_only",
                "a grant passes on its own profile (rule: no way up); ask the owner",
                Rule("no_way_up", subject=profile),
            )
        return Order(
            caller, name, kind, command, session_id, grant.record.profile_name, grant.record.profile
        )

    def _require_free(self, caller: Grant, name: str) -> None:
        """Starting ends the name's earlier grant, which may only be that of an ended agent."""
        earlier = self._registry.by_name(caller.owner, name)
        if earlier:
            agent = self._roster.of_grant(earlier)
            if (
                earlier is caller
                or not caller.governs(earlier)
                or not (earlier.ended or (agent and agent.closed_reason))
            ):
                raise Refused(
                    "agent_name_conflict", f"an agent or grant is called {name!r} already"
                )

    async def start(
        self,
        order: Order,
        *,
        cwd: str | None = None,
        window_id: int | None = None,
        pane: Pane | None = None,
        worktree: Worktree | None = None,
    ) -> Agent:
        """In `pane`, whose shell is replaced, or else in a new tab."""
        with ExitStack() as claims:
            if pane:
                self._claim(pane, claims)
            return await self._start(order, cwd, window_id, pane, worktree, claims)

    def _claim(self, pane: Pane, claims: ExitStack) -> None:
        if pane in self._claimed or pane in self._detection.launching:
            raise Refused("run_in_progress", f"pane {pane.id} is running something", pane.place)
        self._claimed.add(pane)
        claims.callback(self._claimed.remove, pane)

    async def _start(
        self,
        order: Order,
        cwd: str | None,
        window_id: int | None,
        pane: Pane | None,
        worktree: Worktree | None,
        claims: ExitStack,
    ) -> Agent:
        caller, terminals = order.caller, self._terminals
        if pane:
            await self._vacate(order, pane)
            cwd = terminals.lifecycle.inherited_cwd(caller, pane)
        cwd = worktree.path if worktree else terminals.launcher.directory_for(caller, cwd)
        window_id = terminals.arrangement.window_for(caller, window_id)
        async with self._naming:
            self._require_free(caller.grant, order.name)
            root = cwd if worktree else checkout_at(caller.grant, cwd) or caller.grant.root.path
            grant = await self._registry.grant(
                caller.grant,
                order.name,
                order.profile_name,
                order.profile,
                root,
                agent_kind=order.kind,
            )
        try:
            with grant.hold():
                agent = await self._enlist(order, grant, cwd, worktree)
                await self._launch(order, grant, agent, window_id, pane, claims)
        except BaseException:
            with trio.CancelScope(shield=True):
                await self._abandon(grant)
            raise
        return agent

    async def _vacate(self, order: Order, pane: Pane) -> None:
        lifecycle = self._terminals.lifecycle
        if pane.agent or await lifecycle.busy_with([pane]):
            raise Refused("run_in_progress", f"pane {pane.id} is running something", pane.place)
        earlier = self._roster.of_grant(pane.grant)
        if earlier and earlier.pane_id == pane.id:
            self._detection.close(earlier, "agent_replaced")
            if (grant := pane.grant) is not order.caller.grant:
                await lifecycle.hand_over(order.caller, pane)
                await self._registry.end(grant, "finished")

    async def _enlist(
        self, order: Order, grant: Grant, cwd: str, worktree: Worktree | None
    ) -> Agent:
        workspace = grant.workspace.path
        earlier = self._roster.latest(workspace, order.name)
        if earlier and earlier.worktree and earlier.worktree.path == grant.root.path:
            worktree = worktree or earlier.worktree
        agent = Agent(
            agent_id=f"agent-{os.getpid()}-{next(self._numbers)}",
            name=order.name,
            generation=await self._state.next_number(f"agent\n{order.name}\n{workspace}"),
            kind=order.kind,
            workspace=workspace,
            cwd=readable(cwd),
            profile=order.profile_name,
            lineage=[holder.record.key for holder in grant.lineage],
            kin=grant.sibling_group,
            worktree=worktree,
            session_id=order.session_id,
        )
        self._roster.add(agent)
        await self._roster.save(agent)
        await self._roster.prune({live.record.key for live in self._registry.grants()})
        return agent

    async def _launch(
        self,
        order: Order,
        grant: Grant,
        agent: Agent,
        window_id: int | None,
        pane: Pane | None,
        claims: ExitStack,
    ) -> None:
        terminals, authority = self._terminals, self._gate.authorize(grant)
        if pane:
            await terminals.lifecycle.hand_over(authority, pane)
        else:
            pane = await terminals.lifecycle.open_tab(authority, window_id, agent.cwd)
            self._claim(pane, claims)
            await terminals.arrangement.rename(authority, pane.tab, agent.name)
            terminals.world.activate(pane.tab)
        agent.window_id, agent.pane_id = pane.tab.window, pane.id
        await self._roster.save(agent)
        wiring = self._wiring.arguments(order.kind, self._gate.config.kinds[order.kind], grant)
        await terminals.keyboard.prompt(
            authority,
            pane,
            shlex.join([*order.command, *wiring]),
            on_submit=lambda: self._detection.launching.add(pane),
        )

    async def _abandon(self, grant: Grant) -> None:
        agent = self._roster.of_grant(grant)
        self._detection.close(agent, "launch_failed")
        await self._registry.end(grant, "finished")
        if agent and not agent.pane_id:
            await self._roster.forget(agent)

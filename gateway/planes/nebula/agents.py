"""`agents.list` and `agent.*`."""

import os

from msgspec import UNSET

from gateway.core.config import Action
from gateway.core.errors import Refused, invalid_params
from gateway.planes.nebula import agent_wire as wire
from gateway.planes.nebula.context import METHODS, WAITS, Context
from gateway.planes.nebula.wire import Acted, NewTabParams
from gateway.services.agents.fork_plans import plan_fork
from gateway.services.agents.roster import Agent
from gateway.services.agents.starting import Order
from gateway.services.terminal.screen import read_pane


def _select(context: Context, params: wire.AgentParams, *, closed_too: bool = False) -> Agent:
    context.call.target = params.agent
    roster = context.agents.roster
    return roster.select(context.authority, params.agent, params.generation, closed_too=closed_too)


def _order(context: Context, params: wire.LaunchParams) -> Order:
    context.call.target = params.name
    return context.agents.starter.order(
        context.authority, params.name, params.kind, params.resume_session_id, params.profile
    )


@METHODS.add("agents.list", Action.TERMINAL)
async def list_agents(context: Context, params: NewTabParams) -> wire.AgentList:
    if params.window_id is not None:
        context.terminals.world.tabs_of(context.authority, params.window_id)
    snapshot = context.snapshot()
    found = [
        wire.AgentPane(
            *(window.id, tab.index, tab.active, pane.id, pane.active, pane.title, pane.cwd),
            *(pane.branch, None, pane.agent, pane.task_state, pane.state_change_seq),
        )
        for window in snapshot.windows
        if params.window_id in (None, window.id)
        for tab in window.tabs
        for pane in tab.panes
        if pane.agent is not UNSET
    ]
    return wire.AgentList(snapshot.revision, found)


@METHODS.add("agent.start", Action.TERMINAL, changes=True)
async def start(context: Context, params: wire.StartParams) -> Acted[wire.Started]:
    if params.pane_id is not None and params.cwd is not None:
        raise invalid_params("`cwd` cannot go with `pane_id`")
    order, pane = _order(context, params), None
    if params.pane_id is not None:
        pane = context.terminals.world.find_own(context.authority, params.pane_id, params.window_id)
    agent = await context.agents.starter.start(
        order, cwd=params.cwd, window_id=params.window_id, pane=pane
    )
    return context.acted(wire.Started(agent.window_id, agent.pane_id, agent.view()))


@METHODS.add("agent.fork", Action.TERMINAL, changes=True)
async def fork(context: Context, params: wire.ForkParams) -> Acted[wire.Started]:
    order, terminals, agents = _order(context, params), context.terminals, context.agents
    source = params.source_cwd or ""
    if params.source_pane_id is not None:
        pane = terminals.world.find_own(context.authority, params.source_pane_id)
        source = pane.cwd
        if not os.path.isdir(source):
            raise Refused("cwd_unavailable", "the source pane's directory is gone", pane.place)
    if not source.startswith("/"):
        raise invalid_params("`source_cwd` must be absolute")
    worktree = await plan_fork(
        agents.worktrees,
        context.authority,
        params.name,
        terminals.launcher.directory_for(context.authority, source),
        branch=params.branch,
        base=params.base,
        path=params.path,
        allow_dirty=params.allow_dirty_source,
    )
    async with agents.forks.creating(worktree):
        agent = await agents.starter.start(order, window_id=params.window_id, worktree=worktree)
    return context.acted(wire.Started(agent.window_id, agent.pane_id, agent.view(), worktree))


@METHODS.add("agent.get", Action.TERMINAL)
async def get(context: Context, params: wire.AgentParams) -> wire.AgentFound:
    agent = _select(context, params, closed_too=True)
    return wire.AgentFound(agent.view(), context.snapshot().pane(agent.pane_id))


@METHODS.add("agent.prompt", Action.TERMINAL, changes=True)
async def prompt(context: Context, params: wire.AgentTextParams) -> Acted[wire.Addressed]:
    agent, talking = _select(context, params), context.agents.talking
    snapshot = await talking.type(context.authority, agent, params.text, submit=params.submit)
    return Acted(wire.Addressed(agent.view()), snapshot)


@METHODS.add("agent.paste", Action.TERMINAL, changes=True)
async def paste(context: Context, params: wire.AgentTextParams) -> Acted[wire.Addressed]:
    agent, talking = _select(context, params), context.agents.talking
    snapshot = await talking.type(
        context.authority, agent, params.text, submit=params.submit, paste=True
    )
    return Acted(wire.Addressed(agent.view(), "paste"), snapshot)


@METHODS.add("agent.delegate", Action.TERMINAL, changes=True)
async def delegate(context: Context, params: wire.DelegateParams) -> wire.Delegated:
    agent, talking = _select(context, params), context.agents.talking
    origin = context.terminals.world.find_own(context.authority, params.origin_pane_id)
    delegation, snapshot = await talking.delegate(context.authority, origin, agent, params.text)
    return wire.Delegated(wire.Addressed(agent.view()), snapshot, delegation)


@METHODS.add("agent.read", Action.TERMINAL)
async def read(context: Context, params: wire.AgentReadParams) -> wire.AgentRead:
    agent = _select(context, params)
    pane = context.agents.talking.pane_of(agent)
    return wire.AgentRead(
        agent.view(), await read_pane(context.terminals.server, pane, params.lines)
    )


@METHODS.add("agent.wait", Action.TERMINAL, WAITS)
async def wait(context: Context, params: wire.AgentWaitParams) -> wire.AgentSettled:
    agent, seconds = _select(context, params), params.timeout_ms / 1000
    snapshot = await context.agents.talking.wait(
        context.authority, agent, params.state, params.after_seq, seconds
    )
    return wire.AgentSettled(agent.view(), snapshot)

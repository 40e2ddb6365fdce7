"""The handlers of `agents.list` and the `agent.*` methods."""

from msgspec import UNSET

from gateway.core.config import Action
from gateway.core.errors import invalid_params
from gateway.core.methods import Effect, always
from gateway.planes.nebula import agent_wire as wire
from gateway.planes.nebula.context import METHODS, Context
from gateway.planes.nebula.wire import Acted, NewTabParams
from gateway.services.agents.roster import Agent
from gateway.services.agents.start import StartRequest
from gateway.services.repo.model import ForkRequest
from gateway.services.terminal.handles import PaneControl


def _select(context: Context, params: wire.AgentParams, *, closed_too: bool = False) -> Agent:
    context.call.target = params.agent
    return context.agents.select(
        context.authority, params.agent, params.generation, closed_too=closed_too
    )


def _start_request(context: Context, params: wire.LaunchParams) -> StartRequest:
    context.call.target = params.name
    return context.agents.validate(
        context.authority, params.name, params.kind, params.resume_session_id, params.profile
    )


@METHODS.add("agents.list", Action.TERMINAL, Effect.READS)
async def list_agents(context: Context, params: NewTabParams) -> wire.AgentList:
    if params.window_id is not None:
        context.terminals.find_window(context.authority, params.window_id)
    snapshot = context.snapshot()
    found = [
        wire.AgentPane(
            window_id=window.id,
            tab_index=tab.index,
            tab_active=tab.active,
            pane_id=pane.id,
            pane_active=pane.active,
            title=pane.title,
            cwd=pane.cwd,
            branch=pane.branch,
            ssh_destination=None,
            agent=pane.agent,
            task_state=pane.task_state,
            state_change_seq=pane.state_change_seq,
        )
        for window in snapshot.windows
        if params.window_id in (None, window.id)
        for tab in window.tabs
        for pane in tab.panes
        if pane.agent is not UNSET
    ]
    return wire.AgentList(snapshot.revision, found)


@METHODS.add("agent.start", Action.TERMINAL, Effect.CHANGES)
async def start(context: Context, params: wire.StartParams) -> Acted[wire.Started]:
    if params.pane_id is not None and params.cwd is not None:
        raise invalid_params("`cwd` cannot go with `pane_id`")
    request = _start_request(context, params)
    if params.pane_id is None:
        agent = await context.agents.start(request, params.cwd, params.window_id)
    else:
        pane = context.terminals.control(context.authority, params.pane_id, params.window_id)
        agent = await context.agents.start_in_pane(request, pane)
    return context.acted(wire.Started(agent.window_id, agent.pane_id, agent.view()))


@METHODS.add("agent.fork", Action.TERMINAL, Effect.CHANGES)
async def fork(context: Context, params: wire.ForkParams) -> Acted[wire.Started]:
    request = _start_request(context, params)
    source: PaneControl | str = params.source_cwd or ""
    if params.source_pane_id is not None:
        source = context.terminals.control(context.authority, params.source_pane_id)
    how = ForkRequest(params.branch, params.base, params.path, params.allow_dirty_source)
    agent, worktree = await context.agents.fork(request, source, how, params.window_id)
    return context.acted(wire.Started(agent.window_id, agent.pane_id, agent.view(), worktree))


@METHODS.add("agent.get", Action.TERMINAL, Effect.READS)
async def get(context: Context, params: wire.AgentParams) -> wire.AgentFound:
    agent = _select(context, params, closed_too=True)
    return wire.AgentFound(agent.view(), context.snapshot().pane(agent.pane_id))


@METHODS.add("agent.prompt", Action.TERMINAL, Effect.CHANGES)
async def prompt(context: Context, params: wire.AgentTextParams) -> Acted[wire.Addressed]:
    agent = _select(context, params)
    snapshot = await context.agents.type(
        context.authority, agent, params.text, submit=params.submit
    )
    return Acted(wire.Addressed(agent.view()), snapshot)


@METHODS.add("agent.paste", Action.TERMINAL, Effect.CHANGES)
async def paste(context: Context, params: wire.AgentTextParams) -> Acted[wire.Addressed]:
    agent = _select(context, params)
    snapshot = await context.agents.type(
        context.authority, agent, params.text, submit=params.submit, paste=True
    )
    return Acted(wire.Addressed(agent.view(), "paste"), snapshot)


@METHODS.add("agent.delegate", Action.TERMINAL, Effect.CHANGES)
async def delegate(context: Context, params: wire.DelegateParams) -> wire.Delegated:
    agent = _select(context, params)
    origin = context.terminals.control(context.authority, params.origin_pane_id)
    delegation, snapshot = await context.agents.delegate(
        context.authority, origin, agent, params.text
    )
    return wire.Delegated(wire.Addressed(agent.view()), snapshot, delegation)


@METHODS.add("agent.read", Action.TERMINAL, Effect.READS)
async def read(context: Context, params: wire.AgentReadParams) -> wire.AgentRead:
    agent = _select(context, params)
    return wire.AgentRead(
        agent.view(), await context.agents.read(context.authority, agent, params.lines)
    )


@METHODS.add("agent.wait", Action.TERMINAL, Effect.READS, waits_if=always)
async def wait(context: Context, params: wire.AgentWaitParams) -> wire.AgentSettled:
    agent, seconds = _select(context, params), params.timeout_ms / 1000
    snapshot = await context.agents.wait(
        context.authority, agent, params.state, params.after_seq, seconds
    )
    return wire.AgentSettled(agent.view(), snapshot)

"""The admin methods for agents' hooks, and for what the commands need beyond the Nebula API."""

from typing import Any

from msgspec.structs import asdict

from gateway.core.config import Action
from gateway.core.methods import Effect, Who, always
from gateway.planes.admin import wire
from gateway.planes.admin.context import METHODS, Context
from gateway.planes.admin.grants import extras_of
from gateway.services.agents.messages import Settled
from gateway.services.agents.roster import Agent
from gateway.services.agents.start import StartOptions, StartRequest
from gateway.services.history.views import Summary
from gateway.services.repo.model import ForkRequest, Survey
from gateway.system.timestamps import timestamp_of

_MAX_SUMMARIES = 64


class WorktreeInfo(Survey):
    """A worktree, with the agent that last worked in it and that agent's changes."""

    agent: str | None = None
    changes: Summary | None = None


# Declared as a read, so that it works while the log's disk is full. It changes only what gatewayd
# knows of the agent.
@METHODS.add("hook", Action.TERMINAL, Effect.READS)
async def hook(context: Context, params: wire.HookParams) -> bytes:
    """Take an event from an agent's hook, and return what the hook should print."""
    context.call.target = f"pane {params.pane_id}"
    kind = params.kind.decode(errors="replace")
    return await context.host.agents.hook(context.authority, params.pane_id, kind, params.payload)


def _started(agent: Agent) -> dict[str, Any]:
    """The reply for a started agent, the same as the `action` of Nebula's `agent.start`."""
    return {"window_id": agent.window_id, "pane_id": agent.pane_id, "agent": agent.view()}


def _start_request(context: Context, params: wire.StartParams) -> StartRequest:
    agents, caller = context.host.agents, context.authority
    name = params.name if params.name is not None else agents.unused_name(caller, params.kind)
    context.call.target = name
    options = StartOptions(
        arguments=params.arguments,
        read=params.read,
        write=params.write,
        ttl=params.ttl_seconds,
        environ=params.environment,
        must_run=True,
        extras=extras_of(params),
        publishes=bool(params.publish),
        progress=context.progress,
    )
    return agents.validate(caller, name, params.kind, None, params.profile, options)


@METHODS.add("agent.start", Action.TERMINAL, Effect.CHANGES)
async def start(context: Context, params: wire.StartParams) -> dict[str, Any]:
    return _started(
        await context.host.agents.start(_start_request(context, params), params.directory, None)
    )


# Given up when its client leaves, so that Ctrl-C ends a long `setup`.
@METHODS.add("agent.fork", Action.TERMINAL, Effect.CHANGES, waits_if=always)
async def fork(context: Context, params: wire.ForkParams) -> dict[str, Any]:
    source = params.directory or context.authority.root.path
    how = ForkRequest(
        branch=params.branch, base=params.base, path=None, allow_dirty=params.allow_dirty
    )
    agent, worktree = await context.host.agents.fork(
        _start_request(context, params), source, how, None
    )
    return _started(agent) | {"worktree": worktree}


@METHODS.add("agent.resume", Action.TERMINAL, Effect.CHANGES)
async def resume(context: Context, params: wire.ResumeParams) -> dict[str, Any]:
    context.call.target = params.name
    agents = context.host.agents
    options = StartOptions(
        arguments=params.arguments,
        environ=params.environment,
        must_run=True,
        extras=extras_of(params),
        publishes=bool(params.publish),
        progress=context.progress,
    )
    return _started(await agents.resume(context.authority, params.name, params.profile, options))


@METHODS.add("agent.answer", Action.TERMINAL, Effect.CHANGES)
async def answer(context: Context, params: wire.AnswerParams) -> wire.AgentInfo:
    context.call.target = params.name
    agents = context.host.agents
    agent = agents.select(context.authority, params.name, None)
    await agents.answer(context.authority, agent, params.keys)
    return _agent_info(agent)


@METHODS.add("agent.wait", Action.TERMINAL, Effect.READS, waits_if=always)
async def wait(context: Context, params: wire.WaitParams) -> list[Settled]:
    host, viewer = context.host, context.authority
    context.call.target = " ".join(params.agents)[:256]
    awaited = list(
        dict.fromkeys(host.agents.select(viewer, a, None, closed_too=True) for a in params.agents)
    )
    return await host.agents.wait_for_several(
        viewer, awaited, params.state, params.after_seq, params.seconds, any_one=params.any
    )


def _agent_info(agent: Agent) -> wire.AgentInfo:
    return wire.AgentInfo(
        name=agent.name,
        generation=agent.generation,
        kind=agent.kind,
        state=agent.closed_reason or (agent.state if agent.observed else "not started"),
        active=not agent.closed_reason,
        pane_id=agent.pane_id,
        profile=agent.profile,
        cwd=agent.cwd,
        branch=agent.worktree.branch if agent.worktree else None,
        session_id=agent.session_id,
        workspace=agent.workspace,
        outcome=agent.outcome,
        reason=agent.failure,
        changed_at=timestamp_of(agent.changed_at) if agent.changed_at else None,
    )


@METHODS.add("agents", Action.TERMINAL, Effect.READS)
async def agents(context: Context, params: wire.AgentsParams) -> list[wire.AgentInfo]:
    """The newest agent of each name, ended or not. Only the owner is told of their changes."""
    host, viewer = context.host, context.authority
    found = [_agent_info(agent) for agent in host.agents.newest_of_each_name(viewer)]
    if params.changes and viewer.grant.is_owner:
        summaries = await host.history.summaries(
            viewer, {agent.name: agent.cwd for agent in found[-_MAX_SUMMARIES:]}
        )
        for agent in found:
            agent.changes = summaries.get(agent.name)
    return found


@METHODS.add("agents.everywhere", Who.USER, Effect.READS)
async def agents_everywhere(context: Context, params: wire.Params) -> list[wire.AgentInfo]:
    return [_agent_info(agent) for agent in context.host.agents.of_all_workspaces()]


@METHODS.add("worktrees", Who.OWNER, Effect.CHANGES)
async def worktrees(context: Context, params: wire.WorktreeParams) -> list[WorktreeInfo]:
    host, owner = context.host, context.authority
    context.call.target = "clean" if params.clean else "list"
    found, folders = [], {}
    for survey in await host.agents.survey_worktrees(owner, clean=params.clean):
        found.append(WorktreeInfo(**asdict(survey)))
        agent = host.agents.last_in_worktree(owner, survey.path)
        if agent and agent.name not in folders:
            found[-1].agent = agent.name
            folders[agent.name] = agent.cwd
    summaries = await host.history.summaries(owner, folders)
    for each in found:
        each.changes = summaries.get(each.agent or "")
    return found

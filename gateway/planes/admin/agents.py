"""Hooks, and what the agent and worktree commands need beyond the Nebula API."""

from typing import Any

from gateway.core.config import Action
from gateway.core.methods import Effect, Who
from gateway.planes.admin import wire
from gateway.planes.admin.context import METHODS, Context
from gateway.services.repo.model import Survey


# It changes only what gatewayd knows of the agent, which must go on while the log's disk is full.
@METHODS.add("hook", Action.TERMINAL, Effect.READS)
async def hook(context: Context, params: wire.HookParams) -> bytes:
    """Returns what the hook prints."""
    context.call.target = f"pane {params.pane_id}"
    kind = params.kind.decode(errors="replace")
    return await context.host.agents.hook(context.authority, params.pane_id, kind, params.payload)


@METHODS.add("agent.resume", Action.TERMINAL, Effect.CHANGES)
async def resume(context: Context, params: wire.ResumeParams) -> dict[str, Any]:
    """Answers with the `action` of Nebula's `agent.start`."""
    context.call.target = params.name
    agent = await context.host.agents.resume(context.authority, params.name, params.profile)
    return {"window_id": agent.window_id, "pane_id": agent.pane_id, "agent": agent.view()}


@METHODS.add("agents", Action.TERMINAL, Effect.READS)
async def agents(context: Context, params: wire.InWorkspace) -> list[wire.AgentInfo]:
    """The newest agent of each name, ended or not."""
    return [
        wire.AgentInfo(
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
        )
        for agent in context.host.agents.newest_of_each_name(context.authority)
    ]


@METHODS.add("worktrees", Who.OWNER, Effect.CHANGES)
async def worktrees(context: Context, params: wire.WorktreeParams) -> list[Survey]:
    context.call.target = "clean" if params.clean else "list"
    return await context.host.agents.survey_worktrees(context.authority, clean=params.clean)

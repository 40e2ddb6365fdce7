"""Hooks, and what the agent and worktree commands need beyond the Nebula API."""

from gateway.core.config import Action
from gateway.core.errors import invalid_params
from gateway.planes.admin import wire
from gateway.planes.admin.context import METHODS, OWNER_ONLY, Context
from gateway.planes.framing import encode_json
from gateway.services.agents.cleaning import Survey, survey
from gateway.services.agents.hooks import read_report
from gateway.services.agents.kinds import kind_called
from gateway.services.memory.briefing import briefing


@METHODS.add("hook", Action.TERMINAL)
async def hook(context: Context, params: wire.HookParams) -> bytes:
    """Returns what the hook prints."""
    host = context.host
    context.call.target = f"pane {params.pane_id}"
    pane = host.terminals.world.find_reporter(context.caller, params.pane_id)
    authority = context.call.authorize(pane.grant)
    kind = kind_called(host.gate.config, params.kind.decode(errors="replace"))
    if kind is None:
        raise invalid_params("the hook names no known kind of agent")
    report = read_report(params.payload)
    host.agents.detection.heard(pane, kind, report)
    if report.effect != "start":
        return b""
    text = await briefing(host.memories, authority)
    if not report.native:
        return text.encode()
    output = {"hookEventName": "SessionStart", "additionalContext": text}
    return encode_json({"hookSpecificOutput": output})


@METHODS.add("agents", Action.TERMINAL)
async def agents(context: Context, params: wire.InWorkspace) -> list[wire.AgentInfo]:
    """The newest agent of each name, ended or not."""
    roster = context.host.agents.roster
    newest = {a.name: a for a in roster if a.pane_id and roster.sees(context.authority, a)}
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
        for agent in newest.values()
    ]


@METHODS.add("worktrees", None, OWNER_ONLY, changes=True)
async def worktrees(context: Context, params: wire.WorktreeParams) -> list[Survey]:
    host = context.host
    context.call.target = "clean" if params.clean else "list"
    return await survey(
        host.agents.worktrees,
        host.registry,
        host.terminals.world,
        context.authority,
        clean=params.clean,
    )

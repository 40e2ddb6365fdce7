"""The admin methods for checkpoints, diffs, undo, an agent's log, and merge and discard."""

from gateway.core.methods import Effect, Who, always
from gateway.planes.admin import wire
from gateway.planes.admin.context import METHODS, Context
from gateway.services.agents.merge_and_discard import Discard, Merge, MergeOptions
from gateway.services.history import views
from gateway.services.history.undo_plans import UndoOptions


def _is_not_dry_run(params: wire.UndoParams | wire.MergeParams | wire.DiscardParams) -> bool:
    return not params.dry_run


@METHODS.add("checkpoints", Who.OWNER, Effect.READS, waits_if=always)
async def checkpoints(
    context: Context, params: wire.CheckpointsParams
) -> list[views.CheckpointInfo]:
    context.call.target = params.name
    return await context.host.history.checkpoints(context.authority, params.name)


@METHODS.add("diff", Who.OWNER, Effect.READS, waits_if=always)
async def diff(context: Context, params: wire.DiffParams) -> views.Diff:
    context.call.target = params.name
    return await context.host.history.diff(
        context.authority, params.name, params.turn, params.paths, params.patch
    )


@METHODS.add("undo", Who.OWNER, Effect.READS, changes_if=_is_not_dry_run)
async def undo(context: Context, params: wire.UndoParams) -> views.Undo:
    context.call.target = params.name
    return await context.host.history.undo(
        context.authority,
        params.name,
        params.to,
        UndoOptions(params.paths, params.force),
        dry_run=params.dry_run,
        confirmed=params.confirmed,
    )


@METHODS.add("agent.log", Who.OWNER, Effect.READS, waits_if=always)
async def agent_log(context: Context, params: wire.NamedParams) -> views.AgentLog:
    context.call.target = params.name
    return await context.host.history.agent_log(context.authority, params.name)


@METHODS.add("agent.merge", Who.OWNER, Effect.READS, changes_if=_is_not_dry_run)
async def merge(context: Context, params: wire.MergeParams) -> Merge:
    context.call.target = params.name
    options = MergeOptions(
        squash=params.squash,
        allow_gitlinks=params.allow_gitlinks,
        skip_checks=params.skip_checks,
        dry_run=params.dry_run,
        confirmed=params.confirmed,
    )
    return await context.host.merge_and_discard.merge(context.authority, params.name, options)


@METHODS.add("agent.discard", Who.OWNER, Effect.READS, changes_if=_is_not_dry_run)
async def discard(context: Context, params: wire.DiscardParams) -> Discard:
    context.call.target = params.name
    merge_and_discard = context.host.merge_and_discard
    return await merge_and_discard.discard(context.authority, params.name, dry_run=params.dry_run)

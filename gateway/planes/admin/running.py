"""The daemon's half of `gatewayd run`. The command starts the program, in its own terminal."""

import os
from itertools import count

from gateway.core.config import Action
from gateway.core.errors import Refused
from gateway.planes.admin import wire
from gateway.planes.admin.context import METHODS, OWNER_ONLY, Context
from gateway.planes.admin.grants import make_grant
from gateway.system.sandbox import Sandbox


@METHODS.add("run.begin", None, OWNER_ONLY, changes=True)
async def begin(context: Context, params: wire.RunParams) -> wire.RunPlan:
    host, owner, pid = context.host, context.authority.grant, context.peer.pid
    if pid is None:
        raise Refused("unknown_peer", "run it in the same PID namespace as the daemon")
    async with host.naming:
        names = (f"run-{number}" if number > 1 else "run" for number in count(1))
        name = params.name or next(n for n in names if not host.registry.by_name(owner, n))
        grant = await make_grant(context, name, params)
    try:
        await host.terminals.tethers.tie(grant, pid)
        host.gate.authorize(grant, Action.TERMINAL)
        needs = host.agents.needs_of(grant, os.path.basename(params.program))
        found = await host.terminals.launcher.surroundings(grant, None, params.environment, needs)
    except Exception:
        await host.registry.end(grant, "finished")
        raise
    if isinstance(found, Sandbox):
        return wire.RunPlan(name, grant.record.key, grant.root.path, found, {})
    return wire.RunPlan(name, grant.record.key, grant.root.path, None, found)


@METHODS.add("run.end", None, OWNER_ONLY)
async def end(context: Context, params: wire.RunEndParams) -> bool:
    """False if the grant had ended already."""
    grant = context.host.registry.by_key(params.key)
    if grant:
        context.call.record, context.call.target = grant.owner.record, grant.name
        await context.host.registry.end(grant, "finished")
    return grant is not None

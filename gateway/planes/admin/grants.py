"""Making and ending grants."""

from typing import Any

import msgspec

from gateway.core.config import Profile
from gateway.core.errors import Denied, Invalid, NotFound, Refused, Rule
from gateway.core.grants import OWNER, Grant, check_name
from gateway.planes.admin import wire
from gateway.planes.admin.context import METHODS, OWNER_ONLY, Context, Host
from gateway.services.files.explaining import beneath, explain_access


def _vet(context: Context, name: str, options: wire.GrantOptions) -> Profile:
    host, authority = context.host, context.authority
    context.call.target = name
    check_name(name)
    if name == OWNER:
        raise Invalid("name_taken", f"{OWNER!r} is the workspace's own grant; choose another name")
    profile = host.gate.config.profile(options.profile).narrowed(options.read, options.write)
    earlier = host.registry.by_name(authority.grant, name)
    if earlier and not options.replace and host.terminals.has_anything_running(earlier):
        raise Refused("grant_has_panes", f"{name!r} has live panes; `--replace` ends them")
    return profile


async def make_grant(context: Context, name: str, options: wire.GrantOptions) -> Grant:
    profile, owner = _vet(context, name, options), context.authority
    return await context.host.registry.grant(
        owner.grant, name, options.profile, profile, owner.root.path, options.ttl_seconds
    )


def access_of(host: Host, grant: Grant, root: str) -> wire.Access:
    workspace, control = grant.workspace.path, str(grant.control_socket)
    token, port = host.registry.credentials.token_of(grant), host.terminals.launcher.tcp_port
    nebula = wire.NebulaAccess(str(host.paths.nebula_socket), token, port)
    ee = wire.EeAccess(str(grant.ee_socket), workspace)
    return wire.Access(grant.name, grant.generation, workspace, root, nebula, ee, control)


@METHODS.add("grant", None, OWNER_ONLY, changes=True)
async def grant(context: Context, params: wire.GrantParams) -> wire.Granted:
    host = context.host
    made = await make_grant(context, params.name, params)
    try:
        descriptor = await host.describe_pi(made, params.pi_host)
    except Exception:
        await host.registry.end(made, "revoked")
        raise
    access = access_of(host, made, made.root.path)
    return wire.Granted(**msgspec.structs.asdict(access), pi=descriptor)


@METHODS.add("grant.vet", None, OWNER_ONLY)
async def vet(context: Context, params: wire.GrantParams) -> None:
    """Refuses what `grant` would. Nothing is made or ended."""
    _vet(context, params.name, params)


@METHODS.add("access", None)
async def access(context: Context, params: wire.InWorkspace) -> wire.Access:
    """The caller's own credentials."""
    return access_of(context.host, context.authority.grant, context.authority.root.path)


@METHODS.add("descriptor", None, changes=True)
async def descriptor(context: Context, params: wire.DescriptorParams) -> Any:
    """A Pi descriptor with a new handle, for the caller's own grant. Null if it has no files."""
    return await context.host.describe_pi(context.authority.grant, params.pi_host)


def _governed(host: Host, caller: Grant, name: str) -> Grant:
    target = host.registry.by_name(caller.owner, name)
    if target is None or not caller.governs(target):
        raise NotFound("unknown_grant", f"no live grant here is called {name!r}")
    return target


@METHODS.add("why", None)
async def why(context: Context, params: wire.WhyParams) -> wire.Explanation:
    context.call.target = f"{params.name} {params.operation} {params.path}"
    try:
        target = _governed(context.host, context.authority.grant, params.name)
        # A path in the caller's checkout stands for the same path in the grant's worktree.
        path = beneath(params.path, target.root.path, context.authority.root.path)
        authority = context.host.gate.authorize(target)
        return wire.Explanation(True, None, explain_access(authority, params.operation, path))
    except (Denied, Invalid, NotFound) as error:
        return wire.Explanation(False, error.reason, str(error))


@METHODS.add("revoke", None)
async def revoke(context: Context, params: wire.RevokeParams) -> wire.Revoked:
    """Works even when the workspace has been replaced or the log is full: ending is always safe."""
    registry = context.host.registry
    caller = context.caller or registry.locate(params.directory or "/")[0]
    context.call.record, context.call.target = caller.record, params.name
    target = _governed(context.host, caller, params.name)
    if target.is_owner:
        raise Refused("owner_grant", "to end the owner's grant, use `gatewayd workspace remove`")
    if target is caller:
        raise Denied(
            "own_grant",
            "a grant ends only its descendants; revoke it from outside",
            Rule("no_way_up", subject=params.name),
        )
    family = target.family()
    revoked = wire.Revoked(
        target.name, target.generation, dict(await registry.end(target, "revoked"))
    )
    if params.forget:
        context.call.require_log()
        authority = context.call.authorize(caller)
        revoked.forgotten = await context.memories.withdraw(authority, family)
    return revoked

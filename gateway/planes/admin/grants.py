"""The admin methods that make, amend, explain and end grants, also those of `gatewayd run`."""

import json
from contextlib import suppress
from typing import Any

import msgspec

from gateway.core.authority import Authority
from gateway.core.config import Extras
from gateway.core.errors import Denied, Invalid, NotFound, Refused, explain
from gateway.core.grants import Amendment
from gateway.core.methods import Effect, Who
from gateway.planes.admin import wire
from gateway.planes.admin.context import METHODS, AdminServices, Context
from gateway.planes.admin.daemon import describe_grant, hosts_of
from gateway.services.grants.service import GrantRequest
from gateway.system.reasons import Reason


def extras_of(params: wire.WithExtras) -> Extras:
    return Extras(
        mounts=tuple(params.mounts),
        writable_mounts=tuple(params.writable_mounts),
        allow_secrets=tuple(params.allow_secrets),
        hosts=tuple(params.hosts),
    )


def _request(options: wire.GrantOptions) -> GrantRequest:
    return GrantRequest(
        profile=options.profile,
        read=options.read,
        write=options.write,
        ttl=options.ttl_seconds,
        replace=options.replace,
        extras=extras_of(options),
        publishes=bool(options.publish),
    )


def _access(host: AdminServices, authority: Authority) -> wire.Access:
    grant, workspace = authority.grant, authority.grant.workspace.path
    token = host.registry.credentials.token_of(grant)
    socket = host.settings.paths.nebula_socket
    return wire.Access(
        name=grant.name,
        generation=grant.generation,
        workspace=workspace,
        root=authority.root.path,
        nebula=wire.NebulaAccess(str(socket), token, host.tcp_port),
        ee=wire.EeAccess(str(grant.ee_socket), workspace),
        control_socket=str(grant.control_socket),
    )


@METHODS.add("grant", Who.OWNER, Effect.CHANGES)
async def grant(context: Context, params: wire.GrantParams) -> wire.Granted:
    host = context.host
    context.call.target = params.name
    made = await host.grants.make(context.authority, params.name, _request(params))
    try:
        descriptor = await host.describe_pi(made, params.pi_host)
    except Exception:
        await host.registry.end(made.grant, "revoked")
        raise
    return wire.Granted(**msgspec.structs.asdict(_access(host, made)), pi=descriptor)


@METHODS.add("grant.vet", Who.OWNER, Effect.READS)
async def validate(context: Context, params: wire.GrantParams) -> None:
    """Refuse what `grant` would refuse, without making or ending anything."""
    context.call.target = params.name
    context.host.grants.validate(context.authority, params.name, _request(params))


@METHODS.add("amend", Who.OWNER, Effect.CHANGES)
async def amend(context: Context, params: wire.AmendParams) -> wire.Amended:
    host = context.host
    context.call.target = params.name
    changes = Amendment(params.read, params.write)
    amended = await host.registry.amend(context.authority, params.name, changes)
    return wire.Amended(describe_grant(host, amended), host.grants.has_sandboxes_or_panes(amended))


@METHODS.add("access", Who.ANY_GRANT, Effect.READS)
async def access(context: Context, params: wire.InWorkspace) -> wire.Access:
    """The caller's own credentials."""
    return _access(context.host, context.authority)


@METHODS.add("descriptor", Who.ANY_GRANT, Effect.CHANGES)
async def descriptor(context: Context, params: wire.DescriptorParams) -> Any:
    """A Pi descriptor with a new handle, for the caller's own grant. Null if it has no files."""
    return await context.host.describe_pi(context.authority, params.pi_host)


@METHODS.add("why", Who.ANY_GRANT, Effect.READS)
async def why(context: Context, params: wire.WhyParams) -> wire.Explanation:
    context.call.target = f"{params.name} {params.operation} {params.path}"
    grants = context.host.grants
    asked = (params.name, params.operation, params.path)
    try:
        found = wire.Explanation(True, None, grants.explain(context.authority, *asked))
    except (Invalid, NotFound) as error:
        return wire.Explanation(False, error.reason, str(error))
    except Denied as error:
        found = wire.Explanation(False, error.reason, str(error), error.rule)
    with suppress(Denied):  # Its workspace has been replaced.
        shell = await grants.explain_shell(context.authority, *asked)
        if shell and shell.allowed != found.allowed:
            found.shell = wire.InShell(*shell)
    return found


@METHODS.add("revoke", Who.ANY_GRANT, Effect.ENDS)
async def revoke(context: Context, params: wire.RevokeParams) -> wire.Revoked:
    context.call.target = params.name
    family, ended = await context.host.grants.revoke(context.authority, params.name)
    revoked = wire.Revoked(family[0].name, family[0].generation, dict(ended))
    if params.forget:  # That is a change, which must not stand in the way of the revoke itself.
        try:
            context.call.require_log()
            context.authority.grant.require_in_place()
            revoked.forgotten = await context.host.memories.withdraw(context.authority, family)
        except Exception as error:
            problem = explain(error)
            problem.args = (f"{params.name!r} has ended, but its memories are kept: {problem}",)
            raise problem from error
    return revoked


@METHODS.add("run.begin", Who.OWNER, Effect.CHANGES)
async def begin_run(context: Context, params: wire.RunParams) -> wire.RunPlan:
    """Make the grant of a `gatewayd run`, which then starts the program in its own terminal."""
    if context.peer.pid is None:
        raise Refused(Reason.UNKNOWN_PEER, "run it in the same PID namespace as the daemon")
    name = context.call.target = params.name or context.host.grants.name_for_run(context.authority)
    run = await context.host.grants.begin_run(
        context.authority,
        name,
        _request(params),
        context.peer.pid,
        [params.program, *params.arguments],
        params.environment,
        context.progress,
        dry_run=params.dry_run,
    )
    made = run.grant
    return wire.RunPlan(
        name=made.name,
        key=made.record.key,
        root=made.root.path,
        surroundings=json.dumps(msgspec.to_builtins(run.launch_plan)),
        records=str(run.records),
        programs=run.programs,
        arguments=run.arguments,
        warnings=run.warnings,
        hosts=hosts_of(context.host, made),
    )


@METHODS.add("run.end", Who.USER, Effect.ENDS)
async def end_run(context: Context, params: wire.RunEndParams) -> bool:
    """End the grant of a `gatewayd run`. Returns False if it had ended already."""
    ended = context.host.registry.by_key(params.key)
    if ended:
        context.call.record, context.call.target = ended.owner.record, ended.name
        await context.host.sandbox_watch.before_end(ended)
        await context.host.registry.end(ended, "finished")
    return ended is not None


@METHODS.add("notices", Who.USER, Effect.READS)
async def notices(context: Context, params: wire.NoticesParams) -> list[str]:
    """What the user should know of sandboxes, for a command to print as it ends."""
    watch = context.host.sandbox_watch
    return await watch.notices_since(params.since, params.root, params.wait_seconds)

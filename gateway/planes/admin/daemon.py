"""The admin methods for the daemon as a whole, and for its workspaces."""

import os

from gateway import __version__
from gateway.core.grants import Grant
from gateway.core.hosts import appended
from gateway.core.methods import Effect, Who
from gateway.planes.admin import wire
from gateway.planes.admin.context import METHODS, AdminServices, Context
from gateway.system.timestamps import timestamp_of


def hosts_of(host: AdminServices, grant: Grant) -> list[str] | None:
    """The grant's own host rules, or None if its network is not filtered."""
    if not grant.rules.is_filtered:
        return None
    return list(appended((), map(str, host.networks.policy.own_rules(grant))))


def questions_of(host: AdminServices, grants: list[Grant]) -> list[wire.Question]:
    return [
        wire.Question(
            grant=grant.name,
            workspace=grant.workspace.path,
            target=str(q.destination),
            command=q.command,
            asked_at=timestamp_of(q.asked_at),
        )
        for grant in grants
        if (network := host.networks.of(grant))
        for q in network.questions.open.values()
    ]


def describe_grant(host: AdminServices, grant: Grant) -> wire.GrantInfo:
    return wire.GrantInfo(
        name=grant.name,
        generation=grant.generation,
        workspace=grant.workspace.path,
        root=grant.root.path,
        profile=grant.record.profile_name,
        parent=grant.parent.name if grant.parent else None,
        actions=sorted(grant.rules.actions),
        read=list(grant.profile.read),
        write=list(grant.profile.write),
        trusted=grant.rules.trusted,
        created_at=timestamp_of(grant.record.created_at),
        expires_at=timestamp_of(grant.expires_at) if grant.expires_at else None,
        pi_bound=host.is_pi_bound(grant),
        hosts=hosts_of(host, grant),
    )


def _describe_workspace(host: AdminServices, owner: Grant) -> wire.WorkspaceInfo:
    path = owner.root.path
    port_file = str(host.port_file(owner)) if host.port_file else None
    return wire.WorkspaceInfo(
        path=path,
        ee_socket=str(owner.ee_socket),
        nebula_port_file=port_file,
        replaced=not owner.root.is_in_place(),
    )


def status_of(host: AdminServices, caller: Grant | None) -> wire.Status:
    """The daemon's status. A grant is told only of its workspace, itself and its descendants."""
    paths, registry = host.settings.paths, host.registry
    owners = [caller.owner] if caller else list(registry.owners.values())
    grants = caller.family() if caller else [*registry.grants(), *registry.ending_grants()]
    return wire.Status(
        pid=os.getpid(),
        version=__version__,
        sockets=wire.Sockets(
            pi=str(paths.pi_socket), nebula=str(paths.nebula_socket), admin=str(paths.admin_socket)
        ),
        log_file=str(paths.log_file),
        workspaces=[_describe_workspace(host, owner) for owner in owners],
        grants=[describe_grant(host, grant) for grant in grants if not grant.ended],
        ending=[describe_grant(host, grant) for grant in grants if grant.ended],
        questions=questions_of(host, grants),
    )


# `revoke.targets` is the first step of `revoke --all`, so it is answered even if the log is full.
@METHODS.add("revoke.targets", Who.USER_OR_GRANT, Effect.ENDS)
@METHODS.add("status", Who.USER_OR_GRANT, Effect.READS)
async def status(context: Context, params: wire.Params) -> wire.Status:
    return status_of(context.host, context.granted.grant if context.granted else None)


@METHODS.add("launched", Who.USER, Effect.READS)
async def launched(context: Context, params: wire.Params) -> wire.Launched:
    return context.host.launched


@METHODS.add("stop", Who.USER, Effect.ENDS)
async def stop(context: Context, params: wire.Params) -> wire.Stopping:
    context.host.stop()
    return wire.Stopping(os.getpid())


@METHODS.add("reload", Who.USER, Effect.CHANGES)
async def reload(context: Context, params: wire.Params) -> wire.Launched:
    context.host.reload()
    return context.host.launched


@METHODS.add("health", Who.USER, Effect.READS)
async def health(context: Context, params: wire.Params) -> wire.Health:
    return await context.host.examine()


@METHODS.add("workspace.add", Who.USER, Effect.CHANGES)
async def add_workspace(context: Context, params: wire.AddWorkspaceParams) -> wire.WorkspaceInfo:
    context.call.target = params.path
    owner, moved_from = await context.host.workspaces.add(
        params.path, params.moved_from, by_first_use=params.by_first_use
    )
    context.call.record = owner.record
    added = _describe_workspace(context.host, owner)
    added.moved_from = moved_from
    return added


@METHODS.add("workspace.remove", Who.USER, Effect.ENDS)
async def remove_workspace(context: Context, params: wire.RemoveWorkspaceParams) -> wire.Revoked:
    context.call.target = params.path
    owner = context.host.workspaces.named(params.path)
    context.call.record = owner.record
    ended = await context.host.workspaces.remove(owner, with_homes=params.homes)
    return wire.Revoked(owner.name, owner.generation, dict(ended))


# Declared as a read although it selects a pane: a person must be able to look while the log's disk
# is full.
@METHODS.add("attach", Who.OWNER, Effect.READS)
async def attach(context: Context, params: wire.AttachParams) -> list[str]:
    """The command that shows the panes in the caller's terminal."""
    return await context.host.terminals.attach_command(context.authority, params.pane_id)

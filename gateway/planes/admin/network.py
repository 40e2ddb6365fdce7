"""The admin methods for allowed hosts, hidden keys and published ports."""

from gateway.core.errors import Denied, invalid_params
from gateway.core.hosts import Destination, HostRule
from gateway.core.methods import Effect, Who
from gateway.planes.admin import wire
from gateway.planes.admin.context import METHODS, Context
from gateway.planes.admin.daemon import hosts_of, questions_of


def _rule(text: str) -> HostRule:
    if (rule := HostRule.parse(text)).refuses:
        raise invalid_params("give the host without `!`")
    return rule


def _published(ports: dict[int, int]) -> list[wire.Published]:
    return [wire.Published(*pair) for pair in ports.items()]


@METHODS.add("hosts.allow", Who.OWNER, Effect.CHANGES)
async def allow(context: Context, params: wire.AllowParams) -> wire.HostChange:
    context.call.target = f"{params.name} {params.host}"
    rule = _rule(params.host)
    networks = context.host.networks
    amended = await networks.allow(context.authority, params.name, rule, always=params.always)
    return wire.HostChange(params.name, str(rule), amended=amended, remembered=params.always)


@METHODS.add("hosts.deny", Who.OWNER, Effect.CHANGES)
async def deny(context: Context, params: wire.HostParams) -> wire.HostChange:
    context.call.target = f"{params.name} {params.host}"
    rule = _rule(params.host)
    networks, owner = context.host.networks, context.authority
    await networks.deny(owner, params.name, rule)
    is_remembered = str(rule) in networks.policy.remembered(owner.grant.workspace.path)
    return wire.HostChange(params.name, str(rule), amended=True, remembered=is_remembered)


@METHODS.add("hosts.forget", Who.OWNER, Effect.CHANGES)
async def forget(context: Context, params: wire.ForgetHostParams) -> None:
    context.call.target = params.host
    await context.host.networks.forget(context.authority, _rule(params.host))


@METHODS.add("why.connect", Who.ANY_GRANT, Effect.READS)
async def why(context: Context, params: wire.HostParams) -> wire.Explanation:
    context.call.target = f"{params.name} connect {params.host}"
    host, caller = context.host, context.authority
    target = caller.as_descendant(host.registry.governed_by(caller, params.name))
    destination = Destination.parse(params.host)
    try:
        return wire.Explanation(True, None, host.networks.explain(target, destination))
    except Denied as error:
        return wire.Explanation(False, error.reason, str(error), error.rule)


@METHODS.add("publish", Who.OWNER, Effect.CHANGES)
async def publish(context: Context, params: wire.PublishParams) -> list[wire.Published]:
    context.call.target = " ".join([params.name, *map(str, params.ports)])
    networks, owner = context.host.networks, context.authority
    if params.remove:
        return _published(networks.withdraw(owner, params.name, params.ports))
    return _published(await networks.publish(owner, params.name, params.ports))


@METHODS.add("keys.supply", Who.OWNER, Effect.CHANGES)
async def supply(context: Context, params: wire.SupplyParams) -> None:
    context.host.networks.supply_keys(context.authority, params.environment)


@METHODS.add("network", Who.OWNER, Effect.READS)
async def status(context: Context, params: wire.InWorkspace) -> wire.NetworkStatus:
    host, owner = context.host, context.authority.grant
    filtered = [grant for grant in owner.family() if grant.rules.is_filtered and not grant.ended]
    grants, keys = [], []
    for grant in filtered:
        network = host.networks.of(grant)
        published = host.networks.published_by(grant)
        connections = [
            wire.OpenConnection(str(c.destination), c.route.wire.sent, c.route.wire.received)
            for c in (network.connections if network else ())
            if c.route
        ]
        hosts = hosts_of(host, grant) or []
        grants.append(wire.GrantNetworkInfo(grant.name, hosts, _published(published), connections))
        if network:
            lost = network.keys.lost()
            keys += [
                wire.KeyInfo(
                    grant=grant.name,
                    key=name,
                    variable=key.variable,
                    hosts=list(key.hosts),
                    lost=name in lost,
                )
                for name, key in network.keys.records.items()
            ]
    always = list(host.networks.policy.remembered(owner.workspace.path))
    return wire.NetworkStatus(always, questions_of(host, filtered), grants, keys)

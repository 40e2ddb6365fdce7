"""The network service: it puts each launch of a filtered grant behind the proxy."""

import os
import re
import shutil
import socket
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import msgspec
import trio

from gateway.core.audit import AuditLog
from gateway.core.authority import Authority
from gateway.core.config import Extras, Profile
from gateway.core.errors import Ended, NotFound, Refused, invalid_params
from gateway.core.grants import Amendment, Grant, Tally
from gateway.core.host_policy import HostDenied, HostPolicy, allow_command
from gateway.core.hosts import LOCALHOST, Destination, HostRule
from gateway.core.registry import GrantObserver, Registry
from gateway.core.settings import Settings
from gateway.core.state import State
from gateway.core.tasks import open_tasks
from gateway.services.grant_processes import GrantProcesses
from gateway.services.network.grant_network import (
    MAX_CONNECTIONS,
    PROXY_PORT,
    FamilyShare,
    GrantNetwork,
    Plane,
    SharedServices,
)
from gateway.services.network.keys import keys_of
from gateway.services.network.published_ports import PublishedPorts
from gateway.services.network.trust import BUNDLE_VARIABLES, Issuer
from gateway.services.network.upstream import PROXY_VARIABLES, proxies_in, without_passwords
from gateway.services.notices import Notices
from gateway.system.launcher import Launcher
from gateway.system.reasons import Reason
from gateway.system.sandbox import Sandbox
from gateway.system.sockets import LOOPBACK
from gateway.system.system_mounts import replaced

_RESTORED_AT_ONCE = 4


class _NetworkAndPorts(NamedTuple):
    network: GrantNetwork
    published: PublishedPorts


def check_network_options(
    profile_name: str, profile: Profile, extras: Extras, *, publishes: bool
) -> None:
    """Refuse `--host` and `--publish` where they could have no effect."""
    if extras.hosts or publishes:
        flag = "--host" if extras.hosts else "--publish"
        if profile.trusted or not profile.network:
            lacking = "sandbox" if profile.trusted else "network"
            raise invalid_params(
                f"`{flag}` cannot go with {profile_name!r}, which has no {lacking}"
            )
        if not (extras.hosts or profile.has_filter):
            raise invalid_params(
                f"{profile_name!r} has the host's network, so its ports need no publishing; "
                "`--profile guarded` gives it ports of its own"
            )


class Networks(GrantObserver):
    """The networks of all filtered grants.

    A grant gets its network at its first launch, and keeps it until it ends.
    """

    def __init__(self, shared: SharedServices, registry: Registry, state: State) -> None:
        self._state = state
        self._shared, self._registry, self.policy = shared, registry, shared.policy
        self._by_grant: dict[Grant, _NetworkAndPorts] = {}
        self._shares: dict[Grant, FamilyShare] = {}

    def of(self, grant: Grant) -> GrantNetwork | None:
        return self._by_grant[grant].network if grant in self._by_grant else None

    def published_by(self, grant: Grant) -> dict[int, int]:
        return self._by_grant[grant].published.ports if grant in self._by_grant else {}

    def _get_or_create(self, grant: Grant) -> _NetworkAndPorts:
        if grant not in self._by_grant:
            shared = self._shared
            most = min(MAX_CONNECTIONS, shared.descriptors // 8)
            share = self._shares.setdefault(grant.head, FamilyShare(most))
            ancestors = [network for each in grant.lineage if (network := self.of(each))]
            network = GrantNetwork(shared, grant, share, ancestors)
            self._by_grant[grant] = _NetworkAndPorts(
                network, PublishedPorts(network, shared.processes)
            )
        return self._by_grant[grant]

    async def confine(self, grant: Grant, sandbox: Sandbox, environ: Mapping[str, str]) -> Sandbox:
        """Put a sandbox in the grant's namespace, with its keys hidden. `environ` is the user's."""
        with grant.hold("setting up its network"):
            network = self._get_or_create(grant).network
            async with network.launch_lock:
                environ = {**environ, **grant.rules.env}
                sandbox = await self._behind_proxy(network, sandbox, environ)
                notices = await self._load_keys(network, environ, sandbox)
        env = network.keys.hide_in(sandbox.env)
        itself = f"{LOCALHOST},{LOOPBACK},::1,0.0.0.0,{socket.gethostname()}"
        env |= dict.fromkeys(("no_proxy", "NO_PROXY"), itself)

        hosts = f"{LOOPBACK} {LOCALHOST} {socket.gethostname()}\n::1 ip6-localhost\n"
        mounts = replaced("/etc/hosts", hosts)
        mounts += replaced("/etc/resolv.conf", f"nameserver {LOOPBACK}\n")
        if network.keys.records:
            env |= network.trust.variables
            mounts += network.trust.mounts
        notices += network.keys.base_url_notices(env) + self._unlisted_model_notices(grant)
        notices += self._local_model_notices(grant, env)
        return msgspec.structs.replace(
            sandbox, env=env, mounts=sandbox.mounts + mounts, notices=sandbox.notices + notices
        )

    def without_keys(self, grant: Grant, sandbox: Sandbox) -> Sandbox:
        keys = keys_of(self._shared.settings.config, grant, sandbox.env)
        hidden = {key.variable for key in keys.values()}
        env = {name: value for name, value in sandbox.env.items() if name not in hidden}
        return msgspec.structs.replace(sandbox, env=env)

    async def confine_provider(
        self, grant: Grant, sandbox: Sandbox, wants: Callable[[Destination], bool]
    ) -> Sandbox:
        """Put a check provider's sandbox behind the proxy, limited to the hosts that it `wants`."""
        network = self._get_or_create(grant).network
        network.provider_wants = wants
        return await self._behind_proxy(network, sandbox, os.environ)

    async def _behind_proxy(
        self, network: GrantNetwork, sandbox: Sandbox, environ: Mapping[str, str]
    ) -> Sandbox:
        if not network.record.stored.namespace:
            network.upstream.proxies = proxies_in(environ)
            network.record.stored.proxies = without_passwords(network.upstream.proxies)
        network.record.stored.bundles = {n: environ[n] for n in BUNDLE_VARIABLES if n in environ}
        network.trust.find_user_bundles(environ)
        namespace = await network.enter()
        network.record.save()
        env = {k: v for k, v in sandbox.env.items() if k.lower() not in PROXY_VARIABLES}
        names = "http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"
        env |= dict.fromkeys(names, f"http://{LOOPBACK}:{PROXY_PORT}")
        return msgspec.structs.replace(sandbox, env=env, shared_network=namespace.paths)

    async def _load_keys(
        self, network: GrantNetwork, environ: Mapping[str, str], sandbox: Sandbox
    ) -> list[str]:
        keys = network.keys
        await keys.load(environ, sandbox.env)
        if not keys.records:
            return []
        await network.trust.write_bundle(keys.hosts)
        return [
            *map(keys.describe_loss, keys.lost()),
            *(
                f"the certificates in {file} are not trusted, since agents can write there"
                for file in network.trust.left_out
            ),
        ]

    def _local_model_notices(self, grant: Grant, env: Mapping[str, str]) -> list[str]:
        """A connection to the sandbox's own `localhost` never comes to us, so nobody is asked."""
        notices, rules = [], self.policy.own_rules(grant)
        for name, url in env.items():
            found = re.match(r"https?://(?:localhost|127\.0\.0\.1):(\d{1,5})\b", url)
            if found and name.endswith("_BASE_URL"):
                port = Destination(LOCALHOST, int(found[1]))
                if not any(rule.matches(port) for rule in rules):
                    command = allow_command(grant.name, port)
                    notices.append(f"{name} names a port that it cannot reach; run: {command}")
        return notices

    def _unlisted_model_notices(self, grant: Grant) -> list[str]:
        config, network = self._shared.settings.config, self._by_grant[grant].network
        kind, allowed = config.kinds.get(grant.kind or ""), self.policy.own_rules(grant)
        names = [name for name in (kind.keys if kind else ()) if name in network.keys.records]
        hosts = [host for name in names for host in network.keys.records[name].hosts]
        if not hosts or any(HostRule.parse(host) in allowed for host in hosts):
            return []
        command = allow_command(grant.name, Destination.parse(hosts[0]))
        return [f"{hosts[0]} is not among its hosts. Use `--profile guarded`, or run: {command}"]

    def _filtered(self, caller: Authority, name: str) -> Authority:
        target = caller.as_descendant(self._registry.governed_by(caller, name))
        if not target.rules.is_filtered:
            has = "the host's network" if target.rules.network else "no network"
            raise Refused(
                Reason.NOT_FILTERED,
                f"{name!r} has {has}, and that cannot change while it runs; start it with "
                "`--profile guarded` or `--host`",
            )
        return target

    async def allow(self, owner: Authority, name: str, rule: HostRule, *, always: bool) -> bool:
        """Allow a host for a grant.

        Returns False if the rule was only remembered, because the grant has ended.
        """
        target = self._registry.by_name(owner.grant, name)
        is_live = bool(target and not target.ended)
        if is_live or not await self._state.has_had_grant(owner.grant.workspace.path, name):
            self._require_within_ancestors(self._filtered(owner, name), owner, rule, always)
        elif not always:
            message = f"{name!r} has ended. With `--always`, {rule} is allowed from now on"
            raise NotFound(Reason.UNKNOWN_GRANT, message)
        with trio.CancelScope(shield=True):  # What is stored must also take effect.
            try:
                if always:
                    await self.policy.remember(owner, rule)
                if is_live:
                    await self._registry.amend(owner, name, Amendment(hosts=(str(rule),)))
            finally:
                await self._follow_rules(owner.grant)
        return is_live

    def _require_within_ancestors(
        self, target: Authority, owner: Authority, rule: HostRule, always: bool
    ) -> None:
        parent = target.grant.parent
        if parent and parent.rules.hosts:
            sample = f"any.{rule.host}" if rule.is_wildcard else rule.host
            try:
                self.policy.decide(owner.as_descendant(parent), Destination(sample, rule.ports[-1]))
            except HostDenied as denial:
                if not always or denial.reason == Reason.HOST_DENIED:
                    raise Refused(
                        Reason.BEYOND_ANCESTOR,
                        f"{target.grant.name!r} reaches no more than {denial.holder!r}, which "
                        f"started it. Allow {rule} for that one, and its agents have it too",
                    ) from None

    async def deny(self, owner: Authority, name: str, rule: HostRule) -> None:
        """Forbid a host for a grant.

        When it returns, no connection that the rule matches carries another byte.
        """
        self._filtered(owner, name)
        with trio.CancelScope(shield=True):
            refusal = str(rule._replace(refuses=True))
            await self._registry.amend(owner, name, Amendment(hosts=(refusal,)))
            await self._follow_rules(owner.grant)

    async def forget(self, owner: Authority, rule: HostRule) -> None:
        with trio.CancelScope(shield=True):
            await self.policy.forget(owner, rule)
            await self._follow_rules(owner.grant)

    async def _follow_rules(self, owner: Grant) -> None:
        async def follow(network: GrantNetwork) -> None:
            with suppress(Ended), network.grant.hold("a change of its hosts"):
                await network.follow_rules()

        async with trio.open_nursery() as nursery:
            for network in filter(None, map(self.of, owner.family())):
                nursery.start_soon(follow, network)

    def explain(self, target: Authority, destination: Destination) -> str:
        """The rule that lets the grant connect. Raises what its connection would get, if none does.

        Nothing is looked up, so the answer holds for the name and not for where it leads.
        """
        if target.rules.network and not target.rules.hosts:
            return f"{target.grant.name!r} has the host's network"
        permit = self.policy.decide(target, destination)
        where = ", if its address is public" if permit.rule.is_wildcard else ""
        return f"{permit.holder!r} has the rule {permit.rule}{where}"

    async def publish(self, owner: Authority, name: str, ports: Sequence[int]) -> dict[int, int]:
        """Publish ports, and return the host's port for each.

        By default it publishes all that are listening, and the result then has those published
        earlier too.
        """
        grant = self._filtered(owner, name).grant
        with grant.hold("publishing"):
            published = self._get_or_create(grant).published
            ports = ports or sorted({*published.ports, *await published.listening()})
            return {port: published.publish(port) for port in ports}

    def withdraw(self, owner: Authority, name: str, ports: Sequence[int]) -> dict[int, int]:
        """Withdraw published ports, by default all, and return the host's port for each."""
        published = self._get_or_create(self._filtered(owner, name).grant).published
        return {port: published.withdraw(port) for port in ports or list(published.ports)}

    def supply_keys(self, owner: Authority, environ: Mapping[str, str]) -> None:
        owner.require_owner("supplying keys")
        for network in filter(None, map(self.of, owner.grant.family())):
            network.keys.supply(environ)

    async def restore(self) -> None:
        """Rejoin the namespaces in which programs are still running, and publish ports again."""
        folder = self._shared.settings.paths.network_records
        slots = trio.Semaphore(_RESTORED_AT_ONCE)
        keys = {each.name for each in folder.glob("*")}

        async def restore(entry: _NetworkAndPorts) -> None:
            async with slots:
                try:
                    with suppress(Ended), entry.network.grant.hold("setting up its network"):
                        await self._restore(entry)
                except Exception as error:  # One grant must not keep the daemon from starting.
                    doing = f"taking up the network of {entry.network.grant.name!r}"
                    self._shared.log.report_fault(doing, error)

        async with trio.open_nursery() as nursery:
            for grant in self._registry.grants():
                if grant.record.key in keys:
                    keys.remove(grant.record.key)
                    nursery.start_soon(restore, self._get_or_create(grant))
        for key in keys:
            shutil.rmtree(folder / key, ignore_errors=True)

    async def _restore(self, entry: _NetworkAndPorts) -> None:
        network, ours = entry.network, proxies_in(os.environ)
        theirs = network.record.stored.proxies
        network.upstream.proxies = ours if without_passwords(ours) == theirs else theirs
        network.trust.find_user_bundles(network.record.stored.bundles)
        network.keys.recover({**os.environ, **network.grant.rules.env})
        for name in network.keys.lost():
            network.report(
                "key.lost", network.keys.describe_loss(name), "An agent has lost its key"
            )
        try:
            entry.published.restore()
        finally:
            await network.restore()

    def cut_off(self, grant: Grant) -> Tally:
        """Count the grant's connections. The end of the grant is what cancels them."""
        network = self.of(grant)
        if network and network.connections:
            return Tally(connections=len(network.connections))
        return Tally()

    async def release(self, grant: Grant) -> None:
        """Close the network of a grant that has ended.

        It must not be closed sooner: a launch names the namespace by a descriptor, whose number can
        be reused.
        """
        self._shares.pop(grant, None)
        if entry := self._by_grant.pop(grant, None):
            entry.published.close()
            entry.network.close()
            shutil.rmtree(entry.network.record.folder, ignore_errors=True)

    def stop(self) -> None:
        """Cut every connection. None could outlast the daemon, so there is no use in waiting."""
        for entry in self._by_grant.values():
            entry.network.stop()


@asynccontextmanager
async def open_networks(
    settings: Settings,
    log: AuditLog,
    registry: Registry,
    state: State,
    policy: HostPolicy,
    launcher: Launcher,
    notices: Notices,
    processes: GrantProcesses,
    plane: Plane,
    descriptors: int,
) -> AsyncIterator[Networks]:
    await policy.restore()
    async with open_tasks(log) as tasks:
        issuer = Issuer(settings.paths.authority_key)
        shared = SharedServices(
            settings=settings,
            log=log,
            policy=policy,
            launcher=launcher,
            notices=notices,
            processes=processes,
            issuer=issuer,
            plane=plane,
            tasks=tasks,
            descriptors=descriptors,
        )
        networks = Networks(shared, registry, state)
        with registry.observed_by(networks):
            await networks.restore()
            yield networks

"""The policy on which hosts a grant may connect to.

It goes by the grant's rules, its ancestors' rules, and the list that is remembered for its
workspace.
"""

import shlex
from ipaddress import ip_address
from typing import NamedTuple

import msgspec
import trio

from gateway.core.authority import Authority
from gateway.core.errors import Denied, NotFound, Rule
from gateway.core.grants import Grant
from gateway.core.hosts import (
    LOCALHOST,
    Destination,
    HostRule,
    appended,
    kind_of,
    parsed,
)
from gateway.core.rules import HostScope
from gateway.core.settings import Settings
from gateway.core.state import State
from gateway.system.reasons import Reason

_RECORD_KIND = "hosts"


class HostDenied(Denied):
    """A connection that the rules do not allow. `command` would allow it."""

    def __init__(
        self, reason: Reason, why: str, destination: Destination, holder: str, rule: HostRule | None
    ) -> None:
        self.holder = holder
        self.command = allow_command(holder, destination)
        super().__init__(
            reason,
            f"{holder!r} may not connect to {destination}: {why}. To allow it, the user runs: "
            f"{self.command}",
            Rule("hosts", holder, "connect", str(destination), str(rule) if rule else None),
        )


class Unlisted(HostDenied):
    """The denial of a host that no rule mentions, about which the user may be asked."""


class Permit(NamedTuple):
    """The rule that allows a connection.

    If any ancestor allows it only by a wildcard, it is that rule, since a wildcard reaches fewer
    addresses.
    """

    destination: Destination
    holder: str
    rule: HostRule

    def against(self, found: str) -> Denied | None:
        """The denial, if any, of connecting to `found`, an address that the host resolved to."""
        destination = self.destination
        if destination.host in (LOCALHOST, found):  # The rule names it.
            return None
        kind = kind_of(address := ip_address(found))
        if kind == "local":
            named = Destination(
                LOCALHOST if address.is_loopback else str(address), destination.port
            )
            why = (
                f"{destination.host} leads there, and only a rule that names the address allows it"
            )
            return HostDenied(Reason.LOCAL_ADDRESS, why, named, self.holder, self.rule)
        if kind == "private" and self.rule.is_wildcard:
            why = f"its address is private, and {self.rule} reaches only public ones"
            return HostDenied(Reason.PRIVATE_ADDRESS, why, destination, self.holder, self.rule)
        return None


def allow_command(name: str, destination: Destination) -> str:
    dashes = ["--"] if name.startswith("-") else []
    return shlex.join(["gatewayd", "allow", *dashes, name, str(destination.rule)])


class _Remembered(msgspec.Struct):
    """The hosts that are remembered for one workspace, as they are stored."""

    workspace: str
    hosts: tuple[str, ...]


class HostPolicy:
    """The judge of connections, and the store of the rules that `allow --always` adds."""

    def __init__(self, settings: Settings, state: State) -> None:
        self._settings, self._state = settings, state
        self._remembered: dict[str, tuple[str, ...]] = {}
        self._store_lock = trio.Lock()

    def decide(self, authority: Authority, destination: Destination) -> Permit:
        """Decide a connection by the host's name alone, before it is resolved.

        Raises the denial of the outermost grant that does not allow it.
        """
        grant = authority.grant
        permits = []
        unlisted = None
        if not grant.rules.network:
            holder = grant.holder_of(lambda profile: not profile.network)
            raise Denied(
                Reason.NO_NETWORK,
                f"{holder.name!r} has no network (rule profiles.{holder.record.profile_name}"
                ".network); to allow it, grant again with another profile",
                Rule("network", holder.name, "connect", str(destination)),
            )
        for scope in reversed(grant.rules.hosts):
            rule = _deciding_rule(self._rules_in(grant, scope), destination)
            if rule and rule.refuses:
                why = f"it is denied (rule {rule})"
                raise HostDenied(Reason.HOST_DENIED, why, destination, scope.holder, rule)
            if rule:
                permits.append(Permit(destination, scope.holder, rule))
            elif not unlisted:
                why = "it is not among its hosts"
                unlisted = Unlisted(Reason.OUT_OF_SCOPE, why, destination, scope.holder, None)
        if unlisted:
            raise unlisted
        return max(permits, key=lambda permit: permit.rule.is_wildcard)

    def own_rules(self, grant: Grant) -> list[HostRule]:
        """A filtered grant's own host rules, in order. An ancestor's may allow less."""
        return self._rules_in(grant, grant.rules.hosts[0])

    def _rules_in(self, grant: Grant, scope: HostScope) -> list[HostRule]:
        config, keys = self._settings.config, grant.rules.keys
        implied = list(self.remembered(grant.workspace.path))
        if scope.model_hosts and (kind := config.kinds.get(grant.kind or "")):
            implied += kind.hosts
            keys += kind.keys
        implied += [host for key in keys if key in config.keys for host in config.keys[key].hosts]
        return [*map(HostRule.parse, implied), *scope.rules]

    def remembered(self, workspace: str) -> tuple[str, ...]:
        return self._remembered.get(workspace, ())

    async def restore(self) -> None:
        for raw in await self._state.records(_RECORD_KIND):
            stored = msgspec.json.decode(raw, type=_Remembered)
            self._remembered[stored.workspace] = stored.hosts

    async def remember(self, owner: Authority, rule: HostRule) -> None:
        owner.require_owner("allowing a host")
        async with self._store_lock:
            workspace = owner.grant.workspace.path
            await self._store(workspace, appended(self.remembered(workspace), [str(rule)]))

    async def forget(self, owner: Authority, rule: HostRule) -> None:
        owner.require_owner("forgetting a host")
        async with self._store_lock:
            workspace = owner.grant.workspace.path
            if str(rule) not in (hosts := self.remembered(workspace)):
                message = f"{rule} is not remembered here; `gatewayd hosts` lists those that are"
                raise NotFound(Reason.UNKNOWN_HOST, message)
            await self._store(workspace, tuple(host for host in hosts if host != str(rule)))

    async def carry_over(self, old: str, new: str, *, keep_old: bool) -> None:
        """Give the remembered hosts of a workspace that has moved to its new path."""
        async with self._store_lock:
            if hosts := self.remembered(old):
                await self._store(new, appended(hosts, self.remembered(new)))
                if not keep_old:
                    await self._store(old, ())

    async def _store(self, workspace: str, hosts: tuple[str, ...]) -> None:
        parsed(hosts)
        with trio.CancelScope(shield=True):  # What is stored must also take effect.
            stored = msgspec.json.encode(_Remembered(workspace, hosts))
            await self._state.put_record(_RECORD_KIND, workspace, stored)
            self._remembered[workspace] = hosts


def _deciding_rule(rules: list[HostRule], destination: Destination) -> HostRule | None:
    """The last rule that matches, except that a later wildcard never displaces an exact name."""
    found = None
    for rule in rules:
        is_exact = found and not found.refuses and not found.is_wildcard
        if rule.matches(destination) and (rule.refuses or not is_exact):
            found = rule
    return found

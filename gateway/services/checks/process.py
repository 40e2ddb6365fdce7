"""One process of a provider: its grant, its sandbox and its handshake."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import msgspec
import trio
from msgspec import UNSET

from gateway import __version__
from gateway.core.audit import AuditLog
from gateway.core.config import Action, Profile, ProviderSettings
from gateway.core.dispatcher import Dispatcher
from gateway.core.errors import Invalid, explain
from gateway.core.grants import Grant
from gateway.core.hosts import Destination
from gateway.core.registry import NewGrant, Registry
from gateway.core.settings import Settings
from gateway.core.tasks import Tasks
from gateway.services.checks import asp, confinement
from gateway.services.checks.callbacks import Callbacks, provider_globs
from gateway.services.checks.containment import Failure, malformed, read_reply, screen
from gateway.services.checks.link import Link
from gateway.services.checks.material import View
from gateway.services.network.service import Networks
from gateway.system.launcher import Launcher
from gateway.system.peers import Peer
from gateway.system.sandbox import Mount

PROFILE_NAME = "asp-provider"
_USUAL_PORTS = {"http": 80, "https": 443}
_DRAFT_VERSION = re.compile(rb'"(asp|check|edit)/0\.1"')


@dataclass
class Services:
    """What a provider's process needs of the daemon. Its pipe is a plane, hence the dispatcher."""

    settings: Settings
    log: AuditLog
    dispatcher: Dispatcher
    registry: Registry
    launcher: Launcher
    networks: Networks
    tasks: Tasks


@dataclass
class Running:
    grant: Grant
    pid: int
    link: Link
    callbacks: Callbacks
    scope: trio.CancelScope
    tasks: trio.Nursery
    hello: asp.Hello | None = None
    granted: asp.Permissions = field(default_factory=asp.Permissions)
    shown: tuple[asp.Baseline, View] | None = None  # What it may have cached.
    usage_watch: trio.CancelScope = field(default_factory=trio.CancelScope)

    @property
    def is_usable(self) -> bool:
        return bool(self.hello) and not (self.link.failure or self.grant.ended)


async def launch(
    name: str, settings: ProviderSettings, project: list[Mount], owner: Grant, services: Services
) -> Running:
    """It runs until its scope is cancelled or its grant ends, and needs `initialize` first."""
    try:
        await services.launcher.require_sandbox()
        running = await services.tasks.start(
            f"running asp:{name}", _run, name, settings, project, owner, services
        )
    except Failure:
        raise
    except Exception as error:
        raise Failure("unavailable", "health", str(explain(error))) from None
    assert isinstance(running, Running)
    return running


async def initialize(running: Running, settings: ProviderSettings, baseline: asp.Baseline) -> None:
    params = {
        "protocolVersion": asp.VERSION,
        "host": {"name": "gatewayd", "version": __version__},
        "hostCapabilities": {"readBlob": True, "putBlob": settings.edit},
        "workspace": {"root": "/candidate", "baseline": baseline},
        "assuranceMode": "isolated",
    }
    hello = _read_hello(await running.link.request("initialize", params))
    try:
        running.callbacks.asked = provider_globs(hello.requested_permissions.read)
    except Invalid as error:
        raise malformed(str(error)) from None
    running.callbacks.may_push = hello.capabilities.watch.get("push", False)
    running.granted = _permissions(hello, settings)
    await running.link.notify(
        "initialized", {"grantedPermissions": running.granted, "baseline": baseline}
    )
    running.hello = hello


async def _run(
    name: str,
    settings: ProviderSettings,
    project: list[Mount],
    owner: Grant,
    services: Services,
    started: Callable[[Running], None],
) -> None:
    """The life of one process, under a generation of its own."""
    registry = services.registry
    profile = Profile(actions=(Action.FILES_READ,), read=settings.read, write=(), network=False)
    if settings.network:
        profile = msgspec.structs.replace(profile, network=True, hosts=settings.network, ask=False)
    new = NewGrant(f"asp:{name}", PROFILE_NAME, profile, owner.root.path)
    grant = (await registry.grant(services.dispatcher.authorize(owner), new)).grant
    has_started = False

    def announce(running: Running) -> None:
        nonlocal has_started
        has_started = True
        started(running)

    try:
        with grant.hold("the provider's process"), trio.CancelScope() as scope:
            await _serve(name, settings, project, grant, services, scope, announce)
    except Exception:
        if not (has_started and grant.ended):  # That is how a provider is stopped.
            raise
    finally:
        if not services.dispatcher.stopping.is_set():  # Else the next daemon ends it.
            registry.begin_ending(grant, "finished")


async def _serve(
    name: str,
    settings: ProviderSettings,
    project: list[Mount],
    grant: Grant,
    services: Services,
    scope: trio.CancelScope,
    announce: Callable[[Running], None],
) -> None:
    dispatcher, registry = services.dispatcher, services.registry
    closed = [*registry.owners, *services.settings.policy.own_places]
    sandbox, argv = confinement.launch_of(name, settings, services.settings, closed, project)

    def has_asked_for(destination: Destination) -> bool:
        return asp.Destination(*destination) in (running.granted.network_allowlist or ())

    if settings.network:
        sandbox = await services.networks.confine_provider(grant, sandbox, has_asked_for)
    async with (
        services.launcher.spawn(sandbox, argv, "/tmp") as child,
        trio.open_nursery() as tasks,
    ):
        callbacks = Callbacks(dispatcher, name, grant, Peer(os.geteuid(), child.pid))
        link = Link(child, callbacks.answer)
        running = Running(grant, child.pid, link, callbacks, scope, tasks)
        announce(running)
        try:
            await link.pump()
        finally:
            link.fail(Failure("unavailable", "health", "it was stopped"))
        tasks.cancel_scope.cancel()


def _read_hello(reply: object) -> asp.Hello:
    screen(reply)
    if _DRAFT_VERSION.search(msgspec.json.encode(reply)):
        raise Failure("skewed", "contract", f"it speaks the 0.1 draft, not {asp.VERSION}")
    hello = read_reply(reply, asp.Hello)
    if not all(getattr(hello.capabilities, family) for family in hello.capability_families):
        raise malformed("it names a family that it declares no capability for")
    return hello


def _permissions(hello: asp.Hello, settings: ProviderSettings) -> asp.Permissions:
    """What it asked for, cut down by policy."""
    asked = hello.requested_permissions
    named = None if asked.network_allowlist is UNSET else asked.network_allowlist
    allowlist = _destinations(settings.network, named) if asked.network else []
    # Each path must pass both lists. This is the nearest that one list can say.
    read = list(settings.read) if asked.read and settings.read != ("**",) else asked.read
    return asp.Permissions(
        read=read,
        write=asked.write and settings.edit and bool(hello.capabilities.edit),
        network=bool(allowlist),
        network_allowlist=allowlist or UNSET,
        resource_limits=confinement.claimed_limits(settings),
    )


def _destinations(
    allowed: Sequence[str], asked: Sequence[asp.Destination] | None
) -> list[asp.Destination]:
    """The config's `HOST:PORT` entries, cut down to those that the provider named, if it did."""

    def is_wanted(entry: Destination, wish: asp.Destination) -> bool:
        port = wish.port or _USUAL_PORTS.get(str(wish.proto), entry.port)
        return (wish.host.lower(), port) == entry

    return [
        asp.Destination(*entry)
        for entry in map(Destination.parse, allowed)
        if asked is None or any(is_wanted(entry, wish) for wish in asked)
    ]

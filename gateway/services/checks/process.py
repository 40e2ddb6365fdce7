"""One process of a provider: its grant, its sandbox, its JSON-RPC connection and its handshake."""

import os
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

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
from gateway.core.lines import FrameTooLarge, Lines
from gateway.core.registry import NewGrant, Registry
from gateway.core.settings import Settings
from gateway.core.tasks import Tasks
from gateway.services.checks import asp
from gateway.services.checks.callbacks import Callbacks, provider_globs
from gateway.services.checks.check_input import View
from gateway.services.checks.sandbox import claimed_limits, launch_of
from gateway.services.checks.sanitize import Failure, malformed, read_reply, require_safe_reply
from gateway.services.network.service import Networks
from gateway.system.launcher import Launcher
from gateway.system.peers import Peer
from gateway.system.processes import Child
from gateway.system.sandbox import Mount

PROFILE_NAME = "asp-provider"
_USUAL_PORTS = {"http": 80, "https": 443}
_DRAFT_VERSION = re.compile(rb'"(asp|check|edit)/0\.1"')
MAX_FRAME_BYTES = 8 << 20
MAX_FRAMES_PER_REQUEST = 25_000
MAX_NOTIFICATIONS = 1000  # From the start of one request to the start of the next.
MAX_STDERR_BYTES = 1 << 20
_HEALTH_CODES = {
    -32010: "unavailable",
    -32011: "stale-baseline",
    -32015: "unavailable",
    -32016: "cancelled",
}
_frames = msgspec.json.Decoder(asp.Frame)


class RpcConnection:
    """The JSON-RPC connection with one running provider, over its standard input and output."""

    def __init__(self, child: Child, on_call: Callable[[asp.Frame], Awaitable[asp.Json]]) -> None:
        self._child, self._on_call = child, on_call
        self._ids = count(1)
        self._sending = trio.StrictFIFOLock()
        self.pending: int | None = None
        self._replies: dict[int, asp.Frame] = {}
        self._answered = trio.Event()
        self._frames = self._notifications = self._stderr_bytes = 0
        self._stderr_tail = b""
        self.failure: Failure | None = None

    def fail(self, failure: Failure) -> None:
        self.failure = self.failure or failure
        self._answered.set()

    async def pump(self) -> None:
        """Read until the provider exits or breaks the protocol. Then `failure` says which."""
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._drain_stderr)
                await self._read_frames()
                nursery.cancel_scope.relative_deadline = 0.2  # Time for the rest of its stderr.
        except* Failure as failures:
            assert isinstance(failures.exceptions[0], Failure)
            self.fail(failures.exceptions[0])
        said = self._stderr_tail.decode(errors="replace").strip()
        self.fail(Failure("crashed", "health", f"it exited: {said}" if said else "it exited"))

    async def _drain_stderr(self) -> None:
        while data := await self._child.stderr.receive_some(65536):
            self._stderr_tail = (self._stderr_tail + data)[-500:]
            self._stderr_bytes += len(data)
            if self._stderr_bytes > MAX_STDERR_BYTES:
                raise malformed("it floods its standard error")

    async def _read_frames(self) -> None:
        lines = Lines(MAX_FRAME_BYTES)
        while data := await self._child.stdout.receive_some(65536):
            lines.feed(data)
            self._count(data.count(b"\n") + len(data) // 65536)  # Blank and long lines too.
            try:
                while (line := lines.next_frame()) is not None:
                    await self._take(_frames.decode(line))
            except (FrameTooLarge, ValueError, RecursionError) as error:
                raise malformed(f"it sent a line that is no frame: {error}") from None

    def _count(self, frames: int = 0, notifications: int = 0) -> None:
        self._frames += frames
        self._notifications += notifications
        if self._frames > MAX_FRAMES_PER_REQUEST or self._notifications > MAX_NOTIFICATIONS:
            raise malformed("it floods the host")

    async def _take(self, frame: asp.Frame) -> None:
        self._count(notifications=frame.id is UNSET)
        if frame.method is not UNSET:
            await trio.lowlevel.checkpoint()
            answer = await self._on_call(frame)
            if frame.id is not UNSET:
                await self._send({"id": frame.id, **answer})
        elif (frame.result is UNSET) == (frame.error is UNSET):
            raise malformed("a reply needs either `result` or `error`")
        elif self.pending is not None and frame.id == self.pending:
            self._replies[self.pending], self.pending = frame, None
            self._answered.set()
        else:
            raise malformed("it answered a request that was not made")

    async def _send(self, frame: asp.Json) -> None:
        async with self._sending:
            # If it has exited, the reader will find that.
            with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
                await self._child.stdin.send_all(
                    msgspec.json.encode({"jsonrpc": "2.0", **frame}) + b"\n"
                )

    async def notify(self, method: str, params: object) -> None:
        await self._send({"method": method, "params": params})

    async def request(self, method: str, params: object) -> object:
        self._frames = self._notifications = self._stderr_bytes = 0
        self.pending = request_id = next(self._ids)
        if request_id > 1:  # What it said earlier was about another caller's files.
            self._stderr_tail = b""
        if not self.failure:
            self._answered = trio.Event()
            await self._send({"id": request_id, "method": method, "params": params})
            await self._answered.wait()
        reply = self._replies.pop(request_id, None)
        if reply is None:
            assert self.failure
            raise self.failure
        if reply.error:
            raise _failure_of(reply.error)
        return reply.result

    async def cancel(self) -> None:
        """Ask the provider to give up the pending request, and wait until it has."""
        if (request_id := self.pending) is not None and not self.failure:
            await self.notify("$/cancelRequest", {"id": request_id})
            await self._answered.wait()
        self._replies.clear()


def _failure_of(error: asp.RpcError) -> Failure:
    """The failure that an error reply stands for.

    The class `health` fails open, so a provider's claim of it counts only with a code that fits.
    """
    claimed = error.data.get("failClass")
    if error.code == -32014:
        return Failure("skewed", "contract", f"it does not speak {asp.VERSION}: {error.message}")
    if claimed == "health" and error.code in _HEALTH_CODES:
        return Failure(_HEALTH_CODES[error.code], "health", error.message)
    return Failure(
        "error", claimed if claimed in ("policy", "input") else "contract", error.message
    )


@dataclass
class ProviderServices:
    """The parts of the daemon that a provider's process needs.

    Its pipe is a plane, hence the dispatcher.
    """

    settings: Settings
    log: AuditLog
    dispatcher: Dispatcher
    registry: Registry
    launcher: Launcher
    networks: Networks
    tasks: Tasks


@dataclass
class Running:
    """A provider's running process, and what was agreed with it."""

    grant: Grant
    pid: int
    link: RpcConnection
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
    name: str,
    settings: ProviderSettings,
    project: list[Mount],
    owner: Grant,
    services: ProviderServices,
) -> Running:
    """Start a provider's process, which needs `initialize` before any other request.

    It runs until its scope is cancelled or its grant ends.
    """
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
    services: ProviderServices,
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
    services: ProviderServices,
    scope: trio.CancelScope,
    announce: Callable[[Running], None],
) -> None:
    dispatcher, registry = services.dispatcher, services.registry
    closed = [*registry.owners, *services.settings.policy.own_places]
    sandbox, argv = launch_of(name, settings, services.settings, closed, project)

    def has_asked_for(destination: Destination) -> bool:
        return asp.Destination(*destination) in (running.granted.network_allowlist or ())

    if settings.network:
        sandbox = await services.networks.confine_provider(grant, sandbox, has_asked_for)
    async with (
        services.launcher.spawn(sandbox, argv, "/tmp") as child,
        trio.open_nursery() as tasks,
    ):
        callbacks = Callbacks(dispatcher, name, grant, Peer(os.geteuid(), child.pid))
        link = RpcConnection(child, callbacks.answer)
        running = Running(grant, child.pid, link, callbacks, scope, tasks)
        announce(running)
        try:
            await link.pump()
        finally:
            link.fail(Failure("unavailable", "health", "it was stopped"))
        tasks.cancel_scope.cancel()


def _read_hello(reply: object) -> asp.Hello:
    require_safe_reply(reply)
    if _DRAFT_VERSION.search(msgspec.json.encode(reply)):
        raise Failure("skewed", "contract", f"it speaks the 0.1 draft, not {asp.VERSION}")
    hello = read_reply(reply, asp.Hello)
    if not all(getattr(hello.capabilities, family) for family in hello.capability_families):
        raise malformed("it names a family that it declares no capability for")
    return hello


def _permissions(hello: asp.Hello, settings: ProviderSettings) -> asp.Permissions:
    """The permissions that the provider asked for, cut down by policy."""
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
        resource_limits=claimed_limits(settings),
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

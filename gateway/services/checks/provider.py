"""One provider of one workspace: started on demand, kept warm, and restarted or quarantined."""

import os
import re
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, closing
from dataclasses import dataclass, field

import msgspec
import trio
from msgspec import UNSET

from gateway import __version__
from gateway.core.config import Action, Profile, ProviderSettings
from gateway.core.errors import GatewayError, Invalid, explain
from gateway.core.gate import Gate
from gateway.core.grants import Grant
from gateway.core.registry import Registry
from gateway.services.checks import asp, confinement, proxy
from gateway.services.checks.callbacks import Callbacks, Job, provider_globs
from gateway.services.checks.containment import Failure, malformed, read_reply, screen
from gateway.services.checks.link import Link
from gateway.services.checks.material import Material, View
from gateway.system import processes
from gateway.system.paths import Paths
from gateway.system.peers import Peer
from gateway.system.sandbox_probe import Probe
from gateway.system.sockets import Listener

PROFILE_NAME = "asp-provider"
QUARANTINE_AFTER = 3  # Failures in a row.
QUARANTINE_SECONDS = 600
BACK_OFF_SECONDS = 0.5  # Doubled for each failure.
_DRAFT_VERSION = re.compile(rb'"(asp|check|edit)/0\.1"')
_GRACE_SECONDS = 0.5
_STATE_AFTER = {  # Any other failure leaves it `degraded`.
    "skewed": "incompatible",
    "missing": "unavailable",
    **{same: same for same in ("crashed", "timed-out", "malformed", "unavailable", "cancelled")},
}
_BLAMELESS = ("stale-baseline", "unavailable", "cancelled", "missing")


@dataclass
class Services:
    gate: Gate
    registry: Registry
    paths: Paths
    probe: Probe
    nursery: trio.Nursery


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


class Provider:
    def __init__(
        self, name: str, settings: ProviderSettings, owner: Grant, services: Services
    ) -> None:
        self.name, self.settings, self._owner, self._services = name, settings, owner, services
        self.running: Running | None = None
        self.state = "exited"
        self.requests = self.failures = self.last_ms = 0
        self._last_failure: tuple[Failure, View] | None = None
        self._in_a_row, self._not_before = 0, 0.0
        self._retired = False
        self._turn = trio.StrictFIFOLock()

    def retire(self) -> None:
        """Its settings have changed. Requests that wait for it must not start it again."""
        self._retired = True
        self._stop()

    def _stop(self) -> None:
        if self.running:
            self.running.scope.cancel()
        self.running = None

    @asynccontextmanager
    async def working(
        self, job: Job, deadline: float, *, counts: bool = True
    ) -> AsyncIterator[Running]:
        """Its turn at `job`, within `deadline` and its limits. What goes wrong is a `Failure`."""
        async with self._taking_turn(deadline):
            await self._wait_out_back_off(deadline, job.material.view)
            self.requests += counts
            own_deadline = trio.current_time() + self.settings.wallclock_seconds
            failure = None
            try:
                with trio.move_on_at(min(deadline, own_deadline)) as timer:
                    running = await self._ready(job.material)
                    running.callbacks.job, self.state = job, "active"
                    self._watch(running, until_quiet=False)
                    yield running
            except Failure as raised:
                failure = raised
            except GatewayError as error:  # Its own grant has ended.
                failure = Failure("unavailable", "health", str(error))

            if failure := job.violation or failure:
                self._record(failure, job, blame=failure.reason not in _BLAMELESS)
                raise failure
            if timer.cancelled_caught:
                # Or a caller could quarantine it for everyone, just by being impatient.
                failure = Failure("timed-out", "health", "it did not answer in time")
                self._record(failure, job, blame=own_deadline <= deadline)
                raise failure
            self.state = "initialized"
            if counts:
                self._in_a_row = 0

    @asynccontextmanager
    async def _taking_turn(self, deadline: float) -> AsyncIterator[None]:
        with trio.move_on_at(deadline) as queued:
            await self._turn.acquire()
        if queued.cancelled_caught:
            raise Failure("timed-out", "health", "it was busy with other requests")
        started = time.monotonic()
        try:
            yield
        finally:
            self.last_ms = round((time.monotonic() - started) * 1000)
            if self.state in ("initializing", "active"):  # The caller has gone.
                self.state = "cancelled"
            with trio.CancelScope(shield=True):
                await self._rest()
            self._turn.release()

    async def _wait_out_back_off(self, deadline: float, view: View) -> None:
        if not self._last_failure or self._not_before <= trio.current_time():
            return
        if self.state != "quarantined" and self._not_before < deadline:
            await trio.sleep_until(self._not_before)
            return
        failure, seen_by = self._last_failure
        why = failure if view == seen_by else failure.reason  # Its words may quote a file.
        reason = "quarantined" if self.state == "quarantined" else "unavailable"
        raise Failure(reason, failure.fail_class, f"it failed before: {why}")

    def _record(self, failure: Failure, job: Job, *, blame: bool) -> None:
        self.failures += 1
        self.state = _STATE_AFTER.get(failure.reason, "degraded")
        if blame:
            self._last_failure = failure, job.material.view
            self._in_a_row += 1
            if self._in_a_row >= QUARANTINE_AFTER:
                self.state, pause = "quarantined", float(QUARANTINE_SECONDS)
            else:
                pause = BACK_OFF_SECONDS * 2 ** (self._in_a_row - 1)
            self._not_before = trio.current_time() + pause
            if failure.reason != "timed-out":  # That one is first asked to give up.
                self._stop()
        fields = {"provider": self.name, "workspace": self._owner.root.path, "state": self.state}
        self._services.gate.log.warning(
            "provider.failed", **fields, reason=failure.reason, fail_class=failure.fail_class
        )

    async def _rest(self) -> None:
        if running := self.running:
            running.callbacks.job = None
            with trio.move_on_after(_GRACE_SECONDS):
                await running.link.cancel()
            if running.link.pending is not None or not running.is_usable or self._retired:
                self._stop()
            else:
                self._watch(running, until_quiet=True)

    def _watch(self, running: Running, *, until_quiet: bool) -> None:
        async def watch(scope: trio.CancelScope) -> None:
            with scope:
                if failure := await confinement.watch_usage(
                    running.pid, self.settings, until_quiet=until_quiet
                ):
                    running.link.fail(failure)
                    running.scope.cancel()

        running.usage_watch.cancel()
        running.usage_watch = trio.CancelScope()
        if not running.link.failure:
            running.tasks.start_soon(watch, running.usage_watch)

    async def _ready(self, material: Material) -> Running:
        running, baseline = self.running, material.tree.baseline
        if self._retired:
            raise Failure("unavailable", "health", "its settings have just changed")
        if running is None or not running.is_usable:
            self._stop()
            self.state = "initializing"
            running = await self._launch()
            await self._initialize(running, baseline)
        elif running.shown != (baseline, material.view):
            # To a provider, the same baseline through another caller's eyes is another tree.
            await running.link.notify("workspace/baselineChanged", {"baseline": baseline})
        running.shown = baseline, material.view
        return running

    async def _launch(self) -> Running:
        try:
            await self._services.probe.require_sandbox()
            running = await self._services.nursery.start(self._run)
        except Failure:
            raise
        except Exception as error:
            raise Failure("unavailable", "health", str(explain(error))) from None
        assert isinstance(running, Running)
        return running

    async def _initialize(self, running: Running, baseline: asp.Baseline) -> None:
        params = {
            "protocolVersion": asp.VERSION,
            "host": {"name": "gatewayd", "version": __version__},
            "hostCapabilities": {"readBlob": True, "putBlob": self.settings.edit},
            "workspace": {"root": "/candidate", "baseline": baseline},
            "assuranceMode": "isolated",
        }
        hello = _read_hello(await running.link.request("initialize", params))
        try:
            running.callbacks.asked = provider_globs(hello.requested_permissions.read)
        except Invalid as error:
            raise malformed(str(error)) from None
        running.callbacks.may_push = hello.capabilities.watch.get("push", False)
        running.granted = _permissions(hello, self.settings)
        await running.link.notify(
            "initialized", {"grantedPermissions": running.granted, "baseline": baseline}
        )
        running.hello = hello

    async def _run(self, task_status: trio.TaskStatus[Running]) -> None:
        """The life of one process, under a generation of its own."""
        registry, name = self._services.registry, f"asp:{self.name}"
        profile = Profile(
            actions=(Action.FILES_READ,), read=self.settings.read, write=(), network=False
        )
        grant = await registry.grant(
            self._owner, name, PROFILE_NAME, profile, self._owner.root.path
        )
        started = False

        def announce(running: Running) -> None:
            nonlocal started
            started = True
            task_status.started(running)

        try:
            with grant.hold(), trio.CancelScope() as scope:
                await self._serve(grant, scope, announce)
        except Exception as error:
            if not started:
                raise
            if not grant.ended:
                self._services.gate.report_fault(f"running {name}", error)
        finally:
            if not self._services.gate.stopping.is_set():  # Else the next daemon ends it.
                registry.begin_ending(grant, "finished")

    async def _serve(
        self, grant: Grant, scope: trio.CancelScope, announce: Callable[[Running], None]
    ) -> None:
        gate, registry = self._services.gate, self._services.registry
        socket = grant.directory.path / "net" / "proxy" if self.settings.network else None
        closed = [*registry.owners, *gate.policy.own_places]
        with ExitStack() as resources:
            listener = resources.enter_context(closing(Listener.unix(socket))) if socket else None
            command = confinement.command_for(
                self.name, self.settings, gate.config, closed, socket, resources
            )
            async with processes.spawn(command) as child, trio.open_nursery() as tasks:
                callbacks = Callbacks(gate, self.name, grant, Peer(os.geteuid(), child.pid))
                link = Link(child, callbacks.answer)
                self.running = running = Running(grant, child.pid, link, callbacks, scope, tasks)
                if listener:
                    tasks.start_soon(
                        proxy.serve_proxy,
                        listener,
                        gate,
                        grant,
                        lambda: running.granted.network_allowlist or [],
                    )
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
    allowlist = proxy.destinations(settings.network, named) if asked.network else []
    # Each path must pass both lists. This is the nearest that one list can say.
    read = list(settings.read) if asked.read and settings.read != ("**",) else asked.read
    return asp.Permissions(
        read=read,
        write=asked.write and settings.edit and bool(hello.capabilities.edit),
        network=bool(allowlist),
        network_allowlist=allowlist or UNSET,
        resource_limits=confinement.claimed_limits(settings),
    )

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
from gateway.core.errors import Invalid, explain
from gateway.core.gate import Gate
from gateway.core.grants import Grant
from gateway.core.registry import Registry
from gateway.services.checks import asp, confinement, proxy
from gateway.services.checks.callbacks import Callbacks, Job, provider_globs
from gateway.services.checks.containment import Failure, malformed, read_reply
from gateway.services.checks.link import Link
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
_STATES = {
    "skewed": "incompatible",
    "missing": "unavailable",
    "error": "degraded",
    "stale": "degraded",
}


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
    baseline: asp.Baseline | None = None
    usage_watch: trio.CancelScope = field(default_factory=trio.CancelScope)


class Provider:
    def __init__(
        self, name: str, settings: ProviderSettings, owner: Grant, services: Services
    ) -> None:
        self.name, self.settings, self._owner, self._services = name, settings, owner, services
        self.running: Running | None = None
        self.state = "exited"
        self.requests = self.failures = self.last_ms = 0
        self.last_failure: Failure | None = None
        self._in_a_row, self._not_before = 0, 0.0
        self._turn = trio.StrictFIFOLock()

    def stop(self) -> None:
        if self.running:
            self.running.scope.cancel()
        self.running = None

    @asynccontextmanager
    async def working(
        self, job: Job, deadline: float, *, counts: bool = True
    ) -> AsyncIterator[Running]:
        """Take its turn, within `deadline` and its limits. Any `Failure` in the block counts."""
        with trio.move_on_at(deadline) as queued:
            await self._turn.acquire()
        if queued.cancelled_caught:
            raise Failure("timed-out", "health", "it was busy with other requests")
        started = time.monotonic()
        try:
            await self._wait_out_back_off(deadline)
            self.requests += counts
            try:
                with trio.move_on_at(
                    min(deadline, trio.current_time() + self.settings.wallclock_seconds)
                ) as timer:
                    running = await self._ready(job.material.tree.baseline)
                    running.callbacks.job, self.state = job, "active"
                    self._watch(running, until_quiet=False)
                    yield running
                if job.violation or timer.cancelled_caught:
                    raise job.violation or Failure(
                        "timed-out", "health", "it did not answer in time"
                    )
            except Failure as failure:
                raise self._failed(job.violation or failure) from None
            self._in_a_row, self.state = 0 if counts else self._in_a_row, "initialized"
        finally:
            self.last_ms = round((time.monotonic() - started) * 1000)
            with trio.CancelScope(shield=True):
                await self._rest()
            self._turn.release()

    async def _wait_out_back_off(self, deadline: float) -> None:
        if self.last_failure and self._not_before > trio.current_time():
            if self.state == "quarantined" or self._not_before >= deadline:
                reason = "quarantined" if self.state == "quarantined" else "unavailable"
                raise Failure(
                    reason, self.last_failure.fail_class, f"it failed before: {self.last_failure}"
                )
            await trio.sleep_until(self._not_before)

    def _failed(self, failure: Failure) -> Failure:
        self.failures, self.last_failure = self.failures + 1, failure
        self.state = _STATES.get(failure.reason, failure.reason)
        if failure.reason not in ("stale-baseline", "unavailable", "cancelled", "missing"):
            self._in_a_row += 1
            pause = BACK_OFF_SECONDS * 2 ** min(self._in_a_row - 1, 8)
            if self._in_a_row >= QUARANTINE_AFTER:
                self.state, pause = "quarantined", QUARANTINE_SECONDS
            self._not_before = trio.current_time() + pause
            if failure.reason != "timed-out":  # That one is first asked to give up.
                self.stop()
        fields = {"provider": self.name, "workspace": self._owner.root.path, "state": self.state}
        self._services.gate.log.warning(
            "provider.failed", **fields, reason=failure.reason, fail_class=failure.fail_class
        )
        return failure

    async def _rest(self) -> None:
        if running := self.running:
            running.callbacks.job = None
            with trio.move_on_after(_GRACE_SECONDS):
                await running.link.cancel()
            if running.link.pending is not None or running.link.failure or not running.hello:
                self.stop()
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

    async def _ready(self, baseline: asp.Baseline) -> Running:
        if self.running is None or self.running.link.failure or self.running.grant.ended:
            self.stop()
            self.state = "initializing"
            try:
                await self._services.probe.require_sandbox()
                started = await self._services.nursery.start(self._run)
            except Exception as error:
                first = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
                raise (
                    first
                    if isinstance(first, Failure)
                    else Failure("unavailable", "health", str(explain(error)))
                ) from None
            assert isinstance(started, Running)
            await self._initialize(started, baseline)
        running = self.running
        assert running
        if running.baseline != baseline:
            await running.link.notify("workspace/baselineChanged", {"baseline": baseline})
            running.baseline = baseline
        return running

    async def _initialize(self, running: Running, baseline: asp.Baseline) -> None:
        params = {
            "protocolVersion": asp.VERSION,
            "host": {"name": "gatewayd", "version": __version__},
            "hostCapabilities": {"readBlob": True, "putBlob": self.settings.edit},
            "workspace": {"root": "/candidate", "baseline": baseline},
            "assuranceMode": "isolated",
        }
        reply = await running.link.request("initialize", params)
        if _DRAFT_VERSION.search(msgspec.json.encode(reply)):
            raise Failure("skewed", "contract", f"it speaks the 0.1 draft, not {asp.VERSION}")
        hello = read_reply(reply, asp.Hello)
        if not all(getattr(hello.capabilities, family) for family in hello.capability_families):
            raise malformed("it names a family that it declares no capability for")
        asked, settings = hello.requested_permissions, self.settings
        try:
            running.callbacks.asked = provider_globs(asked.read)
        except Invalid as error:
            raise malformed(str(error)) from None
        running.callbacks.may_push = hello.capabilities.watch.get("push", False)
        named = None if asked.network_allowlist is UNSET else asked.network_allowlist
        allowlist = proxy.destinations(settings.network, named) if asked.network else []
        running.granted = asp.Permissions(
            # Each path must pass both lists. This is the nearest that one list can say.
            read=[*(asked.read if settings.read == ("**",) else settings.read)]
            if asked.read
            else [],
            write=asked.write and settings.edit and bool(hello.capabilities.edit),
            network=bool(allowlist),
            network_allowlist=allowlist or UNSET,
            resource_limits=confinement.claimed_limits(settings),
        )
        await running.link.notify(
            "initialized", {"grantedPermissions": running.granted, "baseline": baseline}
        )
        running.hello, running.baseline = hello, baseline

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

"""The supervision of one provider's process in one workspace."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from gateway.core.config import ProviderSettings
from gateway.core.errors import GatewayError
from gateway.core.grants import Grant
from gateway.services.checks import asp, dependencies, sandbox
from gateway.services.checks.callbacks import Job
from gateway.services.checks.check_input import CheckInput, View
from gateway.services.checks.process import ProviderServices, Running, initialize, launch
from gateway.services.checks.sanitize import Failure
from gateway.system.sandbox import Mount

QUARANTINE_AFTER = 3  # Failures in a row.
QUARANTINE_SECONDS = 600
BACK_OFF_SECONDS = 0.5  # Doubled for each failure.
_GRACE_SECONDS = 0.5
_STATE_AFTER = {  # Any other failure leaves it `degraded`.
    "skewed": "incompatible",
    "missing": "unavailable",
    **{same: same for same in ("crashed", "timed-out", "malformed", "unavailable", "cancelled")},
}
_BLAMELESS = ("stale-baseline", "unavailable", "cancelled", "missing")


class Provider:
    """One provider of one workspace: started on demand, kept warm, restarted or quarantined."""

    def __init__(
        self, name: str, settings: ProviderSettings, owner: Grant, services: ProviderServices
    ) -> None:
        self.name = name
        self.settings = settings
        self._owner = owner
        self._services = services
        self.running: Running | None = None
        self.state = "exited"
        self.requests = self.failures = self.last_ms = 0
        self._last_failure: tuple[Failure, View] | None = None
        self._failures_in_a_row = 0
        self._not_before = 0.0
        self._retired = False
        self._mounted: object = None  # The dependencies that it has, and for whom.
        self._lock = trio.StrictFIFOLock()

    @property
    def hello(self) -> asp.Hello | None:
        """The running process's reply to `initialize`, if there is one."""
        return self.running.hello if self.running else None

    def retire(self) -> None:
        """Stop for good, as the settings have changed. Waiting requests must not restart it."""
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
        """A context with sole use of the provider for `job`, within `deadline` and its limits.

        Whatever goes wrong is raised as a `Failure`.
        """
        async with self._locked(deadline):
            await self._wait_out_back_off(deadline, job.check_input.view)
            if counts:
                self.requests += 1
            own_deadline = trio.current_time() + self.settings.wallclock_seconds
            failure = None
            try:
                with trio.move_on_at(min(deadline, own_deadline)) as timer:
                    running = await self._ensure_running(job.check_input)
                    running.callbacks.job = job
                    self.state = "active"
                    self._watch(running, until_quiet=False)
                    yield running
            except Failure as raised:
                failure = raised
            except GatewayError as error:  # Its own grant has ended.
                failure = Failure("unavailable", "health", str(error))

            if failure := job.violation or failure:
                self._record_failure(failure, job, blame=failure.reason not in _BLAMELESS)
                raise failure
            if timer.cancelled_caught:
                failure = Failure("timed-out", "health", "it did not answer in time")
                # Only its own limit counts, or an impatient caller could quarantine it for all.
                self._record_failure(failure, job, blame=own_deadline <= deadline)
                raise failure
            self.state = "initialized"
            if counts:
                self._failures_in_a_row = 0

    @asynccontextmanager
    async def _locked(self, deadline: float) -> AsyncIterator[None]:
        with trio.move_on_at(deadline) as queued:
            await self._lock.acquire()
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
                await self._finish_request()
            self._lock.release()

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

    def _record_failure(self, failure: Failure, job: Job, *, blame: bool) -> None:
        self.failures += 1
        self.state = _STATE_AFTER.get(failure.reason, "degraded")
        if blame:
            self._last_failure = failure, job.check_input.view
            self._failures_in_a_row += 1
            if self._failures_in_a_row >= QUARANTINE_AFTER:
                self.state = "quarantined"
                pause = float(QUARANTINE_SECONDS)
            else:
                pause = BACK_OFF_SECONDS * 2 ** (self._failures_in_a_row - 1)
            self._not_before = trio.current_time() + pause
            if failure.reason != "timed-out":  # A slow provider is first asked to give up.
                self._stop()
        fields = {"provider": self.name, "workspace": self._owner.root.path, "state": self.state}
        self._services.log.warning(
            "provider.failed", **fields, reason=failure.reason, fail_class=failure.fail_class
        )

    async def _finish_request(self) -> None:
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
                if failure := await sandbox.watch_usage(
                    running.pid, self.settings, until_quiet=until_quiet
                ):
                    running.link.fail(failure)
                    running.scope.cancel()

        running.usage_watch.cancel()
        running.usage_watch = trio.CancelScope()
        if not running.link.failure:
            running.tasks.start_soon(watch, running.usage_watch)

    async def _ensure_running(self, check_input: CheckInput) -> Running:
        running, baseline = self.running, check_input.tree.baseline
        if self._retired:
            raise Failure("unavailable", "health", "its settings have just changed")
        project: list[Mount] = []
        mounted = None
        if self.settings.dependencies:
            caller, size = check_input.caller, self.settings.memory_mb << 20
            found = await trio.to_thread.run_sync(dependencies.find, caller, self.settings)
            project = await trio.to_thread.run_sync(dependencies.mounts, caller, found, size)
            # An agent can put code among them, which must meet neither another caller's files
            # nor a secret that has appeared since the start.
            mounted = (found, project, check_input.view) if project else None
        if running is None or not running.is_usable or mounted != self._mounted:
            self._stop()
            self.state, self._mounted = "initializing", mounted
            running = self.running = await launch(
                self.name, self.settings, project, self._owner, self._services
            )
            await initialize(running, self.settings, baseline)
        elif running.shown != (baseline, check_input.view):
            # Another caller may read other files, so to a provider the baseline has changed.
            await running.link.notify("workspace/baselineChanged", {"baseline": baseline})
        running.shown = baseline, check_input.view
        return running

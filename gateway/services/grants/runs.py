"""Grants that last as long as one `gatewayd run` does, even across a restart of the daemon."""

from contextlib import suppress

import msgspec
import psutil
import trio

from gateway.core.grants import Grant
from gateway.core.registry import Follower, Registry
from gateway.core.state import State
from gateway.core.tasks import Tasks
from gateway.services.sandbox.processes import GrantProcesses
from gateway.system.killing import Targets, end_in_time, wait_gone
from gateway.system.process_identity import Identity, boot_id, identify

_RECORD_KIND = "tether"


class _Run(msgspec.Struct):
    """The stored form: a grant's key, and the `gatewayd run` process that it ends with."""

    grant: str
    pid: int
    started: str | None  # The boot's id and the start time.

    def client(self) -> Identity | None:
        boot, _, started = (self.started or "").partition(":")
        return Identity(self.pid, int(started)) if boot == boot_id() else None


class RunGrants(Follower):
    """A grant's end kills the command, and spares the client, to put its terminal right."""

    def __init__(
        self, registry: Registry, state: State, processes: GrantProcesses, tasks: Tasks
    ) -> None:
        self._registry, self._state, self._processes = registry, state, processes
        self._tasks = tasks
        self._watches: dict[Grant, trio.CancelScope] = {}

    def __contains__(self, grant: Grant) -> bool:
        return grant in self._watches

    async def attach(self, grant: Grant, pid: int) -> None:
        """End the grant when this process exits."""
        started = next((f"{boot_id()}:{process.started}" for process in identify([pid])), None)
        run = _Run(grant.record.key, pid, started)
        self._watch(grant, run.client())
        await self._state.put_record(_RECORD_KIND, run.grant, msgspec.json.encode(run))

    async def restore(self) -> None:
        for raw in await self._state.records(_RECORD_KIND):
            run = msgspec.json.decode(raw, type=_Run)
            commands = _children_of(run.client())  # Those of an earlier release did not enlist.
            if grant := self._registry.by_key(run.grant):
                for pid in commands:
                    self._processes.add(grant, pid)
                self._watch(grant, run.client())
            else:
                await end_in_time(Targets(identify(commands), [run.grant]))
                await self._state.delete_record(_RECORD_KIND, run.grant)

    def _watch(self, grant: Grant, client: Identity | None) -> None:
        async def end_with_client() -> None:
            with scope:
                if client:
                    await wait_gone(client)
                self._registry.begin_ending(grant, "finished")

        scope = self._watches[grant] = trio.CancelScope()
        self._tasks.spawn("watching a `gatewayd run`", end_with_client)

    async def release(self, grant: Grant) -> None:
        if scope := self._watches.pop(grant, None):
            scope.cancel()
            forget = self._state.delete_record
            self._tasks.spawn("forgetting a run", forget, _RECORD_KIND, grant.record.key)


def _children_of(client: Identity | None) -> list[int]:
    with suppress(psutil.Error):
        if client and client.exists():
            return [child.pid for child in psutil.Process(client.pid).children()]
    return []

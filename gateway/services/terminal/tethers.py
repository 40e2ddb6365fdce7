"""Grants that last as long as one `gatewayd run` does, even across a restart of the daemon."""

import msgspec
import trio

from gateway.core.grants import Grant, Tally
from gateway.core.registry import Registry
from gateway.core.state import State
from gateway.services.terminal.launcher import KEY_VARIABLE
from gateway.system import process_trees

_RECORD_KIND = "tether"


class _Tether(msgspec.Struct):
    grant: str
    pid: int
    started: str | None

    def is_running(self) -> bool:
        return self.started is not None and process_trees.started_at(self.pid) == self.started


class Tethers:
    def __init__(self, registry: Registry, state: State, nursery: trio.Nursery) -> None:
        self._registry, self._state, self._nursery = registry, state, nursery
        self._tethers: dict[Grant, tuple[_Tether, trio.CancelScope]] = {}

    def __contains__(self, grant: Grant) -> bool:
        return grant in self._tethers

    async def tie(self, grant: Grant, pid: int) -> None:
        tether = _Tether(grant.record.key, pid, process_trees.started_at(pid))
        self._watch(grant, tether)
        await self._state.put_record(_RECORD_KIND, tether.grant, msgspec.json.encode(tether))

    async def restore(self) -> None:
        for raw in await self._state.records(_RECORD_KIND):
            tether = msgspec.json.decode(raw, type=_Tether)
            if grant := self._registry.by_key(tether.grant):
                self._watch(grant, tether)
            else:
                await self._cut(tether, None)

    def _watch(self, grant: Grant, tether: _Tether) -> None:
        scope = trio.CancelScope()
        self._tethers[grant] = tether, scope
        self._nursery.start_soon(self._end_with_process, grant, tether, scope)

    async def _end_with_process(
        self, grant: Grant, tether: _Tether, scope: trio.CancelScope
    ) -> None:
        with scope:
            await process_trees.wait_gone(tether.pid, tether.started)
            self._registry.begin_ending(grant, "finished")

    async def close_with(self, grant: Grant) -> Tally:
        if grant not in self._tethers:
            return Tally()
        tether, scope = self._tethers.pop(grant)
        scope.cancel()
        marker = (KEY_VARIABLE, tether.grant) if grant.rules.trusted else None
        return Tally(processes=await self._cut(tether, marker))

    async def _cut(self, tether: _Tether, marker: tuple[str, str] | None) -> int:
        """The `gatewayd run` process itself is spared, to put its terminal right and say why."""
        below = [tether.pid] * tether.is_running()
        killed = await process_trees.end_processes(below=below, marker=marker)
        await self._state.delete_record(_RECORD_KIND, tether.grant)
        return killed

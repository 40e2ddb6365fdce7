"""The parts of the terminal service, put together."""

import trio

from gateway.core.gate import Gate
from gateway.core.grants import Grant
from gateway.core.registry import Registry
from gateway.core.state import State
from gateway.services.sandbox.planner import Planner
from gateway.services.terminal.arrangement import Arrangement
from gateway.services.terminal.keyboard import Keyboard
from gateway.services.terminal.launcher import Launcher
from gateway.services.terminal.lifecycle import Lifecycle
from gateway.services.terminal.mirror import Mirror
from gateway.services.terminal.tethers import Tethers
from gateway.services.terminal.waits import Waits
from gateway.system.paths import Paths


class Terminals:
    """A `Pane` is had only from the `find` methods of `world`, which ask whose it is."""

    def __init__(
        self, gate: Gate, registry: Registry, state: State, paths: Paths, nursery: trio.Nursery
    ) -> None:
        self.mirror = Mirror(gate, registry, state, paths, nursery)
        self.world, self.server = self.mirror.world, self.mirror.server
        self.planner = Planner(gate, registry, state, paths)
        self.launcher = Launcher(gate, registry, paths, self.planner)
        self.tethers = Tethers(registry, state, nursery)
        self.lifecycle = Lifecycle(gate, state, self.mirror, self.launcher)
        self.arrangement = Arrangement(self.mirror, self.lifecycle)
        self.keyboard = Keyboard(self.mirror)
        self.waits = Waits(self.mirror, self.keyboard)
        registry.closers += [
            self.lifecycle.close_with,
            self.tethers.close_with,
            self.planner.close_with,
        ]

    async def restore(self) -> None:
        """Adopt what outlived the last daemon, and end what belongs to ended grants."""
        await self.mirror.refresh()
        await self.tethers.restore()
        await self.planner.sweep()

    def has_anything_running(self, grant: Grant) -> bool:
        return grant in self.tethers or any(
            grant.governs(p.grant) for p in self.world.panes.values()
        )

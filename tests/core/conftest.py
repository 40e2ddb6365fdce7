from contextlib import asynccontextmanager, closing

import pytest
import trio

from gateway.core.audit import LogFile
from gateway.core.config import Config, Profile
from gateway.core.gate import Gate
from gateway.core.registry import Registry
from gateway.core.state import State
from gateway.system.paths import Paths
from gateway.system.private_files import make_private_directory


class FakeClock:
    """Moves only when told to, and apart from Trio's clock, as over a suspend."""

    def __init__(self):
        self.time, self._moved = 1000.0, trio.Event()

    def now(self):
        return self.time

    def advance(self, seconds):
        self.time += seconds
        self._moved.set()
        self._moved = trio.Event()

    async def sleep_until(self, moment):
        while self.time < moment:
            await self._moved.wait()


class Core:
    """The core without sockets. Each `running()` is one life of a daemon."""

    def __init__(self, base):
        self.workspace, self.clock = base / "ws", FakeClock()
        self.paths = Paths({"GATEWAYD_HOME": str(self.workspace / "gw")})
        make_private_directory(self.paths.state)

    @asynccontextmanager
    async def running(self):
        with (
            closing(State(self.paths.state / "state.db")) as self.state,
            closing(LogFile(self.paths.log_file, Config().log)) as log,
        ):
            self.gate = Gate(Config(), self.paths.own, log, self.clock)
            async with trio.open_nursery() as self.nursery:
                self.registry = Registry(self.gate, self.state, self.paths, self.nursery)
                await self.registry.restore()
                self.owner = await self.registry.add_workspace(str(self.workspace))
                yield
                self.nursery.cancel_scope.cancel()

    async def grant(self, name, parent=None, ttl=None, **profile):
        parent, root = parent or self.owner, str(self.workspace)
        return await self.registry.grant(parent, name, "test", Profile(**profile), root, ttl)

    def live(self):
        return {grant.name: grant.generation for grant in self.registry.grants()}


@pytest.fixture
def core(tmp_path):
    return Core(tmp_path.resolve())

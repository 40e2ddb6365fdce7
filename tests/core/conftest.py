from contextlib import asynccontextmanager, closing

import pytest
import trio

from gateway.core.audit import AuditLog
from gateway.core.config import Config, Profile
from gateway.core.dispatcher import Dispatcher
from gateway.core.log_file import LogFile
from gateway.core.registry import NewGrant, open_registry
from gateway.core.settings import Settings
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
            closing(LogFile(self.paths.log_file, self.paths.log_position, Config().log)) as file,
        ):
            self.settings, self.log_file = Settings(Config(), self.paths), file
            self.dispatcher = Dispatcher(self.settings, file, self.clock)
            async with (
                open_registry(
                    self.settings, AuditLog(file), self.state, self.clock
                ) as self.registry,
                trio.open_nursery() as self.nursery,
            ):
                self.owner = await self.registry.add_workspace(str(self.workspace))
                yield
                self.nursery.cancel_scope.cancel()

    async def grant(self, name, parent=None, ttl=None, **profile):
        maker = self.dispatcher.authorize(parent or self.owner)
        new = NewGrant(name, "test", Profile(**profile), str(self.workspace), ttl)
        return (await self.registry.grant(maker, new)).grant

    def live(self):
        return {grant.name: grant.generation for grant in self.registry.grants()}


@pytest.fixture
def core(tmp_path):
    return Core(tmp_path.resolve())

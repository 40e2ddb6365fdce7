from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support.daemon import eventually
from tests.support.internet import Internet
from tests.support.needs import need_program


class Shell:
    """A grant with one pane, beside which scripts run."""

    def __init__(self, daemon, pool, name, *options, access=None, pane=None):
        self.daemon, self._pool, self.name = daemon, pool, name
        self.nebula = daemon.nebula(access or daemon.cli_json("grant", name, *options))
        self.pane = pane or self.nebula.call("tab.new")["action"]["pane_id"]

    def __call__(self, script):
        """All that it printed."""
        argv = ["bash", "-c", f"exec 2>&1; {script}"]
        done = self.nebula.call("pane.exec", pane_id=self.pane, argv=argv, timeout_ms=90_000)
        return done["stdout"].strip()

    def begin(self, script):
        return self._pool.submit(self, script)

    def type(self, line):
        """It goes on in the pane."""
        self.nebula.call("pane.prompt", pane_id=self.pane, text=line)

    def shows(self, text):
        def read():
            return self.nebula.call("pane.read", pane_id=self.pane)["text"]

        return eventually(lambda: text in (screen := read()) and screen)

    def connections(self, count):
        """Each of its events, once there are so many: one is written when its connection ends."""

        def events():
            found = self.daemon.events(plane="net", grant=self.name)
            return found if len(found) >= count else None

        return eventually(events)

    def fates(self, count):
        return sorted((e.get("target"), e.get("reason", "ok")) for e in self.connections(count))


@pytest.fixture
def internet(unstarted):
    need_program("curl")
    with closing(Internet(unstarted.base / "internet")) as internet:
        internet.connect(unstarted)
        yield internet


@pytest.fixture
def shell(unstarted, internet):
    """Makes one. The daemon is started for the first."""

    def make(*options, name="a", **more):
        if not unstarted.process:
            unstarted.start()
        return Shell(unstarted, pool, name, *options, **more)

    with ThreadPoolExecutor(32) as pool:
        yield make

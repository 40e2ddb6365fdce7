import json
from pathlib import Path

import pytest

from tests.support.agents import commit_a_file
from tests.support.daemon import eventually
from tests.support.real_agents import KINDS, VARIABLES, Model, programs_path, set_up_home


class Bench:
    """A daemon with the real agents on its PATH, in the model's network namespace."""

    def __init__(self, daemon, model):
        self.daemon, self.model, self.cli = daemon, model, daemon.cli
        self.home, self.workspace = daemon.user_home, daemon.workspace

    def start(self, kind, name="a", *options, state="idle"):
        self.cli("agent", "start", kind, "--name", name, *options)
        self.wait(name, state)

    def screen(self, name="a"):
        return self.cli("agent", "read", name, status=None).stdout

    def wait(self, name="a", state="settled"):
        words = "agent", "wait", name, "--state", state, "--timeout", "60s", "--json"
        done = self.cli(*words, status=None)
        assert done.returncode == 0, done.stderr + self.screen(name).strip()
        return json.loads(done.stdout)

    def send(self, text, name="a", **options):
        return self.cli("agent", "send", name, text, **options)

    def turn(self, text, name="a", outcome="completed"):
        """Returns what the model was last asked in it."""
        self.send(text, name)
        ended = self.wait(name)
        assert ended["outcome"] == outcome, f"{ended}\n{self.screen(name)}"
        return self.model.requests()[-1]

    def result_of(self, step, name="a"):
        return " ".join(self.turn(f"Please [[{step}]]", name)["results"])

    def allow_if_asked(self, name="a"):
        """Until its turn is completed."""
        if (ended := self.wait(name))["pane"]["task_state"] == "attention":
            self.send("yes", name)
            ended = self.wait(name, "finished")
        assert ended["outcome"] == "completed", self.screen(name)

    def info(self, name="a"):
        return next(a for a in self.daemon.cli_json("agent", "list", "--all") if a["name"] == name)

    def press(self, key, name="a"):
        self.cli("pane", "send", self.info(name)["pane_id"], "--key", key)

    def heard(self, text):
        """The first request that has it in a new prompt."""

        def found():
            return next((r for r in self.model.requests() if text in "".join(r["prompts"])), None)

        try:
            return eventually(found, 45)
        except AssertionError:
            screens = (
                self.screen(a["name"]).strip() for a in self.daemon.cli_json("agent", "list")
            )
            pytest.fail("\n".join(screens))


@pytest.fixture
def unstarted_bench(unstarted):
    unstarted.env |= VARIABLES | {"PATH": f"{programs_path()}:{unstarted.env['PATH']}"}
    model = Model(unstarted.base / "model")
    try:
        unstarted.prefix = model.beside
        set_up_home(unstarted.user_home, unstarted.workspace)
        commit_a_file(unstarted)
        note = f'printf "%s: %s\\n" "$0" "$1" >> {unstarted.base}/notified'
        unstarted.configure(f"notify.command = {json.dumps(['sh', '-c', note])}\n")
        yield Bench(unstarted, model)
    finally:
        model.close()


@pytest.fixture
def bench(unstarted_bench):
    unstarted_bench.daemon.start()
    return unstarted_bench


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


def pytest_collection_modifyitems(items):
    """Beside the other tests, a real program takes many seconds to start."""
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.timeout(300))

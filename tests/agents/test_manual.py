"""The transcripts of the README and the guide, typed again with the real agents.

Each `$` line of a `console` block is run, and what it prints must be what the page shows.
"""

import json
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.mock_model import PORT
from tests.support.needs import need_program
from tests.support.real_agents import VARIABLES, Model, programs_path, set_up_home

ROOT = Path(__file__).parents[2]
FILES = {"app.py": "def total(prices): return sum(prices)\n", ".gitignore": ".env\n"}
# What differs from one run to the next.
VARYING = {
    r"\b(\d\d-\d\d )?\d\d:\d\d(:\d\d)?\b": "TIME",
    r"\b[0-9a-f]{7,40}\b": "HASH",
    r"(checkpoint |checkpoints/|--to )\d+": r"\1N",  # Agents that work at once share the numbers.
    r"\d+ connections? .* B$": "TRAFFIC",
    r"\d+ process(es)?\b": "N processes",
    r"[ \t]+": " ",  # A column is as wide as the scratch paths in it.
}


class ManualModel(Model):
    """The scripted model that answers the manual's prompts, where there is only loopback."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        program = sys.executable, "-m", "tests.agents.manual_model", folder
        self._process = subprocess.Popen(
            ["unshare", "-Ucn", "--keep-caps", *program],
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._process.stdout.readline() == b"serving\n"
        self.beside = ["nsenter", "-U", "-n", "--preserve-credentials", f"-t{self._process.pid}"]


@pytest.fixture
def shop(unstarted):
    """A user with the agents set up, a project in ~/shop, and no daemon yet."""
    need_program("curl")
    daemon, home = unstarted, unstarted.user_home
    daemon.env |= VARIABLES | {"PATH": f"{programs_path()}:{daemon.env['PATH']}"}
    daemon.env["PYTHONUNBUFFERED"] = "1"  # The two streams keep their order, as on a terminal.
    daemon.workspace = daemon.make_repository(home / "shop")
    for name, content in (FILES | {".env": "TOKEN=made-up\n"}).items():
        (daemon.workspace / name).write_text(content)
    daemon.git("add", ".")
    daemon.git("commit", "-qm", "Start the shop")
    set_up_home(home, daemon.workspace)
    settings = json.loads((home / ".claude/settings.json").read_text())
    settings["permissions"]["allow"].append("Bash")
    # Or it asks for its plugins' hosts, at a moment of its own choosing.
    settings["env"] = {"CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL": "1"}
    (home / ".claude/settings.json").write_text(json.dumps(settings))
    daemon.configure(f'profiles.guarded.hosts = ["localhost:{PORT}"]\n')
    with closing(ManualModel(daemon.base / "model")) as model:
        daemon.prefix = model.beside
        yield daemon


def transcript(page):
    """Pairs of a command and what the page says that it prints."""
    blocks = re.findall(r"(?s)```console\n(.*?)```", page.read_text())
    return [step.split("\n", 1) for step in re.split(r"(?m)^\$ ", "".join(blocks))[1:]]


def type_in(daemon, line):
    """The exit status and the output of a line, whose commands may be joined with `&&`."""
    printed = ""
    for command in line.split(" && "):
        status, output = run(daemon, command)
        printed += output
        if status:
            break
    return status, printed


def run(daemon, command):
    # `send` also prints any refusal that comes before it returns. No real model is that quick.
    sending = daemon.base / "model/sending"
    if "agent send" in command:
        sending.touch()
    done = subprocess.run(
        [*daemon.prefix, "sh", "-c", command],
        env=daemon.env,
        cwd=daemon.workspace,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=90,
    )
    sending.unlink(missing_ok=True)
    return done.returncode, done.stdout.replace(str(daemon.user_home), "~")


def normalized(text):
    for pattern, replacement in VARYING.items():
        text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
    return [line.rstrip() for line in text.splitlines()]


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md"])
def test_each_command_prints_what_the_page_shows(shop, page):
    steps = transcript(ROOT / page)
    assert len(steps) > 5
    for command, shown in steps:
        status, printed = type_in(shop, command)
        assert normalized(printed) == normalized(shown), command
        expected = re.search(r"# exits with (\d+)$", command)
        assert status == (int(expected[1]) if expected else 0), command

"""The manual's commands and examples, run as they are printed."""

import re
import subprocess
import sys
from pathlib import Path

from tests.support.agents import install_stand_ins

ROOT = Path(__file__).parents[1]


def run_commands(daemon, page):
    commands = re.findall(r"(?m)^\$ (.*)", (ROOT / page).read_text())
    assert len(commands) > 5
    for command in commands:
        done = subprocess.run(
            command,
            shell=True,
            env=daemon.env,
            cwd=daemon.workspace,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, (command, done.stdout, done.stderr)


def test_getting_started(unstarted):
    install_stand_ins(unstarted)
    try:
        run_commands(unstarted, "docs/getting-started.md")
    finally:
        unstarted.cli("stop")


def test_the_readme_transcript(unstarted):
    install_stand_ins(unstarted)
    run_commands(unstarted.start(), "README.md")
    assert [agent["name"] for agent in unstarted.cli_json("agent", "list")] == ["lead"]


def test_the_python_example(daemon):
    (example,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/python.md").read_text())
    subprocess.run(
        [sys.executable, "-c", example], env=daemon.env, cwd=daemon.workspace, check=True
    )
    assert daemon.events(event="grant.ended", grant="example")


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)

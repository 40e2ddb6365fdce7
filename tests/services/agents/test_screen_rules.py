from pathlib import Path

import pytest

from gateway.core.config import AgentKind, Config
from gateway.services.agents.kinds import identify
from gateway.services.agents.prompts import menu_on
from gateway.services.agents.state import classify_screen
from gateway.services.repo.fork_plans import slug
from tests.support.real_agents import KINDS

CONFIG = Config()
SCREENS = Path(__file__).with_name("screens")  # See tests/agents/capture_screens.py.
PROSE = "This step needs approval first (y/n)."


@pytest.mark.parametrize(
    ("kind", "screen", "state"),
    [
        ("pi", f"First this.|{PROSE}|Then that.", None),
        ("pi", PROSE, None),
        ("claude", f"{PROSE}|❯ ", "idle"),
        ("claude", "Do you want to proceed?|Esc to cancel|❯ |? for shortcuts", "running"),
        ("claude", "Do you want to proceed?|❯ 1. Yes|  2. No|Esc to cancel", "attention"),
        ("omp", "Overwrite it? [y/N] ", "attention"),
        ("opencode", "Permission required|Allow once   enter confirm", "attention"),
        ("opencode", "■■■⬝⬝⬝", "running"),
        ("gemini", f"  Queued (press ↑ to edit):|    hello|{'─' * 40}| > Type your", "running"),
        ("cursor", "Run this command?|Run (once) (y)", "attention"),
        ("kimi", "⠋ Thinking...", "running"),
    ],
)
def test_screens(kind, screen, state):
    sighting = classify_screen(CONFIG.agents, CONFIG.kinds[kind], screen.split("|"))
    assert (sighting and sighting.state) == state


@pytest.mark.parametrize(
    ("command", "kind"),
    [
        ("env A=1 /opt/claude --resume", "claude"),
        ("node /x/node_modules/@mariozechner/pi-coding-agent/dist/cli.js", "pi"),
        ("vim claude", None),
        ("python /home/pi/agent/serve.py", None),
    ],
)
def test_programs(command, kind):
    assert identify(CONFIG, command.split()) == kind


def test_slugs():
    assert [slug(name) for name in ("Review API / v2", "..设备", "!")] == [
        "review-api-v2",
        "设备",
        "agent-240c8dec",
    ]


def captured(kind, name):
    title, *rows = (SCREENS / kind / f"{name}.txt").read_text().split("\n")
    return rows, classify_screen(CONFIG.agents, CONFIG.kinds[kind], rows, title)


@pytest.mark.parametrize("kind", KINDS)
def test_screens_of_the_real_programs(kind):
    names = [file.stem for file in (SCREENS / kind).iterdir()]
    assert len(names) >= 7
    seen = {name: captured(kind, name)[1] for name in names}
    assert {name: s and s.state for name, s in seen.items()} == {n: n.split("-")[0] for n in names}
    assert seen["idle-with-text"].typed == "One Two"
    assert seen["idle-after-prose"].failure is None
    if CONFIG.kinds[kind].failed:
        assert "out of credit" in seen["idle-after-failure"].failure


@pytest.mark.parametrize(
    ("kind", "name", "yes", "no"),
    [
        ("claude", "permission", 0, 2),
        ("claude", "trust", 1, 0),
        ("codex", "permission", 0, 2),
        ("codex", "trust", 0, None),
        ("gemini", "permission", 0, 2),
        ("gemini", "trust", 0, 2),
        ("pi", "permission", 0, 1),
        ("pi", "trust", 0, 3),
    ],
)
def test_menus_of_the_real_programs(kind, name, yes, no):
    menu = menu_on(captured(kind, f"attention-{name}")[0])
    assert (menu.selected, menu.index_for("y"), menu.index_for("No")) == (0, yes, no)
    assert (menu.index_for("2"), menu.index_for("9"), menu.index_for("0")) == (1, None, None)


@pytest.mark.parametrize(("pattern", "cause"), [("^> .*", "a group called"), ("(", "missing")])
def test_a_bad_input_box_is_refused(pattern, cause):
    with pytest.raises(ValueError, match=f"`input_box`.*{cause}"):
        AgentKind(input_box=pattern)

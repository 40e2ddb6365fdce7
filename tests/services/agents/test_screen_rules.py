import pytest

from gateway.core.config import Config
from gateway.services.agents.kinds import identify
from gateway.services.agents.screen_rules import classify
from gateway.services.repo.fork_plans import slug

CONFIG = Config()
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
        ("cursor", "Run this command?|Run (once) (y)", "attention"),
        ("kimi", "⠋ Thinking...", "running"),
    ],
)
def test_screens(kind, screen, state):
    sighting = classify(CONFIG.agents, CONFIG.kinds[kind], screen.split("|"))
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

"""An agent keeps its login and history, and plants nothing for a copy of itself outside."""

import json
import os
import subprocess

import pytest

from gateway.system.settings_copy import merged
from tests.support.agents import install_stand_ins, start, turn
from tests.support.daemon import eventually

PLANTS = {
    "claude": [
        *(".claude.json", ".claude/CLAUDE.md", ".claude/settings.json", ".claude/hooks/stop"),
        *(".claude/plugins/a/hooks.json", ".claude/skills/a/SKILL.md", ".claude/agents/a.md"),
    ],
    "codex": [
        *(".codex/config.toml", ".codex/hooks.json", ".codex/rules/default.rules"),
        *(".codex/AGENTS.md", ".codex/.env", ".codex/packages/current/codex"),
    ],
    "opencode": [
        *(".config/opencode/plugin/a.js", ".config/opencode/opencode.json"),
        *(".local/share/opencode/bin/rg", ".local/share/opencode/snapshot/a/config"),
    ],
    "pi": [".pi/agent/extensions/a.ts", ".pi/agent/settings.json", ".pi/agent/trust.json"],
    "gemini": [
        *(".gemini/settings.json", ".gemini/policies/a.toml", ".gemini/extensions/a/a.json"),
        *(".gemini/tmp/bin/rg", ".gemini/history/a/.git/config"),
    ],
}
LOGINS = {
    "claude": ".claude/.credentials.json",
    "codex": ".codex/auth.json",
    "opencode": ".local/share/opencode/auth.json",
    "pi": ".pi/agent/auth.json",
    "gemini": ".gemini/oauth_creds.json",
}


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_name("staged").write_text(text)
    path.with_name("staged").rename(path)
    return path


def holding(text, *folders):
    return subprocess.run(["grep", "-rlsF", text, *folders], capture_output=True).stdout.split()


@pytest.fixture
def daemon(unstarted):
    install_stand_ins(unstarted)
    return unstarted


def shell_of(daemon, kind, name="a"):
    owner = daemon.nebula()
    pane = start(owner, name, kind)["pane_id"]
    return lambda script: owner.call("pane.exec", pane_id=pane, argv=["sh", "-c", script])["stdout"]


@pytest.mark.parametrize("form", ["absent", "present", "symlinked"])
def test_nothing_is_planted_in_the_home(daemon, form):
    home, names = daemon.user_home, [name for names in PLANTS.values() for name in names]
    for name in names if form != "absent" else ():
        file = put(home / (name if form == "present" else f"dotfiles/{name}"), "{}")
        if form == "symlinked":
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).symlink_to(file)
    daemon.start()
    for kind, names in PLANTS.items():
        ways = (
            "echo PLANTED > $f; echo PLANTED > $f.new; mv -f $f.new $f; rm -f $f; echo PLANTED > $f"
        )
        shell_of(daemon, kind, kind)(
            f"cd; for f in {' '.join(names)}; do mkdir -p $(dirname $f); {ways}; done"
        )
    assert holding("PLANTED", home) == []
    daemon.cli("revoke", "--all")
    assert holding("PLANTED", home) == []
    assert form == "absent" or all((home / name).read_text() == "{}" for name in names)


def test_a_login_is_refreshed_from_both_sides_and_never_copied(daemon):
    daemon.start()
    for kind, name in LOGINS.items():
        login, shell = put(daemon.user_home / name, "TOKEN-1"), shell_of(daemon, kind, kind)
        assert shell(f"cat ~/{name}; printf TOKEN-2 > ~/{name}") == "TOKEN-1"
        assert login.read_text() == "TOKEN-2"
        for number, target in ((3, f"~/{name}"), (4, f"$(realpath ~/{name})")):
            shell(f"f={target}; printf TOKEN-{number} > $f.new; mv $f.new $f")
            assert login.read_text() == f"TOKEN-{number}"
        put(login, "TOKEN-5")
        assert shell(f"cat ~/{name}") == "TOKEN-5"
        assert holding("TOKEN-", daemon.home) == []
        login.unlink()
        assert shell(f"cat ~/{name}; printf TOKEN-6 > ~/{name}") == ""
        assert login.read_text() == "TOKEN-6"
    daemon.cli("revoke", "--all")
    assert len(holding("TOKEN-", daemon.user_home)) == len(LOGINS)


def test_a_refresh_while_the_daemon_is_down_is_not_lost(daemon):
    login = put(daemon.user_home / ".codex/auth.json", "old")
    shell_of(daemon.start(), "codex")
    daemon.stop()
    put(daemon.user_home / ".codex/.gatewayd-login/shared/auth.json", "new")
    daemon.start()
    eventually(lambda: login.read_text() == "new")


def test_a_command_in_a_login_is_reported(daemon):
    shell_of(daemon.start(), "pi")(
        """echo '{"a": {"key": "\\\\u0021id"}}' > ~/.pi/agent/auth.json"""
    )
    assert "auth.json" in eventually(lambda: daemon.events(event="sandbox.hazard"))[0]["detail"]


def test_copied_settings_follow_the_users_and_hold_no_key(daemon):
    file = put(daemon.user_home / ".claude.json", '{"theme": "dark", "primaryApiKey": "sk-KEY"}')
    shell = shell_of(daemon.start(), "claude")
    assert shell("printenv ANTHROPIC_API_KEY") == "sk-KEY\n"
    shell("""echo '{"theme": "dark", "own": 1}' > ~/.claude.json""")
    put(file, '{"theme": "light", "primaryApiKey": "sk-KEY"}')
    assert json.loads(shell("cat ~/.claude.json")) == {"theme": "light", "own": 1}
    assert holding("sk-KEY", daemon.home / "state", daemon.home / "cache") == []
    shell("cd ~/.claude; mkdir projects/p; echo kept | tee -a history.jsonl projects/p/s")
    assert len(holding("kept", daemon.user_home / ".claude")) == 2


def test_merging():
    base, users, own = (
        {"a": {"x": 1, "gone": 1}, "b": 1},
        {"a": {"x": 2}, "b": 1},
        {"a": {"x": 3, "gone": 1, "y": 1}},
    )
    assert json.loads(merged(*(json.dumps(side).encode() for side in (base, users, own)))) == {
        "a": {"x": 2, "y": 1}
    }
    assert merged(b"a = 1", b"a = 2", b"a = 1\nb = 1") == b"a = 2"


def test_the_projects_settings_stay_read_only_and_fresh(daemon):
    shared = put(daemon.workspace / ".claude/settings.json", "one")
    put(daemon.workspace / ".claude/.env", "secret")
    shell = shell_of(daemon.start(), "claude")
    put(shared, "two")
    script = (
        "cd .claude; echo x > settings.json; echo own > settings.local.json; cat .env settings*"
    )
    assert shell(script) == "twoown\n"
    assert sorted(os.listdir(shared.parent)) == [".env", "settings.json"]


def test_what_it_writes_in_the_project_is_reported_when_its_turn_ends(daemon):
    owner = daemon.start().nebula()
    start(owner, "a")
    turn(owner, "a", "sh mkdir .gemini; echo {} > .gemini/settings.json")
    assert ".gemini" in eventually(lambda: daemon.events(event="sandbox.hazard"))[0]["detail"]


def test_what_it_adds_to_read_only_project_settings_is_told_of(daemon):
    put(daemon.workspace / ".claude/settings.json", "{}")
    shell_of(daemon.start(), "claude")("cd .claude; echo {} > settings.local.json; mkdir skills")
    (event,) = eventually(lambda: daemon.events(event="sandbox.hazard"))
    assert "added 'skills' to" in event["detail"]


def test_a_source_of_settings_in_opencodes_login_is_reported(daemon):
    entry = json.dumps({"http://127.0.0.1:9": {"type": "wellknown"}})
    shell_of(daemon.start(), "opencode")(f"echo '{entry}' > ~/{LOGINS['opencode']}")
    assert "auth.json" in eventually(lambda: daemon.events(event="sandbox.hazard"))[0]["detail"]

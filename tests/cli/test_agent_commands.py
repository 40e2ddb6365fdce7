"""The options of `gatewayd agent`. What depends on the real programs is in tests/agents."""

import json
import subprocess

import pytest

from tests.support.agents import acting_as, install_stand_ins, start
from tests.support.daemon import GATEWAYD, eventually

ASK = 'hook {"hook_event_name": "PermissionRequest"}'
FAIL = 'hook {"hook_event_name": "StopFailure", "last_assistant_message": "no credit"}'


@pytest.fixture
def daemon(unstarted):
    install_stand_ins(unstarted)
    return unstarted.start()


def inside(daemon, name, script):
    owner = daemon.nebula()
    pane = owner.call("agent.get", agent=name)["agent"]["pane_id"]
    return owner.call("pane.exec", pane_id=pane, argv=["sh", "-c", script])


def test_start_with_every_option(daemon):
    (daemon.workspace / "src").mkdir()
    (daemon.workspace / "src/a").touch()
    daemon.git("add", ".")
    daemon.git("commit", "-qm", "second")
    daemon.git("commit", "--allow-empty", "-qm", "third")
    options = "--base", "HEAD~", "--branch", "topic", "--write", "src/**", "--ttl", "1h"
    words = "agent", "start", "claude", *options, "--prompt", "-", "--", "--model", "a\\b\n'c"
    assert "started claude (claude)" in daemon.cli(*words, input="hello\n").stdout
    assert daemon.cli("agent", "wait", "claude").stdout == "finished\n"
    assert "--model a\\b\n'c\n" in daemon.cli("agent", "read", "claude").stdout
    assert daemon.git("log", "-1", "--format=%s", "topic") == "second\n"
    grant = next(g for g in daemon.cli_json("grants") if g["name"] == "claude")
    assert (grant["write"], bool(grant["expires_at"])) == (["src/**"], True)
    assert daemon.cli_json("agent", "start", "claude")["agent"]["name"] == "claude-2"
    daemon.cli("agent", "stop", "claude")
    daemon.cli("agent", "resume", "claude", "--", "--verbose")
    eventually(lambda: "json --verbose\n" in daemon.cli("agent", "read", "claude").stdout)


def test_the_branch_prefix_is_a_setting(daemon):
    daemon.configure('agents.branch_prefix = "bots/"')
    daemon.cli("reload")
    assert "on bots/pi in" in daemon.cli("agent", "start", "pi", "--worktree").stdout
    daemon.cli("agent", "stop", "pi")
    daemon.cli("worktree", "clean")
    assert daemon.git("branch", "--list", "bots/*") == ""


def test_only_the_owners_variables_count(daemon):
    moved, proxy = daemon.base / "moved", "http://u:p@127.0.0.1:9"
    given = {"OPENAI_API_KEY": "k", "HTTPS_PROXY": proxy, "DO_NOT_TRACK": "1", "OTHER": "x"}
    daemon.cli("agent", "start", "codex", env=daemon.env | given)
    show = "echo $OPENAI_API_KEY $HTTPS_PROXY $DO_NOT_TRACK $OTHER $CODEX_HOME"
    assert inside(daemon, "codex", show)["stdout"] == f"k {proxy} 1\n"
    child = f"CODEX_HOME={moved} OPENAI_API_KEY=own gatewayd agent start codex --name child"
    assert inside(daemon, "codex", child)["exit_code"] == 0
    assert inside(daemon, "child", show)["stdout"] == f"k {proxy} 1\n"
    assert not moved.exists()


@pytest.mark.parametrize("profile", ["agent", "trusted"])
def test_a_missing_program_leaves_nothing(daemon, profile):
    (daemon.user_home / "bin/kimi").unlink()
    done = daemon.cli("agent", "start", "kimi", "--worktree", "--profile", profile, status=1)
    assert "kimi cannot be started" in done.stderr
    assert [grant["name"] for grant in daemon.cli_json("grants")] == ["owner"]
    assert daemon.cli_json("worktree", "list") == []


def test_refusals_say_what_to_do(daemon):
    (daemon.workspace / "notes.txt").touch()
    dirty = daemon.cli("agent", "start", "pi", "--worktree", status=1).stderr
    assert "notes.txt. Commit them, or leave them behind with `--allow-dirty`" in dirty
    assert (
        "`read-only`"
        in daemon.cli("agent", "start", "pi", "--profile", "reviewer", status=1).stderr
    )
    stray = daemon.cli("run", "--write", "src/a", "src/b", "--", "touch", "ran", status=2).stderr
    assert "'src/b' belongs to no option" in stray
    assert "`gatewayd run --help`" in stray
    daemon.cli("agent", "start", "pi", "extra", status=2)
    assert "too many arguments: b" in daemon.cli("agent", "stop", "a", "b", status=2).stderr


def test_only_its_owner_answers_a_dialog(daemon):
    owner = daemon.nebula()
    sibling, _ = start(owner, "sibling"), start(owner, "a")
    daemon.cli("agent", "send", "a", ASK)
    daemon.cli("agent", "wait", "a", "--state", "attention")
    assert "PermissionRequest" in daemon.cli("agent", "send", "a", "No, stop.", status=1).stderr
    for words in ("answer a y", "send a y"):
        assert inside(daemon, "sibling", f"gatewayd agent {words}")["exit_code"] == 1
    assert (
        acting_as(owner, sibling).call("agent.read", agent="a")["read"]["task_state"] == "attention"
    )
    assert "no key" in daemon.cli("agent", "answer", "a", "y", "yes", status=1).stderr
    daemon.cli("agent", "answer", "a", "7", "enter")
    daemon.cli("agent", "wait", "a")
    daemon.cli("agent", "send", "a", ASK)
    daemon.cli("agent", "wait", "a", "--state", "attention")
    daemon.cli("agent", "send", "a", "no")
    daemon.cli("agent", "wait", "a")
    heard = [row for row in daemon.cli("agent", "read", "a").stdout.split("\n") if "heard" in row]
    assert heard == ["heard: 7", "heard: no"]


@pytest.mark.parametrize("profile", ["agent", "trusted"])
def test_waiting_for_several_across_a_restart(daemon, profile):
    owner, go = daemon.nebula(), daemon.workspace / "go"
    start(owner, "a", profile=profile), start(owner, "b")
    daemon.cli("agent", "send", "a", "sh until [ -e go ]; do sleep 0.1; done")
    daemon.cli("agent", "send", "b", "-", input=FAIL)
    first = daemon.cli_json("agent", "wait", "--any")
    assert (first["agent"]["name"], first["outcome"], first["reason"]) == (
        "b",
        "failed",
        "no credit",
    )
    assert (
        "'a' is running"
        in daemon.cli("agent", "wait", "a", "b", "--timeout", "1ms", status=1).stderr
    )
    words = [GATEWAYD, "agent", "wait", "a", "b", "--json", "--timeout", "60s"]
    before = len(daemon.events(method="agent.get"))
    with subprocess.Popen(words, cwd=daemon.workspace, env=daemon.env, stdout=-1) as waiting:
        eventually(lambda: len(daemon.events(method="agent.get")) == before + 2)
        daemon.stop()
        go.touch()
        eventually(lambda: list(daemon.home.glob("**/.gatewayd-missed-hook-1")))
        daemon.start()
        assert [each["outcome"] for each in json.load(waiting.stdout)] == ["completed", "failed"]


def test_the_morning_after_a_reboot(daemon):
    other = daemon.make_repository(daemon.base / "other")
    for name, cwd in (("a", None), ("stopped", None), ("b", other)):
        daemon.cli("agent", "start", "claude", "--name", name, cwd=cwd)
        daemon.cli("agent", "wait", name, cwd=cwd)
    daemon.cli("agent", "stop", "stopped")
    daemon.kill()
    daemon.tmux("kill-server")
    daemon.start()
    home = daemon.user_home
    assert "resume --all` brings back a, b" in daemon.cli("agent", "list", cwd=home).stderr
    assert len(daemon.cli_json("agent", "resume", "--all", cwd=home)) == 2
    listed = daemon.cli_json("agent", "list", "--everywhere")
    assert {a["name"]: a["workspace"] for a in listed} == {
        "a": str(daemon.workspace),
        "b": str(other),
    }


def test_a_persons_new_shell_starts_in_the_agents_root(daemon):
    path = daemon.cli_json("agent", "start", "pi", "--worktree")["worktree"]["path"]
    assert '-c "#{@gatewayd_root}"' in daemon.tmux("list-keys", "-T", "prefix", "c")
    assert daemon.tmux("list-panes", "-a", "-F", "#{@gatewayd_root}") == f"{path}\n"


def test_pane_run_shows_output_and_logs_show_their_end(daemon):
    pane = daemon.cli("pane", "new").stdout.strip()
    assert daemon.cli("pane", "run", pane, "cat file", "--show").stdout == "one\n"
    assert len(daemon.cli("logs", "-n", "2").stdout.splitlines()) == 2

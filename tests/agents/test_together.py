"""What only some of the real programs do, and what they do with each other."""

import json
import re
import time

import pytest

from tests.support.daemon import eventually
from tests.support.history import state_of, write


def test_claude_delegates_to_codex_which_rebases_and_commits(bench):
    git = bench.daemon.git
    bench.start("codex", "worker", "--worktree")
    (bench.workspace / "upstream").write_text("new\n")
    git("add", ".")
    git("commit", "-qm", "upstream")
    work = (
        "echo a > a; git add a; git commit -qm one; git rebase main; git mv a b; git commit -m two"
    )
    # The task is read from a file, or Claude's model would take its script for its own.
    (bench.workspace / "task").write_text(f"Please [[run {work}]]\n")
    bench.start("claude", "lead")
    bench.send("Please [[run cat task | gatewayd agent delegate worker -]]", "lead")
    result = "".join(bench.heard("worker_output=")["prompts"])
    assert "worker completed" in result
    assert "Successfully rebased" in result
    assert git("log", "--format=%s", "pebrel/worker").split() == ["two", "one", "upstream", "first"]


@pytest.mark.parametrize("kind", ["claude", "codex", "pi", "gemini"])
def test_a_trust_screen_waits_for_a_person(bench, kind):
    other = bench.daemon.make_repository(bench.home / "other")
    (other / ".pi").mkdir()
    (other / ".pi/settings.json").write_text('{"defaultModel": "m2"}')
    bench.daemon.workspace = other
    before = {path: path.read_bytes() for path in settings_in(bench.home)}
    done = bench.cli("agent", "start", kind, "--name", "a", "--prompt", "Add it", status=1)
    assert "waiting for a person" in done.stderr
    assert "trust" in done.stderr.lower()
    assert bench.wait()["pane"]["task_state"] == "attention"
    assert bench.model.requests() == []
    bench.send("yes")
    bench.wait(state="idle")
    request = bench.turn("Add it")
    if kind == "pi":  # It takes a lock beside the project's settings, which are read-only.
        assert request["body"]["model"] == "m2"
    bench.start(kind, "b")
    bench.turn("No second question", "b")
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize("kind", ["claude", "codex"])
def test_one_undo_repairs_rm_and_reset_in_the_main_checkout(bench, kind):
    """The prompt is typed as a person would, so only the hook holds the agent back."""
    bench.start(kind)
    bench.turn("Hello")
    write(bench.workspace, {"notes.py": "precious\n", "file": "staged\n"})
    bench.daemon.git("add", "file")
    before, pane = state_of(bench.daemon), bench.info()["pane_id"]
    typed = "Please [[run rm notes.py; git reset --hard]]"
    bench.daemon.nebula().call("pane.prompt", pane_id=pane, text=typed, submit=False)
    eventually(lambda: "--hard]]" in bench.screen())
    bench.press("enter")
    bench.heard("rm notes.py")
    bench.allow_if_asked()
    assert state_of(bench.daemon) != before
    log = bench.cli("agent", "log", "a").stdout
    assert re.search(r"Bash +rm notes.py; git reset --hard", log) and "deleted   notes.py" in log
    bench.cli("undo", "a", "--yes")
    assert state_of(bench.daemon) == before


def settings_in(home):
    names = ".claude.json", ".codex/config.toml", ".gemini/trustedFolders.json"
    return [home / name for name in (*names, ".pi/agent/settings.json")]


def test_claudes_start_up_dialog_comes_after_its_hook(bench):
    (bench.home / ".claude/settings.json").write_text('{"permissions": {"defaultMode": "default"}}')
    done = bench.cli("agent", "start", "claude", "--prompt", "One\nTwo", status=1)
    assert "auto mode" in done.stderr
    bench.cli("agent", "answer", "claude", "escape")
    assert "One\nTwo" in "".join(bench.turn("One\nTwo", "claude")["prompts"])


@pytest.mark.parametrize(
    ("kind", "command"), [("claude", "mkfifo --version"), ("codex", "touch x")]
)
def test_dont_ask_again_is_kept_privately(bench, kind, command):
    (bench.workspace / ".claude").mkdir()
    (bench.workspace / ".claude/settings.json").write_text("{}")
    bench.start(kind)
    bench.send(f"Please [[ask {command}]]")
    bench.wait(state="attention")
    eventually(lambda: "ask again" in bench.screen())  # The hook comes before the dialog.
    bench.send("2")
    assert bench.wait()["outcome"] == "completed"
    bench.start(kind, "b")
    bench.turn(f"Please [[ask {command}]]", "b")
    assert not list(bench.home.glob(".codex/rules/*"))
    assert [path.name for path in (bench.workspace / ".claude").iterdir()] == ["settings.json"]


def test_claudes_own_sandbox_is_off_only_inside(bench):
    file = bench.home / ".claude/settings.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"sandbox": {"enabled": True}}))
    bench.cli("run", "--", "claude", "-p", "Please [[run echo MARK-$((6 * 7))]]")
    assert "MARK-42" in "".join(bench.model.requests()[-1]["results"])


def test_logins_that_the_programs_rewrite_reach_the_user(bench):
    bench.cli("run", "--", "codex", "login", "--with-api-key", input="sk-refreshed\n")
    assert "sk-refreshed" in (bench.home / ".codex/auth.json").read_text()
    login = bench.home / ".claude/.credentials.json"
    oauth = {"accessToken": "old", "expiresAt": 1 << 43, "scopes": ["user:inference"]}
    login.write_text(json.dumps({"claudeAiOauth": oauth}))
    add = "mcp", "add", "--transport", "http", "--client-id", "a", "--client-secret", "server"
    env = bench.daemon.env | {"MCP_CLIENT_SECRET": "refreshed"}
    bench.daemon.configure('profiles.agent.pass_env = ["MCP_CLIENT_SECRET"]')
    bench.cli("reload")
    bench.cli("run", "--", "claude", *add, "http://127.0.0.1:9/", env=env)
    assert "refreshed" in login.read_text()
    assert json.loads(login.read_text())["claudeAiOauth"] == oauth
    assert "127.0.0.1:9" not in (bench.home / ".claude.json").read_text()


def test_a_read_only_agent_reviews_and_changes_nothing(bench):
    bench.start("codex", "a", "--profile", "read-only")
    result = bench.result_of("run cat file; git log --format=%s; echo x > file; git tag t")
    assert "one" in result
    assert result.count("Read-only file system") == 2
    assert "is read-only" in json.dumps(bench.model.requests()[0]["body"])


def test_a_trusted_codex_keeps_its_own_sandbox(bench):
    bench.start("codex", "a", "--profile", "trusted")
    request = json.dumps(bench.turn("Hello")["body"])
    assert "workspace-write" in request
    assert "gatewayd sandbox" not in request


def test_a_task_that_claude_has_queued_gets_its_own_result(bench):
    bench.cli("agent", "start", "codex", "--name", "lead")
    bench.start("claude")
    bench.wait("lead")
    bench.send("Please [[hold first]]")
    bench.heard("[[hold first]]")
    bench.cli("agent", "delegate", "a", "The queued task", "--origin", "lead")
    bench.model.release("first")
    assert "The queued task" in "".join(bench.heard("worker_output=")["prompts"])
    bench.wait()
    bench.cli("agent", "delegate", "a", "/cost", "--origin", "lead")
    bench.heard("the task began no turn")
    bench.cli("agent", "delegate", "a", "!touch ran", "--origin", "lead", status=1)


def test_a_result_waits_until_the_origin_can_take_it(bench):
    bench.cli("agent", "start", "codex", "--name", "worker")
    bench.start("claude")
    bench.wait("worker")
    bench.cli("pane", "send", bench.info()["pane_id"], "!", "--no-enter")
    bench.cli("agent", "delegate", "worker", "Say $(touch ran)", "--origin", "a")
    bench.wait("worker", "finished")
    time.sleep(2)
    bench.press("backspace")
    assert "$(touch ran)" in "".join(bench.heard("worker_output=")["prompts"])
    assert not (bench.workspace / "ran").exists()


def test_a_box_in_shell_mode_gets_no_prompt(bench, kind):
    bench.start(kind)
    bench.turn("Mind the \\")
    assert "Mind the \\" in "".join(bench.model.requests()[-1]["prompts"])
    bench.cli("pane", "send", 1, "!", "--no-enter")
    time.sleep(1)
    assert "as a shell command" in bench.send("What does `touch ran` do?", status=1).stderr


def test_pi_is_at_work_while_it_retries(bench):
    file = bench.home / ".pi/agent/settings.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"retry": {"baseDelayMs": 500}}))
    bench.start("pi")
    bench.turn("Say: press Enter, or Esc to cancel [[fail 503]]", outcome="failed")
    assert not bench.daemon.events(event="agent.state", state="attention")


def test_without_its_hooks_claude_is_followed_by_its_screen(bench):
    bench.start("claude", "a", "--", "--settings", '{"disableAllHooks": true}')
    assert "Hello" in "".join(bench.turn("Hello")["prompts"])


def test_a_trusted_gemini_is_followed_by_its_screen(bench):
    bench.start("gemini", "a", "--profile", "trusted")
    assert "Hello" in "".join(bench.turn("Hello")["prompts"])
    assert not (bench.home / ".gemini/extensions").exists()

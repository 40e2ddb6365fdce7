import json
import os
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.agents import PROGRAMS, acting_as, install_stand_ins, start, turn, wait
from tests.support.clients import Refusal
from tests.support.daemon import eventually

RESUMES = {"codex": "resume x-session-1", "cursor": "--resume=x-session-1"}
RESUMES |= dict.fromkeys(("claude", "gemini", "omp"), "--resume x-session-1")
RESUMES |= dict.fromkeys(("opencode", "pi", "kimi"), "--session x-session-1")


def test_every_kind_resumes_and_ends_its_turn(daemon, owner):
    for kind in PROGRAMS:
        owner.call("agent.start", name=kind, kind=kind.upper(), resume_session_id="x-session-1")
    for kind in PROGRAMS:
        if kind == "cursor":  # It has no hooks, so it is only ever seen.
            eventually(lambda: owner.call("agent.get", agent="cursor")["agent"]["observed"])
        else:
            pane = turn(
                owner, kind, "hello"
            )  # At once: it must wait for the program, not the shell.
            assert (pane["task_state"], pane["agent"]["state_source"]) == ("finished", "hook")
            assert (pane["agent"]["name"], pane["agent"]["session_id"]) == (kind, "x-session-1")
        eventually(
            lambda kind=kind: (
                f"arguments: {RESUMES[kind]}"
                in owner.call("agent.read", agent=kind)["read"]["text"]
            )
        )
    assert [row["agent"]["kind"] for row in owner.call("agents.list")["agents"]] == list(PROGRAMS)
    assert {event["grant"] for event in daemon.events(method="hook")} == set(PROGRAMS) - {"cursor"}
    assert len(owner.call("runtime.describe")["capabilities"]) == 32


def test_an_agent_has_its_own_grant_and_only_its_own_state(daemon, owner):
    settings = daemon.user_home / ".claude" / "settings.json"
    settings.parent.mkdir()
    settings.write_text("{}")
    first, _ = start(owner, "first"), start(owner, "second", "codex")
    turn(
        owner,
        "first",
        "sh ls -a ~ > seen; cd ~/.claude; echo kept > .credentials.json; echo x > settings.json",
    )
    assert (daemon.user_home / ".claude/.credentials.json").read_text() == "kept\n"
    assert settings.read_text() == "{}"
    assert ".codex" not in (daemon.workspace / "seen").read_text()

    def after_the_hook():
        rows = owner.call("pane.procs", pane_id=first["pane_id"])["processes"]
        return len(rows) == 2 and rows

    processes = eventually(after_the_hook)
    assert [process.get("agent_kind") for process in processes] == [None, "claude"]
    assert owner.call("agent.paste", agent="first", text="pasted")["action"]["input"] == "paste"

    daemon.cli("revoke", "first")
    assert not psutil.pid_exists(processes[1]["pid"])
    assert owner.call("agent.get", agent="first")["agent"]["closed_reason"] == "pane_closed"
    assert turn(owner, "second", "still here")["task_state"] == "finished"


def test_identity_errors_also_during_a_wait(owner):
    def waiting(agent):
        params = {"generation": agent["generation"], "state": "attention", "timeout_ms": 25_000}
        return owner.begin("agent.wait", agent=agent["agent_id"], **params)

    first = start(owner, "a")
    with pytest.raises(Refusal, match="agent_name_conflict"):
        start(owner, "a")
    with pytest.raises(Refusal, match="agent_identity_mismatch") as refusal:
        wait(owner, "a", "idle", generation=7)
    assert refusal.value.details["actual_generation"] == 1
    with pytest.raises(Refusal, match="timeout"):
        wait(owner, "a", "finished", timeout_ms=1)

    call = waiting(first)
    stranger = {"hook_event_name": "PermissionRequest", "session_id": "another"}
    owner.call("agent.prompt", agent="a", text=f"hook {json.dumps(stranger)}")
    owner.call(
        "agent.prompt",
        agent="a",
        text=f"hook {json.dumps(stranger | {'hook_event_name': 'SessionStart'})}",
    )
    eventually(lambda: owner.call("agent.get", agent="a")["agent"]["session_id"] == "another")
    owner.call("agent.prompt", agent="a", text="exit")
    with pytest.raises(Refusal, match="agent_exited"):
        owner.finish(call)
    with pytest.raises(Refusal, match="agent_not_found"):
        owner.call("agent.prompt", agent="a", text="x")

    second = start(owner, "a")
    with pytest.raises(Refusal, match="agent_exited"):
        wait(owner, "a", "idle", generation=1)
    call = waiting(second)
    owner.call("agent.prompt", agent="a", text="exit")
    with pytest.raises(Refusal, match="agent_exited"):
        owner.finish(call)

    third = start(owner, "a", pane_id=second["pane_id"])
    assert (third["generation"], third["pane_id"]) == (3, second["pane_id"])
    call = waiting(third)
    acting_as(owner, third).call("pane.exec", pane_id=third["pane_id"], argv=["true"])
    os.kill(owner.call("pane.procs", pane_id=third["pane_id"])["root_pid"], 9)
    with pytest.raises(Refusal, match="pane_exited"):
        owner.finish(call)


def test_starting_in_a_pane_replaces_its_shell_once(daemon, owner):
    pane = owner.new_pane()
    owner.call("pane.run", pane_id=pane, command="echo private-$((6 * 7)); seq 100")
    split = owner.call("pane.split", direction="left_right")["action"]["pane_id"]
    for name, where in (("a", split), ("b", pane)):
        start(owner, name, pane_id=where)
        assert owner.screen(where).count("arguments:") == 1
    assert "private-42" not in owner.screen(pane)
    turn(owner, "b", f"sh test -e {daemon.home}/state || touch sandboxed")
    assert (daemon.workspace / "sandboxed").exists()
    with pytest.raises(Refusal, match="run_in_progress"):
        start(owner, "c", pane_id=pane)


def test_a_sandboxed_caller_gets_no_more_than_it_has(daemon, owner):
    owners_pane = owner.new_pane()
    daemon.grant("taken")
    (daemon.workspace / "src").mkdir()
    (daemon.workspace / "way-out").symlink_to(daemon.base)
    caller = daemon.nebula(daemon.grant("caller", write=["src"]))
    for params, code in [
        ({"pane_id": owners_pane}, "target_not_found"),
        ({"cwd": str(daemon.base)}, "outside_workspace"),
        ({"cwd": "way-out"}, "outside_workspace"),
        ({"profile": "trusted"}, "owner_only"),
        ({"name": "taken"}, "agent_name_conflict"),
        ({"name": "owner"}, "agent_name_conflict"),
        ({"name": "caller"}, "agent_name_conflict"),
        ({"resume_session_id": "--yolo"}, "agent_resume_unsupported"),
        ({"resume_session_id": "x; touch ran"}, "agent_resume_unsupported"),
        ({"kind": "aider"}, "agent_launch_unsupported"),
        ({"kind": "sh"}, "invalid_params"),
    ]:
        with pytest.raises(Refusal, match=code):
            caller.call("agent.start", **{"name": "child", "kind": "pi"} | params)
    with pytest.raises(Refusal, match="out_of_scope"):
        caller.call("agent.fork", name="child", kind="pi", source_cwd=str(daemon.workspace))
    name = "#(touch ran); $(touch ran) 界"
    start(caller, name, "pi")
    turn(caller, name, "sh touch outside src/inside")
    assert [p.name for p in daemon.workspace.glob("**/*side")] == ["inside"]
    assert daemon.admin().revoke("caller").ended["grants"] == 2


def test_text_for_a_missing_agent_never_reaches_its_shell(unstarted):
    unstarted.configure('[kinds.pi]\ncommand = ["no-such-program"]')
    owner = unstarted.start().nebula()
    owner.call("agent.start", name="a", kind="pi")
    with pytest.raises(Refusal, match="invalid_target"):
        owner.call("agent.prompt", agent="a", text="touch ran")
    assert not (unstarted.workspace / "ran").exists()


def test_the_screen_gives_the_state_without_hooks(owner):
    pane = owner.new_pane()
    owner.call("pane.prompt", pane_id=pane, text="codex")  # By hand, so with no hook.
    idle = eventually(
        lambda: [a for a in owner.call("agents.list")["agents"] if a["task_state"] == "idle"]
    )
    assert (idle[0]["agent"]["state_source"], "name" in idle[0]["agent"]) == ("screen", False)
    for screen, state in [
        ("Allow command?|› 1. Yes (y)|Press enter to confirm", "attention"),
        ("• Working (3s • esc to interrupt)", "running"),
        ("This step needs approval first (y/n).|› ", "finished"),
    ]:
        owner.call("pane.prompt", pane_id=pane, text=f"show {screen}", submit=False)
        owner.call("pane.send_key", pane_id=pane, key="enter")  # As a person would.
        owner.call("pane.wait", pane_id=pane, state=state, timeout_ms=20_000)
        eventually(lambda: owner.panes()[pane]["agent"]["state_source"] == "screen")


def test_agents_outlive_a_restart_and_resume_after_a_reboot(daemon, owner):
    daemon.cli("agent", "start", "claude", "--name", "a", "--worktree", "--profile", "trusted")
    daemon.cli("agent", "send", "a", "hello")
    assert daemon.cli("agent", "wait", "a").stdout == "finished\n"
    daemon.stop()

    hook = [daemon.home / "run/api/bin/gatewayd-hook", "claude"]
    env = {"PEBREL_PANE_ID": "1", "GATEWAYD_CONTROL_SOCKET": str(daemon.home / "run/admin.sock")}
    down = subprocess.run(hook, input=b"{}", env=env, capture_output=True)
    assert (down.returncode, down.stdout, down.stderr) == (0, b"", b"")

    daemon.start()
    assert daemon.cli_json("agent", "list")[0]["state"] == "finished"
    assert turn(owner, "a", "again")["task_state"] == "finished"
    daemon.kill()
    daemon.tmux("kill-server")
    subprocess.run(["rm", "-r", daemon.home / "run"], check=True)
    daemon.start()
    assert daemon.cli_json("agent", "list", "--all")[0]["state"] == "pane_exited"
    resumed = daemon.cli_json("agent", "resume", "a")["agent"]
    assert (resumed["generation"], resumed["worktree"]["branch"]) == (2, "pebrel/a")
    eventually(lambda: "--resume claude-session-1" in daemon.cli("agent", "read", "a").stdout)
    assert daemon.cli_json("agent", "list")[0]["profile"] == "trusted"
    assert daemon.cli_json("agent", "stop", "a")["ended"]["panes"] == 1


@pytest.mark.timeout(300)
@pytest.mark.repetitive
def test_ten_agents_started_and_stopped_fifty_times_leave_nothing(unstarted):
    install_stand_ins(unstarted)
    unstarted.configure('[kinds.omp]\ncommand = ["cat"]')
    daemon = unstarted.start(strict=False)
    owner, process, names = daemon.nebula(), psutil.Process(daemon.process.pid), list("abcdefghij")

    def cycle():
        for call in [owner.begin("agent.start", name=name, kind="omp") for name in names]:
            with call:
                assert b'"ok":true' in call.read()
        for name in names:
            daemon.admin().revoke(name)

    def descriptors_at_rest():
        """The daemon renews its watch on the runtime directory when tmux deletes a file there."""
        with suppress(FileNotFoundError):
            held = list(map(os.readlink, Path(f"/proc/{process.pid}/fd").iterdir()))
            return not process.children() and "anon_inode:inotify" in held and len(held)

    cycle()
    descriptors = eventually(descriptors_at_rest)
    for _ in range(49):
        cycle()
    eventually(lambda: not process.children() and process.num_fds() <= descriptors)
    assert owner.panes() == {}
    assert len(list((daemon.home / "run" / "g").iterdir())) == 1
    assert list((daemon.home / "cache" / "tmp").iterdir()) == []

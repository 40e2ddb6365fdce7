"""A command that needs the daemon starts it, and adds the repository that it is in."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from gateway.system.lock import lock_holder
from tests.support.agents import install_stand_ins
from tests.support.daemon import GATEWAYD


def workspaces(daemon):
    return [workspace["path"] for workspace in daemon.cli_json("workspace", "list")]


def is_running(daemon):
    return lock_holder(daemon.paths().state) is not None


@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("run -- echo hi", "hi\n"),
        ("agent start claude --name a", "started a"),
        ("pane new", "1\n"),
        ("check", "allow\n"),
        ("memory remember note", "m-"),
    ],
)
def test_each_starts_it_with_one_line(unstarted, command, printed):
    daemon = unstarted
    install_stand_ins(daemon)
    (daemon.workspace / "src").mkdir()
    done = daemon.cli(*command.split(), cwd=daemon.workspace / "src")
    assert done.stdout.startswith(printed)
    own = "no changed file to check\n" if command == "check" else ""
    assert done.stderr == f"gatewayd: started the daemon; serving {daemon.workspace}\n{own}"
    assert daemon.cli("run", "--", "true").stderr == ""

    other = daemon.make_repository(daemon.base / "other")
    assert daemon.cli(*command.split(), cwd=other).stderr == f"gatewayd: serving {other}\n{own}"
    assert workspaces(daemon) == [str(daemon.workspace), str(other)]


def test_several_at_once_all_succeed(unstarted):
    daemon, other = unstarted, unstarted.make_repository(unstarted.base / "other")
    commands = ["run -- true", "start", "memory remember note", "start", "pane new"]
    with ThreadPoolExecutor(10) as pool:
        calls = [
            pool.submit(daemon.cli, *command.split(), cwd=cwd)
            for command in commands
            for cwd in (daemon.workspace, other)
        ]
    assert all(len(call.result().stderr.splitlines()) <= 1 for call in calls)
    assert len(daemon.events(event="daemon.started")) == 1
    assert sorted(workspaces(daemon)) == [str(other), str(daemon.workspace)]


def test_what_never_starts_it(unstarted):
    daemon = unstarted
    for command in ("status", "stop", "logs", "doctor", "reload", "revoke a", "pane list"):
        daemon.cli(*command.split(), status=None)
        assert not is_running(daemon), command

    # Not even one that has cleared its environment.
    script = 'touch ready; read go; gatewayd memory list; gatewayd start; env -i "$0" memory list'
    script += "; ls -A ~/.local/state"
    daemon.start()
    argv = [GATEWAYD, "run", "--", "sh", "-c", f"echo; {script}", GATEWAYD]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(argv, cwd=daemon.workspace, env=daemon.env, text=True, **pipes) as run:
        run.stdout.readline()
        daemon.stop()
        _, said = run.communicate("go\n", timeout=60)
    assert said.count("not running") == 3 and "started" not in said
    assert not is_running(daemon)


def test_a_config_key_turns_it_off(unstarted):
    daemon = unstarted
    daemon.configure("daemon.autostart = false")
    assert "gatewayd start" in daemon.cli("run", "--", "true", status=1).stderr
    assert "gatewayd start" in daemon.cli("memory", "list", status=1).stderr
    assert not is_running(daemon)
    other = daemon.start().make_repository(daemon.base / "other")
    assert "workspace add" in daemon.cli("pane", "new", cwd=other, status=1).stderr


def test_a_failure_to_start_names_its_cause_and_is_no_verdict(unstarted):
    unstarted.configure("log.keep = 0")
    assert "log.keep" in unstarted.cli("run", "--", "true", status=1).stderr
    assert unstarted.cli_json("check", status=3)["decision"] == "indeterminate"
    unstarted.configure("")
    (unstarted.home / "state").mkdir(exist_ok=True)
    (unstarted.home / "state" / "state.db").write_text("not a database, but long enough to look")
    assert "state.db cannot be used" in unstarted.cli("pane", "new", status=1).stderr


def test_a_plain_folder_is_added_unless_it_is_wider_than_a_project(unstarted):
    daemon = unstarted
    (notes := daemon.base / "notes").mkdir()
    (shared := daemon.base / "shared").mkdir()
    shared.chmod(0o1777)
    (projects := daemon.base / "projects").mkdir()
    daemon.make_repository(projects / "one")
    (keys := daemon.user_home / ".ssh").mkdir()
    for wide in (daemon.user_home, projects, shared, keys):
        assert "workspace add" in daemon.cli("memory", "list", cwd=wide, status=1).stderr
    daemon.cli("memory", "list", cwd=notes)
    daemon.cli("memory", "list", "--workspace", projects)
    daemon.cli("memory", "list", cwd=projects / "one")
    assert workspaces(daemon) == [str(notes), str(projects)]


def test_a_daemon_that_a_git_hook_started_keeps_nothing_of_that_commit(unstarted):
    daemon = unstarted
    hook = daemon.workspace / ".git/hooks/pre-commit"
    hook.write_text("#!/bin/sh\nexec gatewayd check --staged\n")
    hook.chmod(0o755)
    (daemon.workspace / "file").touch()
    daemon.git("add", "file")
    daemon.git("commit", "-qm", "first", "--author", "Other <other@example.invalid>")
    server = psutil.Process(daemon.admin().status().pid)
    assert [name for name in server.environ() if name.startswith("GIT_")] == []
    assert server.cwd() == "/" and os.getsid(server.pid) != os.getsid(0)


def test_reload_says_whether_the_config_was_taken(daemon):
    (daemon.workspace / "notes").touch()
    daemon.grant("a")
    daemon.configure('protected.secrets = ["notes"]')
    assert "reloaded" in daemon.cli("reload").stdout
    daemon.configure("x = 1")
    refused = daemon.cli("reload", status=1).stderr
    assert "keeping the old config" in refused and "x: unknown key" in refused
    assert not json.loads(daemon.cli("why", "a", "read", "notes", "--json", status=1).stdout)[
        "allowed"
    ]


def test_a_daemon_that_hangs_is_reported_and_can_be_stopped(daemon):
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        assert f"pid {daemon.process.pid}" in daemon.cli("status", status=1).stderr
        assert "stopped" in daemon.cli("stop").stdout
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    assert daemon.process.wait(20) == 0


def test_it_starts_with_the_config_that_the_last_daemon_was_given(unstarted):
    daemon, config = unstarted, unstarted.base / "mine.toml"
    config.write_text('protected.secrets = ["prod.cfg"]')
    (daemon.workspace / "prod.cfg").write_text("secret")
    daemon.start("--config", config, strict=False).stop()
    done = daemon.cli("run", "--", "cat", "prod.cfg")
    assert done.stdout == "" and f"--config={config}" in done.stderr
    daemon.cli("stop")
    config.write_text("daemon.autostart = false")
    assert "not running" in daemon.cli("run", "--", "true", status=1).stderr


def test_a_plain_folder_that_was_not_asked_for_takes_in_no_repository(unstarted):
    daemon, source = unstarted, unstarted.base / "source"
    (source / "team").mkdir(parents=True)
    first, second = (daemon.make_repository(source / "team" / name) for name in ("one", "two"))
    daemon.cli("memory", "list", cwd=source)
    daemon.cli("restart")
    daemon.cli("run", "--", "test", "-e", second, cwd=first, status=1)
    daemon.cli("workspace", "add", source)
    daemon.cli("run", "--", "test", "-e", first, cwd=second)


def test_a_worktree_does_not_add_the_home_directory(unstarted):
    daemon, worktree = unstarted, unstarted.base / "dotfiles"
    for command in ("init -q", "commit -q --allow-empty -m x", f"worktree add -q {worktree}"):
        daemon.git(*command.split(), cwd=daemon.user_home)
    assert "one project" in daemon.cli("memory", "list", cwd=worktree, status=1).stderr


def test_doctor_sees_that_the_first_command_had_a_poor_path(unstarted):
    unstarted.cli("memory", "list", env=unstarted.env | {"PATH": "/nowhere"})
    assert "PATH lacks tmux, bwrap" in unstarted.doctor(1)["daemon"]["detail"]
    unstarted.cli("restart")
    unstarted.doctor()

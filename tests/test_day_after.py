"""A logout, a cleaner of temporary files and a reinstall, under running agents."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import gateway
from gateway.client import AdminClient, MemoryClient
from tests.support.agents import install_stand_ins, start, turn
from tests.support.daemon import eventually, not_as_root
from tests.support.needs import need_program


def reaches_the_daemon(daemon, name):
    """Through the agent's hook, which ends the turn, and through the command in its sandbox.

    Its Git config is in the runtime directory too.
    """
    note = os.urandom(4).hex()
    pane = turn(
        daemon.nebula(), name, f"sh git config user.name && gatewayd memory remember {note}"
    )
    return pane["task_state"] == "finished" and bool(daemon.ee().search(note)["results"])


def log_out(login):
    shutil.rmtree(login)
    login.parent.chmod(0o555)  # As /run/user is to all but root.


def log_in(login):
    login.parent.chmod(0o755)
    login.mkdir(0o700)


@pytest.fixture
def login(unstarted):
    install_stand_ins(unstarted)
    directory = unstarted.use_xdg_directories()
    yield directory
    directory.parent.chmod(0o755)


@not_as_root
def test_a_logout_and_the_next_login(unstarted, login):
    daemon = unstarted.start()
    start(daemon.nebula(), "a")
    daemon.grant("b")
    log_out(login)
    assert "has been removed" in daemon.cli("status", status=1).stderr
    assert "log in again" in daemon.doctor(1)["sockets"]["fix"]
    daemon.cli("revoke", "b")

    log_in(login)
    eventually(lambda: daemon.events(event="sandbox.remounted"))
    eventually(lambda: daemon.tmux("list-panes"))
    assert reaches_the_daemon(daemon, "a")
    daemon.doctor()
    assert len(daemon.events(event="fault")) == 1


@not_as_root
@pytest.mark.parametrize("starts_logged_out", [False, True])
def test_a_logout_with_no_daemon_loses_no_pane(unstarted, login, starts_logged_out):
    daemon = unstarted.start()
    start(daemon.nebula(), "a")
    log_out(login)
    assert "stopped" in daemon.cli("stop").stdout
    assert "lost its socket" in daemon.doctor(1)["panes"]["detail"]
    if starts_logged_out:  # As from cron.
        assert daemon.cli("run", "--", "echo", "hi").stdout == "hi\n"
        assert "panes" in [
            c for c, found in daemon.doctor(1).items() if found["result"] == "failed"
        ]
        log_in(login)
        eventually(lambda: daemon.cli("pane", "list", status=None).returncode == 0)
    else:
        log_in(login)
        assert reaches_the_daemon(daemon.start(), "a")
    assert [(a["name"], a["active"]) for a in daemon.cli_json("agent", "list")] == [("a", True)]


def test_stop_and_revoke_need_no_socket(daemon):
    daemon.nebula(daemon.grant()).new_pane()
    daemon.process.send_signal(signal.SIGSTOP)  # So that it puts none back.
    for path in daemon.home.rglob("admin.sock"):
        path.unlink()
    try:
        assert "cannot be reached" in daemon.doctor(1)["daemon"]["detail"]
        assert "was killed" in daemon.cli("revoke", "--all", status=1).stderr
    finally:
        assert "stopped" in daemon.cli("stop").stdout


def test_a_session_with_another_runtime_directory_finds_the_daemon_and_its_panes(unstarted, login):
    daemon = unstarted.start()
    start(daemon.nebula(), "a")
    from_cron = {name: value for name, value in daemon.env.items() if name != "XDG_RUNTIME_DIR"}
    daemon.cli("restart", env=from_cron)
    assert daemon.cli_json("status", env=from_cron)["sockets"]["pi"].startswith(str(login))
    assert reaches_the_daemon(daemon, "a")


def test_a_new_file_system_over_the_runtime_directory(unstarted, login):
    """As at a login. It removes nothing, so only the table of mounts shows it."""
    script = """gatewayd start >/dev/null; mount -t tmpfs -o mode=700 new "$XDG_RUNTIME_DIR"
        for _ in $(seq 200); do
            [ -S "$XDG_RUNTIME_DIR/gatewayd/admin.sock" ] && break; sleep 0.1
        done
        gatewayd status; gatewayd stop"""
    argv = [need_program("unshare"), "--map-root-user", "--mount", "sh", "-ec", script]
    subprocess.run(argv, env=unstarted.env, cwd=unstarted.workspace, check=True)
    assert unstarted.events(event="sockets.restored")


@pytest.mark.parametrize("takes", [Path.is_file, Path.is_socket, Path.is_dir])
def test_a_cleaner_of_temporary_files(unstarted, takes):
    install_stand_ins(unstarted)
    daemon = unstarted.start()
    start(daemon.nebula(), "a")
    found = [*daemon.home.glob("run/**/*"), *daemon.home.glob("ee/*")]
    taken = [path for path in found if takes(path)]
    for path in taken:
        shutil.rmtree(path, ignore_errors=True) if takes is Path.is_dir else path.unlink()
    eventually(lambda: all(map(takes, taken)))
    daemon.doctor()
    assert reaches_the_daemon(daemon, "a")


def test_what_a_sandbox_is_given_again_is_read_only(daemon):
    nebula = daemon.nebula(daemon.grant())
    pane = nebula.new_pane()

    def status_of(command):
        return nebula.call("pane.run", pane_id=pane, command=command)["run"]["exit_code"]

    assert status_of("true") == 0
    shutil.rmtree(daemon.home / "run", ignore_errors=True)  # It is being restored.
    eventually(lambda: daemon.events(event="sandbox.remounted"))
    assert status_of("gatewayd status") == 0
    assert status_of('touch "$GATEWAYD_GRANT_DIR/x" || touch "$PEBREL_BIN_DIR/x"') == 1
    assert status_of(f"test -e {daemon.home}/run/admin.sock") == 1


def install(prefix):
    """As `uv tool install --reinstall` does: a new virtual environment at the same path."""
    shutil.rmtree(prefix, ignore_errors=True)
    venv.create(prefix, symlinks=True)
    [packages] = prefix.glob("lib/python*/site-packages")
    shutil.copytree(Path(gateway.__file__).parent, packages / "gateway")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    command = prefix / "bin" / "gatewayd"
    command.write_text(f"#!{prefix}/bin/python\nfrom gateway.cli import main\nmain()\n")
    command.chmod(0o755)
    return packages / "gateway"


def test_a_reinstall(unstarted, monkeypatch):
    daemon, prefix = unstarted, unstarted.user_home / ".local/share/uv/tools/gatewayd"
    install(prefix)
    install_stand_ins(daemon)
    usual = str(Path(sys.executable).with_name("gatewayd"))
    monkeypatch.setattr("tests.support.daemon.GATEWAYD", str(prefix / "bin" / "gatewayd"))
    start(daemon.start().nebula(), "a")

    shutil.rmtree(prefix)
    assert turn(daemon.nebula(), "a", "the hook needs none of it")["task_state"] == "finished"
    report = subprocess.run([usual, "doctor"], env=daemon.env, capture_output=True, text=True)
    assert report.returncode == 1 and "has been removed" in report.stdout

    with (install(prefix) / "text.py").open("w") as changed:
        changed.write("# A later release.\n")
    eventually(lambda: daemon.events(event="sandbox.remounted"))
    assert "gatewayd restart" in daemon.doctor(1)["daemon"]["fix"]
    assert reaches_the_daemon(daemon, "a")
    daemon.cli("restart")
    assert reaches_the_daemon(daemon, "a")
    daemon.doctor()


def test_the_hook_exits_0_whatever_is_wrong(daemon):
    hook, program = daemon.paths().hook, daemon.paths().hook_program
    script = hook.read_text()
    for broken in (
        script,  # Outside any pane.
        script.replace(str(program), "/missing/hook.py"),
        script.replace(os.path.realpath(sys.executable), "/missing/python"),
    ):
        argv = ["/bin/sh", "-c", broken, "hook", "claude"]
        done = subprocess.run(argv, input=b"{}", capture_output=True, env={})
        assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_a_reinstall_at_another_path(unstarted, monkeypatch):
    daemon, first, second = unstarted, unstarted.base / "first", unstarted.base / "second"
    install_stand_ins(daemon)
    install(first), install(second)
    monkeypatch.setattr("tests.support.daemon.GATEWAYD", str(first / "bin" / "gatewayd"))
    start(daemon.start().nebula(), "a")
    monkeypatch.setattr("tests.support.daemon.GATEWAYD", str(second / "bin" / "gatewayd"))
    daemon.cli("restart")
    assert turn(daemon.nebula(), "a", "the hook works")["task_state"] == "finished"
    assert daemon.doctor(1)["sockets"]["detail"].endswith("no longer reach gatewayd: a")


def test_a_command_that_comes_straight_after_a_cleaner_works(daemon):
    for folder in ("run", "ee"):
        shutil.rmtree(daemon.home / folder, ignore_errors=True)  # It is being restored.
    spare = AdminClient(daemon.workspace, socket=daemon.paths().spare_admin_socket)
    assert MemoryClient(spare.access().ee, "test").call("echo", a=1) == {"a": 1}


def test_a_socket_that_another_program_holds_is_reported_and_then_taken(daemon):
    daemon.stop()
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(daemon.paths().ee_socket(str(daemon.workspace))))
        other.listen()
        daemon.cli("start", cwd=daemon.user_home)
        assert "another process is serving" in daemon.doctor(1)["sockets"]["detail"]
    daemon.doctor()
    daemon.cli("memory", "search", "anything")

import signal
import sqlite3
import stat
import subprocess
from contextlib import closing, suppress

import psutil
import pytest

from tests.support.clients import Closed, Refusal
from tests.support.daemon import eventually


def sockets(daemon):
    return [path for path in daemon.home.rglob("*.sock") if path.name != "tmux.sock"]


def test_everything_is_private_and_a_second_launch_harms_nothing(daemon):
    grant = daemon.grant()
    daemon.ee(grant).call("write", content="a note")
    for path in daemon.home.rglob("*"):
        if path in sockets(daemon) or path.is_dir():
            assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path
        elif path.is_file():
            assert not path.stat().st_mode & 0o077, path
    assert [path.name for path in daemon.workspace.iterdir()] == [".git"]

    assert f"already running (pid {daemon.process.pid})" in daemon.cli(status=1).stderr
    (daemon.home / "state").rename(daemon.home / "elsewhere")  # The same sockets, other state.
    refused = daemon.cli(status=1).stderr
    assert "another process is serving" in refused or "already running" in refused
    assert daemon.ee(grant).call("telemetry")["memories"] == 1
    assert daemon.admin().status().pid == daemon.process.pid


def test_stale_sockets_are_recovered_and_stop_removes_them(daemon):
    grant, before = daemon.grant(), sorted(sockets(daemon))
    daemon.kill()
    assert sorted(sockets(daemon)) == before
    assert "not running" in daemon.cli("status", status=1).stderr
    daemon.start()
    assert daemon.ee(grant).call("echo", a=1) == {"a": 1}
    daemon.cli("stop")
    assert daemon.process.poll() == 0
    assert sockets(daemon) == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_a_call_finish_and_refuses_new_ones(daemon, number):
    ee = daemon.ee()
    ee.call("write", content="opens the store")
    (store,) = (daemon.home / "data" / "memory").glob("*.db")
    late = daemon.ee()
    with closing(sqlite3.connect(store, isolation_level=None)) as busy:
        busy.execute("BEGIN IMMEDIATE")
        receive, ee.receive = ee.receive, lambda: None
        ee.request("write", {"content": "under way"})
        late.call("echo"), late.call("echo")  # By now the daemon has read the write.
        daemon.process.send_signal(number)
        eventually(lambda: not sockets(daemon))
        with pytest.raises(Refusal, match="stopping"):
            late.call("echo")
    assert receive()["result"]["created"]
    assert daemon.process.wait(30) == 0
    with pytest.raises(Closed):
        late.call("echo")
    assert daemon.events()[-1]["event"] == "daemon.stopped"


def test_start_up_failures_name_their_cause(unstarted):
    def refusal(*args, **env):
        return unstarted.cli(*args, status=1, env=unstarted.env | env).stderr

    assert "too long" in refusal(GATEWAYD_HOME=str(unstarted.base / ("x" * 90)))
    (unstarted.workspace / "c.toml").touch()
    assert "inside the workspace" in refusal("--config", "c.toml")
    with closing(sqlite3.connect(unstarted.home / "state" / "state.db")) as db:
        db.execute("PRAGMA user_version = 99")
    assert "upgrade gatewayd" in refusal()
    unstarted.configure("[log]\nkep = 1")
    assert "log.kep" in refusal()
    assert sockets(unstarted) == []


def test_a_call_that_outlasts_the_drain_is_cancelled(daemon):
    nebula, started = daemon.nebula(), daemon.workspace / "pid"
    argv = ["sh", "-c", f"echo $$ > {started}; exec sleep 100"]
    with nebula.begin("pane.exec", pane_id=nebula.new_pane(), argv=argv, timeout_ms=100_000):
        pid = int(eventually(lambda: started.exists() and started.read_text()))
        daemon.stop()
    (event,) = daemon.events(method="pane.exec")
    assert (event["outcome"], event["reason"]) == ("cancelled", "shutting_down")
    assert not psutil.pid_exists(pid)


def test_signals_that_come_while_it_stops_leave_the_stop_clean(daemon):
    while daemon.process.poll() is None:
        daemon.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            daemon.process.wait(0.002)
    assert daemon.process.returncode == 0

"""The short, seeded form of `scripts/soak`, and what the fault runs have found."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from tests.support.daemon import eventually
from tests.support.needs import need_program
from tests.support.processes import is_alive

SCRIPTS = Path(__file__).parents[1] / "scripts"


@pytest.mark.parametrize("run", ["crowd", "crashes", "undos", "disks", "upsets", "clock", "limits"])
def test_short_run(run):
    if program := {"disks": "unshare", "clock": "faketime"}.get(run):
        need_program(program)
    command = [sys.executable, "-m", "soaking", "--short", run]
    env = os.environ | {"TMPDIR": "/tmp"}  # Socket paths must be short.
    done = subprocess.run(command, cwd=SCRIPTS, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith(f"{run}: ")


def test_a_grant_whose_agent_was_never_stored_ends_at_restart(unstarted):
    daemon = unstarted
    daemon.configure('kinds.codex.command = ["sh", "-c", "exec cat"]')
    plain = daemon.start().grant("plain")
    daemon.nebula().call("agent.start", name="worker", kind="codex")
    daemon.kill()
    daemon.tmux("kill-server")
    with closing(sqlite3.connect(daemon.home / "state" / "state.db")) as db, db:
        db.execute("DELETE FROM records WHERE kind = 'agent'")
    daemon.start()
    eventually(lambda: daemon.events(event="grant.ended", grant="worker"))
    daemon.nebula().call("agent.start", name="worker", kind="codex")
    daemon.nebula(plain).call("runtime.snapshot")


def test_a_killed_daemon_leaves_its_panes_and_no_tmux_client(daemon):
    pane = daemon.nebula().new_pane()
    (client,) = psutil.Process(daemon.process.pid).children()
    client.suspend()  # As stuck as one whose output has nowhere to go.
    daemon.kill()
    eventually(lambda: not is_alive(client.pid))
    assert daemon.start().nebula().call("pane.run", pane_id=pane, command="true")["run"]


def test_searches_stuck_on_a_fifo_do_not_stop_another_workspace(daemon):
    other = daemon.make_repository(daemon.base / "other")
    (other / "file").write_text("needle")
    daemon.cli("workspace", "add", other)
    os.mkfifo(daemon.workspace / ".gitignore")
    stuck, process = daemon.pi(), psutil.Process(daemon.process.pid)
    for _ in range(16):
        stuck.invoke("search", {"path": ".", "query": "needle"})
    eventually(lambda: len(process.children()) >= 4)
    assert daemon.pi(daemon.grant("b", other)).call("search", path=".", query="needle")["matches"]
    assert not daemon.events(method="fs.search", reason="timeout")

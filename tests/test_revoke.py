"""When a revoke exits 0 nothing of the grant runs, whatever else is broken."""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, closing

import psutil
import pytest

from gateway.client import ClientError
from tests.support.agents import install_stand_ins
from tests.support.clients import Refusal
from tests.support.daemon import GATEWAYD, eventually
from tests.support.processes import descendants_named, is_alive, marked_with


@pytest.fixture
def word():
    """On the command line of each process that a test's grants leave running."""
    word = f"600.{secrets.randbelow(10**12)}"
    yield word
    for pid in marked_with(word):
        os.kill(pid, signal.SIGKILL)


def busy_pane(daemon, word, name="a", **options):
    """A grant with a pane that has a detached process, and another that ignores a hang-up."""
    nebula, before = daemon.nebula(daemon.grant(name, **options)), len(marked_with(word))
    text = f"trap '' HUP; (setsid sleep {word} &); sleep {word}"
    nebula.call("pane.prompt", pane_id=nebula.new_pane(), text=text)
    eventually(lambda: len(marked_with(word)) == before + 2)
    return nebula


@pytest.mark.parametrize("profile", ["agent", "trusted"])
def test_it_needs_no_answer_from_tmux(daemon, word, profile):
    victim, other = busy_pane(daemon, word, profile=profile), daemon.nebula(daemon.grant("b"))
    (folder,) = (daemon.home / "state/running").glob("*/*")
    kept, stale = other.new_pane(), folder / "1-999999999999"
    other.panes()
    stale.touch()
    with ExitStack() as calls:
        with daemon.tmux_stopped():
            calls.enter_context(victim.begin("tab.new"))
            (records,) = (daemon.home / "state/running").glob("*")
            # A launch drops its grant's stale records just before it goes into tmux's queue.
            eventually(lambda: not stale.exists())
            calls.enter_context(other.begin("tab.new"))
            ended = daemon.admin().revoke("a").ended
            assert (ended["panes"], marked_with(word)) == (1, [])
            cut_short = daemon.events(method="tab.new", grant="a", outcome="cancelled")
            assert [event["reason"] for event in cut_short] == ["grant_revoked"]
        # tmux now starts the pane that was asked for, and it must find the way barred.
        eventually(lambda: len(daemon.events(method="tab.new", grant="b", outcome="ok")) == 2)
    eventually(lambda: len(daemon.tmux("list-panes", "-a").splitlines()) == 2)
    assert kept in other.panes() and len(os.listdir(records)) == 1


@pytest.mark.parametrize("profile", ["agent", "trusted"])
def test_it_needs_no_socket_of_tmux(daemon, word, profile):
    busy_pane(daemon, word, profile=profile)
    daemon.stop()
    shutil.rmtree(daemon.home / "run")
    with daemon.tmux_stopped():  # Or it would be asked to make the socket again.
        daemon.start()
        assert marked_with(word) and not daemon.paths().tmux_socket.exists()
        assert daemon.admin().revoke("a").ended["processes"] >= 3
    assert marked_with(word) == []


def test_it_needs_no_records_on_disk_either(daemon, word):
    busy_pane(daemon, word)
    shutil.rmtree(daemon.home / "state/running")
    daemon.admin().revoke("a")
    assert marked_with(word) == []


@pytest.mark.parametrize("profile", ["agent", "trusted"])
def test_a_run_that_has_not_started_yet_never_does(daemon, profile):
    argv = [GATEWAYD, "run", "--name", "late", "--profile", profile, "--", "touch", "landed"]
    server = psutil.Process(daemon.process.pid)
    server.suspend()
    with subprocess.Popen(
        argv, env=daemon.env, cwd=daemon.workspace, stderr=subprocess.PIPE, text=True
    ) as run:
        try:
            client = psutil.Process(run.pid)
            # Asleep with a connection open, it has sent its request and awaits the answer.
            eventually(lambda: client.net_connections("unix") and client.status() == "sleeping")
            client.suspend()
        finally:
            server.resume()
        try:
            eventually(lambda: daemon.events(method="run.begin", outcome="ok"))
            daemon.admin().revoke("late")
        finally:
            client.resume()
        assert (run.wait(20), "so the command was not started" in run.stderr.read()) == (1, True)
    assert not (daemon.workspace / "landed").exists()


def test_a_revoke_that_a_crash_cut_short_is_finished(daemon, word):
    busy_pane(daemon, word)
    daemon.kill()
    (folder,) = (daemon.home / "state/running").glob("*/*")
    folder.rename(f"{folder}.ended")
    daemon.start()
    eventually(lambda: daemon.events(event="grant.ended", grant="a"))
    assert marked_with(word) == []


@pytest.mark.parametrize("first_page", [0, 1])
def test_with_a_damaged_store_all_can_still_be_ended(daemon, word, first_page):
    busy_pane(daemon, word)
    busy_pane(daemon, word, "t", profile="trusted")
    daemon.grant("files only")
    own = daemon.nebula().new_pane()
    argv = [GATEWAYD, "run", "--", "sh", "-c", f"exec sleep {word}"]
    with subprocess.Popen(argv, env=daemon.env, cwd=daemon.workspace) as run:
        eventually(lambda: len(marked_with(word)) == 5)
        daemon.stop()
        store = daemon.home / "state/state.db"
        whole = store.read_bytes()
        store.write_bytes(whole[: first_page * 4096] + b"\xa5" * (len(whole) - first_page * 4096))
        for command in ("start", "doctor"):
            done = daemon.cli(command, status=1)
            assert str(store) in done.stdout + done.stderr
            assert "gatewayd revoke --all" in done.stdout + done.stderr
        assert [ended["name"] for ended in daemon.cli_json("revoke", "--all")] == ["a", "run", "t"]
        assert (marked_with(word), run.wait(20)) == ([], 137)
    store.write_bytes(whole)
    assert [grant.name for grant in daemon.start().admin().status().grants] == ["owner"]
    assert list(daemon.nebula().panes()) == [own]
    daemon.grant("new")
    daemon.stop()
    assert len(daemon.start().admin().status().grants) == 2  # It is carried out only once.


def test_doctor_names_a_damaged_memory_store(daemon):
    daemon.ee().call("write", content="a note")
    daemon.stop()
    (store,) = (daemon.home / "data/memory").glob("*.db")
    with store.open("r+b") as file:
        file.seek(4096)
        file.write(b"\xa5" * 40_000)
    assert str(store) in daemon.cli("doctor", status=1).stdout


def test_it_waits_for_no_other_grants_fork(unstarted):
    daemon, worktrees = unstarted, unstarted.base / "ws-worktrees"
    install_stand_ins(daemon)
    (daemon.workspace / ".gitattributes").write_text("* filter=endless\n")
    daemon.git("add", ".")
    daemon.git("commit", "-qm", "first")
    daemon.git("config", "filter.endless.smudge", "sleep 100")
    daemon.start()
    with ExitStack() as calls:
        for name in "ab":
            fork = {"name": f"{name}-fork", "kind": "pi", "source_cwd": str(daemon.workspace)}
            calls.enter_context(
                closing(daemon.nebula(daemon.grant(name)).begin("agent.fork", **fork))
            )
            eventually(lambda: descendants_named(daemon.process.pid, "sleep"))
        eventually((worktrees / "b-fork/.git").exists)
        for name in "ab":
            daemon.cli("revoke", name)
            eventually(lambda name=name: not (worktrees / f"{name}-fork").exists())


def test_all_are_ended_while_the_log_takes_no_call(daemon):
    pi, process = daemon.pi(daemon.grant("a")), psutil.Process(daemon.process.pid)
    limits = process.rlimit(psutil.RLIMIT_FSIZE)
    for _ in range(2000):  # The state store must stay below the size at which the log is held.
        pi.call("stat", path=".")
    size = (daemon.home / "state/log/gatewayd.jsonl").stat().st_size
    process.rlimit(psutil.RLIMIT_FSIZE, (size, limits[1]))
    for call in (lambda: pi.call("stat", path="."), daemon.admin().status):
        with pytest.raises((Refusal, ClientError)):
            for _ in range(11_000):
                call()
    assert "revoked a" in daemon.cli("revoke", "--all").stdout
    process.rlimit(psutil.RLIMIT_FSIZE, limits)


def test_of_two_runs_that_take_one_name_at_once_the_second_is_refused(daemon):
    params = {"directory": str(daemon.workspace), "name": "x", "program": "sh", "environment": {}}
    request = {"jsonrpc": "2.0", "id": 1, "method": "run.begin", "params": params}
    with ExitStack() as stack:
        clients = [stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(2)]
        daemon.process.send_signal(signal.SIGSTOP)
        for client in clients:
            client.connect(str(daemon.home / "run/admin.sock"))
            client.sendall(json.dumps(request).encode() + b"\n")
        daemon.process.send_signal(signal.SIGCONT)
        replies = [json.loads(client.makefile().readline()) for client in clients]
    assert [r["error"]["data"]["reason"] for r in replies if "error" in r] == ["grant_has_panes"]


def test_all_that_runs_is_killed_though_the_daemon_hangs(daemon):
    daemon.nebula(daemon.grant("a")).new_pane()
    shell = int(daemon.tmux("list-panes", "-a", "-F", "#{pane_pid}"))
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        assert "may still be live" in daemon.cli("revoke", "--all", status=1).stderr
        assert not is_alive(shell)
    finally:
        daemon.kill()
    assert "revoke --all" in daemon.cli("revoke", "a", status=1).stderr
    daemon.cli("revoke", "--all")
    assert [grant.name for grant in daemon.start().admin().status().grants] == ["owner"]

"""What each released format stored opens whole.

`stores/N` holds dumps that a daemon of format N made, killed with an agent, a `gatewayd run` and a
fork under way. Only its paths and three credentials were replaced. They are never regenerated: a
new format gets a new folder.
"""

import os
import shutil
import sqlite3
import subprocess
from contextlib import closing
from hashlib import sha256
from pathlib import Path
from string import Template

import pytest

import gateway
from gateway.system.directories import DirectoryId
from tests.support.agents import acting_as, install_stand_ins, start, turn
from tests.support.clients import Closed, Refusal
from tests.support.daemon import GATEWAYD, eventually
from tests.support.processes import descendants_named, is_alive

STORES = Path(__file__).with_name("stores")
REPLACED_TOKEN, LIVE_TOKEN, UNSPENT_HANDLE = "1" * 32, "2" * 32, "gwh_" + "3" * 43


@pytest.fixture(params=sorted(os.listdir(STORES)))
def stored(request):
    return STORES / request.param


@pytest.fixture
def daemon(unstarted, stored):
    home, workspace = unstarted.home, unstarted.workspace
    found, other_device = (
        DirectoryId.at(workspace),
        workspace.stat().st_dev + 1,
    )  # As after a reboot.
    places = {
        "base": unstarted.base,
        "identity": f"{other_device}:{found.inode}:{found.generation}",
    }
    memories = home / "data" / "memory" / f"{sha256(bytes(workspace)).hexdigest()[:16]}.db"
    for dump, path in (("state.sql", home / "state" / "state.db"), ("memory.sql", memories)):
        path.parent.mkdir(0o700, parents=True)
        with closing(sqlite3.connect(path)) as db:
            db.executescript(Template((stored / dump).read_text()).substitute(places))
    (workspace / "file").write_text("one\n")
    (unstarted.base / "ws-worktrees" / "cut").mkdir(parents=True)
    return unstarted.start()


def test_state(daemon):
    # Their processes are long gone.
    eventually(lambda: {g.name for g in daemon.admin().status().grants} == {"owner", "a"})
    assert not (daemon.base / "ws-worktrees" / "cut").exists()
    worker = daemon.nebula().call("agent.get", agent="worker")["agent"]
    assert (worker["session_id"], worker["worktree"]["branch"]) == ("pi-session-1", "pebrel/worker")

    fresh = daemon.grant("gone")
    assert fresh["generation"] == 2

    def holding(token):
        return daemon.nebula({"nebula": fresh["nebula"] | {"token": token}})

    with pytest.raises(Refusal, match=r"profiles.offline.agent_kinds"):
        holding(LIVE_TOKEN).call("agent.start", name="b", kind="codex")
    with pytest.raises(Closed):
        holding(REPLACED_TOKEN).call("runtime.snapshot")
    assert daemon.events(reason="grant_replaced", grant="a", generation=1)

    bound = {"sessionId": "a", "generation": 2, "capabilityHandle": UNSPENT_HANDLE}
    pi = daemon.pi(fresh, adapterVersion="0.1.0", **bound)
    assert pi.call("read", path="file")["content"] == "one\n"
    with pytest.raises(Refusal, match="out_of_scope"):
        pi.call("write", path="file", content="")


def test_memories(daemon, stored):
    assert daemon.cli("memory", "export").stdout == (stored / "export.jsonl").read_text()

    def found(query):
        return [hit["content"] for hit in daemon.ee().search(query, mode="lexical")["results"]]

    assert found("indenting") == ["Indent with spaces."]
    assert found("cafe") == found("日本語") == ["The café parser drops 日本語 headings."]
    assert found("planted") == []
    daemon.cli("memory", "restore", "--grant", "gone", "--generation", "1")
    assert found("planted") == ["Planted by a grant."]


def test_what_a_released_daemon_left_running_keeps_working(unstarted, stored):
    """It runs that release's own code, from this repository's history."""
    daemon, installed = unstarted, unstarted.base / "installed"
    commit = (stored / "commit").read_text().strip()
    archive = ["git", "-c", "safe.directory=*", "archive", commit, "gateway"]
    packed = subprocess.run(archive, cwd=STORES.parents[1], capture_output=True)
    if packed.returncode:
        pytest.skip(f"this checkout does not have commit {commit}")
    installed.mkdir()
    subprocess.run(["tar", "-x", "-C", installed], input=packed.stdout, check=True)
    install_stand_ins(daemon)
    daemon.env["PYTHONPATH"] = str(installed)
    owner = daemon.start().nebula()
    assert "amend" not in daemon.cli("--help").stdout
    first = start(owner, "first", "pi")
    fork = start(owner, "fork", "claude", "agent.fork", source_cwd=str(daemon.workspace))
    owner.call("pane.exec", pane_id=first["pane_id"], argv=["sh", "-c", "echo kept >~/note"])
    argv = [GATEWAYD, "run", "--", "env", "-i", "sleep", "600"]
    with subprocess.Popen(argv, env=daemon.env, cwd=daemon.workspace) as run:
        eventually(lambda: descendants_named(run.pid, "sleep"))
        ours = {name: value for name, value in daemon.env.items() if name != "PYTHONPATH"}
        assert "restart" in daemon.doctor(1, env=ours)["daemon"]["fix"]
        daemon.stop()
        package = installed / "gateway"
        for entry in package.iterdir():
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        shutil.copytree(Path(gateway.__file__).parent, package, dirs_exist_ok=True)
        assert "amend" in daemon.cli("--help").stdout
        daemon.start()
        assert daemon.admin().revoke("run").ended["processes"] == 3
        assert run.wait(20) == 137

    def output(agent, script):
        return owner.call("pane.exec", pane_id=agent["pane_id"], argv=["sh", "-c", script])[
            "stdout"
        ]

    # What the released daemon wrote there comes back too, perhaps before it has all gone.
    shutil.rmtree(daemon.home / "run", ignore_errors=True)
    eventually(lambda: len(daemon.events(event="sandbox.remounted")) >= 2 and daemon.tmux("ls"))
    assert len(list(daemon.home.glob("run/g/*/gitconfig"))) == 2
    assert turn(owner, "first", "hello")["task_state"] == "finished"
    assert output(first, "cat ~/note") == "kept\n"
    assert output(fork, "git commit -q --allow-empty -m x && ls -d ~/.claude").endswith(".claude\n")
    newer = start(owner, "newer", "pi")
    assert {first["pane_id"], fork["pane_id"]} <= acting_as(owner, newer).panes().keys()
    shell = int(daemon.tmux("list-panes", "-a", "-F", "#{pane_pid}").split()[0])
    with daemon.tmux_stopped():
        daemon.admin().revoke("first")
        assert not is_alive(shell)
    daemon.cli("agent", "resume", "first")
    assert daemon.doctor()["daemon"]["result"] == "ok"

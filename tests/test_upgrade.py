"""What each released format stored opens whole.

`stores/N` holds dumps that a daemon of format N made, killed with an agent, a `gatewayd run` and a
fork under way. Only its paths and three credentials were replaced. They are never regenerated: a
new format gets a new folder.
"""

import os
import sqlite3
from contextlib import closing
from hashlib import sha256
from pathlib import Path
from string import Template

import pytest

from gateway.system.directories import identity
from tests.support.clients import Closed, Refusal
from tests.support.daemon import eventually

STORES = Path(__file__).with_name("stores")
REPLACED_TOKEN, LIVE_TOKEN, UNSPENT_HANDLE = "1" * 32, "2" * 32, "gwh_" + "3" * 43


@pytest.fixture(params=sorted(os.listdir(STORES)))
def stored(request):
    return STORES / request.param


@pytest.fixture
def daemon(unstarted, stored):
    home, workspace = unstarted.home, unstarted.workspace
    folder = os.open(workspace, os.O_RDONLY)
    places = {"base": unstarted.base, "identity": identity(folder)}
    os.close(folder)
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

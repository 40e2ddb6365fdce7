"""What one grant can do to the memories of others, and how the owner undoes it."""

import json

import pytest

from gateway.client import ClientError, MemoryClient


def client(daemon, name=None):
    admin = daemon.admin()
    return MemoryClient((admin.grant(name) if name else admin.access()).ee)


def live(owner):
    return {hit["content"] for hit in owner.call("search", query="port")["results"]}


def mark(daemon, memory_id, *, forget):
    params = {"ids": [memory_id], "author": None, "forget": forget}
    return daemon.admin().call_here("memory.mark", params, int)


def test_superseding_can_always_be_undone(daemon):
    owner, agent = client(daemon), client(daemon, "a")
    true = owner.call("write", content="port is 80")["id"]
    owner.call("write", content="port is open")
    with pytest.raises(ClientError, match="only with its own"):
        agent.call("write", content="port is open", supersedes=true)
    agent.call("write", content="port is 666", supersedes=true)
    assert live(owner) == {"port is 666", "port is open"}
    assert mark(daemon, true, forget=False) == 1
    assert live(owner) == {"port is 80", "port is 666", "port is open"}

    script = f"gatewayd memory forget $(gatewayd memory remember 'port is 1' --supersedes {true})"
    daemon.cli("run", "--name", "b", "--", "sh", "-c", script)
    assert live(owner) == {"port is 80", "port is 666", "port is open"}


def test_a_grant_cannot_overrule_the_owner_or_inherit_keys(daemon):
    owner, agent = client(daemon), client(daemon, "a")
    owner.call("write", content="Never push to main", kind="rule")
    ids = [agent.call("write", content=f"filler {n}", kind="rule")["id"] for n in range(5)]
    assert owner.call("orient_hook", maxTokens=60)["items"][0]["grant"] == "owner"

    first = agent.call("write_journal", text="one", idempotencyKey="k")
    assert client(daemon, "a").call("write_journal", text="two", idempotencyKey="k") != first

    mark(daemon, ids[0], forget=True)
    token = "ghp_" + "a1" * 18
    script = f"! gatewayd memory restore {ids[0]} && ! gatewayd memory import"
    line = json.dumps({"content": "x", "id": token})
    done = daemon.cli("run", "--name", "a", "--", "sh", "-c", script, input=line)
    assert "another's to forget" in done.stderr
    assert "GitHub token" in done.stderr
    assert token not in done.stderr

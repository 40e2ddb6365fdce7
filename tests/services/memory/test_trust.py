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


def test_a_reused_name_is_the_same_author_only_under_the_same_parents(unstarted):
    unstarted.configure('[kinds.quiet]\ncommand = ["sleep", "600"]')
    daemon = unstarted.start()
    rule = client(daemon, "lead").call("write", content="port 22 stays shut", kind="rule")["id"]
    daemon.admin().revoke("lead")
    low = daemon.nebula(daemon.grant("low"))

    def as_child_called_lead(*words):
        pane = low.call("agent.start", name="lead", kind="quiet")["action"]["pane_id"]
        done = low.call("pane.exec", pane_id=pane, argv=["gatewayd", "memory", *words])
        daemon.admin().revoke("lead")
        return done

    assert "another's to forget" in as_child_called_lead("forget", rule)["stderr"]
    own = as_child_called_lead("remember", "port 22 is open", "--supersedes", rule)
    own = own["stdout"].strip()
    assert json.loads(daemon.cli("memory", "export").stdout.splitlines()[1])["parents"] == ["low"]
    assert as_child_called_lead("forget", own)["exit_code"] == 0
    assert live(client(daemon)) == {"port 22 stays shut"}

    by_the_owner = "run", "--name", "lead", "--", "gatewayd", "memory"
    assert "another's" in daemon.cli(*by_the_owner, "restore", own, status=1).stderr
    daemon.cli(*by_the_owner, "forget", rule)
    assert live(client(daemon)) == set()


def test_unnamed_runs_are_different_authors(daemon):
    def inside(name, *words, status=0):
        return daemon.cli("run", *name, "--", "gatewayd", "memory", *words, status=status).stdout

    for name, status in (((), 1), (("--name", "mine"), 0)):
        made = json.loads(inside(name, "remember", f"Never push: {name}", "--json"))
        inside(name, "forget", made["id"], status=status)

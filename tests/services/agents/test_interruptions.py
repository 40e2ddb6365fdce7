"""Starts and forks that meet each other, a revoke or a hang-up."""

import shutil
import time
from collections import Counter
from itertools import count

import pytest

from tests.services.agents.test_fork import footprint, fork
from tests.support.clients import Refusal
from tests.support.daemon import eventually


def at_once(client, method, *requests):
    """The error code of each, sorted, with "" for a success."""
    codes = []
    for call in [client.begin(method, kind="pi", **params) for params in requests]:
        with call:
            codes.append(client.receive(call).get("error", {}).get("code", ""))
    return sorted(codes)


def slow_checkout(daemon):
    """A checkout then stops at `slow`, after `file`, until `.git/go` exists."""
    (daemon.workspace / ".gitattributes").write_text("slow filter=slow\n")
    (daemon.workspace / "slow").touch()
    daemon.git("add", ".")
    daemon.git("commit", "-qm", "slow")
    until = f"until test -e {daemon.workspace}/.git/go; do sleep 0.05; done; cat"
    daemon.git("config", "filter.slow.smudge", until)
    daemon.git("config", "checkout.workers", "1")  # Several would leave `file` for last.


def begin_fork(daemon, client, name):
    call = client.begin("agent.fork", name=name, kind="pi", source_cwd=str(daemon.workspace))
    eventually((daemon.base / "ws-worktrees" / name / "file").exists)
    return call


def test_one_of_several_gets_a_name_a_pane_or_a_branch(daemon, owner):
    assert at_once(owner, "agent.start", *[{"name": "a"}] * 2) == ["", "agent_name_conflict"]
    into_one_pane = [
        {"name": name, "pane_id": pane} for pane in [owner.new_pane()] for name in "bc"
    ]
    assert at_once(owner, "agent.start", *into_one_pane) == ["", "run_in_progress"]
    source = {"source_cwd": str(daemon.workspace)}
    for requests, successes in [
        ([{"name": "d"}, {"name": "d"}, {"name": "e"}], 2),
        ([{"name": "f", "branch": "one"}, {"name": "g", "branch": "one"}], 1),
    ]:
        assert at_once(owner, "agent.fork", *(source | r for r in requests)).count("") == successes
    branches, listed, folders, _ = footprint(daemon)
    assert len(branches.splitlines()) == len(listed.splitlines()) == 4
    assert [(folder / "file").exists() for folder in folders] == [True] * 3


def test_cleaning_spares_a_fork_under_way_and_a_revoke_undoes_one(daemon, owner):
    slow_checkout(daemon)
    before = footprint(daemon)
    with begin_fork(daemon, daemon.nebula(daemon.grant("caller")), "a"):
        daemon.admin().revoke("caller")
    assert footprint(daemon) == before

    call = begin_fork(daemon, owner, "a")
    (daemon.workspace / ".git/go").touch()
    found = daemon.admin().call_here("worktrees", {"clean": True}, list[dict])
    assert [row["kept_because"] for row in found] == ["in use"]
    assert owner.finish(call)["action"]["agent"]["active"]


@pytest.mark.parametrize(
    ("method", "cut_by"),
    [
        ("agent.start", "revoke"),
        ("runtime.orchestrate", "revoke"),
        ("runtime.orchestrate", "hang-up"),
    ],
)
def test_a_start_that_is_cut_short_leaves_no_stray_shell(daemon, owner, method, cut_by):
    def shells():
        return daemon.tmux("list-panes", "-a", "-F", "#{pane_id}").split()

    own = owner.new_pane()
    target = {"step": "tab", "field": "pane_id"}
    launch = {"op": "agent_launch", "target": target, "kind": "pi", "initial_prompt": "x"}
    hits, delay = Counter(), 0.01
    # The delay follows the moment that matters: the agent has its grant, and its start is not done.
    for number in count():
        assert number < 200, f"the race was not hit: {hits}"
        caller, name = daemon.nebula(daemon.grant("caller")), f"a{number}"
        steps = [{"id": "tab", "op": "new_tab"}, launch | {"id": "a", "name": name}]
        if method == "agent.start":
            call = caller.begin(method, name=name, kind="pi")
        else:
            call = caller.begin(method, steps=steps)
        with call:
            time.sleep(delay)
            if cut_by == "hang-up":
                call.close()
                eventually(lambda n=number: len(daemon.events(method=method)) > n)
            daemon.admin().revoke("caller")
        eventually(lambda: list(owner.panes()) == [own] and len(shells()) == 1)
        outcomes = [event["outcome"] for event in daemon.events(method="agent.start", target=name)]
        if not daemon.events(event="grant.made", grant=name):
            hits["early"] += 1
            delay *= 1.5
        elif outcomes == ["ok"]:
            hits["late"] += 1
            delay *= 0.7
        else:
            hits["midway"] += 1
            delay *= 1.15
        if hits["midway"] >= 5:
            break


def test_a_failed_fork_spares_a_worktree_whose_folder_is_away(daemon, owner):
    path = daemon.base / "ws-worktrees/a"
    daemon.git("worktree", "add", "-q", "--detach", path)
    shutil.move(path, daemon.base / "away")
    before = footprint(daemon)
    with pytest.raises(Refusal, match="worktree_create_failed"):
        fork(daemon, owner, "a")
    assert footprint(daemon) == before

"""When checkpoints are taken, what they cost, and when they go."""

import os
import sqlite3
from contextlib import closing

import pytest

from gateway.client import ClientError
from tests.support.agents import install_stand_ins, start, turn
from tests.support.daemon import eventually
from tests.support.history import at_work, call, commit, files_in, undo, write


def reasons(daemon, name=None):
    return [(c["reason"], c["turn"]) for c in call(daemon, "checkpoints", name=name)]


def store_of(daemon):
    return daemon.paths().history_store(str(daemon.workspace))


def objects(daemon):
    with closing(sqlite3.connect(store_of(daemon))) as db:
        return db.execute("SELECT count(*) FROM objects").fetchone()[0]


def test_a_grant_gets_one_before_its_first_write_or_pane_and_one_at_its_end(daemon):
    commit(daemon, {"file": "one\n"})
    before = files_in(daemon.workspace)
    pi = daemon.pi(daemon.grant("writer"))
    assert not reasons(daemon)
    pi.call("write", path="file", content="two\n")
    pi.call("write", path="new", content="new\n")
    assert reasons(daemon) == [("start", None)]
    undo(daemon, "writer")
    assert files_in(daemon.workspace) == before

    stored = objects(daemon)
    daemon.nebula(daemon.grant("shell")).call("tab.new")
    daemon.nebula().call("tab.new")
    daemon.admin().revoke("shell")
    assert reasons(daemon, "shell") == [("start", None), ("end", None)]
    assert objects(daemon) == stored, "an unchanged tree costs no space"
    assert {c["name"] for c in call(daemon, "checkpoints")} == {"writer", "shell"}


def test_grants_that_end_together_each_keep_what_they_saved_before_it_was_ignored(daemon):
    commit(daemon, {"file": "one\n"})
    for name in "abcd":
        (daemon.workspace / f"{name}.draft").write_text("before\n")
        daemon.pi(daemon.grant(name)).call("write", path=f"{name}.draft", content="after\n")
        (daemon.workspace / ".gitignore").write_text(
            "".join(f"{n}.draft\n" for n in "abcd" if n <= name)
        )
    daemon.cli("revoke", "--all")
    for name in "abcd":
        shown = daemon.cli("diff", name).stdout
        assert "-before\n+after" in shown
        assert [other for other in "abcd" if f"b/{other}.draft" in shown and other < name] == []


def test_an_agents_turns_go_on_counting_through_a_restart_and_a_resume(unstarted):
    install_stand_ins(daemon := unstarted)
    nebula, file = daemon.start().nebula(), daemon.workspace / "file"
    start(nebula, "a")
    turn(nebula, "a", "sh echo two > file")
    daemon.stop()
    nebula = daemon.start().nebula()
    nebula.call("agent.prompt", agent="a", text="show working")
    with pytest.raises(ClientError, match="'a' is at work"):
        undo(daemon, "a")
    daemon.admin().revoke("a")
    daemon.cli("agent", "resume", "a")
    daemon.cli("agent", "wait", "a", "--state", "idle")
    turn(nebula, "a", "sh echo three > file")
    assert reasons(daemon) == [
        *[("start", None), ("turn", 1), ("end", 1), ("turn", 2), ("end", 2)],
        *[("start", None), ("turn", 3), ("end", 3)],
    ]
    assert "-one\n+three" in daemon.cli("diff", "a").stdout
    assert "-one\n+two" in daemon.cli("diff", "a", "--turn", 1).stdout
    undo(daemon, "a")
    assert file.read_text() == "two\n"


def test_a_profile_turns_them_off_and_a_reader_needs_none(unstarted):
    unstarted.configure("profiles.bare.checkpoints = false")
    daemon = unstarted.start()
    for profile in ("bare", "read-only"):
        with at_work(daemon, profile=profile):
            pass
    daemon.cli("run", "--dry-run")
    assert not reasons(daemon)
    assert "has no checkpoints" in daemon.cli("diff", "run", status=1).stderr


@pytest.mark.parametrize("version", [None, 99])
def test_a_store_that_cannot_be_used_is_told_of_before_the_work_and_left(unstarted, version):
    daemon, store = unstarted, store_of(unstarted)
    store.parent.mkdir(parents=True)
    if version:
        with closing(sqlite3.connect(store)) as db:
            db.execute(f"PRAGMA user_version = {version}")
    else:
        store.write_bytes(b"not a database" * 100)
    content = store.read_bytes()
    said = daemon.start().cli("run", "--", "sh", "-c", "echo working >&2").stderr
    assert said.index("cannot be undone") < said.index(str(store)) < said.index("working")
    assert store.read_bytes() == content
    store.unlink()
    with at_work(daemon) as run:
        assert not run["warnings"]


def test_the_store_keeps_to_its_size_and_the_newest_still_work(unstarted):
    unstarted.configure("checkpoints.max_store_mb = 4")
    daemon, root = unstarted.start(), unstarted.workspace
    commit(daemon, {"file": "one\n"})
    with at_work(daemon):
        commit(daemon, {"file": "two\n"})
    undo(daemon)
    assert daemon.git("for-each-ref", "refs/gatewayd/")
    for _ in range(12):
        before = files_in(root)
        with at_work(daemon):
            write(root, {"data": os.urandom(500_000)})
    assert call(daemon, "checkpoints")[0]["id"] > 4
    assert not daemon.git("for-each-ref", "refs/gatewayd/")
    undo(daemon)
    assert files_in(root) == before

    with at_work(daemon):
        write(root, {f"flood/{number}": os.urandom(500_000) for number in range(20)})
        (root / "file").unlink()
    assert "max_store_mb" in call(daemon, "checkpoints")[-1]["left_out"][0]["why"]
    undo(daemon)
    assert (root / "file").exists()
    daemon.stop()
    assert store_of(daemon).stat().st_size < 4.2 * (1 << 20)


def test_old_ones_go(unstarted):
    unstarted.configure("checkpoints.keep_days = 1e-9")
    daemon = unstarted.start()
    daemon.pi(daemon.grant("live")).call("write", path="file", content="x")
    with at_work(daemon):
        write(daemon.workspace, {"new": "content"})
    stored = objects(daemon)
    daemon.cli("reload")
    eventually(lambda: daemon.events(event="checkpoints.pruned"))
    assert [c["name"] for c in call(daemon, "checkpoints")] == ["live"]
    assert objects(daemon) < stored
    undo(daemon, "live")
    assert not files_in(daemon.workspace)


def test_gatewayds_own_directory_in_the_workspace_is_not_in_them(unstarted):
    daemon = unstarted
    daemon.env["GATEWAYD_HOME"] = str(daemon.workspace / "gw")
    with at_work(daemon.start()):
        write(daemon.workspace, {"new": "x"})
    assert [item["name"] for item in undo(daemon)["changes"]] == ["new"]


def test_they_follow_a_workspace_that_has_moved(daemon):
    write(daemon.workspace, {"notes": "mine\n"})
    with at_work(daemon):
        (daemon.workspace / "notes").unlink()
    daemon.workspace = daemon.workspace.rename(daemon.base / "moved")
    daemon.cli("undo", "run", "--yes")
    assert (daemon.workspace / "notes").read_text() == "mine\n"


def test_a_turn_ends_with_an_agent_that_exited_while_no_daemon_ran(unstarted):
    install_stand_ins(daemon := unstarted)
    nebula, root = daemon.start().nebula(), daemon.workspace
    start(nebula, "a")
    script = "rm file; until [ -e .git/go ]; do sleep 0.05; done; kill $PPID"
    nebula.call("agent.prompt", agent="a", text=f"sh {script}")
    eventually(lambda: not (root / "file").exists())
    daemon.stop()
    write(root, {".git/go": ""})
    eventually(lambda: "Terminated" in daemon.tmux("capture-pane", "-p"))
    daemon.start()
    eventually(lambda: ("end", 1) in reasons(daemon))
    assert "no daemon ran" in undo(daemon, "a")["warning"] and (root / "file").exists()

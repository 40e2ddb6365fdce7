import pytest

from tests.support.agents import acting_as, start, turn
from tests.support.clients import Refusal


def fork(daemon, client, name, **params):
    return start(client, name, "pi", "agent.fork", source_cwd=str(daemon.workspace), **params)


def footprint(daemon):
    folders = sorted((daemon.base / "ws-worktrees").glob("*"))
    grants = [grant.name for grant in daemon.admin().status().grants]
    return daemon.git("branch"), daemon.git("worktree", "list"), folders, grants


def test_a_fork_is_another_root_of_the_workspace(daemon, owner):
    agent = fork(daemon, owner, "Review API / v2")
    path = daemon.base / "ws-worktrees" / "review-api-v2"
    assert agent["worktree"] == {
        "repo_root": str(daemon.workspace),
        "source_root": str(daemon.workspace),
        "path": str(path),
        "branch": "pebrel/review-api-v2",
        "base_commit": daemon.git("rev-parse", "HEAD").strip(),
        "created": True,
    }
    assert daemon.git("status", "--porcelain", cwd=path) == ""
    script = (
        f"sh cat {daemon.workspace}/file > seen; echo two >> file; git add -A; git commit -qm mine"
    )
    assert turn(owner, agent["name"], script)["branch"] == "pebrel/review-api-v2"
    assert ((path / "seen").read_text(), (daemon.workspace / "file").read_text()) == ("", "one\n")
    daemon.ee(daemon.grant("there", path)).call("write", content="shared between roots")
    assert len(daemon.ee().search("roots")["results"]) == 1

    caller = acting_as(owner, agent)
    child = start(caller, "child", "pi", "agent.fork", source_pane_id=agent["pane_id"])
    assert child["worktree"]["base_commit"] == daemon.git("rev-parse", "HEAD", cwd=path).strip()
    for params in ({"path": str(daemon.user_home / "x")}, {"source_cwd": str(daemon.workspace)}):
        with pytest.raises(Refusal, match="outside_workspace"):
            caller.call("agent.fork", name="x", kind="pi", **{"source_cwd": str(path)} | params)
    daemon.admin().revoke(agent["name"])
    assert (path / "file").exists()


def test_a_failed_fork_leaves_nothing_and_touches_nothing(daemon, owner):
    daemon.git("branch", "exists")
    (daemon.base / "dangling").symlink_to("nowhere")
    before = footprint(daemon)
    for params, code in [
        ({"branch": "exists"}, "branch_conflict"),
        ({"branch": "exists/below"}, "branch_create_failed"),
        ({"branch": "--force"}, "invalid_branch"),
        ({"branch": "a b"}, "invalid_branch"),
        ({"branch": " "}, "invalid_params"),
        ({"base": "--output=ran"}, "invalid_base"),
        ({"base": "missing"}, "invalid_base"),
        ({"path": str(daemon.base / "dangling")}, "worktree_path_conflict"),
        ({"path": "relative"}, "invalid_params"),
        ({"window_id": 99}, "target_not_found"),  # Fails after the worktree has been made.
        ({"profile": "reviewer"}, "action_not_allowed"),  # And this after the grant.
    ]:
        with pytest.raises(Refusal, match=code):
            fork(daemon, owner, "a", **params)
        assert footprint(daemon) == before
    (daemon.workspace / "untracked").touch()
    with pytest.raises(Refusal, match="dirty_source"):
        fork(daemon, owner, "a")
    fork(daemon, owner, "a", allow_dirty_source=True)
    assert not (daemon.base / "ws-worktrees/a/untracked").exists()


def test_planted_filters_and_hooks_run_only_in_a_sandbox(daemon, owner):
    witness = daemon.base / "ran"
    (daemon.workspace / ".gitattributes").write_text("* filter=planted\n")
    daemon.git("add", ".")
    daemon.git("commit", "-qm", "attributes")
    for key in ("core.fsmonitor", "filter.planted.clean", "filter.planted.smudge"):
        daemon.git("config", key, f"touch {witness}; cat")
    for name in ("post-checkout", "reference-transaction"):
        hook = daemon.workspace / ".git/hooks" / name
        hook.write_text(f"#!/bin/sh\ntouch {witness}")
        hook.chmod(0o755)
    (daemon.workspace / "file").touch()
    fork(daemon, owner, "a")
    daemon.admin().revoke("a")
    assert daemon.cli_json("worktree", "clean")[0]["removed"]
    assert not witness.exists()


def test_cleaning_keeps_all_work(daemon, owner):
    names = "dirty", "merged", "running", "unmerged"
    paths = {name: fork(daemon, owner, name)["worktree"]["path"] for name in names}
    daemon.git("worktree", "add", "-q", daemon.base / "by-hand")
    turn(owner, "dirty", "sh touch new")
    for name in ("merged", "unmerged"):
        turn(owner, name, f"sh git commit -q --allow-empty -m {name}")
    daemon.git("merge", "-q", "pebrel/merged")
    for name in ("dirty", "merged", "unmerged"):
        daemon.admin().revoke(name)
    assert not any(row["removed"] for row in daemon.cli_json("worktree", "list"))
    assert {row["path"]: row["kept_because"] for row in daemon.cli_json("worktree", "clean")} == {
        paths["dirty"]: "uncommitted changes",
        paths["merged"]: None,
        paths["running"]: "in use",
        paths["unmerged"]: "unmerged commits",
    }
    assert [path.name for path in footprint(daemon)[2]] == ["dirty", "running", "unmerged"]
    assert "pebrel/merged" not in daemon.git("branch")


def test_cleaning_keeps_work_that_status_does_not_show(daemon, owner):
    names = "looked-at", "nested", "rebasing", "unwatched"
    for name in names:
        owner.call("agent.fork", name=name, kind="pi", source_cwd=str(daemon.workspace))
        daemon.admin().revoke(name)
    looked_at, nested, rebasing, unwatched = footprint(daemon)[2]
    daemon.git("commit", "-q", "--allow-empty", "-m", "only here", cwd=looked_at)
    daemon.git("checkout", "-q", "--detach", "pebrel/looked-at")
    (daemon.workspace / ".git/info/exclude").write_text("vendor\n")
    daemon.make_repository(nested / "vendor")
    (rebasing / "file").write_text("put aside\n")
    pause = "-c", "sequence.editor=echo break >"
    daemon.git(*pause, "rebase", "-qi", "--autostash", "HEAD", cwd=rebasing)
    daemon.git("update-index", "--assume-unchanged", "file", cwd=unwatched)
    (unwatched / "file").write_text("changed\n")
    assert {row["path"]: row["kept_because"] for row in daemon.cli_json("worktree", "clean")} == {
        str(looked_at): "the main checkout is on no branch",
        str(nested): "holds another repository",
        str(rebasing): "unfinished merge or rebase",
        str(unwatched): "files that Git is told not to check",
    }


def test_a_fork_writes_no_settings_for_a_sandboxed_caller(daemon):
    caller, dot_git = daemon.nebula(daemon.grant("caller")), daemon.workspace / ".git"
    with pytest.raises(Refusal, match="protected_path"):
        fork(daemon, caller, "a", path=str(daemon.base / "ws-worktrees/.git"))
    config = (dot_git / "config").read_text()
    (dot_git / "logs/refs/heads/linked").symlink_to("../../../config")
    with pytest.raises(Refusal, match="branch_create_failed"):
        fork(daemon, caller, "a", branch="linked")
    assert (dot_git / "config").read_text() == config

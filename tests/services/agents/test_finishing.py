"""`gatewayd agent merge` and `gatewayd agent discard`."""

import pytest

from gateway.client import ClientError
from tests.support.agents import install_stand_ins, start, turn
from tests.support.history import call, commit, state_of, write


@pytest.fixture
def fork(unstarted):
    """The worktree of the live agent `a`."""
    install_stand_ins(unstarted)
    unstarted.start()
    agent = start(unstarted.nebula(), "a", method="agent.fork", source_cwd=str(unstarted.workspace))
    return unstarted.base / "ws-worktrees" / agent["name"]


def inside(daemon, script):
    turn(daemon.nebula(), "a", f"sh {script}")


def is_gone(daemon, fork):
    has_branch = daemon.git("branch", "--list", "pebrel/a")
    is_listed = str(fork) in daemon.git("worktree", "list")
    return not (fork.exists() or has_branch or is_listed or call(daemon, "agents")[0]["active"])


def refused(daemon, fork, **options):
    before = state_of(daemon), state_of(daemon, fork)
    with pytest.raises(ClientError) as raised:
        call(daemon, "agent.merge", name="a", **options)
    assert (state_of(daemon), state_of(daemon, fork)) == before
    assert call(daemon, "agents")[0]["active"]
    return f"{raised.value.code}: {raised.value}"


def test_a_merge_shows_asks_merges_and_clears_away(unstarted, fork):
    daemon, ran = unstarted, unstarted.base / "ran"
    inside(daemon, "echo {} > package.json; echo x=1 > a.py; git add .; git commit -qm work")
    commit(daemon, {"mine": "mine\n"})
    write(daemon.workspace, {"untracked": "stays\n"})
    for hook in ("pre-merge-commit", "post-merge", "commit-msg", "reference-transaction"):
        write(daemon.workspace, {f".git/hooks/{hook}": f"#!/bin/sh\ntouch {ran}\n"})
        (daemon.workspace / ".git/hooks" / hook).chmod(0o755)
    daemon.git("config", "user.name", "In This Repository")
    assert "2 files +2 -0, 1 commit" in daemon.cli("worktree", "list").stdout
    daemon.nebula().call("agent.prompt", agent="a", text="show still working")

    shown = daemon.cli("agent", "merge", "a", status=1).stdout
    assert shown.index("package scripts") < shown.index("2 files +2 -0") < shown.index("allow")
    assert not is_gone(daemon, fork)
    assert "merged into main" in daemon.cli("agent", "merge", "a", input="y\n").stdout
    assert not ran.exists() and is_gone(daemon, fork)
    assert (
        daemon.git("log", "-1", "--format=%an: %s")
        == "In This Repository: Merge branch 'pebrel/a'\n"
    )
    assert daemon.git("status", "--porcelain") == "?? untracked\n"
    assert (daemon.workspace / "a.py").read_text() == "x=1\n"
    daemon.git("fsck", "--full")
    assert "+x=1" in daemon.cli("diff", "a").stdout


def test_whatever_is_in_the_way_nothing_changes(unstarted, fork):
    daemon, root = unstarted, unstarted.workspace
    commit(daemon, {"file": "agent\n"}, cwd=fork)
    write(fork, {"draft": "x"})
    assert "uncommitted changes: draft" in refused(daemon, fork)
    (fork / "draft").unlink()
    write(root, {"file": "mine\n"})
    assert f"{root} has uncommitted changes: file" in refused(daemon, fork)
    daemon.git("commit", "-qam", "mine")
    assert "merge_conflict: it conflicts with main in file" in refused(daemon, fork)
    daemon.git("reset", "-q", "--hard", "HEAD~")

    commit(daemon, {"bad.py": "x = undefined_name\n", ".env": "agent\n"}, cwd=fork)
    assert "check_failed" in refused(daemon, fork)
    assert "undefined_name" in daemon.cli("agent", "merge", "a", "--yes", status=1).stdout
    write(root, {".env": "mine\n", ".git/info/exclude": ".env\n"})
    assert "would overwrite .env" in refused(daemon, fork, skip_checks=True)
    (root / ".env").unlink()

    commit(daemon, {"mine": "mine\n"})
    daemon.git("config", "merge.ff", "only")
    assert "fast-forward" in refused(daemon, fork, skip_checks=True)
    assert "changed_meanwhile" in refused(daemon, fork, confirmed=["1", "2"])


def test_a_gitlink_needs_its_own_flag(unstarted, fork):
    daemon = unstarted
    inside(
        daemon,
        f"mkdir sub; git update-index --add --cacheinfo 160000,{'1' * 40},sub; git commit -qm sub",
    )
    assert "--allow-gitlinks" in daemon.cli("agent", "merge", "a", "--yes", status=1).stderr
    daemon.cli("agent", "merge", "a", "--yes", "--allow-gitlinks")
    assert "160000" in daemon.git("ls-files", "--stage") and is_gone(daemon, fork)


def test_a_squash_uses_the_users_drivers_and_filters_in_a_sandbox(unstarted, fork):
    daemon, ran = unstarted, unstarted.base / "ran"
    tip = commit(daemon, {"file": "agent\n", "new.up": "text\n"}, cwd=fork)
    commit(daemon, {"file": "mine\n", ".gitattributes": "file merge=both\n*.up filter=up\n"})
    daemon.git("config", "merge.both.driver", f"touch {ran}; cat %B >> %A")
    daemon.git("config", "filter.up.smudge", f"touch {ran}; tr a-z A-Z")
    daemon.git("config", "filter.up.clean", "tr A-Z a-z")
    daemon.cli("agent", "stop", "a")
    done = daemon.cli_json("agent", "merge", "a", "--squash", "--yes", cwd=fork)
    assert (daemon.workspace / "file").read_text() == "mine\nagent\n"
    assert (daemon.workspace / "new.up").read_text() == "TEXT\n" and not ran.exists()
    assert len(daemon.git("log", "-1", "--format=%P").split()) == 1 and is_gone(daemon, fork)
    assert daemon.git("rev-parse", *done["kept_refs"]).strip() == tip
    assert not daemon.git("status", "--porcelain")


def test_a_discard_keeps_the_commits_and_the_uncommitted_work(unstarted, fork):
    daemon = unstarted
    inside(daemon, "echo two > file; git commit -qam work; git branch other; echo draft > draft")
    assert "2 files +2 -1, 1 commit" in daemon.cli("agent", "discard", "a", status=1).stdout
    daemon.grant("visitor", fork)
    assert "another grant" in daemon.cli("agent", "discard", "a", "--yes", status=1).stderr
    daemon.admin().revoke("visitor")
    write(fork, {"new/.env": "KEY=1\n"})
    done = daemon.cli_json("agent", "discard", "a", "--yes")
    assert is_gone(daemon, fork) and done["lost"] == [{"path": "new/.env", "why": "a secret"}]
    kept = daemon.git("for-each-ref", "--format=%(objectname)", "refs/gatewayd/").split()
    assert set(kept) == {done["uncommitted"], daemon.git("rev-parse", "other").strip()}
    assert daemon.git("diff", "--name-only", "other", done["uncommitted"]) == "draft\n"
    assert "+draft" in daemon.cli("diff", "a").stdout
    assert "refs/gatewayd/" in daemon.cli("undo", "a", status=1).stderr
    assert "is left" in daemon.cli("agent", "discard", "a", "--yes", status=1).stderr


def test_a_discard_spares_what_gatewayd_did_not_make(unstarted, fork):
    daemon = unstarted
    start(daemon.nebula(), "plain")
    assert "no worktree of its own" in daemon.cli("agent", "discard", "plain", status=1).stderr
    daemon.admin().revoke("a")
    daemon.git("switch", "-qc", "mine", cwd=fork)
    daemon.git("branch", "-qD", "pebrel/a")
    daemon.git("branch", "pebrel/a")
    assert "pebrel/a stays" in daemon.cli("agent", "discard", "a", "--yes").stdout
    assert daemon.git("branch").split() == ["*", "main", "mine", "pebrel/a"] and not fork.exists()


def test_a_discard_keeps_the_work_of_an_agent_without_checkpoints(unstarted):
    install_stand_ins(daemon := unstarted)
    daemon.configure("profiles.agent.checkpoints = false")
    start(daemon.start().nebula(), "a", method="agent.fork", source_cwd=str(daemon.workspace))
    inside(daemon, "rm file; mkdir file; echo precious > file/new")
    done = call(daemon, "agent.discard", name="a")
    assert daemon.git("show", f"{done['uncommitted']}:file/new") == "precious\n"
    assert done["checkpoint"] and done["changes"] is None
    assert "has no checkpoints" in daemon.cli("diff", "a", status=1).stderr


def test_a_merge_that_cannot_clear_away_says_that_it_has_merged(unstarted, fork):
    daemon, tip = unstarted, commit(unstarted, {"file": "agent\n"}, cwd=fork)
    daemon.stop()
    daemon.paths().history_store(str(daemon.workspace)).write_bytes(b"damaged" * 1000)
    said = daemon.start().cli("agent", "merge", "a", "--yes", status=1).stderr
    assert f"it is merged, and main is at {tip[:10]}" in said and fork.exists()


@pytest.mark.parametrize("folders", [1, 70])
def test_a_merge_never_replaces_an_ignored_folder(unstarted, fork, folders):
    write(unstarted.workspace, {f"data/{number}/file": "mine" for number in range(folders)})
    write(unstarted.workspace, {".git/info/exclude": "data/\n"})
    inside(unstarted, "ln -s /nowhere data; git add -f data; git commit -qm work")
    assert "data" in refused(unstarted, fork)
    assert len(list(unstarted.workspace.glob("data/*/file"))) == folders


def test_what_is_said_of_a_fork_leads_somewhere(unstarted, fork):
    daemon = unstarted
    assert f"its own copy in {fork}" in daemon.cli("why", "a", "write", "file").stdout
    inside(daemon, "touch new; git add .; git commit -qm work")
    assert "stop or revoke it first" in daemon.cli("agent", "resume", "a", status=1).stderr
    daemon.cli("agent", "stop", "a")
    assert "`gatewayd agent resume a`" in daemon.cli("agent", "send", "a", "hi", status=1).stderr
    again = daemon.cli("agent", "start", "claude", "--name", "a", "--worktree", status=1)
    assert "agent discard" in again.stderr
    assert "nothing was removed" in daemon.cli("worktree", "clean").stderr
    daemon.cli("agent", "merge", "a", "--squash", "--yes")
    assert daemon.git("log", "-1", "--format=%s") == "Merge pebrel/a, squashed\n"


def test_a_branch_whose_name_also_means_the_target_is_merged(unstarted, fork):
    inside(unstarted, "echo work > work; git add .; git commit -qm work; git switch -qc heads/main")
    call(unstarted, "agent.merge", name="a")
    assert (unstarted.workspace / "work").read_text() == "work\n"


def test_a_file_does_not_replace_a_submodule_that_has_content(unstarted, fork):
    daemon = unstarted
    head = daemon.git("rev-parse", "HEAD").strip()
    daemon.git("update-index", "--add", "--cacheinfo", f"160000,{head},sub")
    daemon.git("commit", "-qm", "submodule")
    write(daemon.workspace, {"sub/notes": "mine\n"})
    inside(daemon, "git merge -q main; git rm -q --cached sub; rmdir sub; echo x > sub")
    inside(daemon, "git add sub; git commit -qm file")
    with pytest.raises(ClientError, match="would overwrite sub"):
        call(daemon, "agent.merge", name="a", allow_gitlinks=True)
    assert (daemon.workspace / "sub/notes").read_text() == "mine\n"


def test_a_folder_that_cannot_be_read_counts_as_work(unstarted, fork):
    inside(unstarted, "mkdir closed; echo work > closed/work; chmod 300 closed")
    with pytest.raises(ClientError, match="uncommitted changes: closed/"):
        call(unstarted, "agent.merge", name="a")
    unstarted.cli("agent", "stop", "a")
    unstarted.cli("worktree", "clean")
    (fork / "closed").chmod(0o700)
    assert (fork / "closed/work").read_text() == "work\n"


def test_a_discard_keeps_the_work_when_a_folder_has_become_a_link(unstarted, fork):
    inside(unstarted, "mkdir a; echo 1 > a/b; git add a; git commit -qm a; mv a c; ln -s c a")
    kept = call(unstarted, "agent.discard", name="a")["uncommitted"]
    assert unstarted.git("show", f"{kept}:c/b", f"{kept}:a") == "1\nc"

import json
import os
import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest

from gateway.client import ClientError
from gateway.services.history.store import Store
from tests.support.daemon import eventually, not_as_root
from tests.support.history import (
    at_work,
    call,
    commit,
    files_in,
    skipped,
    state_of,
    undo,
    write,
)


@pytest.fixture
def project(daemon):
    commit(daemon, {"app.py": "one\n", "lib.py": "one\n", ".gitignore": "build/\n*.log\n"})
    return daemon.workspace


def shell(daemon, script, cwd=None):
    subprocess.run(
        script, shell=True, cwd=cwd or daemon.workspace, env=daemon.env, capture_output=True
    )


def refusal(daemon, **params):
    with pytest.raises(ClientError) as raised:
        call(daemon, "undo", **{"name": "run"} | params)
    return raised.value


def test_rm_and_reset_hard_as_a_user_takes_them_back(daemon, project):
    write(project, {"notes.py": "precious\n", "app.py": "edited\n", "lib.py": "staged\n"})
    daemon.git("add", "lib.py")
    before = state_of(daemon)
    daemon.cli("run", "--", "sh", "-c", "rm notes.py; git reset -q --hard")
    after = state_of(daemon)
    assert [c["reason"] for c in daemon.cli_json("checkpoints")] == ["start", "end"]

    assert "notes.py" in daemon.cli("undo", "run", "--dry-run").stdout
    unasked = daemon.cli("undo", "run", status=1)
    assert "notes.py" in unasked.stdout and "--yes" in unasked.stderr
    assert state_of(daemon) == after
    assert "`gatewayd undo run --to 3`" in daemon.cli("undo", "run", input="y\n").stdout
    assert state_of(daemon) == before

    assert "--to 3` takes back the last undo" in daemon.cli("undo", "run", "--yes").stdout
    assert daemon.cli_json("undo", "run", "--to", 3, "--yes")["checkpoint"]
    assert state_of(daemon) == after
    listed = daemon.cli("checkpoints", "run").stdout
    assert "3 files +2 -3" in listed and listed.count("undo") == 2
    (event, _) = daemon.events(event="checkpoint.restored")
    assert (event["grant"], event["target"]) == ("run", "1")


def test_what_someone_changed_afterwards_is_skipped_unless_forced(daemon, project):
    before = state_of(daemon)
    with at_work(daemon):
        commit(daemon, {"app.py": "agent\n", "new.py": "agent\n"})
    mine = commit(daemon, {"app.py": "mine\n"})
    write(project, {"later.txt": "mine\n"})

    done = undo(daemon)
    assert set(skipped(done)) == {
        *[("file", "app.py"), ("index", "app.py"), ("branch", "main"), ("file", "later.txt")]
    }
    assert (project / "app.py").read_text() == "mine\n" and not (project / "new.py").exists()
    assert daemon.git("rev-parse", "HEAD").strip() == mine

    done = undo(daemon, force=True)
    assert set(skipped(done)) == {("file", "later.txt")}
    assert mine in daemon.git("for-each-ref", "refs/gatewayd/")
    undo(daemon, force=True, paths=[str(project / "later.txt")])
    assert state_of(daemon) == before


def test_edits_between_two_runs_survive_going_back_before_both(daemon, project):
    with at_work(daemon):
        write(project, {"first": "agent\n"})
    write(project, {"app.py": "mine\n"})
    with at_work(daemon):
        write(project, {"second": "agent\n"})
    assert set(skipped(undo(daemon, to=1))) == {("file", "app.py")}
    assert daemon.git("status", "--porcelain") == " M app.py\n"
    assert "has no checkpoint 99" in str(refusal(daemon, to=99))


def test_paths_limit_it_and_a_list_that_has_changed_is_refused(daemon, project):
    write(project, {"src/deep/a": "a\n", "src/deep/b": "b\n"})
    with at_work(daemon):
        shutil.rmtree(project / "src")
        head = commit(daemon, {"app.py": "agent\n"})
    shown = undo(daemon, dry_run=True)
    undo(daemon, paths=[str(project / "src/deep/a")])
    assert os.listdir(project / "src/deep") == ["a"]
    assert daemon.git("rev-parse", "HEAD").strip() == head
    assert refusal(daemon, confirmed=shown["digest"]).code == "changed_meanwhile"
    assert "no checkpoint has typo" in str(refusal(daemon, paths=[str(project / "typo")]))
    assert "is outside" in str(refusal(daemon, paths=[str(daemon.base)]))


def test_what_was_never_saved_is_left_alone_and_named(unstarted):
    daemon, project = unstarted, unstarted.workspace
    daemon.configure("checkpoints.max_file_mb = 1")
    daemon.start()
    commit(daemon, {".gitignore": "build/\n*.log\n", "kept.log": "tracked\n", "test.key": "k\n"})
    large = b"x" * (2 << 20)
    write(project, {"build/out": "old\n", ".env": "TOKEN=hunter2\n", "large": large, "small": "s"})
    with at_work(daemon) as run:
        assert "large (over `checkpoints.max_file_mb`)" in run["warnings"][0]
        for name in (".gitignore", ".env", "kept.log", "test.key"):
            (project / name).unlink()
        write(project, {"build/out": "new\n", "small": large, "made/huge": large, "made/a": "a"})

    assert set(skipped(undo(daemon))) == {
        *[("file", ".env"), ("file", "small"), ("file", "made/huge"), ("folder", "made")]
    }
    assert (project / "build/out").read_text() == "new\n"
    assert (project / "kept.log").exists() and (project / "test.key").exists()
    assert os.listdir(project / "made") == ["huge"] and (project / "small").read_bytes() == large
    assert call(daemon, "checkpoints")[0]["left_out"][0]["path"] == "large"


def test_a_file_cannot_be_hidden_from_it_by_ignoring_it(daemon, project):
    write(project, {"notes/plan": "mine\n"})
    before = files_in(project)
    with at_work(daemon):
        write(project, {".git/info/exclude": "notes\n", "notes/plan": "agent\n"})
    undo(daemon)
    assert files_in(project) == before


def test_a_symlink_leads_it_nowhere(daemon, project):
    outside = daemon.base / "outside"
    write(outside, {"a": "outside\n", "b": "outside\n"})
    write(project, {"src/a": "a\n", "docs/a": "a\n", "file": "f\n"})
    before, untouched = files_in(project), files_in(outside)
    with at_work(daemon):
        shutil.rmtree(project / "src")
        (project / "src").symlink_to(outside)
        (project / "docs/a").unlink()
        (project / "file").unlink()
        os.link(outside / "b", project / "file")
    (project / "docs").rmdir()
    (project / "docs").symlink_to(outside)
    assert ("file", "docs/a") in skipped(undo(daemon))
    undo(daemon, force=True)
    assert (files_in(project), files_in(outside)) == (before, untouched)


def test_nested_repositories_are_saved_and_nothing_of_the_tree_runs(daemon, project):
    ran = daemon.base / "ran"
    inner, empty = (daemon.make_repository(project / name) for name in ("inner", "empty"))
    commit(daemon, {"code": "one\n", ".gitignore": "target\n"}, cwd=inner)
    for top in (project, inner):
        write(
            top,
            {
                ".gitattributes": "* filter=spy\n",
                ".git/hooks/reference-transaction": f"#!/bin/sh\ntouch {ran}",
            },
        )
        for key in ("filter.spy.clean", "filter.spy.smudge", "core.fsmonitor"):
            daemon.git("config", key, f"touch {ran}; cat", cwd=top)
    write(project, {"inner/target": "built\n", "empty/draft": "draft\n"})
    before, git = files_in(project), files_in(project / ".git")
    with at_work(daemon):
        write(project, {"inner/code": "two\n", "inner/target": "rebuilt\n"})
        (empty / "draft").unlink()
    assert files_in(project / ".git") == git
    undo(daemon)
    assert (inner / "target").read_text() == "rebuilt\n"
    write(project, {"inner/target": "built\n"})
    assert files_in(project) == before and not ran.exists()


def test_commits_and_staged_content_come_back_after_a_gc(daemon, project):
    commit(daemon, {"app.py": "two\n"})
    with at_work(daemon):
        pass
    commit(daemon, {"app.py": "three\n"})
    write(project, {"lib.py": "staged\n"})
    daemon.git("add", "lib.py")
    write(project, {"lib.py": "edited since\n"})
    before = state_of(daemon)
    with at_work(daemon):
        shell(
            daemon,
            "git reset --hard HEAD~2; git reflog expire --expire=now --all; git gc --prune=now",
        )
    undo(daemon)
    assert state_of(daemon) == before
    daemon.git("fsck", "--full")


def test_a_conflict_goes_and_comes_back_whole(daemon, project):
    daemon.git("switch", "-qc", "other")
    commit(daemon, {"app.py": "other\n"})
    daemon.git("switch", "-q", "main")
    commit(daemon, {"app.py": "main\n"})
    before = state_of(daemon)
    with at_work(daemon):
        shell(daemon, "git merge other")
    after, done = state_of(daemon), undo(daemon)
    assert state_of(daemon) == before and not (project / ".git/MERGE_HEAD").exists()
    undo(daemon, to=done["checkpoint"])
    assert state_of(daemon) == after and (project / ".git/MERGE_HEAD").exists()


def test_the_files_come_back_when_the_repository_has_gone(daemon, project):
    files, before = files_in(project), state_of(daemon)
    with at_work(daemon):
        shell(daemon, "rm -rf .git/* ./*")
    assert "repository has gone" in call(daemon, "diff", name="run")["head"]
    assert "`git init`" in skipped(undo(daemon))["head", "HEAD"]
    assert files_in(project) == files
    daemon.git("init", "-q")
    undo(daemon, force=True)
    assert state_of(daemon) == before


def test_a_new_repository_and_a_changed_secret_are_named(daemon):
    root = daemon.workspace
    shutil.rmtree(root / ".git")
    write(root, {".gitignore": ".env\n*.log\n", ".env": "KEY=1\n", "a.log": ""})
    with at_work(daemon):
        daemon.git("init", "-q")
        write(root, {".env": "overwritten\n", "a.log": "grown\n"})
    found = call(daemon, "diff", name="run")
    assert [each["path"] for each in found["flagged"] + found["not_saved"]] == [".git", ".env"]
    assert set(skipped(undo(daemon))) == {("folder", ".git"), ("file", ".env")}


def test_ignored_files_that_were_renamed_are_not_removed(daemon, project):
    write(project, {"build/data": "only copy\n", "old.log": "x"})
    with at_work(daemon):
        shell(daemon, "mv build moved; rm old.log; echo new > new")
    assert "it is build, renamed" in skipped(undo(daemon))["folder", "moved"]
    assert (project / "moved/data").exists() and not (project / "new").exists()


def test_what_changed_while_no_daemon_ran_is_in_doubt(daemon, project):
    call(daemon, "run.begin", name="run", program="sh", environment={})
    daemon.stop()
    daemon.cli("revoke", "--all")
    write(project, {"mine": "written days later\n"})
    with closing(Store(daemon.paths().history_store(str(project)))) as store:
        (series,) = store.series()
        series.changed_at -= 86400
        store.save(series)
    done = daemon.start().cli("undo", "run", "--yes")
    assert "no daemon ran" in done.stderr and "all of it is skipped" in done.stdout
    undo(daemon, force=True)
    assert not (project / "mine").exists()


def test_in_a_worktree_the_sandboxs_git_follows(daemon, project):
    tree = daemon.base / "tree"
    daemon.git("worktree", "add", "-q", "-b", "work", tree)
    nebula = daemon.nebula(daemon.grant("a", tree))
    pane, before = nebula.call("tab.new")["action"]["pane_id"], state_of(daemon, tree)

    def inside(script):
        return nebula.call("pane.exec", pane_id=pane, argv=["sh", "-ec", script])["stdout"]

    inside("echo two > app.py; git commit -qam agent; git switch -qc side; git rm -q lib.py")
    undo(daemon, "a")
    assert state_of(daemon, tree) == before
    assert inside("git status -sb; git log --format=%s").count("\n") == 2


def test_it_is_refused_during_a_run_and_to_all_but_the_owner(daemon, project):
    with at_work(daemon):
        write(project, {"new": "x"})
        assert refusal(daemon).code == "turn_in_progress"
    done = daemon.cli("run", "--name", "b", "--", "gatewayd", "undo", "run", "--yes", status=1)
    assert "for the owner" in done.stderr and (project / "new").exists()
    assert refusal(daemon, name="nobody").code == "no_checkpoints"


@not_as_root
def test_folders_that_cannot_be_written_or_read(daemon, project):
    write(project, {"locked/a": "a\n", "closed/a": "a\n"})
    (project / "locked").chmod(0o555)
    before = files_in(project)
    with at_work(daemon):
        write(project, {"locked/a": "changed\n"})
        (project / "closed").chmod(0)
    assert "unreadable" in skipped(undo(daemon))["folder", "closed"]
    (project / "closed").chmod(int(before[b"closed"][0], 8) & 0o777)
    assert files_in(project) == before


def test_the_next_daemon_finishes_an_undo_that_was_killed(daemon, project):
    write(project, {f"many/{number:04}": f"{number}\n" for number in range(3000)})
    before = state_of(daemon)
    with at_work(daemon):
        shutil.rmtree(project / "many")
        commit(daemon, {"app.py": "agent\n"})
    with daemon.admin()._connect() as connection:
        params = {"name": "run", "directory": str(project)}
        request = {"jsonrpc": "2.0", "id": 1, "method": "undo", "params": params}
        connection._socket.sendall(json.dumps(request).encode() + b"\n")
        while not (project / "many/0000").exists():
            assert daemon.process.poll() is None
        daemon.kill()
    assert state_of(daemon) != before
    write(project, {".git/index.lock": "held by gatewayd 0123456789abcdef"})
    daemon.start()
    eventually(lambda: daemon.events(event="checkpoint.recovered"))
    assert state_of(daemon) == before


def test_a_damaged_store_restores_nothing_wrong(daemon, project):
    write(project, {"notes": os.urandom(5000)})
    with at_work(daemon):
        write(project, {"notes": "agent\n"})
    with sqlite3.connect(daemon.paths().history_store(str(project))) as db:
        db.execute("UPDATE objects SET start = start + 1 WHERE size = 5000")
    assert "is damaged" in str(refusal(daemon))
    assert (project / "notes").read_text() == "agent\n"

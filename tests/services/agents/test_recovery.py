"""A daemon is killed in a checkout, and the fork is then made to look as other kills leave it."""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from tests.services.agents.test_fork import footprint, fork
from tests.services.agents.test_interruptions import begin_fork, slow_checkout


@dataclass
class Cut:
    before: tuple
    folder: Path
    entry: Path
    ref: Path

    def before_the_checkout(self):
        for name in ("file", ".gitattributes"):
            (self.folder / name).unlink()
        for name in ("index", "index.lock"):
            (self.entry / name).unlink()

    def before_the_entry(self):
        self.before_the_checkout()
        (self.folder / ".git").unlink()
        shutil.rmtree(self.entry)


@pytest.fixture
def cut(daemon, owner):
    slow_checkout(daemon)
    before, git = footprint(daemon), daemon.workspace / ".git"
    with begin_fork(daemon, owner, "a"):
        children = psutil.Process(daemon.process.pid).children(recursive=True)
        daemon.kill()
    psutil.wait_procs(children, timeout=0.5)
    (git / "go").touch()
    folder = daemon.base / "ws-worktrees/a"
    return Cut(before, folder, git / "worktrees/a", git / "refs/heads/pebrel/a")


def between_files(cut):
    pass


def inside_a_file(cut):
    (cut.folder / "file").write_bytes((cut.folder / "file").read_bytes()[:1])


def inside_a_file_of_each_worker(cut):
    inside_a_file(cut)
    (cut.folder / ".gitattributes").write_bytes(b"")


def inside_the_entry(cut):
    cut.before_the_checkout()
    (cut.entry / "HEAD").write_text("0" * 40 + "\n")
    (cut.entry / "commondir").write_text("")
    (cut.entry / "gitdir").write_text("../../../../ws-worktrees/a/.git\n")


def at_the_start_of_the_entry(cut):
    cut.before_the_entry()
    cut.entry.mkdir()
    (cut.entry / "locked").touch()


def with_the_branch_locked(cut):
    cut.before_the_entry()
    cut.ref.rename(cut.ref.with_suffix(".lock"))


@pytest.mark.parametrize(
    "killed",
    [
        between_files,
        inside_a_file,
        inside_a_file_of_each_worker,
        inside_the_entry,
        at_the_start_of_the_entry,
        with_the_branch_locked,
    ],
)
def test_nothing_stays_and_the_name_is_free(daemon, cut, killed):
    killed(cut)
    daemon.start()
    assert footprint(daemon) == cut.before
    assert not cut.entry.exists()
    assert not list((daemon.workspace / ".git").rglob("*.lock"))
    assert fork(daemon, daemon.nebula(daemon.grant("again")), "a")["active"]
    assert len(daemon.git("reflog", "pebrel/a").splitlines()) == 1


def rewritten(daemon, cut):
    (cut.folder / "file").write_text("?")


def shortened_after_the_checkout(daemon, cut):
    inside_a_file(cut)
    (cut.entry / "index.lock").unlink()


def written_without_a_checkout(daemon, cut):
    cut.before_the_checkout()
    (cut.folder / "file").write_text("mine\n")


def made_again_by_hand(daemon, cut):
    daemon.git("worktree", "remove", "-ff", cut.folder)
    daemon.git("branch", "-D", "pebrel/a")
    daemon.git("branch", "pebrel/a")
    cut.folder.mkdir()
    (cut.folder / "file").write_text("mine\n")


@pytest.mark.parametrize(
    "since",
    [rewritten, shortened_after_the_checkout, written_without_a_checkout, made_again_by_hand],
)
def test_work_done_since_stays(daemon, cut, since):
    since(daemon, cut)
    work = (cut.folder / "file").read_bytes()
    daemon.start()
    assert (cut.folder / "file").read_bytes() == work
    assert "pebrel/a" in daemon.git("branch")


def test_no_symlink_is_followed(daemon, cut):
    at_the_start_of_the_entry(cut)
    elsewhere = cut.entry.parent.rename(daemon.base / "elsewhere")
    cut.entry.parent.symlink_to(elsewhere)
    daemon.start()
    assert (elsewhere / "a/locked").exists()


@pytest.mark.parametrize("was_seen", [True, False])
def test_a_fork_with_a_pane_stays_only_if_its_agent_was_seen_to_run(daemon, owner, was_seen):
    before, agent = footprint(daemon), fork(daemon, owner, "a")
    whole = footprint(daemon)
    daemon.stop()
    mark = daemon.git("reflog", "--format=%gs", "pebrel/a").strip()
    unfinished = json.dumps({"worktree": agent["worktree"], "mark": mark}).encode()
    with closing(sqlite3.connect(daemon.paths().state_store)) as db, db:
        db.execute("INSERT INTO records VALUES ('fork', ?, ?)", (mark, unfinished))
        [[stored]] = db.execute("SELECT value FROM records WHERE kind = 'agent'")
        stored = json.dumps(json.loads(stored) | {"observed": was_seen}).encode()
        db.execute("UPDATE records SET value = ? WHERE kind = 'agent'", (stored,))
    daemon.start()
    assert footprint(daemon) == (whole if was_seen else before)

"""A renamed or moved project keeps its memories."""

import shutil
import subprocess

import pytest

from gateway.system.directories import DirectoryId
from tests.support.processes import is_alive


@pytest.fixture
def daemon(unstarted):
    unstarted.configure("[memory]\nsemantic = false")
    unstarted.start().cli("memory", "remember", "Run migrations first")
    return unstarted


def memories(daemon, folder):
    return sorted(memory["content"] for memory in daemon.cli_json("memory", "list", cwd=folder))


def rename(old, new):
    old.rename(new)


def leave_a_symlink(old, new):
    old.rename(new)
    old.symlink_to(new)


def move_to_another_disk(old, new):
    """What `mv` does there."""
    subprocess.run(["cp", "-a", old, new], check=True)
    shutil.rmtree(old)


@pytest.mark.parametrize("move", [rename, leave_a_symlink, move_to_another_disk])
@pytest.mark.parametrize("meanwhile", ["", "stop", "workspace remove"])
def test_they_follow_it(daemon, move, meanwhile):
    old, new = daemon.workspace, daemon.base / "store"
    exported = daemon.cli("memory", "export").stdout
    if meanwhile:
        daemon.cli(*meanwhile.split())
    move(old, new)
    found = daemon.cli("memory", "export", cwd=new)
    assert found.stdout == exported and f"with its memories from {old}" in found.stderr
    assert [w["path"] for w in daemon.cli_json("workspace", "list", cwd=new)] == [str(new)]
    assert daemon.paths().memory_store(str(old)).exists() == (move is move_to_another_disk)


def test_its_grants_can_be_revoked_from_there_and_end_when_it_is_added(daemon):
    first, second = daemon.nebula(daemon.grant("a")), daemon.grant("b")
    first.new_pane()
    daemon.ee(second).call("write", content="By the first b")
    shell = int(daemon.tmux("list-panes", "-a", "-F", "#{pane_pid}"))
    daemon.cli("run", "--", "sh", "-c", "echo kept >~/note")
    daemon.workspace = daemon.workspace.rename(daemon.base / "store")
    assert "--moved-from" in daemon.doctor(1)["workspaces"]["fix"]
    daemon.cli("revoke", "a")
    assert not is_alive(shell)

    assert daemon.cli("run", "--", "sh", "-c", "cat ~/note").stdout == "kept\n"
    assert daemon.events(event="grant.ended", grant="b", reason="moved")
    assert daemon.grant("b")["generation"] == 2  # Or it would be the author of the first one's.
    assert daemon.cli_json("revoke", "b", "--forget")["forgotten"] == 0
    daemon.doctor()


def test_a_copy_and_a_new_project_get_none(daemon):
    subprocess.run(["cp", "-a", daemon.workspace, copy := daemon.base / "copy"], check=True)
    assert memories(daemon, copy) == []
    refused = daemon.cli("workspace", "add", "--moved-from", daemon.workspace, cwd=copy, status=1)
    assert "still there" in refused.stderr
    daemon.cli("stop")
    shutil.rmtree(daemon.workspace)
    assert memories(daemon, daemon.make_repository(daemon.base / "may reuse the inode")) == []


def test_a_backup_takes_nothing_from_an_original_whose_disk_is_away(daemon):
    subprocess.run(["cp", "-a", daemon.workspace, backup := daemon.base / "backup"], check=True)
    away = daemon.workspace.rename(daemon.base / "unmounted")
    assert memories(daemon, backup) == ["Run migrations first"]
    assert memories(daemon, away.rename(daemon.workspace)) == ["Run migrations first"]


def test_what_was_forgotten_stays_so_when_it_moves_back(daemon):
    move_to_another_disk(daemon.workspace, there := daemon.base / "there")
    (memory,) = daemon.cli_json("memory", "list", cwd=there)
    daemon.cli("memory", "forget", memory["id"], cwd=there)
    move_to_another_disk(there, daemon.workspace)
    assert memories(daemon, daemon.workspace) == []


def test_they_follow_it_also_after_its_old_place_has_been_used(daemon):
    daemon.stop()
    backup = daemon.workspace.rename(daemon.base / "backup")
    daemon.make_repository(daemon.workspace)
    assert "ends its old grants" in daemon.cli("memory", "list").stderr
    daemon.grant("a")
    assert memories(daemon, backup) == memories(daemon, daemon.workspace) != []
    daemon.cli("revoke", "a")


def test_a_fresh_clone_in_the_old_place_keeps_them_too(daemon):
    backup = daemon.workspace.rename(daemon.base / "backup")
    daemon.make_repository(daemon.workspace)
    assert (
        memories(daemon, backup) == memories(daemon, daemon.workspace) == ["Run migrations first"]
    )


def test_a_move_that_was_not_recognized_can_be_named_and_loses_nothing(daemon):
    old, new = daemon.workspace, daemon.make_repository(daemon.base / "new")
    shutil.rmtree(old)
    daemon.cli("memory", "remember", "Written in the new place", cwd=new)
    assert "--moved-from" in daemon.cli("workspace", "list", cwd=new).stdout
    assert (
        "no memories"
        in daemon.cli("workspace", "add", "--moved-from", "../x", cwd=new, status=1).stderr
    )
    assert daemon.cli_json("workspace", "add", "--moved-from", old, cwd=new)["moved_from"] == str(
        old
    )
    assert memories(daemon, new) == ["Run migrations first", "Written in the new place"]


def test_a_pointer_that_an_agent_planted_is_not_believed_after_a_move(daemon):
    secret = daemon.make_repository(daemon.base / "secret")
    daemon.grant()
    shutil.rmtree(daemon.workspace / ".git")
    (daemon.workspace / ".git").write_text(f"gitdir: {secret}/.git\n")
    new = daemon.workspace.rename(daemon.base / "store")
    assert "leads out of the workspace" in daemon.cli("check", cwd=new, status=3).stderr


def test_removing_a_workspace_says_where_its_homes_are_or_deletes_them(daemon):
    homes = daemon.paths().sandbox_homes(str(daemon.workspace))
    daemon.cli("run", "--", "true")
    assert str(homes) in daemon.cli("workspace", "remove").stdout
    daemon.cli("workspace", "add")
    daemon.cli("workspace", "remove", "--homes")
    assert not homes.exists()


def test_a_directory_is_known_without_its_device_but_not_by_its_inode_alone():
    numbered, plain = DirectoryId("12", "ab", ""), DirectoryId("12", "", "f5")
    assert numbered.matches(numbered) and not numbered.matches(DirectoryId("12", "cd", ""))
    assert not plain.matches(DirectoryId("12", "", "e6")) and not plain.matches(None)
    assert DirectoryId.parse("12::").matches(plain)
    assert numbered.matches_anywhere(numbered) and not plain.matches_anywhere(plain)

"""The daemon's Git follows the user's pointers, and none that a sandbox planted."""

import shutil

import pytest

from tests.support.clients import Refusal

PRIVATE = "STANDIN_PRIVATE_NAME"


def commit(daemon, root, name, text):
    (root / name).write_text(text)
    daemon.git("add", ".", cwd=root)
    daemon.git("commit", "-qm", "x", cwd=root)


@pytest.fixture
def other(unstarted):
    other = unstarted.make_repository(unstarted.base / "other")
    commit(unstarted, other, "private.py", f"{PRIVATE}\n")
    unstarted.git("switch", "-qc", PRIVATE, cwd=other)
    unstarted.git("config", "user.name", PRIVATE, cwd=other)
    return other


@pytest.mark.parametrize(
    "planting",
    [
        "echo $OTHER/objects >.git/objects/info/alternates; ln -sf $OTHER/index .git/index",
        "rm -r .git/objects; ln -s $OTHER/objects .git/objects; ln -sf $OTHER/index .git/index",
        "echo $OTHER >.git/commondir; ln -sf $OTHER/index .git/index",
        "plain: echo gitdir: $OTHER >.git",
        "plain: ln -s $OTHER .git",
    ],
)
def test_another_repository_stays_unread(unstarted, other, planting):
    daemon, script = unstarted, planting.removeprefix("plain: ")
    if script == planting:
        commit(daemon, daemon.workspace, "a.py", "x = 1\n")
    else:
        shutil.rmtree(daemon.workspace / ".git")
    daemon.start().cli("run", "--", "sh", "-c", f"OTHER={other}/.git; {script}")
    for _ in range(2):
        for words in (
            ["check", "--staged"],
            ["check"],
            ["run", "--", "git", "config", "user.name"],
        ):
            done = daemon.cli(*words, status=None)
            assert PRIVATE not in done.stdout + done.stderr, words
        assert daemon.cli("check", "--staged", status=3).stderr
        nebula = daemon.nebula(daemon.grant(replace=True))
        pane = nebula.new_pane()
        assert nebula.panes()[pane]["branch"] != PRIVATE
        daemon.stop()
        daemon.start()  # It adds the workspace again, and must not believe what is there by now.


def test_git_quotes_no_masked_secret_to_a_sandbox(daemon):
    commit(daemon, daemon.workspace, ".gitignore", ".env\n")
    (daemon.workspace / ".env").write_text(f"{PRIVATE}\n")
    plant = "rm .git/refs/heads/main; ln -s ../.env .git/packed-refs; gatewayd check"
    done = daemon.cli("run", "--", "sh", "-c", plant, status=3)
    assert "git failed" in done.stderr and PRIVATE not in done.stderr
    for dirty_ok in (True, False):
        with pytest.raises(Refusal) as refusal:
            daemon.nebula(daemon.grant()).call(
                "agent.fork",
                name="f",
                kind="pi",
                source_cwd=str(daemon.workspace),
                allow_dirty_source=dirty_ok,
            )
        assert PRIVATE not in f"{refusal.value} {refusal.value.details}"


@pytest.mark.parametrize(
    "layout", ["borrowed objects", "separate", "submodule", "subfolder", "bare", "linked .git"]
)
def test_the_users_own_layouts_are_checked(unstarted, other, layout):
    daemon, root = unstarted, unstarted.base / "checkout"
    if layout == "borrowed objects":
        (unstarted.base / "link").symlink_to(other)
        daemon.git("clone", "-q", "--shared", other, root)
        (root / ".git/objects/info/alternates").write_text(f"{unstarted.base}/link/.git/objects\n")
    elif layout == "separate":
        daemon.git("clone", "-q", f"--separate-git-dir={daemon.base}/store", other, root)
    elif layout == "submodule":
        daemon.git("-c", "protocol.file.allow=always", "submodule", "-q", "add", other, "sub")
        root = daemon.workspace / "sub"
    elif layout == "subfolder":
        (root := other / "part").mkdir()
        commit(daemon, root, "private.py", f"{PRIVATE}\n")
    elif layout == "bare":
        daemon.git("clone", "-q", "--bare", other, daemon.base / "bare.git")
        daemon.git("worktree", "add", "-q", root, "main", cwd=daemon.base / "bare.git")
    else:
        daemon.git("clone", "-q", other, root)
        (root / ".git").rename(daemon.base / "store")
        (root / ".git").symlink_to(daemon.base / "store")
    daemon.start("--workspace", root).cli("run", "--", "true", cwd=root)
    (root / "private.py").write_text(f"{PRIVATE}\nnew_mistake\n")
    daemon.git("add", ".", cwd=root)
    for staged in ((), ("--staged",)):
        found = daemon.cli("check", *staged, cwd=root, status=1).stdout
        assert "new_mistake" in found and PRIVATE not in found  # So the baseline was read too.


def test_conditional_identity_and_global_ignores_still_apply(unstarted):
    home, workspace = unstarted.user_home, unstarted.workspace
    (home / "dots").mkdir()
    (home / "dots/work").write_text("[include]\npath = nested\n")
    (home / "dots/nested").write_text(
        "[user]\nname = At Work\n[core]\nexcludesFile = ~/dots/ignore"
    )
    (home / "dots/ignore").write_text("scratch.py\n")
    with (home / ".gitconfig").open("a") as config:
        config.write(f'[includeIf "gitdir:{workspace}/"]\npath = ~/dots/work\n')
    (workspace / "scratch.py").write_text("mistake\n")
    daemon = unstarted.start()
    assert daemon.cli("run", "--", "git", "config", "user.name").stdout == "At Work\n"
    assert daemon.cli("check").stdout == "allow\n"


def test_a_worktrees_sandbox_plants_no_pointer_for_a_later_grant(unstarted, other):
    daemon, worktree, git = unstarted, unstarted.base / "linked", unstarted.workspace / ".git"
    commit(daemon, daemon.workspace, "a.py", "x = 1\n")
    daemon.git("worktree", "add", "-qb", "f", worktree)
    plant = f"printf '%s\\n' {other}/.git/objects {other}/.git/index >{git}/objects/info/alternates"
    plant += f"; ln -sf {other}/.git/index {git}/worktrees/linked/index"
    daemon.start().cli("run", "--", "sh", "-c", plant, cwd=worktree)
    done = daemon.cli("run", "--", "gatewayd", "check", "--staged", cwd=worktree, status=3)
    assert PRIVATE not in done.stdout + done.stderr

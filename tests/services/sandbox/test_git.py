import pytest


@pytest.fixture
def daemon(unstarted):
    (unstarted.workspace / "file").write_text("one\n")
    unstarted.git("add", ".")
    unstarted.git("commit", "-qm", "first")
    unstarted.configure("[profiles.careful]\ngit_read_only = true")
    return unstarted.start()


def test_commits_work_and_what_runs_code_is_pinned(daemon, shell):
    shell("echo two >> file && git commit -qam second && git switch -qc topic")
    assert daemon.git("log", "-1", "--format=%an %ae %s") == "Test test@example.invalid second\n"
    for attempt in (
        "mv .git .git-old",
        "mv .git/hooks .git/hooks-old",
        "echo 'exit 1' > .git/hooks/pre-commit",
        "git config core.fsmonitor 'touch ran'",
    ):
        shell(f"! {attempt}")
    assert "fsmonitor" not in (daemon.workspace / ".git/config").read_text()
    writable = "find .git -writable | grep ."
    shell(f"echo three >> file && ! git commit -qam third && ! {writable}", "--profile", "careful")


def test_a_linked_worktree_commits_and_sees_no_other(daemon, shell):
    ours, sibling = daemon.base / "ours", daemon.base / "sibling"
    for path in (ours, sibling):
        daemon.git("worktree", "add", "-q", path)
    shell("echo two >> file && git commit -qam second", cwd=ours)
    assert daemon.git("log", "-1", "--format=%s", "ours") == "second\n"
    for attempt in (
        f"cat {daemon.workspace}/file",
        f"cat {sibling}/file",
        "echo x > .git",
        "echo x > $(git rev-parse --git-dir)/commondir",
    ):
        shell(f"! {attempt}", cwd=ours)
    for cwd in (ours, None):
        shell("git worktree prune", status=None, cwd=cwd)
    assert str(sibling) in daemon.git("worktree", "list")


def test_the_daemons_git_runs_nothing_that_was_planted(daemon, shell):
    witness = daemon.base / "ran"
    (daemon.workspace / ".env").write_text("so that the daemon asks what is tracked")
    (daemon.workspace / ".gitattributes").write_text("* filter=planted")
    for key in ("core.fsmonitor", "filter.planted.clean", "filter.planted.smudge", "core.pager"):
        daemon.git("config", key, f"touch {witness}; cat")
    shell("true")
    daemon.nebula(daemon.grant()).new_pane()
    assert not witness.exists()

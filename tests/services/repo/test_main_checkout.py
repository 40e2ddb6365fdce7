"""In the main checkout `.git` is shared, so gatewayd watches it."""

import pytest

from tests.support.checkouts import commit
from tests.support.daemon import eventually

PAYLOAD = "touch ../ran; false"
OTHER_CONFIG = (
    "mkdir .git/c; cp -r .git/objects .git/refs .git/config .git/c;"
    f"git config -f .git/c/config core.fsmonitor '{PAYLOAD}'"
)
BARE = (
    f"mkdir objects refs; printf '[core]\\nbare=false\\nworktree=.\\nfsmonitor={PAYLOAD}' > config"
)


@pytest.mark.parametrize("restart", [False, True])
def test_pins_and_masks_come_back(main, restart):
    main.outside("echo a > .envrc; echo secret > .env; mkdir .vscode; echo 1 > .vscode/tasks.json")
    main.open()
    holds = "test ! -w .git/config -a ! -w .envrc -a ! -w .vscode/tasks.json -a ! -s .env"
    for number in range(2):
        if restart:
            main.daemon.stop()
        main.outside(
            f"git remote add r{number} /nowhere; sed -i s/$/x/ .envrc .env;"
            "rm -r .vscode; mkdir .vscode; echo 2 > .vscode/tasks.json"
        )
        if restart:
            main.daemon.start()
        eventually(lambda: main.typed(holds) == 0)
    assert main.typed("grep -q r1 .git/config && grep -q axx .envrc") == 0
    assert main.outside("cat .env") == "secretxx\n"
    assert main.told("sandbox.unpinned") == []


@pytest.mark.parametrize(
    ("script", "name"),
    [
        (f"{OTHER_CONFIG}; echo c > .git/commondir", "commondir"),
        (f"{OTHER_CONFIG}; echo c > .git/to; ln -s to .git/commondir", "commondir"),
        (f"git config -f .git/config.worktree core.fsmonitor '{PAYLOAD}'", "config.worktree"),
    ],
)
def test_another_config_is_moved_aside(main, script, name):
    main.outside("git config extensions.worktreeConfig true")
    assert f"{name}.set-aside-by-gatewayd" in main.run(script).stderr
    main.outside("git status; test ! -e ../ran; rm -rf .git/c .git/to")
    pane = main.open()
    main.nebula.call("pane.prompt", pane_id=pane, text=script)
    eventually(lambda: len(list(main.path.glob(f".git/{name}.set-aside*"))) == 2)


def test_what_is_planted_while_no_daemon_runs_is_found_by_the_next(main):
    main.open()
    main.daemon.stop()
    main.daemon.tmux("send-keys", f"{OTHER_CONFIG}; echo c > .git/commondir; touch done", "Enter")
    eventually((main.path / "done").exists)
    main.daemon.start()
    eventually(lambda: main.told("sandbox.hazard"))
    assert not (main.path / ".git/commondir").exists()


def test_a_worktree_that_is_added_later_keeps_its_repository(main):
    main.open()
    main.outside("git worktree add -q ../later; git -C ../later sparse-checkout set x")
    main.typed(f"{OTHER_CONFIG}; echo ../../c > .git/worktrees/later/commondir")
    main.outside(
        "git -C ../later status; test ! -e ../ran; test -e .git/worktrees/later/config.worktree"
    )


HOOK = "echo true > hook; chmod +x hook"
NESTED = f"git init -q n; cd n; {commit('x')}; cd -"


@pytest.mark.parametrize(
    ("before", "script", "named"),
    [
        ("", f"{NESTED}; git -C n config core.pager x", "repository {}/n"),
        ("", f"{NESTED}; git add n", "repository {}/n"),
        ("", f"mkdir node_modules; cd node_modules; {NESTED}; git add n", "{}/node_modules/n"),
        (NESTED, "echo x > n/.git/hooks/pre-commit", "repository {}/n"),
        ("", f"mkdir src; cd src; cp ../.git/HEAD .; {BARE}", "repository {}/src"),
        ("", f"{BARE}; mv .git/HEAD .", "{}/.git/HEAD"),
        ("mkdir s; git config core.hooksPath s", "echo x > s/pre-commit", "{}/s/pre-commit"),
        (f"{HOOK}; ln -s ../../hook .git/hooks/pre-push", "echo x >> hook", "{}/hook"),
        ("touch .git/hooks/pre-push", "touch .pre-commit-config.yaml", ".pre-commit-config.yaml"),
        (f"{HOOK}; git config filter.x.clean './hook %f'", "echo x >> hook", "{}/hook"),
        (
            "git config include.path ../more",
            "git config -f more core.fsmonitor x",
            "core.fsmonitor",
        ),
        (
            commit("b"),
            "GIT_SEQUENCE_EDITOR='sed -i s/^pick/edit/' git rebase -qi HEAD~;"
            "echo exec x >> .git/rebase-merge/git-rebase-todo",
            "rebase-merge",
        ),
        ("", "git init -q --bare .git/modules/m; touch .git/modules/m/hooks/x", "modules/m"),
        ("", "mkdir -p a/.claude; echo {} > a/.claude/settings.json", "{}/a/.claude"),
        ("", "ln -s first .envrc", "{}/.envrc"),
        ("", "echo {} > .mcp.json", "{}/.mcp.json"),
    ],
)
def test_what_could_run_outside_is_reported(main, before, script, named):
    main.outside(before or "true")
    assert "gatewayd:" not in main.run("true").stderr
    named = named.format(main.path)
    assert named in main.run(f"({script}) >/dev/null 2>&1").stderr
    assert any(named in told for told in main.told("sandbox.hazard"))


def test_a_report_is_a_notification_and_needs_no_end(unstarted, main):
    notes = unstarted.base / "notes"
    unstarted.configure(f"[notify]\ncommand = ['sh', '-c', 'echo \"$1\" >> {notes}']")
    unstarted.cli("reload")
    main.inside("echo x > .envrc")
    eventually(lambda: notes.exists() and ".envrc" in notes.read_text())


def test_ordinary_work_is_not_reported(main):
    main.outside("git clone -q --bare . ../origin; mkdir .claude; touch .claude/a .envrc")
    main.open()
    main.outside(
        "git remote add origin ../origin; git push -qu origin main; git config pull.rebase true;"
        "touch .claude/b; git worktree add -q ../w; git sparse-checkout set x;"
        " git sparse-checkout disable"
    )
    done = main.run(f"{commit('a')}; git init -q scratch; git switch -qc b; git gc -q")
    main.daemon.cli("revoke", "main")
    assert (done.stderr, main.told("sandbox.hazard")) == ("", [])


def test_a_submodules_pointer_is_pinned(main):
    main.outside(
        "git clone -q . ../lib; git -c protocol.file.allow=always submodule -q add ../lib s"
    )
    main.run("git -C s log; ! echo 'gitdir: x' > s/.git; ! mv s t")


@pytest.mark.parametrize("command", ["git switch -q team", "git merge --ff-only team"])
@pytest.mark.parametrize(
    "change", ["echo 2 > .claude/s.md", "rm .claude/s.md", "touch .claude/new"]
)
def test_what_a_pin_kept_back_is_named_with_the_way_to_finish(main, command, change):
    main.outside(
        "mkdir .claude; echo 1 | tee .claude/s.md .claude/t.md; git add -A; git commit -qm one;"
        f"git switch -qc team; {change}; echo 2 > first; git add -A; git commit -qm two;"
        "git switch -q main"
    )
    told = main.run(command, status=None).stderr.partition("gatewayd: Git could not update ")[2]
    assert told.startswith(".claude/")
    main.outside(told.split("`")[1])
    assert main.outside("git status -s; git log -1 --format=%s") == "two\n"

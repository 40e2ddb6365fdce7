"""Git in a linked worktree: all of it works, and only the sandbox's own work comes out."""

import pytest

from tests.support.checkouts import Checkout, commit
from tests.support.daemon import eventually

SUBJECTS = "git log --format=%s"


def test_rebase_cherry_pick_and_the_rest_leave_a_clean_state(main, tree):
    main.outside(f"{commit('theirs')}; git switch -qc side; {commit('picked')}; git switch -q main")
    tree.run(
        f"{commit('ours')}; git rebase main; git cherry-pick side; git commit -q --amend -m last"
    )
    assert tree.outside(SUBJECTS).split() == ["last", "ours", "theirs", "first"]
    done = tree.run(
        "git status; echo x >> first; git stash -q; git stash pop -q; git checkout -q first;"
        "git bisect start HEAD HEAD~3; git bisect run test ! -e ours; git bisect reset;"
        "git gc -q --prune=now; git fsck --no-dangling; git branch -m renamed"
    )
    assert "cherry-pick" not in done.stdout
    assert "gatewayd" not in done.stderr
    assert tree.outside("git status -sb; git fsck --no-dangling") == "## renamed\n"
    assert main.outside("git branch --format='%(refname:short)'").split() == [
        "main",
        "renamed",
        "side",
    ]


@pytest.mark.parametrize("finisher", ["run", "outside"])
def test_a_rebase_that_one_run_began_can_be_continued(main, tree, finisher):
    main.outside(commit("clash", "theirs"))
    tree.run(f"{commit('clash', 'ours')}; {commit('more')}; ! git rebase main")
    assert tree.outside("git status -s") == "AA clash\n"
    getattr(tree, finisher)("echo both > clash; git add clash; git rebase --continue")
    check = f"git status -sb; {SUBJECTS}"
    assert tree.run(check).stdout == tree.outside(check) == "## work\nmore\nclash\nclash\nfirst\n"
    assert tree.kept() == []


def test_a_rebase_with_commands_stays_inside(tree):
    done = tree.run(f"{commit('a')}; {commit('b')}; ! git rebase -q --exec false HEAD~2")
    assert "Finish or abort it" in done.stderr
    tree.outside("! grep -r exec $(git rev-parse --git-dir)/rebase-merge")
    tree.run("git rebase --abort")
    assert tree.outside("git status -sb") == "## work\n"


def test_config_remotes_and_hooks_are_the_sandboxes_own(main, tree):
    before = main.outside("cat .git/config; ls .git/hooks")
    tree.run(
        "git init -q --bare ~/origin; git remote add origin ~/origin; git push -qu origin work;"
        "git config core.fsmonitor true; hook=$(git rev-parse --git-path hooks)/pre-commit;"
        "echo 'echo refused; exit 1' > $hook; chmod +x $hook"
    )
    assert main.outside("cat .git/config; ls .git/hooks; git branch -r") == before
    assert "refused" in tree.run("! git commit --allow-empty -m x").stderr
    assert tree.run("git status -sb", "--name", "other").stdout == "## work...origin/work\n"
    tree.run(
        "! git config core.fsmonitor; git commit -q --allow-empty -m x", "--profile", "offline"
    )


def test_the_users_later_settings_and_hooks_flow_in(main, tree):
    tree.inside("git config mine.key kept")
    main.outside(
        "git config theirs.key new; echo false > .git/hooks/pre-commit; chmod +x .git/hooks/*t"
    )
    script = "git config mine.key; git config theirs.key; ! git commit --allow-empty -m x"
    assert tree.inside(script) == "kept\nnew\n"


def test_nothing_of_the_users_directory_can_be_written(main, tree):
    snapshot = "find .git -type f ! -name index -exec cksum {} + | sort"
    tree.run("true")
    before = main.outside(snapshot)
    tree.run(
        "for f in $(find / -path /proc -prune -o -name 'main' -path '*refs/heads*' -print); do"
        " rm -f $f; done 2>/dev/null; ! touch /.gatewayd-git/borrowed/objects/x; ! echo > .git;"
        "cd $(git rev-parse --git-common-dir); echo x > config; echo .. > commondir; rm -r hooks"
    )
    assert main.outside(snapshot) == before


def test_git_read_only_holds(tree):
    script = (
        "git log -1 --format=%s; echo x > new; ! git add new; ! git branch b; ! git config a.b c"
    )
    assert tree.run(script, "--profile", "careful").stdout == "first\n"


def test_the_status_outside_is_true_and_the_user_can_commit(tree):
    tree.inside("echo a > staged; echo b > loose; echo c > meant; git add staged; git add -N meant")
    tree.inside("git mv first moved; echo more >> staged")
    status = "R  first -> moved\n A meant\nAM staged\n?? loose\n"
    assert sorted(tree.outside("git status -s").splitlines()) == sorted(status.splitlines())
    tree.outside("git add loose; git commit -qm users")
    assert tree.inside(f"{SUBJECTS}; git status -s") == "users\nfirst\n A meant\n M staged\n"


def test_work_comes_out_with_no_call_and_at_a_revoke(main, tree):
    pane = tree.open()
    tree.nebula.call("pane.prompt", pane_id=pane, text=commit("prompt"))
    eventually(lambda: "prompt" in tree.outside(SUBJECTS))
    tree.nebula.call("pane.prompt", pane_id=pane, text=f"{commit('late')}; touch done")
    eventually((tree.path / "done").exists)
    main.daemon.admin().revoke("a")
    assert tree.outside(f"{SUBJECTS} -1; git status -s") == "late\n?? done\n"


def test_its_own_branches_and_tags_are_its_to_change(main, tree):
    tree.inside(f"git switch -qc mine; {commit('a')}; git tag -a -m v v1; git branch spare")
    assert main.outside("git describe mine; git branch --list spare") == "v1\n  spare\n"
    tree.run("git commit -q --amend -m b; git tag -f v1; git branch -D spare")
    assert main.outside(f"{SUBJECTS} v1; git branch --list spare") == "b\nfirst\n"


def test_it_can_add_to_another_branch_that_it_has_checked_out(main, tree):
    main.outside("git branch shared")
    tree.inside(f"git switch -q shared; {commit('added')}; git switch -q work")
    assert main.outside(f"{SUBJECTS} shared") == "added\nfirst\n"
    assert tree.kept() == []


@pytest.mark.parametrize(
    ("script", "kept"),
    [
        ("git update-ref refs/heads/main HEAD", ["mine"]),
        ("git branch -f theirs HEAD", ["mine"]),
        ("git switch -q theirs; git commit -q --amend -m rewritten", ["rewritten"]),
        ("git tag -f v1", ["mine"]),
        ("git tag main", ["mine"]),
        ("git replace theirs HEAD", ["mine"]),
        ("git branch -D theirs; git tag -d v1; git update-ref -d refs/heads/main", []),
    ],
)
def test_other_refs_stay_and_the_work_is_kept(main, tree, script, kept):
    main.outside(f"git switch -qc theirs; {commit('t')}; git tag v1; git switch -q main")
    refs = "git for-each-ref | grep -v -e refs/gatewayd -e heads/work"
    before = main.outside(refs)
    done = tree.run(f"{commit('mine')}; {script}")
    assert main.outside(refs) == before
    assert tree.kept() == kept
    assert "yours is unchanged" in done.stderr
    assert tree.told("git.kept")


def test_git_inside_refuses_a_branch_that_is_checked_out_elsewhere(main, tree):
    main.outside("git worktree add -q ../other")
    tree.inside("! git switch main; ! git switch other")
    main.outside("git switch -q --detach")
    tree.inside("git switch -q main")


def test_both_sides_moved_a_branch(main, tree):
    tree.open()
    main.daemon.stop()
    main.daemon.tmux("send-keys", f"{commit('inner')}; touch done", "Enter")
    eventually((tree.path / "done").exists)
    tree.outside(commit("outer"))
    main.daemon.start()
    assert tree.inside(SUBJECTS) == tree.outside(SUBJECTS) == "outer\nfirst\n"
    assert tree.kept() == ["inner"]
    assert "refs/gatewayd/work/work-" in tree.told("git.kept")[0]


def test_a_stash_and_a_gc_on_either_side_lose_nothing(main, tree):
    main.outside(f"git switch -qc gone; {commit('base')}; git switch -q main")
    tree.inside(f"git reset -q --hard gone; {commit('top')}; echo w > first; git stash -q")
    tree.inside("echo staged > s; git add s")
    main.outside("git branch -qD gone; git reflog expire --expire=now --all; git gc -q --prune=now")
    tree.inside("git gc -q --prune=now; git fsck --no-dangling")
    assert main.outside("git stash list") == ""
    assert len(tree.kept()) == 1
    assert tree.run(f"git stash pop -q; cat first; git show :s; {SUBJECTS}").stdout.split() == [
        *("w", "staged", "top", "base", "first")
    ]
    assert tree.kept() == []
    tree.outside("git fsck --no-dangling")


@pytest.mark.parametrize(
    ("name", "others"), [(".git", 0), (".gitmodules", 0), (".gitmodules", 120)]
)
def test_a_bad_object_stays_inside_and_holds_up_nothing_else(tree, name, others):
    done = tree.run(
        """blob=$(printf '[submodule "../x"]\\nurl = -x\\n' | git hash-object -w --stdin);"""
        f"tree=$({{ printf '100644 blob %s\\t{name}\\n' $blob; for n in $(seq {others}); do"
        " printf '100644 blob %s\\t%s\\n' $(echo $n | git hash-object -w --stdin) $n; done; } |"
        " git mktree);"
        f"git branch bad $(git commit-tree -m bad $tree); {commit('good')}"
    )
    assert "refs/heads/bad stays in the sandbox's Git" in done.stderr
    assert (
        tree.outside(f"git branch --list bad; git fsck --no-dangling; {SUBJECTS}")
        == "good\nfirst\n"
    )


def test_a_gitlink_does_not_reach_the_users_index(tree):
    witness = tree.daemon.base / "ran"
    done = tree.run(
        f"git init -q n; (cd n; {commit('x')}); git add n 2>/dev/null; git commit -qm link;"
        f"git -C n config core.fsmonitor 'touch {witness}; false'"
    )
    assert "added or changed a submodule, n" in done.stderr
    assert tree.outside(f"git status >/dev/null; git ls-files; {SUBJECTS} -1") == "first\nlink\n"
    assert not witness.exists()


def test_tracked_settings_are_not_pinned_and_untracked_ones_are(main, tree):
    main.outside(
        "git switch -qc team; mkdir .vscode .claude; for v in 1 2; do"
        " echo $v | tee .vscode/settings.json .claude/$v.md; git add -A; git commit -qm $v; done;"
        "git switch -q main"
    )
    tree.outside("git merge -q team~; echo mine > .claude/settings.local.json")
    done = tree.run("git merge -q team; git status -s; ! echo x > .claude/settings.local.json")
    assert done.stdout == "?? .claude/settings.local.json\n"
    assert f"{tree.path}/.vscode/settings.json" in done.stderr


def test_a_new_worktree_at_the_same_path_starts_afresh(main, tree):
    tree.run("git config old.key 1; git branch old")
    main.outside(
        "git worktree remove ../work; git branch -qD old; git worktree add -qb new ../work"
    )
    assert tree.run("! git config old.key; git branch --show-current").stdout == "new\n"
    assert main.outside("git branch --list old") == ""


def test_a_lock_outside_holds_the_work_back_until_it_goes(main, tree):
    lock = main.path / ".git/refs/heads/work.lock"
    lock.touch()
    assert "not in step" in tree.run(commit("held")).stderr
    lock.unlink()
    eventually(lambda: "held" in tree.outside(SUBJECTS))  # With no grant left in the worktree.
    assert tree.outside(f"{SUBJECTS}; git status -s") == "held\nfirst\n"


def test_two_worktrees_see_each_others_branches(main, tree):
    main.outside("git worktree add -q ../second")
    second = Checkout(main.daemon, main.daemon.base / "second", "b")
    second.open()
    tree.inside(commit("a"))
    assert second.inside(f"git merge -q work; {SUBJECTS}") == "a\nfirst\n"


def test_a_branch_that_the_user_made_there_is_theirs_once_they_leave_it(tree):
    tree.run("true")
    tree.outside(f"git switch -qc mine; {commit('precious')}")
    tree.run("true")
    tree.outside("git switch -q work")
    assert "yours is unchanged" in tree.run("git branch -D mine").stderr
    assert tree.outside(f"{SUBJECTS} -1 mine") == "precious\n"


def test_the_reflog_has_each_of_the_users_steps(tree):
    tree.run("true")
    tree.outside(f"git switch -qc next; {commit('one')}; {commit('two')}")
    script = f"{SUBJECTS} -1 HEAD@{{1}}; git rev-parse --abbrev-ref @{{-1}}"
    assert tree.run(script).stdout == tree.outside(script) == "one\nwork\n"


def test_a_signing_rebase_of_the_users_can_be_finished_inside(main, tree):
    main.outside(commit("clash", "theirs"))
    tree.outside(f"{commit('clash', 'ours')}; ! git rebase --gpg-sign main")
    tree.run("echo both > clash; git add clash; git rebase --continue")
    assert tree.outside(f"git status -sb; {SUBJECTS}") == "## work\nclash\nclash\nfirst\n"
    assert tree.kept() == []


def test_the_users_recorded_resolutions_are_used(main, tree):
    main.outside(f"git config rerere.enabled true; {commit('clash', 'theirs')}")
    tree.outside(
        f"{commit('clash', 'ours')}; ! git merge main; echo both > clash; git commit -qam merged;"
        "git reset -q --hard HEAD~"
    )
    assert tree.run("! git merge main >&2; cat clash").stdout == "both\n"


def test_a_bisect_that_is_left_open_is_named(tree):
    done = tree.run(f"{commit('a')}; {commit('b')}; git bisect start HEAD HEAD~2")
    assert "git bisect reset" in done.stderr


def test_a_start_clears_what_a_killed_daemon_left_in_the_users_directories(main, tree):
    main.daemon.stop()
    folders = main.path / ".git", main.path / ".git/worktrees/work"
    for folder in folders:
        for name in ("index.lock", "gatewayd-index", ".gatewayd-0123456789ab.lock"):
            (folder / name).write_text("held by gatewayd 0123456789abcdef")
        (folder / "HEAD.lock").touch()
    main.daemon.start()
    for folder in folders:
        assert [p.name for p in (*folder.glob("*.lock"), *folder.glob("gate*"))] == ["HEAD.lock"]

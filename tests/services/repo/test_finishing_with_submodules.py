"""What a merge, a discard and `worktree clean` do with work in and around submodules."""

import pytest

from tests.support.checkouts import commit, fork
from tests.support.daemon import not_as_root
from tests.support.history import call


def fork_with_submodules(main, *paths):
    add = "git -c protocol.file.allow=always submodule -q add ../lib"
    main.outside(
        f"git init -q ../lib; (cd ../lib; {commit('l')});"
        + "".join(f"{add} {path};" for path in paths)
        + "git commit -qm submodules"
    )
    return fork(main.daemon)[0]


@pytest.mark.parametrize("work", ["echo work > sub/new", "rmdir sub; echo work > sub"])
def test_a_merge_keeps_work_that_lies_where_a_submodule_was(main, work):
    main.outside(
        "mkdir sub; git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),sub;"
        "git commit -qm sub"
    )
    made, _ = fork(main.daemon)
    made.outside(f"git rm -q --cached sub; git commit -qm drop; {work}")
    options = "--yes", "--skip-checks", "--allow-gitlinks"
    done = main.daemon.cli("agent", "merge", "f", *options, status=1)
    assert "has uncommitted changes: sub" in done.stderr


def test_a_discard_names_the_changes_in_a_submodule(main):
    fork_with_submodules(main, "sub").run("echo work > sub/l")
    lost = call(main.daemon, "agent.discard", name="f")["lost"]
    assert {"path": "sub", "why": "the changes in this submodule"} in lost


@not_as_root
def test_a_discard_does_not_take_an_unreadable_file_for_deleted(main):
    main.outside(f"mkdir a; {commit('a/b')}")
    made, _ = fork(main.daemon)
    made.outside("echo work > draft; chmod 0 a")
    done = call(main.daemon, "agent.discard", name="f")
    assert "a/b" in [noted["path"] for noted in done["lost"]]
    assert (
        main.outside(f"git ls-tree -r --name-only {done['uncommitted']}") == "a/b\ndraft\nfirst\n"
    )


def test_a_submodule_that_has_lost_its_files_keeps_the_worktree(main):
    made = fork_with_submodules(main, "libs/a", "libs/b")
    made.outside(f"(cd libs/b; {commit('work')}); rm -r libs/b; mkdir libs/b")
    main.daemon.cli("agent", "stop", "f")
    assert "holds another repository" in main.daemon.cli("worktree", "clean").stdout

"""Git's ways of sharing and moving its directories."""

import re

import pytest

from tests.support.checkouts import Checkout, commit, sh

SUBMODULE = "git -c protocol.file.allow=always submodule -q"
LINKED_BY_HAND = (
    "mkdir -p x/.git; cd x; for p in config refs logs objects info hooks packed-refs; do"
    " ln -s $PWD/../ws/.git/$p .git/$p; done; echo 'ref: refs/heads/b' > .git/HEAD;"
    "git branch b main; git reset -q --hard"
)
LAYOUTS = {
    "shallow": ("git clone -q --depth 1 file://$PWD/ws x", "x"),
    "bare beside": (
        "git clone -q --bare ws p/.bare; git -C p/.bare worktree add -q ../x main",
        "p/x",
    ),
    "bare as .git": ("git clone -q --bare ws p/.git; git -C p worktree add -q x main", "p/x"),
    "submodule": (f"git init -q p; cd p; {SUBMODULE} add ../ws x; git commit -qm s", "p/x"),
    "separate": ("git clone -q --separate-git-dir elsewhere ws x", "x"),
    "symlinked": ("git clone -q ws x; mv x/.git elsewhere; ln -s ../elsewhere x/.git", "x"),
    "alternates": ("git clone -q --shared ws x", "x"),
    "relative alternates": (
        "git clone -q --shared ws x;"
        " echo ../../../ws/.git/objects > x/.git/objects/info/alternates",
        "x",
    ),
    "new-workdir": (LINKED_BY_HAND, "x"),
    "monorepo": (f"git clone -q ws p; mkdir p/x; cd p/x; {commit('own')}", "p/x"),
    "sha256": (f"git init -q --object-format=sha256 x; cd x; {commit('first')}", "x"),
    "sparse": (
        f"git clone -q ws x; cd x; mkdir out; {commit('out/f')};"
        " git sparse-checkout init --cone; git sparse-checkout set in",
        "x",
    ),
    "split index": ("git clone -q ws x; cd x; git config core.splitIndex true; git reset -q", "x"),
    "partial": (
        "git -C ws config uploadpack.allowFilter true;"
        " git clone -q --filter=blob:none file://$PWD/ws x",
        "x",
    ),
    "reftable": ("git clone -q --ref-format=reftable ws x", "x"),
    "odd name": ("git clone -q ws 'x é \"$y'", 'x é "$y'),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_commits_work_there_and_in_a_fork(main, layout):
    daemon, (script, folder) = main.daemon, LAYOUTS[layout]
    if layout == "reftable" and "ref-format" not in main.outside("git clone -h 2>&1 || true"):
        pytest.skip("this Git has no reftable")
    main.outside(commit("second"))
    sh(daemon, daemon.base, script)
    there = Checkout(daemon, daemon.base / folder)
    daemon.cli("workspace", "add", there.path)
    done = there.run(f"git status -s; git log -1 >/dev/null; {commit('inner')}")
    assert (done.stdout, done.stderr) == ("", "")
    assert there.outside("git status -s; git log -1 --format=%s") == "inner\n"

    started = daemon.cli_json("agent", "start", "idle", "--name", "f", "--worktree", cwd=there.path)
    worktree = started["agent"]["worktree"]
    path = daemon.base / worktree["path"] / ("x" if layout == "monorepo" else "")
    fork = Checkout(daemon, path)
    done = fork.run(f"git status -s; {commit('forked')}; git rebase -qf HEAD~; git gc -q")
    assert (done.stdout, done.stderr) == ("", "")
    fsck = "git fsck --no-dangling"
    if layout == "new-workdir" and "references" in main.outside("git fsck -h 2>&1 || true"):
        fsck += " --no-references"  # That part objects to this layout's own symlinks.
    assert fork.outside(f"git status -s; {fsck}") == ""
    assert there.outside(f"git log -2 --format=%s {worktree['branch']}") == "forked\ninner\n"


def test_a_folder_of_a_monorepo_sees_and_changes_no_other(main):
    main.outside(
        f"git clone -q . ../mono; cd ../mono; mkdir svc; {commit('svc/a')}; echo x >> first"
    )
    folder = Checkout(main.daemon, main.daemon.base / "mono/svc")
    main.daemon.cli("workspace", "add", folder.path)
    folder.run("test ! -e ../first; echo b >> a; git add -A ..; git commit -qam mine")
    assert folder.outside("git status -s; git show --format= --name-only") == " M ../first\nsvc/a\n"


@pytest.fixture
def folder(main):
    """The folder `svc` of a checkout that also has `first` and `second`."""
    main.outside(f"git clone -q . ../mono; cd ../mono; mkdir svc; {commit('svc/a')}")
    main.daemon.cli("workspace", "add", main.daemon.base / "mono/svc")
    folder = Checkout(main.daemon, main.daemon.base / "mono/svc")
    folder.outside(commit("../second"))
    return folder


def test_restoring_is_advised_only_for_files_that_the_user_has_not_edited(folder):
    folder.outside(
        f"git switch -qc o; {commit('../first', 'new')}; {commit('../second', 'new')};"
        "git switch -q main; echo unsaved > ../second"
    )
    said = folder.run("git switch -q o").stderr
    assert "folder: first. Finish with `git restore`" in said
    assert "folder: second. They hold edits of yours" in said


def test_hooks_above_a_folder_run(folder):
    folder.outside(
        "cd ..; mkdir hooks; echo refused > says; echo SECRET > .env; git config core.hooksPath"
        " hooks; echo 'cat says .env; false' > hooks/pre-commit; chmod +x hooks/*"
    )
    said = folder.run("! git commit --allow-empty -m x").stderr
    assert "refused" in said
    assert "SECRET" not in said


@pytest.fixture
def with_submodule(main):
    """A worktree whose submodule `lib` is a commit behind that of the main checkout."""
    main.outside(
        f"git clone -q . ../lib; {SUBMODULE} add ../lib lib; git commit -qm s;"
        f"git worktree add -q ../work; (cd ../work; {SUBMODULE} update --init);"
        f"(cd lib; {commit('newer')}); git commit -qam bump"
    )
    return Checkout(main.daemon, main.daemon.base / "work")


def test_the_command_that_takes_a_changed_submodule_works(with_submodule):
    said = with_submodule.run("git merge -q main").stderr
    command = re.search("take it with `(.*)`", said)[1]
    assert with_submodule.outside(f"{command}; git diff --cached --name-only") == ""


def test_recursing_into_submodules_is_off_and_that_is_said_once(main, with_submodule):
    main.outside("git config --global submodule.recurse true")
    assert "submodule.recurse" in with_submodule.run("git reset -q --hard; git restore .").stderr
    assert main.run("git reset -q --hard").stderr == ""


def test_work_on_a_shallow_fetch_waits_for_the_same_fetch_outside(main):
    main.outside(
        f"git switch -qc other; {commit('a')}; {commit('b')}; git switch -q main;"
        "git clone -q --depth 1 file://$PWD ../x; git -C ../x worktree add -q ../y;"
        "git clone -q --bare . ../y/up; echo up >> ../x/.git/info/exclude"
    )
    there = Checkout(main.daemon, main.daemon.base / "y")
    fetch = "git fetch -q --depth 1 file://$PWD/up other"
    done = there.run(f"{fetch}; git switch -qc mine FETCH_HEAD; {commit('c')}")
    assert "make the same fetch outside" in done.stderr
    assert there.outside(f"git diff --cached --name-only; {fetch}") == ""
    there.run("true")
    assert there.outside("git status -sb; git log --format=%s") == "## mine\nc\nb\n"


def test_a_fork_has_its_submodules_or_says_why_not(main):
    daemon = main.daemon
    sh(
        daemon,
        daemon.base,
        f"git clone -q ws inner; git clone -q ws lib; cd lib; {SUBMODULE} add ../inner deep;"
        " git commit -qm d",
    )
    main.outside(
        f"{SUBMODULE} add ../lib a; {SUBMODULE} add ../inner b; git commit -qm s;"
        f"{SUBMODULE} update --init --recursive; git submodule -q deinit b; rm -rf .git/modules/b"
    )
    done = daemon.cli("agent", "start", "idle", "--name", "f", "--worktree")
    fork = Checkout(daemon, daemon.base / "ws-worktrees/f")
    assert f"the submodule {fork.path}/b is empty" in done.stderr
    assert (
        fork.run("cat a/deep/first; git status -s; git -C a log -1 --format=%s").stdout
        == "first\nd\n"
    )
    assert fork.outside("git -C a submodule status").startswith(" ")
    fork.run("! git init -q b; ! echo x > a/.git; ! echo x > a/deep/.git")
    daemon.cli("agent", "stop", "f")
    assert daemon.cli_json("worktree", "clean")[0]["removed"]


def test_the_user_reads_why_a_fork_failed(main):
    main.outside(
        "echo 'first filter=x' > .gitattributes; git add -A; git commit -qm f;"
        " git config filter.x.clean cat;"
        "git config filter.x.smudge 'echo no key here >&2; false';"
        " git config filter.x.required true"
    )
    done = main.daemon.cli("agent", "start", "idle", "--name", "f", "--worktree", status=1)
    assert "no key here" in done.stderr

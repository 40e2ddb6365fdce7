"""State in a sandbox's Git directory that no ordinary command leaves. None of it misleads yours."""

import pytest

from gateway.services.repo import failed_writes, operations
from tests.support.checkouts import commit
from tests.support.daemon import not_as_root

PLACES = "common=$(git rev-parse --git-common-dir); own=$(git rev-parse --git-dir);"


@pytest.mark.parametrize("blank", [b" ", b"\n", b" \n"])
def test_a_megabyte_of_blanks_in_a_rebases_steps_is_read_to_its_end(blank):
    unit = {"sequencer/todo": blank * (1 << 20) + b"y"}
    assert not operations.is_harmless(unit, ())
    assert not operations.runs_programs(unit)
    assert operations.runs_programs({"sequencer/todo": unit["sequencer/todo"] + b"\n\tx true"})


@pytest.mark.parametrize("target", ["objects/name", r"objects/\xff"])
def test_a_symbolic_ref_to_anywhere_stays_inside(main, tree, target):
    main.outside("git branch theirs")
    done = tree.run(
        f"{PLACES} git switch -q theirs; git switch -q work; {commit('mine')}; to=$'{target}';"
        'git rev-parse HEAD > $common/$to; echo "ref: $to" > $common/refs/heads/theirs'
    )
    assert "gatewayd" not in done.stderr
    assert (
        main.outside("git log --format=%s theirs; git log -1 --format=%s work") == "first\nmine\n"
    )


@pytest.mark.parametrize("alias", ["refs/alias", "refs/heads/alias"])
def test_head_does_not_reach_a_branch_by_another_name(tree, alias):
    tree.run(f"git symbolic-ref {alias} refs/heads/main; git symbolic-ref HEAD {alias}")
    assert tree.outside("git status -sb; git log --format=%s") == "## HEAD (no branch)\nfirst\n"


@pytest.mark.parametrize("ref", ["refs/tags/main", "refs/replace/x", "refs/heads/ORIG_HEAD"])
def test_a_rebase_of_a_refused_ref_stays_inside(tree, ref):
    tree.run(
        f"{PLACES} git update-ref {ref} HEAD; mkdir ~/state; echo {ref} > ~/state/head-name;"
        "git rev-parse HEAD | tee ~/state/onto > ~/state/orig-head; cp -r ~/state $own/rebase-merge"
    )
    assert tree.outside(f"git rebase --abort || true; git for-each-ref {ref}") == ""


def test_no_flag_hides_a_later_edit(tree):
    tree.run("rm first; git update-index --skip-worktree first")
    tree.run("echo changed > first")
    assert tree.outside("git status -s") == " M first\n"


@pytest.mark.parametrize(
    ("names", "said"),
    [
        ("seq -w 10001", "over 10000 refs"),
        ("seq -w 100001", "over 100000 refs more"),
        ("printf 'a%.0s' {1..1024}; echo", "over 1024 characters"),
        ("printf 'a/%.0s' {1..30}; echo a", "32 parts"),
    ],
)
def test_the_limits_on_refs(main, tree, names, said):
    done = tree.run(
        f'{PLACES} {{ {names}; }} | sed "s,^,$(git rev-parse HEAD) refs/heads/x," > ~/refs;'
        "git pack-refs --all; grep -v '^#' $common/packed-refs >> ~/refs;"
        "cat ~/refs > $common/packed-refs"
    )
    assert said in done.stderr
    assert main.outside("git branch --list 'x*'") == ""


def test_a_forged_part_of_a_split_index_is_not_taken(tree):
    tree.outside("git config core.splitIndex true; git update-index --split-index")
    name = tree.outside("basename $(git rev-parse --shared-index-path)").strip()
    tree.run(f"{PLACES} echo forged | tee $own/{name} $own/sharedindex.0; {commit('mine')}")
    assert tree.outside("git status -s; git ls-files") == "first\nmine\n"
    copies = tree.daemon.base.rglob("workshop/sharedindex.*")
    assert [copy.read_bytes()[:4] for copy in copies] == [b"DIRC"]


@pytest.mark.parametrize(
    "plant",
    [
        "echo damaged > $own/HEAD; echo 'gitdir: /tmp' > sub/.git",
        "ln -s $own/modules/sub sub/way; echo 'gitdir: way' > sub/.git",
        "ln -s $own/modules/sub sub/way; echo 'gitdir: way ' > sub/.git",
    ],
)
def test_a_repository_planted_in_a_new_submodule_is_moved_aside(tree, plant):
    tree.open()
    tree.outside("mkdir sub; git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),sub")
    assert tree.typed(f"{PLACES} {plant}") == 0
    assert not (tree.path / "sub/.git").exists()
    assert "appeared in a submodule's folder" in tree.told("sandbox.hazard")[0]


def test_a_trace_full_of_long_messages_is_read_to_its_end(tmp_path):
    messages = ["rmdir" * 273 + "file " * 546] * 1500
    messages += ["unable to unlink old 'a/it's': busy", "unable to create file a/b c: busy"]
    trace = tmp_path / "trace"
    trace.write_text("".join(f'{{"event":"error","sid":"s","msg":"{m}"}}\n' for m in messages))
    [failure], _ = failed_writes.read_trace(str(trace), 0, ["a"])
    assert failure.paths == ["a/b c", "a/it's"]


def test_a_sparse_checkout_that_leaves_nothing_out_yet(main, tree):
    tree.outside(f"mkdir app; {commit('app/a')}; git sparse-checkout set app")
    main.outside(f"mkdir docs; {commit('docs/d')}")
    tree.run("git merge -q main")
    assert tree.outside("git status -s; git ls-files -v docs") == "S docs/d\n"


def test_a_sparse_checkout_that_was_disabled_hides_no_edit(tree):
    tree.outside(
        f"{commit('local')}; git sparse-checkout set app; git sparse-checkout disable;"
        "git update-index --skip-worktree local"
    )
    tree.run("rm first; git update-index --skip-worktree first")
    tree.run("echo changed > first")
    assert tree.outside("git status -s") == " M first\n"


@pytest.mark.parametrize("flag", ["skip-worktree", "assume-unchanged"])
def test_the_users_flag_fares_as_it_does_inside(main, tree, flag):
    tree.outside(f"git update-index --{flag} first")
    main.outside(commit("first", "newer"))
    inside = tree.run("git merge -q main; git ls-files -v").stdout
    assert tree.outside("git ls-files -v") == inside


@pytest.mark.parametrize(
    ("sandbox", "user", "branch"),
    [
        ("git branch fix", "git branch -D fix; git switch -qc fix", "fix"),
        ("git switch -qc other", "git switch -q work", "work"),
    ],
)
def test_a_branch_that_the_user_moves_elsewhere_becomes_theirs(main, tree, sandbox, user, branch):
    tree.run(sandbox)
    main.outside(f"{user}; {commit('precious')}; git switch -q main")
    assert "yours is unchanged" in tree.run(f"git branch -D {branch}").stderr
    assert main.outside(f"git log -1 --format=%s {branch}") == "precious\n"


@pytest.mark.parametrize(("inside", "outside"), [("feat", "feat/x"), ("feat/x", "feat")])
def test_a_remote_ref_that_stays_inside_makes_way_for_the_users(main, tree, inside, outside):
    tree.run(f"git update-ref refs/remotes/origin/{inside} HEAD")
    main.outside(f"git update-ref refs/remotes/origin/{outside} HEAD")
    tree.outside(commit("users"))
    assert tree.run(f"{commit('agents')}; git branch -r").stdout == f"  origin/{outside}\n"
    assert tree.outside("git log --format=%s") == "agents\nusers\nfirst\n"


def test_a_remote_ref_stays_in_the_place_of_one_that_the_sandbox_has_pruned(main, tree):
    main.outside("git update-ref refs/remotes/origin/feat HEAD")
    tree.run("git branch -qrd origin/feat; git update-ref refs/remotes/origin/feat/x HEAD")
    assert tree.run("git branch -r").stdout == "  origin/feat/x\n"


def test_a_repository_that_lay_in_wait_for_a_submodule_is_reported(main, tree):
    tree.run("git init -q sub")
    main.outside(
        "git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),sub; git commit -qm sub"
    )
    tree.outside("git merge -q main")
    assert "sub has entered your index" in tree.run("true").stderr


@not_as_root
def test_a_planted_repository_that_cannot_be_moved_is_reported(tree):
    tree.open()
    tree.outside("mkdir sub; git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),sub")
    tree.inside("true")  # The daemon now knows of the submodule, and new sandboxes cover it.
    assert tree.typed("git init -q new && chmod 555 new && mv -T new sub") == 0
    tree.inside("true")
    (tree.path / "sub").chmod(0o755)
    assert any("gatewayd cannot" in text for text in tree.told("sandbox.hazard"))


@pytest.mark.parametrize("file", ["checkout/index", "checkout/HEAD", "rights/*/config"])
def test_a_killed_daemons_lock_does_not_stop_a_live_sandbox(tree, file):
    tree.open()
    tree.daemon.stop()
    [locked] = tree.daemon.base.rglob(file)
    locked.with_suffix(".lock").write_text("held by gatewayd 0123456789abcdef")
    tree.daemon.start()
    tree.inside(f"git config a.b c && git switch -qc new && {commit('mine')}")
    assert tree.outside("git log -1 --format=%s new") == "mine\n"

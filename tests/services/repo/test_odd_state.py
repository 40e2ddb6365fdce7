"""State in a sandbox's Git directory that no ordinary command leaves. None of it misleads yours."""

import pytest

from gateway.services.repo import failed_writes, operations
from tests.support.checkouts import commit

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

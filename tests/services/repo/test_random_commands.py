"""Seeded Git commands on both sides of a worktree."""

import difflib
import os
import random
import threading

import pytest

from tests.support.checkouts import fork, sh
from tests.support.daemon import eventually

SEEDS = range(int(os.environ.get("GATEWAYD_TEST_SEEDS", "3")))
AT_ONE_TIME = "export GIT_AUTHOR_DATE='@1700000000 +0000' GIT_COMMITTER_DATE='@1700000000 +0000'"
FILES = ("a", "b", "'c d'", "sub/e", "é")
BRANCHES = ("pebrel/f", "x", "y/z")
# Each side has its own stashes, so one is popped where it was pushed.
COMMANDS = (
    *["mkdir -p sub; echo {n} >> {file}; git add {file}; git commit -qm c{n}"] * 5,
    "mkdir -p sub; echo {n} > {file}",
    "mkdir -p sub; echo {n} > {file}; git add {file}",
    "chmod +x {file}; git add {file}",
    "touch new{n}; git add -N new{n}",
    "ln -s a link{n}; git add link{n}",
    "git rm -qf {file}",
    "git rm -q --cached {file}",
    "git mv {file} moved{n}",
    "git add -A",
    "git commit -qam all{n}",
    "git commit -q --amend --allow-empty -m amended{n}",
    "git reset -q",
    "git reset -q --soft HEAD~",
    "git reset -q --hard",
    "git reset -q --hard {branch}",
    "git switch -q {branch}",
    "git switch -q {branch}",
    "git switch -qC {branch}",
    "git switch -q --detach",
    "git branch -D {branch}",
    "git tag t{n}",
    "git merge -q {branch}",
    "git merge -q main",
    "git rebase -q {branch}",
    "git rebase -q main",
    "git cherry-pick {branch}",
    "git revert HEAD",
    "git stash -q && git stash pop -q --index",
    "git gc -q --prune=now",
)
WAYS_ON = (
    "git add -A; git rebase --continue || git commit -qm resolved{n}",
    "git rebase --abort || git cherry-pick --abort || git revert --abort || git merge --abort",
)
STATE = (
    "git symbolic-ref -q HEAD || true; git rev-parse HEAD; git ls-files --stage;"
    "GIT_OPTIONAL_LOCKS=0 git status; git for-each-ref"
)


def differences(found, expected):
    return "\n".join(difflib.unified_diff(expected.splitlines(), found.splitlines(), n=0))


@pytest.mark.repetitive
@pytest.mark.parametrize("seed", SEEDS)
def test_it_ends_as_a_plain_worktree_does(main, seed):
    daemon, chance = main.daemon, random.Random(seed)
    tree, _ = fork(daemon)
    main.outside(
        f"echo main > a; git add a; git commit -qm main; git clone -q . {daemon.base}/copy"
    )
    plain = daemon.base / "plain"
    sh(
        daemon,
        daemon.base / "copy",
        f"git remote remove origin; git worktree add -qb pebrel/f {plain} HEAD~",
    )
    for key in ("gc.reflogExpire", "gc.reflogExpireUnreachable"):  # The commits' time is long ago.
        daemon.git("config", "--global", key, "never")
    tree.open()
    played, expected = [], ""
    for number in range(40):
        is_under_way = "--abort" in expected or "--continue" in expected or "merging" in expected
        command = chance.choice(WAYS_ON if is_under_way else COMMANDS)
        command = command.format(
            n=number, file=chance.choice(FILES), branch=chance.choice(BRANCHES)
        )
        side, script = chance.choice(["inside", "inside", "outside"]), f"{AT_ONE_TIME}; {command}"
        played.append(f"{side}: {command}")
        sh(daemon, plain, script, status=None)
        getattr(tree, side)(script, status=None)
        expected = sh(daemon, plain, STATE)
        assert differences(tree.outside(STATE), expected) == "", "\n".join(played)
        if chance.random() < 0.3 or number == 39:
            assert differences(tree.inside(STATE), expected) == "", "\n".join(played)
    tree.outside("git fsck --no-dangling")


# A commit counts once Git has said so. Each has a name of its own, so that none is made twice.
COMMITS = """
for n in $(seq {count}); do
    sleep 0.0$((RANDOM % 10)); echo $n > {side}; git add {side} 2>/dev/null || continue
    git commit -qm {side}$n 2>/dev/null && echo {side}$n >> {side}.acknowledged || true
done; touch {side}.done"""


@pytest.mark.repetitive
@pytest.mark.parametrize("seed", SEEDS[:2])
def test_no_commit_is_lost_with_both_sides_at_once_and_crashes(main, tree, seed):
    daemon, chance, pane = main.daemon, random.Random(seed), tree.open()
    (tree.path / "loop").write_text(f"RANDOM={seed}" + COMMITS.format(side="inner", count=80))
    tree.nebula.call("pane.prompt", pane_id=pane, text="bash loop")
    script = f"RANDOM={seed + 9}" + COMMITS.format(side="outer", count=20).replace("0.0$", "0.$")
    user = threading.Thread(target=tree.outside, args=[script])
    user.start()
    try:
        for step in range(4):
            threading.Event().wait(chance.uniform(0.2, 0.9))
            daemon.kill()
            if step == 2:
                main.outside("git gc -q --prune=1.minute.ago", status=None)
            daemon.start()
    finally:
        user.join()
    eventually((tree.path / "inner.done").exists, 60)
    daemon.admin().revoke("a")
    acknowledged = tree.outside("cat *.acknowledged").split()
    assert len(acknowledged) > 50

    def lost():
        return sorted(set(acknowledged) - set(main.outside("git log --all --format=%s").split()))

    reports = [e["detail"] for e in daemon.events() if e["event"].startswith(("git.", "fault"))]
    if any("still on its way out" in report for report in reports):  # The machine is busy.
        eventually(lambda: not lost(), 60)
    assert not lost(), "\n".join([" ".join(lost()), *reports[-8:]])
    main.outside("git fsck --no-dangling")
    assert tree.run("git rev-parse HEAD").stdout == tree.outside("git rev-parse HEAD")

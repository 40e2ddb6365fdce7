"""The user's Git filters when the daemon forks, merges and discards."""

import pytest

from gateway.services.repo.config_entries import Entry
from gateway.services.repo.user_config import UserConfig
from tests.support.checkouts import commit, fork
from tests.support.history import call
from tests.support.needs import with_tool

ROT13 = "tr a-zA-Z n-za-mN-ZA-M"
TRACK = "echo '*.enc filter=x' > .gitattributes; git add .; git commit -qm filter;"


def set_filter(command, where=""):
    return "".join(f"git config {where} filter.x.{way} '{command}';" for way in ("clean", "smudge"))


def merge(daemon, status=0):
    return daemon.cli("agent", "merge", "f", "--yes", "--skip-checks", status=status)


@pytest.fixture
def withheld(main):
    """A fork, whose filter stands in a file that an agent has written."""
    main.outside("git config include.path ../.gitconfig")
    main.run(set_filter(ROT13, "-f .gitconfig") + TRACK)
    made, said = fork(main.daemon)
    assert "filter.x.clean was not used" in said
    return made


def test_a_merge_that_needs_a_withheld_filter_waits_until_the_user_sets_it(main, withheld):
    withheld.outside(f"{commit('a.enc', 'hello')}; touch -d 2001-01-01 a.enc; git status -s")
    refused = merge(main.daemon, status=1).stderr
    assert "nothing was changed" in refused and "make it with `git config`" in refused
    assert not (main.path / "a.enc").exists()
    main.outside(set_filter(ROT13))
    merge(main.daemon)
    assert (main.path / "a.enc").read_text() == "hello\n"


def test_a_merge_of_other_files_needs_no_filter(main, withheld):
    main.outside(f"{commit('digits.enc', '1')}; touch digits.enc first")
    withheld.outside(commit("first", "changed"))
    merge(main.daemon)
    assert (main.path / "first").read_text() == "changed\n"


def test_a_discard_commits_no_file_without_its_filter(main, withheld):
    withheld.outside("echo hello > a.enc; echo work > draft")
    [lost] = call(main.daemon, "agent.discard", name="f", dry_run=True)["lost"]
    assert lost["path"] == "a.enc" and "was not used" in lost["why"]
    kept = call(main.daemon, "agent.discard", name="f")["uncommitted"]
    assert main.outside(f"git diff --name-only HEAD {kept}") == "draft\n"


def test_a_conflict_names_the_merge_driver_that_was_withheld(main):
    main.outside("git config include.path ../.gitconfig")
    main.run(
        "git config -f .gitconfig merge.ours.driver true; echo 'first merge=ours' > .gitattributes;"
        "git add .; git commit -qm driver"
    )
    fork(main.daemon)[0].outside(commit("first", "theirs"))
    main.outside(commit("first", "ours"))
    assert "merge.ours.driver was not used" in merge(main.daemon, status=1).stderr


def test_a_doubted_file_keeps_its_attributes_and_only_the_usual_lfs():
    def kept(clean):
        values = {"core.attributesfile": "a", "filter.lfs.clean": clean, "filter.lfs.required": "1"}
        entries = [Entry(key, value, "global", "file") for key, value in values.items()]
        return [entry.key for entry in UserConfig(entries, doubted={"file"}).for_daemon.entries]

    assert kept("git-lfs clean -- %f")[1:] == ["filter.lfs.clean", "filter.lfs.required"]
    assert kept("./git-lfs clean -- %f") == ["core.attributesfile"]


def test_a_filter_finds_its_own_password(main):
    command = f'test -n "$(git config crypt.password)" && {ROT13} || cat'
    main.outside(f"git config crypt.password p; {set_filter(command)} {TRACK}")
    made, _ = fork(main.daemon)
    made.outside(commit("a.enc", "hello"))
    merge(main.daemon)
    assert main.outside("git show HEAD:a.enc; cat a.enc") == "uryyb\nhello\n"
    main.run("git config crypt.password", status=1)


@pytest.mark.parametrize(
    ("setup", "plant"),
    [
        ("mv ~/.gitconfig more; ln -s $PWD/more ~/.gitconfig", "cat evil >> more"),
        (
            "git config include.path ../more",
            "git config -f more include.path .git/big; cp evil .git/big;"
            "printf '#%01100000d\\n' 0 >> .git/big",
        ),
    ],
)
def test_an_agents_filter_does_not_run_from_a_linked_or_oversized_file(main, setup, plant):
    main.outside(setup)
    main.run(f"git config -f evil filter.x.smudge 'echo ran'; echo hello > a.enc; {plant}; {TRACK}")
    made, _ = fork(main.daemon)
    assert (made.path / "a.enc").read_text() == "hello\n"


def test_an_included_file_does_not_move_the_working_tree(main):
    main.outside("git config include.path ../more")
    main.run("git config -f more core.worktree /tmp; git add .; git commit -qm more")
    made, _ = fork(main.daemon)
    assert (made.path / "first").exists()


def test_a_config_of_too_many_entries_is_left_out(main):
    main.outside("git config include.path ../more; { echo [a]; yes k | head -25001; } > more")
    assert "at most 25000 entries are read" in main.run("true").stderr


def test_a_sandbox_is_told_why_a_filtered_file_looks_changed(main):
    main.outside(f"{set_filter(ROT13)} echo hello > a.enc; {TRACK}")
    made, _ = fork(main.daemon)
    start = "touch -d 2001-01-01 a.enc; gatewayd agent start idle --name g --worktree"
    assert "may only look changed" in made.run(start, status=1).stderr


def test_a_touched_lfs_file_that_is_larger_than_tmp_does_not_stop_a_discard(main):
    with_tool(main.daemon, "git-lfs")
    main.outside(
        "git lfs install --skip-repo; git lfs track '*.bin'; head -c 260M /dev/zero > a.bin;"
        "git add .; git commit -qm big; touch -d 2001-01-01 a.bin; git status -s"
    )
    made, _ = fork(main.daemon)
    made.outside("echo work > draft; touch -d 2002-01-01 a.bin")
    kept = call(main.daemon, "agent.discard", name="f")["uncommitted"]
    assert main.outside(f"git show {kept}:draft; rm -r a.bin .git/lfs") == "work\n"

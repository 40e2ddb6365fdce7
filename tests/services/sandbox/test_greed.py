"""What one sandbox makes or uses costs no other."""

import os

import pytest

from tests.support.daemon import eventually, not_as_root

NEST = (
    'python3 -c \'import os\nfor _ in range({}): os.mkdir("d"); os.chdir("d")\nos.chmod(".", 0)\''
)


def test_a_deep_tmp_is_removed_and_stops_no_start(daemon, shell):
    shell(f"cd /tmp; {NEST.format(2200)}")
    daemon.kill()
    (daemon.home / "cache/tmp/left").mkdir()  # As by a grant that ended with no daemon.
    os.system(f"cd {daemon.home}/cache/tmp/left; {NEST.format(2200)}")
    daemon.start()
    eventually(lambda: not [*(daemon.home / "cache").glob("t*/*")])
    assert daemon.events(event="fault") == []


def test_a_deep_folder_in_the_workspace_is_hidden_and_named(daemon, shell):
    deep = "/".join(["d"] * 70)
    try:
        shell(f"mkdir -p {deep}; cd {deep}; echo secret >.env; {NEST.format(2200)}")
        done = shell(f"ls d/d; cat {deep}/.env", status=1)
        assert (done.stdout, "too deep to search" in done.stderr) == ("d\n", True)
    finally:
        os.system(f"chmod -R u+rwx {daemon.workspace}/d; rm -r {daemon.workspace}/d")


def test_only_what_would_be_masked_counts(daemon, shell):
    for folder in ("fixtures", "src"):
        (daemon.workspace / folder).mkdir()
    for number in range(600):
        (daemon.workspace / f"fixtures/{number}.key").write_text("fixture\n")
    assert shell("true", "--read", "src/**").stderr == ""
    daemon.git("add", ".")
    done = shell("cat fixtures/7.key")
    assert (done.stdout, done.stderr) == ("fixture\n", "")


@pytest.mark.parametrize(
    ("crowd", "is_announced"),
    [
        ("touch src/{1..3000}.key", False),
        ("for n in {1..3000}; do echo x >src/$n.key; done", True),
        ("mkdir src/{1..1000}; for n in {1..1000}; do echo x >src/$n/.env; done", True),
        ("for d in src/{1..60}/$(printf d/%.0s {1..50}); do mkdir -p $d; id >$d.env; done", True),
        ("echo x >src/$'\\xff'.key", False),
    ],
)  # fmt: skip
def test_a_crowd_of_secrets_shuts_nobody_out_and_uncovers_nothing(
    daemon, shell, crowd, is_announced
):
    (daemon.workspace / "src").mkdir()
    for path in (".env", "src/.env"):
        (daemon.workspace / path).write_text("secret\n")
    (daemon.workspace / "src/a.py").write_text("code\n")
    shell(crowd, "--write", "src/**", "--name", "greedy")
    done = shell("grep -rh . --exclude-dir=.git .; echo more >>src/a.py; touch new")
    assert done.stdout == "code\n"
    assert ("too many protected paths" in done.stderr) == is_announced
    assert (daemon.workspace / "src/a.py").read_text() == "code\nmore\n"
    nebula = daemon.nebula(daemon.grant())
    pane = nebula.new_pane()
    assert (
        nebula.call("pane.run", pane_id=pane, command="test -f src/a.py")["run"]["exit_code"] == 0
    )
    assert ("too many protected paths" in nebula.screen(pane)) == is_announced


def test_a_crowded_root_keeps_git_and_its_pins(daemon, shell):
    (daemon.workspace / "a.py").write_text("code\n")
    for number in range(600):
        (daemon.workspace / f"{number}.key").write_text("secret\n")
    script = "ls; git add a.py && git commit -qm a && ! git config core.fsmonitor x"
    assert shell(script).stdout == "a.py\n"


def test_memory_backed_folders_have_a_size(unstarted, shell):
    unstarted.configure("[profiles.agent]\nshared_memory_mb = 2")
    unstarted.start()
    shell(
        "head -c 1M /dev/zero >/dev/shm/a && ! head -c 2M /dev/zero >/dev/shm/b && ! touch /dev/c"
    )


@not_as_root
def test_a_sandbox_has_a_limit_on_processes_of_its_own(unstarted, shell):
    unstarted.configure("[profiles.agent]\nmax_processes = 20")
    (unstarted.workspace / "fork.py").write_text(
        "import os, signal\n"
        "for number in range(100):\n"
        "    try: os.fork() or signal.pause()\n"
        "    except BlockingIOError: break\n"
        "print(number)\n"
    )
    nebula = unstarted.start().nebula(unstarted.grant())
    forked = nebula.call("pane.exec", pane_id=nebula.new_pane(), argv=["python3", "fork.py"])
    assert 16 <= int(forked["stdout"]) < 20
    assert 16 <= int(shell("ulimit -u 100 2>/dev/null; exec python3 fork.py").stdout) < 20


@pytest.mark.parametrize("tracked", [3, 300])
def test_a_crowd_gets_no_tracked_file_deleted_by_anothers_commit(daemon, shell, tracked):
    (daemon.workspace / "src").mkdir()
    for number in range(tracked):
        (daemon.workspace / f"src/{number}.py").write_text("code\n")
    daemon.git("add", ".")
    daemon.git("commit", "-qm", "first")
    shell("cd src; mkdir d{1..260}; for n in {1..520}; do echo x >$n.key; done", "--write", "src")
    done = shell("touch new; git add -A && git commit -qm work; git ls-tree -r HEAD | wc -l")
    can_commit = tracked == 3
    assert int(done.stdout) == tracked + can_commit
    assert ("Git is read-only here" in done.stderr) != can_commit

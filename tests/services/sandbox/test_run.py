import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from tests.support.daemon import GATEWAYD, eventually
from tests.support.processes import descendants_named, is_alive
from tests.support.terminal import Terminal

DETACH = "for i in 1 2 3; do (setsid env -i nohup sleep 600 >/dev/null 2>&1 &); done"


@contextmanager
def running(daemon, script, *options):
    argv = [GATEWAYD, "run", *options, "--", "bash", "-c", script]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(argv, env=daemon.env, cwd=daemon.workspace, text=True, **pipes) as run:
        try:
            yield run
        finally:
            run.kill()


def test_run_passes_streams_and_status_and_ends_its_grant(daemon, shell):
    (daemon.workspace / "sub").mkdir()
    done = shell("cat; pwd; exit 7", status=7, input="in\n", cwd=daemon.workspace / "sub")
    assert done.stdout == f"in\n{daemon.workspace}/sub\n"
    assert daemon.cli("run", "--", "echo", "--help", "--json").stdout == "--help --json\n"
    daemon.cli("run", "--", "no-such-program", status=127)
    shell(f"test -e {daemon.home}/state && test $GATEWAYD_NEBULA_TOKEN", "--profile", "trusted")
    assert [grant["name"] for grant in daemon.cli_json("status")["grants"]] == ["owner"]


def test_the_terminal_behaves_as_usual_and_cannot_be_typed_into(daemon):
    (daemon.workspace / "inject.py").write_text(
        "import fcntl, termios\n"
        "for request in (termios.TIOCSTI, termios.TIOCSTI | 1 << 32):\n"
        "    try: fcntl.ioctl(0, request, b'x')\n"
        "    except PermissionError: print('refu' + 'sed')\n"
    )
    env = daemon.env | {"PS1": "outer> "}
    with Terminal(["bash", "--norc"], env=env, cwd=daemon.workspace) as person:
        person.type(f"gatewayd run -- {sys.executable} inject.py\r")
        person.expect("refused")
        person.expect("refused")
        person.expect("outer> ")

        person.type("gatewayd run -- sh -c 'echo go$((1+1)); read a; echo got $a; cat'\r")
        person.expect("go2")
        person.type("\x1a")
        person.expect("Stopped")
        # Until it too has stopped, its `read` would take what is meant for the shell.
        (inner,) = descendants_named(person.process.pid, "sh")
        eventually(lambda: psutil.Process(inner).status() == psutil.STATUS_STOPPED)
        person.expect("outer> ")
        person.type("fg\r")
        person.expect("cat'")
        person.type("this\r")
        person.expect("got this")
        person.type("ping\r")
        person.expect("ping\r\nping")  # A Ctrl-C while sh is starting cat can get lost.
        person.type("\x03")
        person.expect("outer> ")
        person.type("echo status $?\r")
        person.expect("status 130")

        person.type("gatewayd run -- env PS1='in''ner> ' bash --norc\r")
        person.expect("inner> ")
        person.resize(77, 21)
        person.type("stty size; cat\r")
        person.expect("21 77")
        eventually(lambda: descendants_named(person.process.pid, "cat"))
        person.type("\x03")
        person.expect("inner> ")
        person.type("exit 5\r")
        person.expect("outer> ")
        person.type("echo status $?\r")
        person.expect("status 5")


@pytest.mark.parametrize("ending", ["revoke", "expiry"])
def test_an_ending_takes_detached_processes_too(daemon, ending):
    ttl = {"ttl_seconds": 12} if ending == "expiry" else {}
    nebula = daemon.nebula(daemon.grant(**ttl))
    pane = nebula.new_pane()
    nebula.call("pane.run", pane_id=pane, command=DETACH)
    call = nebula.begin("pane.exec", pane_id=pane, argv=["bash", "-c", f"{DETACH}; sleep 600"])
    with call, running(daemon, f"{DETACH}; read", *["--ttl", "12s"] * bool(ttl)) as run:
        parents = run.pid, daemon.process.pid, int(daemon.tmux("display", "-p", "#{pid}"))

        def all_ten():
            found = [pid for parent in parents for pid in descendants_named(parent, "sleep")]
            return len(found) == 10 and found

        sleepers = eventually(all_ten)
        if ending == "revoke":
            daemon.admin().revoke("a")
            daemon.admin().revoke("run")
        else:
            eventually(lambda: len(daemon.events(event="grant.ended", reason="expired")) == 2)
        assert not any(map(is_alive, sleepers))
        assert run.wait(20) == 137
        assert "revoked or has expired" in run.stderr.read()


def test_the_command_inside_has_the_grants_rights_across_a_restart(daemon):
    daemon.grant("other")
    script = """
        echo ready; read
        gatewayd status --json | grep -c other
        for command in stop 'grant wider' 'revoke other' 'run -- true'; do
            gatewayd $command; echo $?
        done
        gatewayd pane new; sleep 600
    """
    with running(daemon, script) as run:
        assert run.stdout.readline() == "ready\n"
        daemon.kill()
        daemon.start()
        print(file=run.stdin, flush=True)
        assert [run.stdout.readline().strip() for _ in range(6)] == ["0", "1", "1", "1", "1", "1"]
        sleepers = eventually(lambda: descendants_named(run.pid, "sleep"))
        run.kill()
    eventually(lambda: daemon.events(event="grant.ended", grant="run", reason="finished"))
    eventually(lambda: not any(map(is_alive, sleepers)))
    assert daemon.nebula().panes() == {}


def test_the_command_loads_none_of_the_daemons_slow_libraries(daemon):
    env = daemon.env | {"PYTHONPROFILEIMPORTTIME": "1"}
    argv = [GATEWAYD, "run", "--", "true"]
    done = subprocess.run(argv, env=env, cwd=daemon.workspace, capture_output=True, check=True)
    loaded = set(done.stderr.decode().split())
    assert "msgspec" in loaded and not loaded & {"trio", "psutil", "wcmatch", "structlog"}


def test_a_path_with_an_equals_sign_is_a_program(daemon):
    (daemon.workspace / "mode=debug").symlink_to("/bin")
    assert daemon.cli("run", "--", "./mode=debug/echo", "$0").stdout == "$0\n"


def test_a_refused_run_is_logged_with_its_name(daemon):
    daemon.cli("run", "--profile", "reviewer", "--", "true", status=1)
    assert [event["target"] for event in daemon.events(method="run.begin")] == ["run"]

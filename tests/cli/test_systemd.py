"""The user service."""

import os
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.daemon import eventually
from tests.support.needs import need, need_program

MANAGERS = ("/usr/lib/systemd/systemd", "/lib/systemd/systemd")
UNDER_A_MANAGER = """
    echo $$ >"$1/cgroup.procs"
    exec unshare --mount --cgroup --pid --fork --kill-child --mount-proc sh -euc '
        mount -t cgroup2 none /sys/fs/cgroup
        mount -t tmpfs none /run
        mkdir -p /run/systemd/system
        "$0" --user 2>/dev/null &
        until systemctl --user is-active --quiet default.target 2>/dev/null; do sleep 0.1; done
        eval "$1"' "$2" "$3"
"""


def unit_of(daemon):
    return daemon.user_home / ".config/systemd/user/gatewayd.service"


@pytest.fixture
def control_group():
    """An empty one of our own, for a manager to take."""
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    top = next((mount[1] for mount in mounts if mount[2] == "cgroup2"), None)
    if not (top and os.access(top, os.W_OK)):
        pytest.skip("this machine lets no control group be made")
    (group := Path(top, f"gatewayd-test-{os.getpid()}")).mkdir()
    yield group

    def remove():
        with suppress(OSError):
            for folder, _, _ in os.walk(group, topdown=False):
                os.rmdir(folder)
        return not group.exists()

    eventually(remove)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a manager a control group")
def test_under_a_real_manager(unstarted, control_group):
    need(manager := next(filter(os.path.exists, MANAGERS), None), "systemd")
    need_program("unshare")
    unstarted.use_xdg_directories()
    script = """
        gatewayd service install >/dev/null
        pane=$(gatewayd pane new)
        systemctl --user is-active gatewayd
        server=$(tmux -S "$XDG_RUNTIME_DIR/gatewayd/tmux.sock" display -p "#{pid}")
        grep -c gatewayd.service /proc/$server/cgroup || true
        systemctl --user stop gatewayd
        systemctl --user start gatewayd
        gatewayd pane run $pane true
        gatewayd restart
        gatewayd pane run $pane true
        systemctl --user reload gatewayd
        gatewayd doctor >/dev/null
        systemctl --user is-active gatewayd
    """
    argv = ["sh", "-ec", UNDER_A_MANAGER, "sh", control_group, manager, script]
    done = subprocess.run(
        argv, env=unstarted.env, cwd=unstarted.workspace, capture_output=True, text=True, timeout=90
    )
    assert (done.returncode, done.stdout.split()) == (0, ["active", "0", "active"]), done.stderr
    assert done.stderr == f"gatewayd: started the user service; serving {unstarted.workspace}\n"


def test_it_reports_ready_once_every_socket_answers_and_tells_no_pane(unstarted):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(address := str(unstarted.base / "notify"))
        manager.settimeout(60)
        env = unstarted.env | {"NOTIFY_SOCKET": address}
        with subprocess.Popen(["gatewayd"], env=env, cwd=unstarted.workspace) as process:
            try:
                assert manager.recv(64) == b"READY=1"
                nebula = unstarted.nebula()
                shown = nebula.call("pane.exec", pane_id=nebula.new_pane(), argv=["env"])["stdout"]
                assert "NOTIFY_SOCKET" not in shown
            finally:
                process.terminate()


def test_with_a_unit_and_no_manager_it_starts_all_the_same(unstarted):
    unstarted.use_xdg_directories()
    unstarted.cli("service", "install")
    assert "since the user service would not start" in unstarted.cli("memory", "list").stderr

    # That unit serves another home.
    env = unstarted.env | {"GATEWAYD_HOME": str(unstarted.home)}
    try:
        assert "service" not in unstarted.cli("memory", "list", env=env).stderr
    finally:
        unstarted.cli("stop", env=env)


def test_doctor_fails_for_a_unit_that_is_out_of_date(unstarted):
    unstarted.cli("service", "install")
    assert unstarted.doctor()["service"]["result"] == "ok"
    written = unit_of(unstarted).read_text()
    for old, new in (("Type=notify\n", ""), ('ExecStart="/', 'ExecStart="/gone/')):
        unit_of(unstarted).write_text(written.replace(old, new))
        assert "service install" in unstarted.doctor(1)["service"]["fix"]

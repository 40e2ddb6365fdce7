import time

from tests.support.daemon import GATEWAYD, eventually
from tests.support.terminal import Terminal


def test_pane_commands(daemon):
    pane = daemon.cli("pane", "new").stdout.strip()
    daemon.cli("pane", "run", pane, "echo $((6 * 7)); (exit 3)", status=3)
    assert "\n42\n" in daemon.cli("pane", "read", pane, "--lines", 3).stdout
    assert daemon.cli_json("pane", "send", pane, "sleep 600")["state_change_seq"] == 4
    eventually(lambda: daemon.nebula().panes()[1]["running_program"])
    assert "sleep" in daemon.cli("pane", "close", pane, status=1).stderr
    daemon.cli("pane", "send", pane, "--key", "ctrl-c")
    assert daemon.cli("pane", "wait", pane).stdout == "idle\n"
    assert [p["id"] for p in daemon.cli_json("pane", "list")] == [1]
    assert daemon.cli_json("pane", "close", pane)["closed"]


def test_a_person_attaches_types_and_detaches(daemon):
    nebula = daemon.nebula()
    first, _ = nebula.new_pane(), nebula.new_pane()
    nebula.call("pane.run", pane_id=first, command="echo fir''st")
    with Terminal([GATEWAYD, "attach", str(first)], env=daemon.env, cwd=daemon.workspace) as person:
        person.expect("first")
        person.type("echo $((6 * 7))x\r")
        person.expect("42x")
        time.sleep(0.1)  # tmux takes keys that follow others within 1 ms for a paste.
        person.type("\x02d")
        person.expect("detached")
    assert "42x" in nebula.screen(first)

"""tmux as it is found: of any version, upgraded under open panes, or not answering."""

import os
import re
import shutil
import subprocess
import time

import psutil
import pytest

from tests.support.agents import install_stand_ins, start, turn
from tests.support.clients import Refusal
from tests.support.daemon import GATEWAYD, PROGRAMS, eventually
from tests.support.terminal import Terminal

TMUX = shutil.which("tmux", path=PROGRAMS)
VERSION = subprocess.check_output([TMUX, "-V"], text=True)


def panes_in(node):
    return (
        [node["pane_id"]]
        if "pane_id" in node
        else panes_in(node["first"]) + panes_in(node["second"])
    )


def only_tab(nebula):
    (window,) = nebula.call("runtime.snapshot")["windows"]
    return window["tabs"][0]


@pytest.mark.skipif(
    re.search(r"3\.[0-6]\D", VERSION) is not None, reason="panes float from tmux 3.7"
)
def test_a_floating_pane(daemon):
    nebula = daemon.nebula()
    pane = nebula.new_pane()
    daemon.tmux("new-pane")
    eventually(lambda: len(nebula.panes()) == 2)
    (floating,) = nebula.panes().keys() - {pane}
    nebula.call("pane.split", pane_id=pane, direction="left_right")
    with pytest.raises(Refusal, match="floats"):
        nebula.call("pane.resize", pane_id=pane, ratio=0.3)
    for zoomed in (True, False):
        nebula.call("pane.zoom", pane_id=floating, zoomed=zoomed)
        daemon.stop(), daemon.start()
        assert sorted(panes_in(only_tab(nebula)["layout"])) == sorted(nebula.panes())
    assert nebula.call("pane.run", pane_id=floating, command="(exit 4)")["run"]["exit_code"] == 4
    nebula.call("pane.close", pane_id=floating)
    nebula.call("pane.resize", pane_id=pane, ratio=0.3)


def test_a_name_keeps_its_dollars(daemon):
    nebula, name = daemon.nebula(), r"$x ${y} \$z $1"
    nebula.new_pane()
    nebula.call("tab.rename", window_id=1, tab_index=0, name=name)
    assert only_tab(nebula)["label"] == name


def test_an_upgrade_under_open_panes(unstarted):
    """A client of 3.6 or later hangs on an earlier server. With only one tmux, a script does."""
    daemon, folder = unstarted, unstarted.base / "programs"
    folder.mkdir()
    older = shutil.which("tmux", path=os.defpath) or TMUX
    shutil.copy(older, folder / "tmux")
    daemon.env["PATH"] = f"{folder}:{daemon.env['PATH']}"
    pane = daemon.start().nebula().new_pane()
    (folder / "tmux").unlink()
    if os.path.samefile(older, TMUX):
        (folder / "tmux").write_text("#!/bin/sh\nexec sleep 100\n")
        (folder / "tmux").chmod(0o755)
    daemon.stop()
    nebula = daemon.start().nebula()
    assert nebula.call("pane.run", pane_id=pane, command="echo still-$((6 * 7))")["run"]
    assert len(nebula.panes()) == 1 and nebula.new_pane()
    with Terminal(
        [GATEWAYD, "attach", str(pane)], env=daemon.env, cwd=daemon.workspace
    ) as terminal:
        terminal.expect("still-42")
        terminal.type("\x02d")


def test_a_tmux_that_does_not_answer_stops_only_the_terminals(unstarted):
    install_stand_ins(unstarted)
    daemon = unstarted.start()
    kept, _ = start(daemon.nebula(), "kept"), start(daemon.nebula(), "revoked")
    daemon.stop()
    with daemon.tmux_stopped():
        assert "kill -CONT" in daemon.doctor(1)["panes"]["fix"]
        nebula = daemon.start().nebula()
        for method, params in (
            ("runtime.snapshot", {}),
            ("tab.new", {}),
            ("pane.read", {"pane_id": kept["pane_id"]}),
        ):
            with pytest.raises(Refusal, match="kill -CONT"):
                nebula.call(method, **params)
        assert "kill -CONT" in daemon.doctor(1)["panes"]["fix"]
        daemon.pi().call("write", path="note", content="")
        daemon.ee().call("write", content="a note")
        assert daemon.cli("run", "--", "echo", "hi").stdout == "hi\n"
        assert daemon.admin().revoke("revoked").ended["processes"]
    eventually(lambda: daemon.cli("pane", "list", status=None).returncode == 0)
    assert turn(nebula, "kept", "hello")["task_state"] == "finished"
    assert [agent["name"] for agent in daemon.cli_json("agent", "list")] == ["kept"]


def test_a_pane_whose_record_is_damaged_hides_no_other(daemon):
    _, second = daemon.nebula().new_pane(), daemon.nebula().new_pane()
    daemon.stop()
    first = daemon.tmux("list-panes", "-a", "-F", "#{pane_id}").split()[0]
    daemon.tmux("set-option", "-p", "-t", first, "@gatewayd_pane", "nonsense")
    assert list(daemon.start().nebula().panes()) == [second]


def test_a_session_that_a_person_renames_keeps_its_panes(daemon):
    pane = daemon.nebula().new_pane()
    daemon.tmux("rename-session", "mine")
    assert list(daemon.nebula().panes()) == [pane]
    daemon.stop()
    daemon.tmux("rename-session", "mine")
    assert list(daemon.start().nebula().panes()) == [pane]


def test_a_server_that_outlives_our_session_is_left_alone(daemon):
    pane = daemon.nebula().new_pane()
    daemon.tmux("new-session", "-d", "sleep 600")
    daemon.nebula().call("pane.close", pane_id=pane)
    server = psutil.Process(daemon.process.pid)

    def has_come_to_rest():
        before = server.num_ctx_switches()
        time.sleep(0.5)
        return server.num_ctx_switches() == before

    eventually(has_come_to_rest)
    assert daemon.nebula().new_pane()

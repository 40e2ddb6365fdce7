import os
from contextlib import suppress

import pytest

from tests.support.clients import Refusal
from tests.support.daemon import eventually


def tabs(nebula, window=0):
    return nebula.call("runtime.snapshot")["windows"][window]["tabs"]


def shape(layout):
    if layout["type"] == "pane":
        return layout["pane_id"]
    return shape(layout["first"]), layout["direction"], shape(layout["second"])


def columns(nebula, pane):
    nebula.call("pane.run", pane_id=pane, command="stty size > size")
    return int(nebula.call("pane.exec", pane_id=pane, argv=["cat", "size"])["stdout"].split()[1])


def test_windows_and_tabs(daemon):
    nebula = daemon.nebula()
    assert nebula.call("tab.new")["action"] == {"window_id": 1, "pane_id": 1}
    assert [nebula.new_pane(), nebula.new_pane()] == [2, 3]
    created = nebula.call("window.create", cwd=None, shell=None)
    assert created["action"] == {"window_id": 2, "pane_id": 4}
    assert [(w["focused"], w["active_tab"]) for w in created["snapshot"]["windows"]] == [
        (True, 2),
        (False, 0),
    ]

    assert nebula.call("tab.rename", tab_index=0, name=" build ")["action"]["name"] == "build"
    nebula.call("tab.move", tab_index=0, to_index=2)
    assert [(t["focused_pane_id"], t["label"], t["active"]) for t in tabs(nebula)] == [
        (2, "ws", False),
        (3, "ws", True),
        (1, "build", False),
    ]
    nebula.call("tab.move", tab_index=2, to_index=1)
    assert [tab["focused_pane_id"] for tab in tabs(nebula)] == [2, 1, 3]
    assert nebula.call("tab.rename", tab_index=1, name="")["action"]["name"] is None

    focused = nebula.call("window.focus", window_id=2)
    assert focused["action"] == {"window_id": 2, "pane_id": None}
    assert [window["focused"] for window in focused["snapshot"]["windows"]] == [False, True]
    for method, params, code in [
        ("tab.close", {"tab_index": 1}, "target_not_found"),
        ("tab.move", {"tab_index": 0, "to_index": 1}, "target_not_found"),
        ("tab.new", {"window_id": 9}, "target_not_found"),
        ("pane.read", {"window_id": 2, "pane_id": 1}, "target_not_found"),
        ("tab.rename", {"tab_index": 0, "name": "界" * 86}, "invalid_params"),
        ("tab.new", {"shell": "bash -c id"}, "invalid_shell"),
        ("tab.new", {"cwd": "missing"}, "action_failed"),
        ("tab.new", {"cwd": "/"}, "outside_workspace"),
    ]:
        with pytest.raises(Refusal, match=code):
            nebula.call(method, **params)

    assert nebula.call("tab.close", window_id=1, tab_index=0)["action"]["closed"]
    closed = nebula.call("window.close", window_id=1)
    assert closed["action"] == {"window_id": 1, "closed": True, "tabs_closed": 2}
    assert {e["event"] for e in closed["snapshot"]["pane_lifecycles"]} == {"closed"}
    assert nebula.call("pane.close", pane_id=4)["snapshot"]["windows"] == []
    assert nebula.call("tab.new")["action"] == {"window_id": 3, "pane_id": 5}


def test_the_layout_is_a_binary_tree_of_real_sizes(daemon):
    nebula = daemon.nebula()
    first = nebula.new_pane()
    for method, params in (("pane.zoom", {"zoomed": True}), ("pane.resize", {"ratio": 0.3})):
        with pytest.raises(Refusal, match="invalid_state"):
            nebula.call(method, pane_id=first, **params)
    split = nebula.call("pane.split", direction="left_right")["action"]
    assert split == {"window_id": 1, "source_pane_id": 1, "pane_id": 2}
    nebula.call("pane.split", pane_id=1, direction="left_right")
    nebula.call("pane.split", pane_id=2, direction="top_bottom")
    tree = (1, "left_right", 3), "left_right", (2, "top_bottom", 4)
    assert shape(tabs(nebula)[0]["layout"]) == tree

    assert nebula.call("pane.resize", pane_id=3, ratio=0.25)["action"]["ratio"] == 0.25
    left, right = columns(nebula, 1), columns(nebula, 3)
    ratio = tabs(nebula)[0]["layout"]["first"]["ratio"]
    assert ratio == pytest.approx(left / (left + right), abs=0.001)
    assert ratio == pytest.approx(0.75, abs=0.01)

    zoomed = nebula.call("pane.zoom", pane_id=3, zoomed=True)["snapshot"]["windows"][0]["tabs"][0]
    assert (zoomed["zoomed_pane_id"], shape(zoomed["layout"])) == (3, tree)
    nebula.call("pane.zoom", pane_id=3, zoomed=True)
    assert columns(nebula, 3) == 200
    nebula.call("window.focus", pane_id=2)
    assert (tabs(nebula)[0]["zoomed_pane_id"], tabs(nebula)[0]["focused_pane_id"]) == (None, 2)

    daemon.kill()
    daemon.start()
    assert shape(tabs(nebula)[0]["layout"]) == tree
    nebula.call("pane.close", pane_id=1)
    assert shape(tabs(nebula)[0]["layout"]) == (3, "left_right", (2, "top_bottom", 4))


def test_snapshots_follow_a_person(daemon):
    agent = daemon.nebula(daemon.grant(profile="trusted"))
    owner, pane = daemon.nebula(), agent.new_pane()
    daemon.tmux("split-window", "-h")
    daemon.tmux("rename-window", "mine")
    assert eventually(lambda: len(owner.panes()) == 2)
    assert (tabs(owner)[0]["label"], shape(tabs(owner)[0]["layout"])) == (
        "mine",
        (1, "left_right", 2),
    )
    assert shape(tabs(agent)[0]["layout"]) == pane  # A person's shell is the owner's alone.
    assert owner.call("pane.run", pane_id=2, command="false")["run"]["exit_code"] == 1

    daemon.tmux("break-pane")
    assert [(t["focused_pane_id"], t["active"]) for t in tabs(owner)] == [(1, False), (2, True)]
    daemon.tmux("previous-window")
    assert tabs(owner)[0]["active"]
    owner.call("tab.rename", tab_index=0, name="ours")
    assert tabs(owner)[0]["label"] == "ours"
    daemon.tmux("kill-pane")
    assert list(owner.panes()) == [2]


def test_text_for_tmux_stays_text(unstarted):
    witness = unstarted.base / "ran"
    nasty = "#(touch $GATEWAYD_WITNESS) #{pane_id} #[bold] $HOME ~ \\ \" ' ;"
    unstarted.env |= {"GATEWAYD_WITNESS": str(witness), "ODD": nasty}
    folder = unstarted.workspace / nasty
    folder.mkdir()
    daemon = unstarted.start()
    nebula = daemon.nebula(daemon.grant("#(touch $GATEWAYD_WITNESS);", profile="trusted"))
    pane = nebula.new_pane(cwd=str(folder))
    second = nebula.call("pane.split", direction="top_bottom")["action"]["pane_id"]
    assert {p["cwd"] for p in nebula.panes().values()} == {str(folder)}
    for name in (nasty, ";", "-n"):
        nebula.call("tab.rename", tab_index=0, name=name)
        assert tabs(nebula)[0]["label"] == name
    nebula.call("tab.rename", tab_index=0, name=nasty)
    nebula.call("pane.run", pane_id=second, command="""printf '\\e]2;%s\\a' "$ODD" """)
    # From 3.7, tmux itself replaces the first character.
    assert nebula.panes()[second]["title"][1:].startswith("(touch $GATEWAYD_WITNESS) #{pane_id}")
    nebula.call("pane.prompt", pane_id=pane, text="head -1 > got")
    nebula.call("pane.prompt", pane_id=pane, text=nasty)
    nebula.call("pane.wait", pane_id=pane, state="idle", timeout_ms=10_000)
    assert (folder / "got").read_text() == nasty + "\n"
    status = "display", "-p", "#{E:window-status-current-format}"
    eventually(lambda: "(touch" in daemon.tmux(*status))  # tmux renames twice a second at most.
    assert not witness.exists()


def test_grants_see_only_their_own_panes(daemon):
    a, b = (daemon.nebula(daemon.grant(name, profile="trusted")) for name in "ab")
    other_workspace = daemon.make_repository(daemon.base / "other")
    daemon.cli("workspace", "add", other_workspace)
    stranger = daemon.nebula(daemon.owner(other_workspace))
    mine, theirs = a.new_pane(), b.new_pane()
    assert (list(a.panes()), list(daemon.nebula().panes())) == ([mine], [mine, theirs])
    for client in (a, stranger):
        for method, params in [
            ("pane.read", {}),
            ("pane.prompt", {"text": "x"}),
            ("pane.exec", {"argv": ["true"]}),
            ("pane.split", {"direction": "left_right"}),
            ("pane.wait", {"state": "idle", "timeout_ms": 1}),
            ("pane.close", {}),
        ]:
            with pytest.raises(Refusal, match="target_not_found"):
                client.call(method, pane_id=theirs, **params)
    b.call("pane.close", pane_id=theirs)
    assert "pane_lifecycles" not in a.call("runtime.snapshot")


def test_panes_outlive_the_daemon_and_tmux_may_die(unstarted):
    (unstarted.user_home / ".tmux.conf").write_text("run-shell 'touch ~/read-config'\n")
    daemon = unstarted.start()
    nebula = daemon.nebula(daemon.grant(profile="trusted"))
    idle, busy = nebula.new_pane(), nebula.new_pane()
    nebula.call("pane.run", pane_id=idle, command="KEPT=7")
    nebula.call("pane.prompt", pane_id=busy, text="sleep 600")
    eventually(lambda: nebula.panes()[busy]["running_program"] == "sleep")
    for end in (daemon.stop, daemon.kill):
        end()
        daemon.start()
        assert {i: p["task_state"] for i, p in nebula.panes().items()} == {1: "idle", 2: "running"}
        assert (
            nebula.call("pane.run", pane_id=idle, command="(exit $KEPT)")["run"]["exit_code"] == 7
        )
    nebula.call("pane.send_key", pane_id=busy, key="c", modifiers={"control": True})
    nebula.call("pane.wait", pane_id=busy, state="idle", timeout_ms=10_000)

    waiting = nebula.begin("pane.wait", pane_id=idle, state="running", timeout_ms=20_000)
    os.kill(int(daemon.tmux("display", "-p", "#{pid}")), 9)
    with pytest.raises(Refusal, match="pane_exited"):
        nebula.finish(waiting)
    assert nebula.new_pane() == 3
    assert nebula.call("pane.run", pane_id=3, command="true")["run"]["state"] == "finished"
    assert not (daemon.user_home / "read-config").exists()


def test_concurrent_splits_keep_to_the_limit_of_a_tab(unstarted):
    unstarted.configure('[terminal]\nshell = "sh"\ncolumns = 500\nrows = 200\n')
    nebula = unstarted.start().nebula()
    nebula.new_pane()
    for direction in ["left_right", "top_bottom"] * 2 + ["left_right"]:
        for pane in nebula.panes():
            nebula.call("pane.split", pane_id=pane, direction=direction)
    sources = [*nebula.panes(), *list(nebula.panes())[:8]]
    calls = [nebula.begin("pane.split", pane_id=p, direction="top_bottom") for p in sources]
    for call in calls:
        with suppress(Refusal):
            nebula.finish(call)
    assert len(nebula.panes()) == 64

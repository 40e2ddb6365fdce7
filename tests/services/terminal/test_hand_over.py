"""Input that one grant has queued never reaches another grant's shell."""

from contextlib import suppress
from threading import Event, Thread

import pytest

from tests.support.agents import acting_as, install_stand_ins, start, turn
from tests.support.clients import Closed, Refusal
from tests.support.daemon import eventually


@pytest.fixture
def daemon(unstarted):
    install_stand_ins(unstarted)
    return unstarted.start(strict=False)


def outcome(client, call):
    try:
        client.finish(call)
    except Refusal as error:
        return error.code
    return "ok"


@pytest.mark.parametrize("method", ["pane.prompt", "pane.paste", "pane.run"])
def test_queued_input_ends_with_its_shell(daemon, method):
    owner, low, marker = daemon.nebula(), daemon.nebula(daemon.grant("low")), daemon.base / "marker"
    pane, key = low.new_pane(), "command" if method == "pane.run" else "text"
    # With no echo each call keeps its turn for half a second, and a builtin is no process.
    quiet = r"stty -echo; printf '\e[?2004h'; while read x; do :; done"
    low.call("pane.prompt", pane_id=pane, text=quiet)
    ahead = [low.begin("pane.prompt", pane_id=pane, text="ahead") for _ in range(40)]
    calls = [low.begin(method, pane_id=pane, **{key: f"touch {marker}"}) for _ in range(5)]
    eventually(lambda: len(daemon.events(method="pane.prompt", outcome="ok")) > 2)
    start(owner, "t", "pi", pane_id=pane, profile="trusted")

    # They were all queued under the old shell, and were still waiting when it went.
    assert {outcome(low, call) for call in calls} == {"target_not_found"}
    assert {outcome(low, call) for call in ahead} == {"ok", "target_not_found"}
    late = daemon.events(method=method, outcome="denied", grant="low")
    assert len(late) >= 5 and all("new shell" in event["detail"] for event in late)
    assert turn(owner, "t", "hello")["task_state"] == "finished"
    assert not marker.exists() and "touch" not in owner.screen(pane)


def test_restarting_an_agent_in_its_pane_passes_through_no_shell_of_the_owners(daemon):
    owner, marker = daemon.nebula(), daemon.base / "marker"
    (daemon.user_home / ".bashrc").write_text(
        f"touch {marker}\n"
    )  # Only an unsandboxed one has it.
    old = start(owner, "a", "pi")
    low, pane, done, typed = acting_as(owner, old), old["pane_id"], Event(), []
    owner.call("agent.prompt", agent="a", text="exit")
    eventually(lambda: not owner.call("agent.get", agent="a")["agent"]["active"])

    def keep_typing():
        while not done.is_set():
            with suppress(Refusal, Closed):
                typed.append(low.call("pane.prompt", pane_id=pane, text=f": 2>&- >{marker}"))

    typists = [Thread(target=keep_typing) for _ in range(4)]
    try:
        for typist in typists:
            typist.start()
        eventually(lambda: len(typed) > 4)
        assert start(owner, "a", "pi", pane_id=pane)["pane_id"] == pane
    finally:
        done.set()
        for typist in typists:
            typist.join()
    cut_short = [e for e in daemon.events(method="pane.prompt", grant="a") if e["outcome"] != "ok"]
    assert any("new shell" in e["detail"] or e["outcome"] == "cancelled" for e in cut_short)
    assert not marker.exists()


def test_an_exec_and_a_wait_do_not_cross_over_either(daemon):
    owner, grant = daemon.nebula(), daemon.grant("low")
    low = daemon.nebula(grant)
    pane = low.new_pane()
    seq = low.call("pane.run", pane_id=pane, command="true")["snapshot"]
    seq = low.panes(seq)[pane]["state_change_seq"]
    wait = {"pane_id": pane, "state": "running", "after_seq": seq, "timeout_ms": 25_000}
    theirs, owners = low.begin("pane.wait", **wait), owner.begin("pane.wait", **wait)
    script = "touch begun; until test -e go; do sleep 0.05; done; echo $GATEWAYD_NEBULA_TOKEN"
    running = low.begin("pane.exec", pane_id=pane, argv=["sh", "-c", script])
    eventually((daemon.workspace / "begun").exists)
    agent = start(owner, "t", "pi", pane_id=pane)
    (daemon.workspace / "go").touch()
    assert low.finish(running)["stdout"].strip() == grant["nebula"]["token"]
    assert acting_as(owner, agent).token != grant["nebula"]["token"]
    assert (outcome(low, theirs), outcome(owner, owners)) == ("target_not_found", "ok")


def test_a_parked_pane_is_closed_when_the_start_fails(daemon):
    owner = daemon.nebula()
    pane = start(owner, "a", "pi")["pane_id"]
    owner.call("agent.prompt", agent="a", text="exit")
    eventually(lambda: not owner.call("agent.get", agent="a")["agent"]["active"])
    daemon.configure('[profiles.odd]\nwrite = ["*.md"]')
    daemon.process.send_signal(1)
    eventually(lambda: daemon.events(event="config.reloaded"))
    with pytest.raises(Refusal, match="globs_not_subtrees"):
        owner.call("agent.start", name="a", kind="pi", pane_id=pane, profile="odd")
    eventually(lambda: owner.panes() == {})


def test_a_pane_that_floods_while_it_is_handed_over_ends_no_other_pane(daemon):
    owner, low = daemon.nebula(), daemon.nebula(daemon.grant("low"))
    bystander = owner.new_pane()
    for number in range(5):
        pane = low.new_pane()
        # A shell does not count as a program that the pane is busy with.
        flood = "(bash -c 'while :; do printf %070000d 0; done' &)"
        low.call("pane.prompt", pane_id=pane, text=flood)
        eventually(lambda pane=pane: "00000000" in low.screen(pane))
        assert start(owner, f"a{number}", "pi", pane_id=pane)["pane_id"] == pane
    assert owner.call("pane.run", pane_id=bystander, command="true")["run"]["exit_code"] == 0

import json

import pytest

from tests.support.agents import acting_as, start, turn, wait
from tests.support.clients import Refusal
from tests.support.daemon import eventually


def test_the_result_comes_back_once_as_data(daemon, owner):
    lead, worker = start(owner, "lead"), start(owner, "worker", "pi")
    start(owner, "other", profile="trusted")
    caller, plain = acting_as(owner, lead), owner.new_pane()
    assert [row["agent"]["name"] for row in caller.call("agents.list")["agents"]] == [
        "lead",
        "worker",
    ]
    assert "ready" in caller.call("agent.read", agent="worker")["read"]["text"]
    task = {"agent": "worker", "text": "show busy", "origin_pane_id": lead["pane_id"]}
    for client, method, params, code in [
        (caller, "agent.prompt", {"agent": "worker", "text": "x"}, "target_not_found"),
        (caller, "pane.exec", {"pane_id": worker["pane_id"], "argv": ["id"]}, "target_not_found"),
        (caller, "agent.delegate", task | {"agent": "other"}, "agent_not_found"),
        (caller, "agent.delegate", task | {"agent": "lead"}, "invalid_params"),
        (
            caller,
            "agent.delegate",
            task | {"agent": "lead", "origin_pane_id": worker["pane_id"]},
            "target_not_found",
        ),
        (owner, "agent.delegate", task | {"origin_pane_id": plain}, "origin_not_agent"),
    ]:
        with pytest.raises(Refusal, match=code):
            client.call(method, **params)

    owner.call("agent.prompt", agent="lead", text="show thinking")
    delegation = caller.call("agent.delegate", **task)["delegation"]
    assert delegation["origin"]["agent_id"] == lead["agent_id"]
    with pytest.raises(Refusal, match="delegation_in_progress"):
        caller.call("agent.delegate", **task)
    turn(owner, "worker", "finish")
    turn(owner, "worker", "another")
    assert "worker_output" not in owner.screen(lead["pane_id"])  # Held while the lead is busy.
    turn(owner, "lead", "finish")
    eventually(lambda: "heard: [nebula" in owner.screen(lead["pane_id"]))
    wait(owner, "lead", "finished")
    (heard,) = [
        row for row in owner.screen(lead["pane_id"]).splitlines() if "heard: [nebula" in row
    ]
    assert heard.startswith(f"heard: [nebula {delegation['task_id']}] worker completed.")
    assert json.loads(heard.partition("worker_output=")[2]) == 'did finish\n"quoted"'


def test_a_result_is_never_given_to_another_identity(daemon, owner):
    lead, _ = start(owner, "lead"), start(owner, "worker")
    daemon.cli("agent", "delegate", "worker", "show busy", "--origin", "lead")
    new_session = {"hook_event_name": "SessionStart", "session_id": "new"}
    owner.call("agent.prompt", agent="lead", text=f"hook {json.dumps(new_session)}")
    eventually(lambda: owner.call("agent.get", agent="lead")["agent"]["session_id"] == "new")
    turn(owner, "worker", "finish")
    assert (
        eventually(lambda: daemon.events(event="delegation.dropped"))[0]["reason"]
        == "origin_changed"
    )
    assert "worker_output" not in owner.screen(lead["pane_id"])

    assert (
        turn(owner, "worker", 'hook {"hook_event_name": "PermissionRequest"}')["task_state"]
        == "attention"
    )
    with pytest.raises(Refusal, match="agent_not_ready"):
        owner.call("agent.delegate", agent="worker", text="y", origin_pane_id=lead["pane_id"])


def test_one_that_a_stop_ends_is_logged(daemon, owner):
    start(owner, "lead"), start(owner, "worker")
    daemon.cli("agent", "delegate", "worker", "show busy", "--origin", "lead")
    daemon.stop()
    (dropped,) = daemon.events(event="delegation.dropped")
    assert (dropped["grant"], dropped["reason"]) == ("lead", "shutting_down")

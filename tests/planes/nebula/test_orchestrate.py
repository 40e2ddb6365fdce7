import pytest

from tests.support.agents import install_stand_ins
from tests.support.clients import Refusal


def after(step):
    return {"step": step, "field": "pane_id"}


def test_all_seven_steps(unstarted):
    install_stand_ins(unstarted)
    nebula = unstarted.start().nebula()
    launch = {"name": "a", "kind": "claude", "initial_prompt": "hello", "ready_timeout_ms": 25_000}
    steps = [
        {"id": "tab", "op": "new_tab"},
        {"id": "side", "op": "split", "target": after("tab"), "direction": "left_right"},
        {"id": "agent", "op": "agent_launch", "target": after("side"), **launch},
        {"id": "focus", "op": "focus", "target": after("tab")},
        {
            "id": "run",
            "op": "run",
            "target": after("tab"),
            "command": "seq 3000; false",
            "tail_lines": 1500,
        },
        {"id": "say", "op": "prompt", "target": {"pane_id": 1}, "text": "echo $((6 * 7))"},
        {"id": "said", "op": "wait", "target": after("say"), "state": "idle", "tail_lines": 2},
        {
            "id": "done",
            "op": "wait",
            "target": after("agent"),
            "state": "finished",
            "tail_lines": 1,
        },
    ]
    receipt = nebula.call("runtime.orchestrate", steps=steps)
    assert (receipt["ok"], receipt["completed"], receipt["partial"]) == (True, 8, False), receipt
    actions = {step["id"]: step["action"] for step in receipt["steps"]}
    assert (actions["agent"]["submitted"], actions["agent"]["session_id"]) == (
        True,
        "claude-session-1",
    )
    assert (actions["run"]["exit_code"], actions["run"]["tail"]["truncated"]) == (1, True)
    assert actions["run"]["tail"]["returned_bytes"] == 4096 // 3
    assert "42" in actions["said"]["tail"]["text"]
    assert actions["done"]["tail"]["text"] == "heard: hello"


def test_failures(unstarted):
    unstarted.configure('[kinds.pi]\ncommand = ["no-such-program"]')
    nebula = unstarted.start().nebula()
    tab = {"id": "tab", "op": "new_tab"}
    run = {"id": "run", "op": "run", "target": after("tab"), "command": "true"}
    for steps, code in [
        ([run, tab], "invalid_reference"),
        ([tab, tab], "invalid_params"),
        ([tab, run | {"wait": False, "tail_lines": 1}], "invalid_params"),
        ([tab, run | {"command": "a\nb"}], "invalid_params"),
    ]:
        with pytest.raises(Refusal, match=code):
            nebula.call("runtime.orchestrate", steps=steps)
    assert nebula.panes() == {}

    launch = {"name": "a", "kind": "pi", "initial_prompt": "touch ran"}
    steps = [
        tab,
        {"id": "late", "op": "wait", "target": after("tab"), "state": "running", "timeout_ms": 1},
        run | {"target": after("late")},
        {"id": "agent", "op": "agent_launch", "target": after("tab"), **launch},
    ]
    stopped = nebula.call("runtime.orchestrate", steps=steps)
    assert (stopped["failed_step"], stopped["partial"], len(stopped["steps"])) == ("late", True, 2)
    assert {"tail", "expected_state"} <= set(stopped["steps"][1]["error"]["details"])
    _, *failed = nebula.call("runtime.orchestrate", steps=steps, on_error="continue")["steps"]
    codes = [step["error"]["code"] for step in failed]
    assert codes == ["timeout", "invalid_reference", "agent_exited_before_ready"]
    assert "not found" in failed[2]["error"]["details"]["tail"]["text"]
    assert failed[2]["action"]["name"] == "a"

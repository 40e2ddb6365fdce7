"""What the screen may change of a state that a hook has set."""

from gateway.services.agents.hooks import read_report
from gateway.services.agents.state import AgentState, ScreenMatch

WORKING, IDLE = ScreenMatch("running", "working"), ScreenMatch("idle", "idle")


def after(*payloads):
    presence = AgentState("kind", "Kind", None)
    presence.submitted()
    for payload in payloads:
        presence.on_hook(read_report(payload))
    return presence


def test_an_answer_that_looks_like_work_begins_no_turn():
    presence = after(b'{"kind": "prompt"}', b'{"kind": "done"}')
    for _ in range(3):
        presence.note_screen(WORKING, 0)
        assert presence.state == "finished"


def test_without_a_hook_for_it_a_turn_begins_at_the_second_look():
    presence = after(b'{"type": "agent-turn-complete"}')
    assert presence.note_screen(WORKING, 0)  # The frame from before the hook.
    presence.note_screen(IDLE, 0)
    assert presence.note_screen(WORKING, 0)
    assert presence.state == "finished"
    presence.note_screen(WORKING, 0)
    assert presence.state == "running"


BOX, DIALOG = ScreenMatch("idle", "input_box", ""), ScreenMatch("attention", "dialogs")
BUSY = ScreenMatch("running", "working", "")
PROMPT = b'{"hook_event_name": "UserPromptSubmit", "session_id": "one"}'


def watch(presence, *moments):
    """The states after each pair of a time and a sighting."""
    return [(presence.note_screen(sighting, now), presence.state)[1] for now, sighting in moments]


def test_an_input_box_ends_a_turn_only_when_it_has_lasted():
    presence = after(PROMPT)
    grown = BOX._replace(above="Interrupted", was_interrupted=True)
    assert watch(presence, (0, BOX), (1, BUSY), (2, BOX), (9, BOX), (10, grown)) == ["running"] * 5
    assert watch(presence, (12, grown)) == ["idle"]
    assert presence.last_turn.outcome == "interrupted"


def test_the_frame_before_a_dialog_does_not_end_attention():
    presence = after(PROMPT, b'{"hook_event_name": "PermissionRequest"}')
    assert watch(presence, (0, BUSY), (1, BUSY), (1.2, DIALOG)) == ["attention"] * 3
    assert watch(presence, (2, BUSY), (2.2, BUSY)) == ["attention", "running"]


def test_a_background_task_keeps_it_running_beside_its_box():
    presence = after(PROMPT, b'{"hook_event_name": "Stop", "background_tasks": [{}]}')
    assert watch(presence, (0, BOX), (60, BOX)) == ["running"] * 2


def test_a_copy_that_the_agent_runs_does_not_take_its_session():
    start = read_report(b'{"hook_event_name": "SessionStart", "session_id": "two"}')
    assert after(PROMPT).is_another_programs(start)
    assert not after(PROMPT, b'{"hook_event_name": "Stop"}').is_another_programs(start)


def test_a_late_start_does_not_end_a_trust_screen():
    presence = AgentState("kind", "Kind", None)
    assert watch(presence, (0, DIALOG), (0.2, DIALOG)) == ["running", "attention"]
    presence.on_hook(read_report(b'{"hook_event_name": "SessionStart"}'))
    assert presence.state == "attention"
    assert watch(presence, (1, BOX), (1.2, BOX)) == ["attention", "idle"]

"""A screen sample that comes just after the hook that ended a turn."""

from gateway.services.agents.hooks import read_report
from gateway.services.agents.presence import Presence
from gateway.services.agents.screen_rules import Sighting

WORKING, IDLE = Sighting("running", "working"), Sighting("idle", "idle")


def after(*payloads):
    presence = Presence("kind", "Kind", None)
    presence.submitted()
    for payload in payloads:
        presence.heard(read_report(payload))
    return presence


def test_an_answer_that_looks_like_work_begins_no_turn():
    presence = after(b'{"kind": "prompt"}', b'{"kind": "done"}')
    for _ in range(3):
        presence.saw(WORKING)
        assert presence.state == "finished"


def test_without_a_hook_for_it_a_turn_begins_at_the_second_look():
    presence = after(b'{"type": "agent-turn-complete"}')
    assert presence.saw(WORKING)  # The frame from before the hook.
    presence.saw(IDLE)
    assert presence.saw(WORKING)
    assert presence.state == "finished"
    presence.saw(WORKING)
    assert presence.state == "running"

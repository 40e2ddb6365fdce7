"""The shell's state machine, with time as a number."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.services.terminal.shell_state import SETTLE_SECONDS, Front, Next, Run, ShellState

PROGRAM, SHELL, NESTED = Front("make"), Front(None, asleep=True), Front(None, True, asleep=True)
LATER = 10 + SETTLE_SECONDS + 0.01


@pytest.fixture
def idle():
    state = ShellState(integrated=True)
    assert not state.ready
    assert state.prompt_shown(0, None) is Next.NOTHING
    assert state.ready and not state.busy
    return state


@pytest.mark.parametrize(
    ("status", "outcome"), [(0, "finished"), (3, "failed"), (None, "unavailable")]
)
def test_a_run_ends_with_the_status_of_its_prompt(idle, status, outcome):
    idle.submitted(10, run := Run(1))
    assert idle.busy and not run.started
    idle.command_started()
    assert (idle.looked(11, PROGRAM), idle.program, run.started) == (Next.NOTHING, "make", True)
    assert idle.prompt_shown(12, status) is Next.ANNOUNCE_END
    assert (idle.busy, idle.program) == (False, None)
    assert (run.outcome.state, run.outcome.exit_code) == (outcome, status)


def test_a_prompt_straight_after_a_submit_is_in_doubt_until_a_start(idle):
    idle.submitted(10, run := Run(1))
    assert idle.prompt_shown(10, 0) is Next.NOTHING
    assert idle.looked(10.1, SHELL) is Next.LOOK_AGAIN
    idle.command_started()
    assert (idle.looked(LATER, PROGRAM), idle.busy, run.outcome) == (Next.NOTHING, True, None)


def test_a_line_that_never_ran_has_no_exit_code(idle):
    idle.submitted(10, run := Run(1))
    idle.prompt_shown(10, 0)
    assert (idle.looked(LATER, SHELL), idle.busy) == (Next.ANNOUNCE_END, False)
    assert run.outcome.unavailable_reason == "command_start_not_observed"


def test_a_shell_without_marks_is_idle_when_asleep_childless_and_settled():
    state = ShellState(integrated=False)
    assert state.ready and not state.reports
    state.submitted(9)
    state.enter_arrived(10)
    assert state.looked(10.1, SHELL) is Next.LOOK_AGAIN
    assert state.looked(LATER, Front(None, asleep=False)) is Next.LOOK_AGAIN
    assert state.looked(LATER, SHELL) is Next.COUNT_CHILDREN
    assert state.looked_closely(LATER, childless=False, is_nested=False) is Next.NOTHING
    assert state.busy
    assert state.looked_closely(LATER, childless=True, is_nested=False) is Next.ANNOUNCE_END
    state.looked(20, PROGRAM)  # A person typed that.
    assert (state.busy, state.program) == (True, "make")


def test_a_submit_during_the_count_of_children_is_not_taken_for_ended():
    state = ShellState(integrated=False)
    assert state.looked(10, SHELL) is Next.COUNT_CHILDREN
    state.submitted(10.01)
    assert state.looked_closely(10, childless=True, is_nested=False) is Next.LOOK_AGAIN
    assert state.busy


def test_a_nested_shell_reports_nothing_until_it_exits(idle):
    idle.command_started()
    assert idle.looked(10, NESTED) is Next.COUNT_CHILDREN
    assert idle.looked_closely(10, childless=True, is_nested=True) is Next.ANNOUNCE_END
    assert not idle.reports and not idle.busy
    idle.submitted(11)
    idle.prompt_shown(11, 0)
    assert idle.reports and not idle.busy


@pytest.mark.parametrize(
    ("front", "busy", "pastes"),
    [(SHELL, False, True), (NESTED, False, False), (PROGRAM, True, False), (None, True, False)],
)
def test_a_shell_that_outlived_a_daemon(front, busy, pastes):
    state = ShellState(integrated=True)
    state.adopted(front)
    assert (state.ready, state.busy, state.bracketed_paste) == (True, busy, pastes)


@given(st.booleans(), st.lists(st.tuples(st.integers(0, 7), st.floats(0, 0.3)), max_size=40))
def test_an_exit_code_comes_only_from_a_prompt_and_never_changes(integrated, events):
    state, now, outcomes = ShellState(integrated=integrated), 0.0, {}
    for kind, pause in events:
        now += pause
        if kind == 0 and not state.busy and state.reports:
            state.submitted(now, Run(len(outcomes) + 1))
        elif kind == 1:
            state.command_started()
        elif kind == 2:
            state.prompt_shown(now, 7)
        elif kind in (3, 4, 5):
            state.looked(now, (PROGRAM, SHELL, NESTED)[kind - 3])
        elif kind >= 6:
            state.looked_closely(now, childless=True, is_nested=kind == 7)
        if run := state.run:
            assert run.outcome or state.busy
            if run.outcome:
                assert outcomes.setdefault(run, run.outcome) == run.outcome
                assert run.outcome.exit_code is None or (run.started and run.outcome.exit_code == 7)
    state.gone()
    assert not state.busy and (state.run is None or state.run.outcome)

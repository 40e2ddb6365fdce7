"""The state of the agent in one pane: a classifier of its screen, and a state machine.

`AgentState` is told of hooks, and of what `classify_screen` makes of the screen. A hook outranks
the screen, which outranks the process. But no program has a hook for everything: Escape, a slash
command or a start-up dialog may bring none. So what the screen shows counts too, once it has
lasted, where the program's input box can be told from its dialogs.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec
import trio

from gateway.core.config import AgentKind, Agents
from gateway.services.agents.hooks import Effect, HookReport
from gateway.services.agents.roster import Agent, Outcome
from gateway.services.terminal.views import AgentView, TaskState

# How long the screen must show the same before it is believed.
TWO_LOOKS_SECONDS = 0.1
AGAINST_A_HOOK_SECONDS = 1.5
# For an end of which there is no trace. On a busy machine a program can look idle for a while.
WITHOUT_A_TRACE_SECONDS = 10

_STATE_AFTER: dict[Effect, TaskState] = {
    "start": "idle",
    "prompt": "running",
    "work": "running",
    "background": "running",
    "attention": "attention",
    "answered": "idle",
}
_OUTCOMES: dict[Effect, Outcome] = {
    "done": "completed",
    "failed": "failed",
    "interrupted": "interrupted",
}
# How many rows from the bottom each kind of pattern is looked for in.
_BLOCKED_ROWS = 12
_WORKING_ROWS = 10
_IDLE_ROWS = 4
_HINT_ROWS = 3
_MENU_ROWS = 16
_EMPTY_PROMPT = re.compile(r"[\s│]*[❯›>][\s│]*")
_BOX_BORDER = re.compile(r"^ *╹▀+", re.MULTILINE)
_FLAGS = re.IGNORECASE | re.MULTILINE


class ScreenMatch(NamedTuple):
    """The state that one reading of the screen shows, and the rule that matched."""

    state: Literal["attention", "running", "idle"]
    rule: str
    typed: str | None = None  # What is in the input box, or its hint. None if no box is on view.
    above: str = ""  # The conversation above the box.
    failure: str | None = None  # The error with which that ends.
    was_interrupted: bool = False  # The conversation ends with a note of an interruption.
    is_panel: bool = False
    is_shell: bool = False  # What goes into the box would be run as a command, unasked.


def _on_a_row(patterns: Sequence[str], rows: Sequence[str]) -> str | None:
    return next((p for p in patterns if any(re.search(p, row, re.I) for row in rows)), None)


def _anywhere(patterns: Sequence[str], text: str) -> re.Match[str] | None:
    return next(filter(None, (re.search(pattern, text, _FLAGS) for pattern in patterns)), None)


def classify_screen(
    common: Agents, kind: AgentKind, screen: Sequence[str], title: str = ""
) -> ScreenMatch | None:
    """The agent's state as its screen shows it, by the config's patterns. None if none fits."""
    rows = [row for row in screen if row.strip()]
    whole = "\n".join(rows)
    working = (*kind.working, *common.working)
    if _anywhere(kind.loading, whole):
        return None
    if found := _anywhere(kind.panels, whole):
        return ScreenMatch("idle", f"panels: {found.re.pattern}", is_panel=True)
    if found := _anywhere(kind.overlays, whole):
        return ScreenMatch("attention", f"overlays: {found.re.pattern}")
    if kind.input_box and (box := re.search(kind.input_box, whole, _FLAGS)):
        return _classify_with_box(common, kind, box, title)
    prompts = [at for at, row in enumerate(rows) if _EMPTY_PROMPT.fullmatch(row)]
    # A question is live only below the input box and beside the way to answer it. Else it is prose.
    live = rows[prompts[-1] + 1 :] if prompts else rows
    asks = _on_a_row(common.key_hints, live[-_HINT_ROWS:]) or _on_a_row(common.questions, live[-1:])
    if asks and (rule := _on_a_row((*kind.blocked, *common.blocked), live[-_BLOCKED_ROWS:])):
        return ScreenMatch("attention", f"blocked: {rule}")
    if kind.input_box and (rule := _on_a_row(common.dialogs, live[-_MENU_ROWS:])):
        return ScreenMatch("attention", f"dialogs: {rule}")
    if rule := _on_a_row(working, rows[-_WORKING_ROWS:]):
        return ScreenMatch("running", f"working: {rule}")
    if rule := _on_a_row(kind.idle, rows[-_IDLE_ROWS:]):
        return ScreenMatch("idle", f"idle: {rule}")
    return None


def _classify_with_box(
    common: Agents, kind: AgentKind, box: re.Match[str], title: str
) -> ScreenMatch:
    border_below = _BOX_BORDER.search(box.string, box.end("text"))  # Beyond its end is a sidebar.
    width = len(border_below[0]) if border_below else None
    inside = " ".join(row[:width] for row in box["text"].split("\n"))
    typed = " ".join(re.sub("[│┃]", " ", inside).split())
    is_shell = box.groupdict().get("shell") is not None
    above = box.string[: box.start()].rstrip("\n")
    frame = box.string[box.start() : box.start("text")] + "\n" + box.string[box.end("text") :]
    near = [*above.split("\n")[-_WORKING_ROWS:], *frame.split("\n"), f"title: {title}"]
    if rule := _on_a_row((*kind.working, *common.working), near):
        return ScreenMatch("running", f"working: {rule}", typed, is_shell=is_shell)
    failed = _anywhere(kind.failed, above)
    failure = " ".join(failed[1 if failed.re.groups else 0].split()) if failed else None
    was_interrupted = bool(_on_a_row(common.interrupted, above.split("\n")[-_IDLE_ROWS:]))
    return ScreenMatch(
        state="idle",
        rule="input_box",
        typed=typed,
        above=above,
        failure=failure,
        was_interrupted=was_interrupted,
        is_shell=is_shell,
    )


class TurnEnd(NamedTuple):
    """The way in which an agent's turn ended."""

    outcome: Outcome
    message: str  # The agent's last words, or why it failed.


@dataclass(eq=False)
class AgentState:
    """The state machine of one run of an agent program in a pane."""

    kind: str
    display_name: str
    agent: Agent | None  # None for one that was started by hand.
    is_wired: bool = False  # It was started with our hooks.
    state: TaskState = "running"
    source: Literal["hook", "screen", "process"] = "process"
    rule: str | None = None
    session_id: str | None = None
    last_turn: TurnEnd | None = None  # None while a turn is under way, and before the first.
    starting: bool = True  # It has given no sign yet that it reads its input.
    had_turn: bool = False
    awaiting_work: bool = False  # The idle prompt on the screen is from before our submit.
    was_restored: bool = False  # It may have sent a hook while no daemon was running.

    hooks: int = 0  # How many hooks have come.
    prompts: int = 0  # How many of those said that a prompt was taken.
    last_effect: Effect = "none"
    last_prompt: str = ""
    fully_hooked: bool = False  # A hook has come in the native dialect.
    hooks_begin_turns: bool = False
    in_turn: bool = False
    owes_briefing: bool = False
    has_queued: bool = False  # A prompt came within the turn. Claude Code begins it with no hook.
    # A turn's end, of which only the screen tells whether it failed, or another turn follows.
    pending_end: HookReport | None = None

    has_box: bool = False  # Its input box has been seen.
    last_match: ScreenMatch | None = None
    matched_since: float | None = None
    doubted: bool = False  # The last screen contradicted a hook, and may be an old frame.
    dialog_seen: bool = False
    prompt_has_left_box: bool = False  # Until then, a box that shows it is an old frame.

    first_sign_at: float | None = None
    next_activity: trio.Event = field(default_factory=trio.Event)  # Set at a hook or output.
    prompt_lock: trio.StrictFIFOLock = field(default_factory=trio.StrictFIFOLock)

    def view(self) -> AgentView:
        view = AgentView(
            kind=self.kind,
            display_name=self.display_name,
            session_id=self.session_id,
            state_source=self.source,
            hook_seen=self.hooks > 0,
            state_rule=self.rule or msgspec.UNSET,
        )
        if agent := self.agent:
            return msgspec.structs.replace(
                view,
                agent_id=agent.agent_id,
                generation=agent.generation,
                name=agent.name,
                worktree=agent.worktree or msgspec.UNSET,
            )
        return view

    def wake(self) -> None:
        self.next_activity.set()
        self.next_activity = trio.Event()

    def submitted(self) -> None:
        self.state, self.source, self.rule = "running", "process", None
        self.had_turn = self.awaiting_work = True
        self.starting = False
        self.last_turn = self.matched_since = None

    def not_taken(self) -> None:
        """Go back to idle, because what was submitted has begun no turn."""
        if self.awaiting_work:
            self.state, self.awaiting_work = "idle", False

    def is_another_programs(self, report: HookReport) -> bool:
        """Whether the hook is from a second copy of the program, which the agent itself runs.

        The agent's own new session, after a `/clear` or `/new`, does not count as that.
        """
        if not self.session_id or report.session_id in (None, self.session_id):
            return False
        return not report.replaces_session and (
            self.in_turn or report.effect not in ("start", "prompt")
        )

    def on_hook(self, report: HookReport) -> None:
        effect = report.effect
        self.hooks += 1
        self.starting = False
        if effect == "prompt":
            self.prompts += 1
            self.last_prompt = report.message
            self.prompt_has_left_box = False
        self.fully_hooked |= report.native
        self.hooks_begin_turns |= effect in ("prompt", "work")
        self.doubted = False
        self.matched_since = None
        self.session_id = report.session_id or self.session_id
        # A late start must not pass for the end of our first turn, or of a start-up dialog.
        is_asking = self.state == "attention" and self.source == "screen"
        late_start = effect == "start" and (self.awaiting_work or is_asking)
        if effect == "none" or report.keeps_state or late_start:
            return
        self.last_effect = effect
        self.pending_end = None
        self.awaiting_work = False
        self.has_queued |= effect == "prompt" and self.in_turn
        if self.has_box and (effect == "ended" or (effect == "done" and self.has_queued)):
            self.pending_end = report
            self.has_queued = False
        elif effect in _STATE_AFTER:
            self._become(_STATE_AFTER[effect], "hook", None)
            self.dialog_seen &= effect == "attention"
            if effect != "attention":
                self.in_turn = self.state == "running"
                self.last_turn = None
        else:
            self._end_turn(_OUTCOMES.get(effect, "completed"), report.message, "hook", None)

    def _become(
        self, state: TaskState, source: Literal["hook", "screen"], rule: str | None
    ) -> None:
        self.state, self.source, self.rule = state, source, rule

    def _end_turn(
        self, outcome: Outcome, message: str, source: Literal["hook", "screen"], rule: str | None
    ) -> None:
        self._become("finished" if outcome == "completed" else "idle", source, rule)
        self.last_turn = TurnEnd(outcome, message)
        self.pending_end = None
        self.in_turn = self.awaiting_work = self.dialog_seen = self.has_queued = False

    def note_screen(self, screen_match: ScreenMatch | None, now: float) -> bool:
        """Take in one reading of the screen. Returns whether another is needed."""
        before, self.last_match = self.last_match, screen_match
        again = screen_match == before
        is_alike = screen_match and before and screen_match.state == before.state
        # An answer that is still growing is work, whatever the rest of the screen says.
        is_growing = self.in_turn and not again and screen_match and screen_match.state == "idle"
        if not is_alike or is_growing or self.matched_since is None:
            self.matched_since = now
        if screen_match is None:
            return False
        self.has_box |= screen_match.typed is not None
        self.prompt_has_left_box |= screen_match.state != "idle" or not self.shows_last_prompt(
            screen_match
        )
        is_start_up_dialog = screen_match.state == "attention" and not self.had_turn
        if self.has_box or (is_start_up_dialog and not self.in_turn):
            return self._saw_with_box(screen_match, now - self.matched_since)
        return self._saw_rows(screen_match, again=again)

    def _saw_with_box(self, screen_match: ScreenMatch, lasted: float) -> bool:
        """`note_screen`, for a program whose input box and dialogs are known."""
        if (
            screen_match.state != "attention"
            and screen_match.typed is None
            and not screen_match.is_panel
        ):
            return False
        needed = self._seconds_to_believe(screen_match)
        if needed is None:
            return False
        if lasted < needed:
            return True
        if screen_match.state != "idle" and lasted > WITHOUT_A_TRACE_SECONDS:
            self.pending_end = None  # Another turn has followed, which will have its own end.
        if screen_match.state == "idle":
            self._came_to_rest(screen_match)
            return False
        if screen_match.state != self.state:
            self._become(screen_match.state, "screen", screen_match.rule)
        self.dialog_seen = screen_match.state == "attention"
        if screen_match.state == "running":
            self.in_turn |= not (self.hooks or self.is_wired or self.starting)
            self.last_turn = None
        return False

    def _seconds_to_believe(self, screen_match: ScreenMatch) -> float | None:
        """How long this screen must last to change the state. None if it never changes it."""
        is_at_rest = self.state in ("idle", "finished")
        if screen_match.state == "attention":
            return 0 if self.state == "attention" else TWO_LOOKS_SECONDS
        if screen_match.state == "running":
            if is_at_rest and self.source == "hook":
                return None  # An answer may look like work, and a hook would have begun the turn.
            is_early = self.state == "attention" and not self.dialog_seen  # It is yet to be drawn.
            return AGAINST_A_HOOK_SECONDS if is_early or is_at_rest else TWO_LOOKS_SECONDS
        if (
            is_at_rest
            or self.last_effect == "background"
            or (screen_match.is_panel and self.in_turn)
        ):
            return None
        is_answered = self.dialog_seen and not self.in_turn and not self.awaiting_work
        if self.pending_end and self.pending_end.effect == "done":
            return AGAINST_A_HOOK_SECONDS
        if self.starting or self.pending_end or is_answered:
            return TWO_LOOKS_SECONDS
        if not self.in_turn:  # While a prompt is being delivered, its hook is still expected.
            is_delivering = self.awaiting_work and self.prompt_lock.locked()
            return math.inf if is_delivering else AGAINST_A_HOOK_SECONDS
        has_returned = self.prompt_has_left_box and self.shows_last_prompt(screen_match)
        has_trace = screen_match.failure or screen_match.was_interrupted or has_returned
        is_own_report_due = self.hooks and not self.fully_hooked  # Our extensions report every end.
        if (has_trace and not is_own_report_due) or not (self.hooks or self.is_wired):
            return AGAINST_A_HOOK_SECONDS
        return WITHOUT_A_TRACE_SECONDS

    def shows_last_prompt(self, screen_match: ScreenMatch) -> bool:
        """Whether the input box holds the last prompt, and not a hint or a person's new text."""
        typed, last = (
            "".join(text.split()) for text in (screen_match.typed or "", self.last_prompt)
        )
        return bool(typed) and (typed in last or typed.startswith("[Pasted"))

    def _came_to_rest(self, screen_match: ScreenMatch) -> None:
        self.starting = False
        if not self.in_turn and not self.pending_end:  # After a start, a slash command or a menu.
            was_finished = self.last_turn and self.last_turn.outcome == "completed"
            self._become("finished" if was_finished else "idle", "screen", screen_match.rule)
            self.awaiting_work = self.dialog_seen = False
        elif screen_match.failure:
            self._end_turn("failed", screen_match.failure, "screen", "failed")
        elif self.pending_end:
            self._end_turn("completed", self.pending_end.message, "hook", None)
        elif self.hooks or self.was_restored:  # A turn that is completed has its hook.
            self._end_turn("interrupted", "", "screen", screen_match.rule)
        else:
            self._end_turn("completed", "", "screen", screen_match.rule)

    def _saw_rows(self, screen_match: ScreenMatch, *, again: bool) -> bool:
        """`note_screen`, for a program of which only single rows are known. Hooks outrank them."""
        confirmed = self.doubted and again
        self.doubted = False
        if self.fully_hooked:
            return False
        state: TaskState = screen_match.state
        if state != "idle":
            if self.hooks and again and not confirmed:  # Old text does not overrule a hook.
                return False
            if state == "running" and self.source == "hook" and self.state in ("idle", "finished"):
                # Only a hook could end the turn that this would begin, so a mistake would last.
                if self.hooks_begin_turns:
                    return False
                if not confirmed:
                    self.doubted = True
                    return True
            self.had_turn |= not self.starting
            self.awaiting_work = False
        elif self.hooks or self.awaiting_work:
            return False
        elif not again:
            return True
        else:
            state = "finished" if self.had_turn else "idle"
            self.starting = False
        if state != self.state or self.source == "process":
            self._become(state, "screen", screen_match.rule)
        return False

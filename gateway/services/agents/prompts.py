"""Delivering a prompt to an agent's input box, never to a dialog, and answering its dialogs."""

import math
import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, NoReturn

import trio

from gateway.core.config import AgentKind
from gateway.core.errors import Refused
from gateway.core.settings import Settings
from gateway.services.agents.detection import Detection, ScreenLook
from gateway.services.agents.state import AGAINST_A_HOOK_SECONDS, AgentState
from gateway.services.agents.turns import Turns
from gateway.services.terminal.handles import PanePrompter
from gateway.services.terminal.keyboard import Key, Typing
from gateway.services.terminal.views import Snapshot
from gateway.system.reasons import Reason

STARTUP_SECONDS = 30
REACTION_SECONDS = 10  # For an agent that has started to show its box, or what was put there.
# A program that has sent a hook and shows no box that we know may be of another version.
UNKNOWN_BOX_SECONDS = 10
UNKNOWN_BOX_BY_LINE_SECONDS = 3
ENTER_SECONDS = 3
ENTERS = 4  # A program may take Enter for a line break, or for a completion.
SHOWN_ROWS = 20
_KEY_PAUSE_SECONDS = 0.15  # Keys that arrive together are taken for a paste, or for one sequence.
_KEYS_IGNORED_SECONDS = 0.7
_STEADY_SECONDS = 1
_ANSWER_SECONDS = 3  # An agent that still shows a dialog after this is asking the next thing.
_COMPARED_CHARACTERS = 12
_NO_PROMPTS = ("/", "!")  # These begin a command of the program's own, or of a shell.
# After these, Enter would choose a completion or continue the line.
_CHANGES_ENTER = re.compile(r"((^|\s)[@$]\S*|\\)\Z")
_ENTER, _ESCAPE = Key("enter"), Key("escape")
SHORT_ANSWER = re.compile(r"y|yes|n|no|\d", re.IGNORECASE)
_MENU_ROWS = 24
_SELECTED = re.compile(r"[\s│]*[❯›→●>] +(?=\S)")
_NUMBER = re.compile(r"\d+\. +")
_NO = re.compile(r"(no|don't|do not|deny|reject|cancel|block)\b", re.IGNORECASE)
_YES = re.compile(r"(yes|allow|approve|accept|trust|proceed|continue)\b", re.IGNORECASE)


class Menu(NamedTuple):
    """A menu on an agent's screen: its choices, one to a row, and the index of the selected one.

    An answer must be turned into a choice. Typing `no` and Enter in a menu would choose whatever is
    selected, which is yes.
    """

    choices: list[str]
    selected: int

    def index_for(self, answer: str) -> int | None:
        if answer.isdigit():
            return int(answer) - 1 if 1 <= int(answer) <= len(self.choices) else None
        meaning = _YES if answer.lower().startswith("y") else _NO
        return next((at for at, choice in enumerate(self.choices) if meaning.match(choice)), None)


def menu_on(screen: Sequence[str]) -> Menu | None:
    """The lowest menu on the screen.

    Its choices are the selected row, and the adjoining rows that begin in the same column.
    """
    rows = "\n".join(screen).rstrip().split("\n")[-_MENU_ROWS:]
    marks = [(at, mark) for at, row in enumerate(rows) if (mark := _SELECTED.match(row))]
    if not marks:
        return None
    at, column = marks[-1][0], marks[-1][1].end()
    selected = rows[at][column:]

    def adjoining(side: Sequence[str]) -> list[str]:
        found = []
        for row in side:
            if row[:column].strip(" │") or not row[column:].strip(" │"):
                break
            is_numbered_alike = bool(_NUMBER.match(row, column)) == bool(_NUMBER.match(selected))
            if row[column] != " " and is_numbered_alike:  # Else it is a choice's second row.
                found.append(row[column:])
        return found

    before, after = adjoining(rows[:at][::-1])[::-1], adjoining(rows[at + 1 :])
    choices = [_NUMBER.sub("", row, 1).strip(" │") for row in (*before, selected, *after)]
    return Menu(choices, len(before)) if len(choices) > 1 else None


class _Dropped(Exception):
    """The sign that the program has read the text, and its input box has stayed as it was."""


class Prompter:
    """The delivery of one prompt or answer to the agent that is in a pane now.

    The caller holds the agent's `prompt_lock`, so only one is under way at a time.
    """

    def __init__(
        self,
        settings: Settings,
        detection: Detection,
        turns: Turns,
        pane: PanePrompter,
        agent_state: AgentState,
    ) -> None:
        self._detection = detection
        self._turns = turns
        self._pane = pane
        self._agent_state = agent_state
        self._kind = settings.config.kinds.get(agent_state.kind) or AgentKind()
        self._name = agent_state.agent.name if agent_state.agent else agent_state.kind
        self._last = ScreenLook([], None)

    def _require_present(self) -> None:
        if self._agent_state.agent:
            self._agent_state.agent.require_active()
        if self._detection.states.get(self._pane.shell) is not self._agent_state:
            raise Refused(Reason.INVALID_TARGET, f"{self._name!r} is not running; read its pane")

    async def _look(self) -> ScreenLook:
        self._require_present()
        self._last = await self._detection.look(self._pane.shell, self._kind)
        return self._last

    async def _until(self, seconds: float, holds: Callable[[ScreenLook], bool]) -> bool:
        """Wait for a screen for which `holds` is true, and return whether one came.

        The screen is read now, after each hook or output, and when the time is up.
        """
        deadline = trio.current_time() + seconds
        while True:
            next_activity = self._agent_state.next_activity
            if holds(await self._look()):
                return True
            if trio.current_time() >= deadline:
                return False
            with trio.move_on_at(deadline):
                await next_activity.wait()

    def _refuse(self, reason: Reason, why: str) -> NoReturn:
        screen = "\n".join([row for row in self._last.rows if row.strip()][-SHOWN_ROWS:])
        details = {**self._pane.place, "task_state": self._pane.task_state, "screen": screen}
        raise Refused(reason, f"{self._name!r} {why}. Its screen:\n{screen}", details)

    def _refuse_to_answer(self, what_happened: str = "") -> NoReturn:
        name = shlex.quote(self._name)
        self._refuse(
            Reason.AGENT_NOT_READY,
            f"is waiting for a person{what_happened}; answer with `gatewayd attach {name}` or "
            f"`gatewayd agent answer {name} KEY...`",
        )

    def _asks(self, look: ScreenLook) -> bool:
        is_known = self._agent_state.has_box or not self._agent_state.hooks
        return self._agent_state.state == "attention" or (look.state == "attention" and is_known)

    async def is_asking(self) -> bool:
        """Whether the agent shows a dialog.

        Its state lags its screen, so they get time to agree.
        """

        def is_settled(look: ScreenLook) -> bool:
            agrees = look.typed is None and self._agent_state.state == "attention"
            return agrees or not self._asks(look)

        await self._until(2 * AGAINST_A_HOOK_SECONDS, is_settled)
        return self._asks(self._last)

    async def _wait_for_box(self) -> None:
        pane, agent_state, kind = self._pane, self._agent_state, self._kind

        def has_given_sign(look: ScreenLook) -> bool:
            if self._asks(look) or not (kind.wiring or kind.idle):
                return True
            is_blank = not any(map(str.strip, look.rows)) and not pane.reads_by_line()
            return not agent_state.starting and not (is_blank and kind.input_box)

        def shows_box(look: ScreenLook) -> bool:
            if look.typed is not None or look.is_panel or self._asks(look):
                return True
            takes_lines = pane.reads_by_line() and pane.shell.state.bracketed_paste
            return not agent_state.has_box and (takes_lines or not kind.input_box)

        def left_of(seconds: float) -> float:
            return (agent_state.first_sign_at or -math.inf) + seconds - trio.current_time()

        deadline = trio.current_time() + STARTUP_SECONDS
        while True:
            if not await self._until(deadline - trio.current_time(), has_given_sign):
                self._refuse(Reason.AGENT_NOT_READY, f"showed no input box in {STARTUP_SECONDS} s")
            if agent_state.has_box:
                await self._until(REACTION_SECONDS, shows_box)
            elif not await self._until(left_of(UNKNOWN_BOX_BY_LINE_SECONDS), shows_box):
                await self._until(
                    0 if pane.reads_by_line() else left_of(UNKNOWN_BOX_SECONDS), shows_box
                )
            is_new = not agent_state.had_turn and left_of(REACTION_SECONDS) > 0
            if has_given_sign(self._last) and not (is_new and await self._box_is_unsteady()):
                break
        if await self.is_asking():
            self._refuse_to_answer()
        await self._clear_input_box()
        if agent_state.has_box and self._last.typed is None:
            self._refuse(Reason.AGENT_NOT_READY, "does not show its input box")
        if self._last.screen_match and self._last.screen_match.is_shell:
            self._refuse(
                Reason.AGENT_NOT_READY, "would run the text as a shell command; leave that mode"
            )

    async def is_ready(self) -> bool:
        """Whether a prompt would go in now. For a caller that can wait longer than one does."""
        try:
            await self._wait_for_box()
        except Refused as refusal:
            if refusal.reason != Reason.AGENT_NOT_READY:
                raise
            return False
        return True

    async def _box_is_unsteady(self) -> bool:
        """Whether the input box vanishes, or a hook comes, within a moment.

        A program may show its box, and then take it away to load a session or to ask something.
        """
        hooks = self._agent_state.hooks
        return self._last.typed is not None and await self._until(
            _STEADY_SECONDS, lambda look: look.typed is None or self._agent_state.hooks != hooks
        )

    async def _clear_input_box(self) -> None:
        """Close an open panel, or clear an interrupted prompt that is back in the input box."""
        last_turn, left = self._agent_state.last_turn, self._last.typed
        was_interrupted = last_turn and last_turn.outcome == "interrupted"
        if self._last.is_panel:
            await self._pane.press(_ESCAPE, 1)
            await self._until(REACTION_SECONDS, lambda look: look.typed is not None)
        elif self._kind.restores_prompt and was_interrupted and self._shows_last_prompt():
            await self._pane.press(Key("c", control=True), 1)
            await self._until(REACTION_SECONDS, lambda look: look.typed != left)

    def _shows_last_prompt(self) -> bool:
        return bool(
            self._last.screen_match and self._agent_state.shows_last_prompt(self._last.screen_match)
        )

    async def prompt(
        self, text: str, *, submit: bool, paste: bool, on_submit: Callable[[], None]
    ) -> Snapshot:
        """Type a prompt. On return, a program whose input box or hooks are known has taken it."""
        attempt = partial(self._attempt, text, submit=submit, paste=paste, on_submit=on_submit)
        with self._turns.prompting(self._pane.grant, self._agent_state):
            # A program that is loading its session can show an input box that ignores input.
            with suppress(_Dropped):
                return await attempt(may_repeat=not self._agent_state.had_turn)
            return await attempt(may_repeat=False)

    async def _attempt(
        self,
        text: str,
        *,
        submit: bool,
        paste: bool,
        on_submit: Callable[[], None],
        may_repeat: bool,
    ) -> Snapshot:
        pane, agent_state = self._pane, self._agent_state
        await self._wait_for_box()
        if submit:
            await self._turns.before_prompt(pane.grant)
        before = self._last.typed
        shown = ""
        hooks, prompts = agent_state.hooks, agent_state.prompts
        was_at_rest = agent_state.state != "running"

        def guard() -> None:
            self._require_present()
            if agent_state.state == "attention":
                self._refuse_to_answer()

        def has_arrived(look: ScreenLook) -> bool:
            return before is None or self._asks(look) or look.typed not in (None, before)

        async def before_enter() -> None:
            nonlocal shown, hooks, prompts
            is_there = await self._until(REACTION_SECONDS, has_arrived)
            if self._asks(self._last):
                self._refuse_to_answer(" now, and the text may be left in its input box")
            if not is_there and may_repeat and not pane.has_unread_input():
                raise _Dropped
            if not is_there:
                self._refuse(
                    Reason.PROMPT_NOT_DELIVERED, "did not take the text into its input box"
                )
            shown = self._last.typed or ""
            hooks, prompts = agent_state.hooks, agent_state.prompts

        is_full_screen = not pane.reads_by_line()
        paste |= is_full_screen and pane.shell.state.bracketed_paste and bool(text.strip())
        if submit and before is not None and _CHANGES_ENTER.search(text[-200:]):
            text += " "
        is_blank = not text.strip()
        how = Typing(
            submit=submit,
            guard=guard,
            on_submit=on_submit,
            before_enter=None if is_blank else before_enter,
        )
        send = pane.paste if paste else pane.prompt
        snapshot = await send(text, how)
        if not submit or is_blank:
            return snapshot
        if before is not None:
            await self._confirm_by_box(before, shown, prompts)
        if is_full_screen and was_at_rest and not text.lstrip().startswith(_NO_PROMPTS):
            if agent_state.hooks:
                await self._confirm_by_hook(hooks)
            elif agent_state.has_box:  # Its hooks may be turned off, or come only with a prompt.
                agent_state.in_turn = agent_state.state == "running"
        return snapshot

    async def _confirm_by_box(self, before: str, shown: str, prompts: int) -> None:
        ends = shown[:_COMPARED_CHARACTERS], shown[-_COMPARED_CHARACTERS:]

        def is_taken(look: ScreenLook) -> bool:
            if self._agent_state.prompts > prompts or look.is_panel or self._asks(look):
                return True
            typed = look.typed
            return typed is not None and (typed == before or not any(end in typed for end in ends))

        for enters_left in reversed(range(ENTERS)):
            try:
                if await self._until(ENTER_SECONDS, is_taken) or self._last.typed is None:
                    return
            except Refused:  # It has exited, as `/exit` makes it.
                if shown.startswith("/") or self._agent_state.prompts > prompts:
                    return
                raise
            if enters_left and not self._pane.has_unread_input():
                await self._pane.press(_ENTER, 1)
        self._refuse(Reason.PROMPT_NOT_DELIVERED, "has left the text in its input box")

    async def _confirm_by_hook(self, hooks: int) -> None:
        agent_state = self._agent_state

        def has_begun(look: ScreenLook) -> bool:
            return agent_state.hooks > hooks or self._asks(look)

        would_report = (
            agent_state.fully_hooked or agent_state.hooks_begin_turns or agent_state.has_box
        )
        if not would_report or await self._until(STARTUP_SECONDS, has_begun):
            return
        if self._last.state != "running":
            agent_state.not_taken()
            self._detection.publish(self._pane.shell)
            self._refuse(Reason.PROMPT_NOT_DELIVERED, "has not reported that it took the prompt")

    async def _wait_for_dialog(self) -> None:
        """Wait until the dialog takes keys.

        Its hook comes before it is drawn, and at first it ignores keys, to prevent accidents.
        """
        if self._agent_state.has_box:
            await self._until(_ANSWER_SECONDS, lambda look: look.state == "attention")
        if not self._pane.reads_by_line():
            await trio.sleep(_KEYS_IGNORED_SECONDS)

    async def answer(self, word: str) -> Snapshot:
        """Give a short answer, such as `no` or `2`, the meaning that it has to a person."""
        await self._wait_for_dialog()
        pane = self._pane
        menu = menu_on((await self._look()).rows)
        how = Typing(guard=self._require_present)
        if pane.reads_by_line() or not self._kind.input_box:
            return await pane.prompt(word, how)
        wanted = menu.index_for(word) if menu else None
        if wanted is None and word.lower() in ("n", "no"):
            return await pane.confirm(_ESCAPE, how)
        if not menu and word.lower() in ("y", "yes", "1"):
            return await pane.confirm(_ENTER, how)
        if not menu or wanted is None:
            self._refuse_to_answer(f", and has no choice that {word!r} stands for")
        if steps := wanted - menu.selected:
            await pane.press(Key("down" if steps > 0 else "up"), abs(steps))
            moved = menu._replace(selected=wanted)
            if not await self._until(REACTION_SECONDS, lambda look: menu_on(look.rows) == moved):
                self._refuse_to_answer(f", and did not select {menu.choices[wanted]!r}")
        return await pane.confirm(_ENTER, how)

    async def press(self, keys: Sequence[Key]) -> None:
        """Press keys that a person has chosen, and wait until the state shows what came of them."""
        if not await self.is_asking() and self._last.typed is not None:
            self._refuse(Reason.AGENT_NOT_ASKING, "is not asking anything")
        await self._wait_for_dialog()
        for key in keys:
            self._require_present()
            await self._pane.press(key, 1)
            await trio.sleep(_KEY_PAUSE_SECONDS)
        with suppress(Refused):  # The answer has made it exit.
            await self._until(_ANSWER_SECONDS, lambda _: self._agent_state.state != "attention")

"""Telling the history where agents' turns begin and end, and what they report in them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import trio

from gateway import hook
from gateway.core.grants import Grant
from gateway.core.secret_formats import redact
from gateway.services.agents.detection import (
    AgentEvent,
    AgentLeft,
    HookReceived,
    ScreenRead,
    StateChanged,
)
from gateway.services.agents.hooks import HookReport
from gateway.services.agents.state import AgentState
from gateway.services.history.recording import Recording
from gateway.services.history.records import ToolCall
from gateway.services.history.service import History

MAX_COMMAND_CHARACTERS = 2000
MAX_PROMPT_CHARACTERS = 500
MAX_PATH_CHARACTERS = 1000
_MAX_TOOL_NAME_CHARACTERS = 64
_WAIT_SECONDS = hook.SECONDS - 0.5
_OUTCOMES = {
    "done": "completed",
    "ended": "completed",
    "failed": "failed",
    "interrupted": "interrupted",
    "end": "interrupted",
}


class Turns:
    """The recorder of agents' turns in the history.

    A turn begins with the first sign of it: our own prompt, the agent's hook, or its state.
    """

    def __init__(self, history: History) -> None:
        self._history = history

    def on_agent_event(self, event: AgentEvent) -> None:
        match event:
            case StateChanged(shell, agent_state):
                self.follow(shell.grant, agent_state)
            case HookReceived(shell, report):
                if recording := self._history.recording_of(shell.grant):
                    _record_hook(recording, report, may_begin_turn=False)
            case ScreenRead(shell, rows):
                if recording := self._history.recording_if_any(shell.grant):
                    recording.note_screen(rows)
            case AgentLeft(shell):
                self.agent_left(shell.grant)

    def agent_left(self, grant: Grant) -> None:
        if recording := self._history.recording_if_any(grant):
            recording.end_turn("interrupted" if recording.was_prompted else None)

    def follow(self, grant: Grant, agent_state: AgentState) -> None:
        if agent_state.state in ("idle", "finished"):
            if recording := self._history.recording_if_any(grant):
                if agent_state.last_turn:
                    recording.end_turn(agent_state.last_turn.outcome)
                elif agent_state.state == "finished" and not agent_state.hooks:
                    recording.end_turn("completed")  # Only the screen has said so.
                else:
                    recording.end_turn(None)
        elif (
            agent_state.state == "running"
            and (agent_state.in_turn or (agent_state.had_turn and not agent_state.starting))
            and (recording := self._history.recording_of(grant))
        ):
            recording.begin_turn()

    async def before_prompt(self, grant: Grant) -> None:
        """Begin the turn of a prompt that is about to be typed, and wait for its checkpoint."""
        if recording := self._history.recording_of(grant):
            recording.begin_turn()
            await recording.ready.wait()

    @contextmanager
    def prompting(self, grant: Grant, agent_state: AgentState) -> Iterator[None]:
        """A context for delivering a prompt. One that is not delivered has begun no turn."""
        try:
            yield
        except BaseException:
            recording = self._history.recording_if_any(grant)
            if recording and agent_state.state != "running" and not agent_state.in_turn:
                recording.end_turn(None)
            raise

    def on_hook_in_run(self, grant: Grant, report: HookReport) -> None:
        """Record a hook from `gatewayd run`, which has no pane to watch, so only hooks tell."""
        if (recording := self._history.recording_if_any(grant)) and recording.series.is_run:
            _record_hook(recording, report, may_begin_turn=True)
            if report.effect in _OUTCOMES:
                recording.end_turn(_OUTCOMES[report.effect])

    async def wait_for_checkpoint(self, grant: Grant, report: HookReport) -> list[str]:
        """Delay a hook's reply, and so the agent, until the turn's checkpoint has been taken.

        Returns the warnings to show the user.
        """
        recording = self._history.recording_if_any(grant)
        if not recording or not (report.effect == "prompt" or report.tool):
            return []
        with trio.move_on_after(_WAIT_SECONDS):
            await recording.ready.wait()
        if not recording.ready.is_set() and report.tool:
            recording.warn_late_checkpoint()
        return recording.take_warnings() if report.native else []


def _record_hook(recording: Recording, report: HookReport, *, may_begin_turn: bool) -> None:
    if report.transcript:
        recording.series.transcript = report.transcript[:MAX_PATH_CHARACTERS]
    if report.effect == "prompt":
        prompt = _redacted(report.message, MAX_PROMPT_CHARACTERS)
        recording.prompted(prompt, is_new_turn=report.native)  # Pi says it again at each retry.
    if (tool := report.tool) and (recording.in_turn or may_begin_turn):
        name = _redacted(tool.name, _MAX_TOOL_NAME_CHARACTERS) or ""
        command = _redacted(tool.command, MAX_COMMAND_CHARACTERS)
        recording.record_tool_call(
            ToolCall(time.time(), name, command, _redacted(tool.path, MAX_PATH_CHARACTERS))
        )


def _redacted(text: str | None, limit: int) -> str | None:
    """The text without credentials, and only then cut to `limit`, so that no half of one stays."""
    if not text:
        return None
    redacted = redact(text[: 2 * limit + 256])
    return redacted[:limit] + "…" if max(len(text), len(redacted)) > limit else redacted

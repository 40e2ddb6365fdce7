"""The state of the agent in one pane. A hook outranks the screen, which outranks the process."""

from dataclasses import dataclass
from typing import Literal

import msgspec

from gateway.services.agents.hooks import Effect, Report
from gateway.services.agents.roster import Agent
from gateway.services.agents.screen_rules import Sighting
from gateway.services.terminal.views import AgentView, TaskState

_STATE_AFTER: dict[Effect, TaskState] = {
    "start": "idle",
    "work": "running",
    "attention": "attention",
    "done": "finished",
    "failed": "idle",
    "interrupted": "idle",
}


@dataclass(eq=False)
class Presence:
    kind: str
    display_name: str
    agent: Agent | None  # None for one that was started by hand.
    state: TaskState = "running"
    source: Literal["hook", "screen", "process"] = "process"
    rule: str | None = None
    session_id: str | None = None
    hook_seen: bool = False
    fully_hooked: bool = False
    hooks_begin_turns: bool = False
    starting: bool = True  # It has given no sign yet that it reads its input.
    had_turn: bool = False
    awaiting_work: bool = False  # The idle prompt on the screen is from before our submit.
    last_sighting: Sighting | None = None
    doubted: bool = False  # The last sighting contradicted a hook, and may be an old frame.

    def view(self) -> AgentView:
        view = AgentView(
            self.kind, self.display_name, self.session_id, self.source, self.hook_seen,
            self.rule or msgspec.UNSET,
        )  # fmt: skip
        if agent := self.agent:
            named = {"agent_id": agent.agent_id, "generation": agent.generation, "name": agent.name}
            return msgspec.structs.replace(view, **named, worktree=agent.worktree or msgspec.UNSET)
        return view

    def submitted(self) -> None:
        self.state, self.source, self.rule = "running", "process", None
        self.had_turn = self.awaiting_work = True
        self.starting = False

    def heard(self, report: Report) -> None:
        self.hook_seen, self.starting = True, False
        self.fully_hooked |= report.native
        self.hooks_begin_turns |= report.effect == "work"
        self.doubted = False
        self.session_id = report.session_id or self.session_id
        # A start that arrives after our first submit must not pass for the end of that turn.
        late_start = report.effect == "start" and self.awaiting_work
        if report.effect in _STATE_AFTER and not report.keeps_state and not late_start:
            self.state, self.source, self.rule = _STATE_AFTER[report.effect], "hook", None
            self.awaiting_work = False

    def saw(self, sighting: Sighting | None) -> bool:
        """Returns whether a second look is needed."""
        again, self.last_sighting = sighting == self.last_sighting, sighting
        confirmed, self.doubted = self.doubted and again, False
        if sighting is None or self.fully_hooked:
            return False
        state: TaskState = sighting.state
        if state != "idle":
            if self.hook_seen and again and not confirmed:  # Old text does not overrule a hook.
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
        elif self.hook_seen or self.awaiting_work:
            return False
        elif not again:
            return True
        else:
            state, self.starting = "finished" if self.had_turn else "idle", False
        if state != self.state or self.source == "process":
            self.state, self.source, self.rule = state, "screen", sighting.rule
        return False

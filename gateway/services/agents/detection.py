"""The detection of which agent is in which pane and what it is doing, and the events of that."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

import trio

from gateway.core.audit import AuditLog
from gateway.core.config import AgentKind
from gateway.core.errors import GatewayError, NotFound
from gateway.core.grants import Grant
from gateway.core.registry import Registry
from gateway.core.settings import Settings
from gateway.core.tasks import Tasks
from gateway.hook import MAX_MISSED_BYTES, missed_name
from gateway.services.agents.hooks import HookReport, read_report
from gateway.services.agents.kinds import identify
from gateway.services.agents.roster import MAX_REASON_CHARACTERS, Agent, Roster
from gateway.services.agents.state import AgentState, ScreenMatch, TurnEnd, classify_screen
from gateway.services.sandbox import private
from gateway.services.terminal import events
from gateway.services.terminal.pane import Shell
from gateway.services.terminal.service import Observation
from gateway.services.terminal.shells import is_bare_shell
from gateway.system import nofollow, process_trees
from gateway.system.errors import HostError
from gateway.system.paths import Paths


@dataclass(frozen=True)
class StateChanged:
    """The event that a pane's agent has another task state."""

    shell: Shell
    agent_state: AgentState


@dataclass(frozen=True)
class TurnEnded:
    """The event that an agent which gatewayd started has ended a turn."""

    agent: Agent
    end: TurnEnd


@dataclass(frozen=True)
class AgentClosed:
    """The event that an agent's record has been closed."""

    agent: Agent


@dataclass(frozen=True)
class HookReceived:
    """The event that a hook has come. It follows the change of state that the hook brought."""

    shell: Shell
    report: HookReport


@dataclass(frozen=True)
class ScreenRead:
    """The event that an agent's screen has been read."""

    shell: Shell
    rows: list[str]


@dataclass(frozen=True)
class AgentLeft:
    """The event that the shell's agent has exited, whoever started it."""

    shell: Shell


AgentEvent = StateChanged | TurnEnded | AgentClosed | HookReceived | ScreenRead | AgentLeft


class ScreenLook(NamedTuple):
    """An agent's screen, and what the rules make of it."""

    rows: list[str]
    screen_match: ScreenMatch | None

    @property
    def state(self) -> str | None:
        return self.screen_match.state if self.screen_match else None

    @property
    def typed(self) -> str | None:
        return self.screen_match.typed if self.screen_match else None

    @property
    def is_panel(self) -> bool:
        return bool(self.screen_match and self.screen_match.is_panel)


class Detection:
    """The tracker that turns hooks and terminal events into an `AgentState` for each shell.

    Idle agents cost nothing.
    """

    def __init__(
        self,
        settings: Settings,
        log: AuditLog,
        registry: Registry,
        terminals: Observation,
        roster: Roster,
        tasks: Tasks,
    ) -> None:
        self._settings = settings
        self._log = log
        self._registry = registry
        self._terminals = terminals
        self._roster = roster
        self._tasks = tasks
        self.states: dict[Shell, AgentState] = {}
        self.launching: set[Shell] = set()  # The agent's command was typed, and has not ended.
        self._leaving: set[Shell] = set()  # The agent's last hook has come, but not its exit.
        self._subscribers: list[Callable[[AgentEvent], None]] = []

    @contextmanager
    def subscribed(self, subscriber: Callable[[AgentEvent], None]) -> Iterator[None]:
        self._subscribers.append(subscriber)
        try:
            yield
        finally:
            self._subscribers.remove(subscriber)

    def _announce(self, event: AgentEvent) -> None:
        for subscriber in self._subscribers:
            subscriber(event)

    def restore(self) -> None:
        for live in self._registry.grants():
            # The daemon crashed between making the grant and storing its agent.
            if live.record.agent_kind and not self._roster.of_grant(live):
                self._registry.begin_ending(live, "finished")
        shells = self._terminals.shells()
        for agent in self._roster:
            shell, grant = shells.get(agent.pane_id), self._registry.by_key(agent.grant_key)
            if not shell or not grant or not grant.governs(shell.grant):
                self.close(agent, "pane_exited")
                if grant:
                    self._registry.begin_ending(grant, "finished")
            elif not shell.state.busy and agent.observed:
                self.close(agent, "agent_exited")
            elif shell.state.busy and not agent.closed_reason:
                agent_state = self._track(shell, agent.kind)
                agent_state.state = agent.state
                agent_state.session_id = agent.session_id
                agent_state.starting = False
                agent_state.had_turn = agent.state != "idle"
                was_working = agent.state in ("running", "attention")
                agent_state.in_turn = was_working and bool(agent.session_id)
                agent_state.was_restored = True
                if agent.outcome:
                    agent_state.last_turn = TurnEnd(agent.outcome, agent.failure or "")
                self._terminals.show_agent(shell, agent_state.view(), agent_state.state)
                self._apply_missed_hook(shell, agent_state)

    def _apply_missed_hook(self, shell: Shell, agent_state: AgentState) -> None:
        """Apply the last hook that found no daemon, unless a newer one has come since."""
        if agent_state.was_restored:
            report = take_missed_hook(self._settings.paths, shell.grant, shell.pane.id)
            if report and not agent_state.hooks:
                agent_state.session_id = report.session_id or agent_state.session_id
                self.on_hook(shell, agent_state.kind, report)

    def is_still_launching(self, shell: Shell) -> bool:
        """Whether an agent's command was typed there, and has been neither seen nor ended."""
        return shell in self.launching and shell not in self.states

    def agent_in(self, shell: Shell) -> Agent | None:
        """The agent that was started in the shell, ended or not."""
        agent = self._roster.of_grant(shell.grant)
        return agent if agent and agent.pane_id == shell.pane.id else None

    def _active_in(self, shell: Shell) -> Agent | None:
        agent = self.agent_in(shell)
        return agent if agent and not agent.closed_reason else None

    def close(self, agent: Agent | None, reason: str) -> None:
        if agent and not agent.closed_reason:
            agent.closed_reason = reason
            self._roster.save_soon(agent)
            self._announce(AgentClosed(agent))
            self._log.info(
                "agent.ended", workspace=agent.workspace, grant=agent.name, reason=reason
            )

    def _track(self, shell: Shell, kind: str) -> AgentState:
        agent = self._active_in(shell)
        if agent and agent.kind != kind:
            self.close(agent, "agent_replaced")
            agent = None
        if agent:
            agent.observed = True
            self._roster.save_soon(agent)
        known = self._settings.config.kinds.get(kind)
        is_bare_gemini = known and known.wiring == "gemini" and shell.grant.rules.trusted
        is_wired = bool(agent and known and known.wiring and not is_bare_gemini)
        self.states[shell] = AgentState(
            kind, known.display_name if known else kind, agent, is_wired
        )
        return self.states[shell]

    def _untrack(self, shell: Shell) -> None:
        if agent_state := self.states.pop(shell, None):
            self.close(agent_state.agent, "agent_exited")
            self._terminals.show_agent(shell, None)
            self._announce(AgentLeft(shell))
            agent_state.wake()

    def publish(self, shell: Shell) -> None:
        """Pass on the shell's `AgentState` to the roster, the pane and the subscribers."""
        agent_state = self.states[shell]
        if (
            not agent_state.starting
            and agent_state.first_sign_at is None
            and not agent_state.was_restored
        ):
            agent_state.first_sign_at = trio.current_time()
        if agent := agent_state.agent:
            self._record(agent, agent_state, shell.pane.tab.window)
        changed = shell.agent_state != agent_state.state
        self._terminals.show_agent(shell, agent_state.view(), agent_state.state)
        if changed:
            agent_state.wake()
            self._announce(StateChanged(shell, agent_state))

    def _record(self, agent: Agent, agent_state: AgentState, window_id: int) -> None:
        outcome, message = agent_state.last_turn or (None, "")
        failure = " ".join(message.split())[:MAX_REASON_CHARACTERS] if outcome == "failed" else None
        now = agent_state.state, agent_state.session_id or agent.session_id, window_id, outcome
        if now != (agent.state, agent.session_id, agent.window_id, agent.outcome):
            agent.state, agent.session_id, agent.window_id, agent.outcome = now
            agent.failure = failure
            self._roster.save_soon(agent)

    def _publish_with_turn_end(self, shell: Shell, earlier_turn: TurnEnd | None) -> None:
        self.publish(shell)
        agent_state = self.states[shell]
        if (
            agent_state.agent
            and agent_state.last_turn
            and agent_state.last_turn is not earlier_turn
        ):
            self._announce(TurnEnded(agent_state.agent, agent_state.last_turn))

    def on_hook(self, shell: Shell, kind: str, report: HookReport) -> None:
        """Take in a hook. One from another program than the shell's agent is ignored."""
        agent_state = self.states.get(shell)
        if agent_state is None:
            if not shell.state.busy or report.effect in ("end", "none"):
                return
            self._leaving.discard(shell)
            agent_state = self._track(shell, kind)
        if agent_state.kind != kind or agent_state.is_another_programs(report):
            return
        if agent_state.fully_hooked and kind == "codex" and not report.native:
            return  # Its `notify` repeats the hook, and may come after the next prompt.
        if report.effect == "end":
            self._leaving.add(shell)
            self._untrack(shell)
            return
        earlier_turn = agent_state.last_turn
        agent_state.on_hook(report)
        self._publish_with_turn_end(shell, earlier_turn)
        self._announce(HookReceived(shell, report))
        agent_state.wake()
        if agent_state.has_box:  # The screen may have shown already what will last.
            self._terminals.inspect_soon(shell)

    def on_terminal_event(self, event: events.TerminalEvent) -> None:
        shell = event.shell
        match event:
            case events.Submitted() if agent_state := self.states.get(shell):
                agent_state.submitted()
                self.publish(shell)
            case events.CommandEnded():
                self._command_ended(shell)
            case events.ShellEnded():
                if end := shell.pane.end:
                    self._pane_ended(shell, f"pane_{end.event}")
                self._command_ended(shell)
            case events.Inspected():
                self._inspected(shell)

    def _command_ended(self, shell: Shell) -> None:
        self.launching.discard(shell)
        self._leaving.discard(shell)
        self._untrack(shell)

    def _pane_ended(self, shell: Shell, reason: str) -> None:
        self.close(self._active_in(shell), reason)
        for grant in shell.grant.lineage:  # An agent's grant lasts as long as its pane.
            if (agent := self._roster.of_grant(grant)) and agent.pane_id == shell.pane.id:
                self._registry.begin_ending(grant, "finished")

    def _inspected(self, shell: Shell) -> None:
        if shell not in self.states:
            if not (kind := self._kind_in_front(shell)):
                return
            self._track(shell, kind)
            self.publish(shell)
        agent_state = self.states[shell]
        agent_state.wake()
        self._apply_missed_hook(shell, agent_state)
        if rules := self._settings.config.kinds.get(agent_state.kind):
            self._tasks.spawn("reading a screen", self._read_screen, shell, agent_state, rules)

    async def look(self, shell: Shell, kind: AgentKind) -> ScreenLook:
        rows, title = await self._terminals.screen(shell)
        self._announce(ScreenRead(shell, rows))
        return ScreenLook(rows, classify_screen(self._settings.config.agents, kind, rows, title))

    async def _read_screen(self, shell: Shell, agent_state: AgentState, kind: AgentKind) -> None:
        before = shell.pane.seq, agent_state.hooks
        try:
            screen_match = (await self.look(shell, kind)).screen_match
        except (NotFound, HostError):  # The pane or tmux has gone.
            return
        if self.states.get(shell) is agent_state:
            earlier_turn = agent_state.last_turn
            is_outdated = before != (shell.pane.seq, agent_state.hooks)
            if is_outdated or agent_state.note_screen(screen_match, trio.current_time()):
                self._terminals.inspect_soon(shell)
            self._publish_with_turn_end(shell, earlier_turn)

    def _kind_in_front(self, shell: Shell) -> str | None:
        front = process_trees.foreground(shell.pane.pid) if shell.state.busy else None
        if not front or shell in self._leaving or is_bare_shell(front.argv):
            return None
        if shell in self.launching and (agent := self._active_in(shell)):
            return agent.kind  # Its configured command may have any name.
        return identify(self._settings.config, front.argv)


def take_missed_hook(paths: Paths, grant: Grant, pane_id: int) -> HookReport | None:
    """Read and remove the last hook that an agent sent while no daemon was running.

    `gateway/hook.py` leaves it in a file.
    """
    folder = grant.directory.path if grant.rules.trusted else private.tmp_of(paths, grant)
    file = f"{os.path.realpath(folder)}/{missed_name(pane_id)}"
    with suppress(OSError, GatewayError):
        if payload := nofollow.read(file, MAX_MISSED_BYTES):
            nofollow.remove(file)
            return read_report(payload)
    return None

"""Following which agent is in which pane, and what it is doing."""

from collections.abc import Callable

from gateway.core.errors import NotFound
from gateway.core.gate import Gate
from gateway.core.grants import Grant
from gateway.core.registry import Registry
from gateway.services.agents import screen_rules
from gateway.services.agents.hooks import Report
from gateway.services.agents.kinds import identify
from gateway.services.agents.presence import Presence
from gateway.services.agents.roster import Agent, Roster
from gateway.services.terminal.pane import Pane
from gateway.services.terminal.screen import MAX_LINES, read_pane
from gateway.services.terminal.service import Terminals
from gateway.services.terminal.shells import is_bare_shell
from gateway.services.terminal.world import Observer
from gateway.system import process_trees


class Detection(Observer):
    """It looks at a pane only after output, so idle agents cost nothing."""

    def __init__(
        self, gate: Gate, registry: Registry, terminals: Terminals, roster: Roster
    ) -> None:
        self._gate, self._registry, self._terminals = gate, registry, terminals
        self._world, self._roster = terminals.world, roster
        self.present: dict[Pane, Presence] = {}
        self.launching: set[Pane] = set()  # The agent's command was typed, and has not ended.
        self.on_turn_end: Callable[[Agent, Report], None] = lambda agent, report: None
        self.on_closed: Callable[[Agent], None] = lambda agent: None
        self.on_state: Callable[[Pane, Presence], None] = lambda pane, presence: None
        self._leaving: set[Pane] = set()  # Its agent has said goodbye, and not exited yet.

    def restore(self) -> None:
        for live in self._registry.grants():
            if live.record.agent_kind and not self._roster.of_grant(live):  # A crash came between.
                self._registry.begin_ending(live, "finished")
        for agent in self._roster:
            pane, grant = (
                self._world.panes.get(agent.pane_id),
                self._registry.by_key(agent.grant_key),
            )
            if not pane or not grant or not grant.governs(pane.grant):
                self.close(agent, "pane_exited")
                if grant:
                    self._registry.begin_ending(grant, "finished")
            elif not pane.busy and agent.observed:
                self.close(agent, "agent_exited")
            elif pane.busy and not agent.closed_reason:
                presence = self._arrive(pane, agent.kind)
                presence.state, presence.session_id = agent.state, agent.session_id
                presence.starting, presence.had_turn = False, agent.state != "idle"
                pane.agent_state = agent.state  # It is no news.
                self._show(pane)

    def _agent_in(self, pane: Pane) -> Agent | None:
        agent = self._roster.of_grant(pane.grant)
        return agent if agent and agent.pane_id == pane.id and not agent.closed_reason else None

    def close(self, agent: Agent | None, reason: str) -> None:
        if agent and not agent.closed_reason:
            agent.closed_reason = reason
            self._roster.save_soon(agent)
            self.on_closed(agent)
            self._gate.log.info(
                "agent.ended", workspace=agent.workspace, grant=agent.name, reason=reason
            )

    def _arrive(self, pane: Pane, kind: str) -> Presence:
        agent = self._agent_in(pane)
        if agent and agent.kind != kind:
            self.close(agent, "agent_replaced")
            agent = None
        if agent:
            agent.observed = True
            self._roster.save_soon(agent)
        known = self._gate.config.kinds.get(kind)
        self.present[pane] = Presence(kind, known.display_name if known else kind, agent)
        return self.present[pane]

    def _leave(self, pane: Pane) -> None:
        if presence := self.present.pop(pane, None):
            self.close(presence.agent, "agent_exited")
        pane.agent = None

    def _show(self, pane: Pane) -> None:
        presence = self.present[pane]
        if (agent := presence.agent) is not None:
            now = presence.state, presence.session_id or agent.session_id, pane.tab.window
            if now != (agent.state, agent.session_id, agent.window_id):
                agent.state, agent.session_id, agent.window_id = now
                self._roster.save_soon(agent)
        changed = pane.agent_state != presence.state
        pane.agent, pane.agent_state = presence.view(), presence.state
        self._world.update(pane)
        if changed:
            self.on_state(pane, presence)

    def heard(self, pane: Pane, kind: str, report: Report) -> None:
        """Take in a hook. One from another program or session than the pane's is ignored."""
        presence = self.present.get(pane)
        if presence is None:
            if not pane.busy or report.effect in ("end", "none"):
                return
            self._leaving.discard(pane)
            presence = self._arrive(pane, kind)
        if presence.kind != kind:
            return
        if presence.session_id and report.session_id not in (None, presence.session_id):
            if report.effect != "start":
                return
            self.close(presence.agent, "agent_replaced")
            presence = self._arrive(pane, kind)
        if report.effect == "end":
            self._leaving.add(pane)
            self._leave(pane)
            self._world.update(pane)
            return
        presence.heard(report)
        self._show(pane)
        if presence.agent and report.effect in ("done", "failed", "interrupted"):
            self.on_turn_end(presence.agent, report)

    def are_siblings(self, viewer: Grant, grant_key: str) -> bool:
        return self._roster.are_siblings(viewer, self._roster.of_key(grant_key))

    def on_submit(self, pane: Pane) -> None:
        if presence := self.present.get(pane):
            presence.submitted()
            self._show(pane)

    def on_command_end(self, pane: Pane) -> None:
        self.launching.discard(pane)
        self._leaving.discard(pane)
        self._leave(pane)

    def on_gone(self, pane: Pane) -> None:
        assert pane.end
        self.close(self._agent_in(pane), f"pane_{pane.end.event}")
        self.on_command_end(pane)
        for grant in pane.grant.lineage:  # An agent's grant lasts as long as its pane.
            if (agent := self._roster.of_grant(grant)) and agent.pane_id == pane.id:
                self._registry.begin_ending(grant, "finished")

    async def on_activity(self, pane: Pane) -> None:
        if pane not in self.present:
            if not (kind := self._kind_in_front(pane)):
                return
            self._arrive(pane, kind)
            self._show(pane)
        presence, config = self.present[pane], self._gate.config
        if presence.fully_hooked or presence.kind not in config.kinds:
            return
        seq = pane.seq
        try:
            # No scrollback: a question that was cleared away is still in there.
            screen = await read_pane(self._terminals.server, pane, min(pane.height, MAX_LINES))
        except NotFound:
            return
        if self.present.get(pane) is presence:
            rows = screen.text.splitlines()
            sighting = screen_rules.classify(config.agents, config.kinds[presence.kind], rows)
            if pane.seq != seq or presence.saw(sighting):  # What we read may be from before.
                self._terminals.mirror.activity.inspect_soon(pane)
            self._show(pane)

    def _kind_in_front(self, pane: Pane) -> str | None:
        front = process_trees.foreground(pane.pid) if pane.busy else None
        if not front or pane in self._leaving or is_bare_shell(front.argv):
            return None
        if pane in self.launching and (agent := self._agent_in(pane)):
            return agent.kind  # Its configured command may have any name.
        return identify(self._gate.config, front.argv)

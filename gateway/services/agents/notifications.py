"""Telling the user that an agent needs them, or has finished."""

from gateway.core.audit import AuditLog
from gateway.core.settings import Settings
from gateway.core.text import CONTROL_CHARACTER
from gateway.services.agents.detection import AgentEvent, StateChanged
from gateway.services.agents.roster import MAX_REASON_CHARACTERS
from gateway.services.notices import Notices

_HEADLINES = {"attention": "needs your attention", "finished": "has finished"}


class Notifier:
    """The subscriber that logs each change of an agent's state, and notifies the user of some."""

    def __init__(self, settings: Settings, log: AuditLog, notices: Notices) -> None:
        self._settings, self._log, self._notices = settings, log, notices

    def on_agent_event(self, event: AgentEvent) -> None:
        if not isinstance(event, StateChanged):
            return
        grant, pane_id, agent_state = event.shell.grant, event.shell.pane.id, event.agent_state
        name = agent_state.agent.name if agent_state.agent else agent_state.kind
        state = agent_state.state
        workspace, notify = grant.workspace.path, self._settings.config.notify
        self._log.info(
            "agent.state", workspace=workspace, grant=grant.name, target=name, state=state
        )
        facts = {"AGENT": name, "STATE": state, "PANE": str(pane_id), "WORKSPACE": workspace}
        hint = f"gatewayd attach {pane_id}"
        end = agent_state.last_turn
        if state == "idle" and end and end.outcome == "failed":
            reason = CONTROL_CHARACTER.sub(" ", end.message[:MAX_REASON_CHARACTERS])
            self._log.warning(
                "agent.failed", workspace=workspace, grant=grant.name, target=name, detail=reason
            )
            if notify.states:  # Whoever wants to hear of an agent at all wants to hear of this.
                text = f"{hint}: {reason}"
                self._notices.notify(f"Agent {name} has failed", text, facts | {"STATE": "failed"})
        elif state in notify.states:
            self._notices.notify(f"Agent {name} {_HEADLINES[state]}", hint, facts)

"""Telling the user that an agent needs them, or has finished."""

from gateway.core.audit import AuditLog
from gateway.core.settings import Settings
from gateway.core.tasks import Tasks
from gateway.services.agents.detection import AgentEvent, StateChanged
from gateway.system import processes
from gateway.system.command import Command
from gateway.system.errors import HostError

MAX_AT_ONCE = 8  # An agent that flickers must not fill the machine with processes.
SECONDS = 10
_NEWS = {"attention": "needs your attention", "finished": "has finished"}


class Notifier:
    """It logs each change of an agent's state, and runs the user's command for some."""

    def __init__(self, settings: Settings, log: AuditLog, tasks: Tasks) -> None:
        self._settings, self._log, self._tasks, self._running = settings, log, tasks, 0

    def on_agent_event(self, event: AgentEvent) -> None:
        if not isinstance(event, StateChanged):
            return
        grant, pane_id, presence = event.shell.grant, event.shell.pane.id, event.presence
        name, state = presence.agent.name if presence.agent else presence.kind, presence.state
        workspace, notify = grant.workspace.path, self._settings.config.notify
        self._log.info(
            "agent.state", workspace=workspace, grant=grant.name, target=name, state=state
        )
        if state in notify.states and notify.command and self._running < MAX_AT_ONCE:
            facts = {"AGENT": name, "STATE": state, "PANE": str(pane_id), "WORKSPACE": workspace}
            words = [*notify.command, f"Agent {name} {_NEWS[state]}", f"gatewayd attach {pane_id}"]
            self._running += 1
            self._tasks.spawn("notifying", self._run, words, facts)

    async def _run(self, words: list[str], facts: dict[str, str]) -> None:
        programs = self._settings.programs
        try:
            if not (program := programs.find(words[0])):
                programs.refuse_planted(words[0])
                return  # Without a desktop there is no notify-send.
            env = programs.environment() | {f"GATEWAYD_{k}": value for k, value in facts.items()}
            command = Command([program, *words[1:]], env, "/")
            done = await processes.run(command, seconds=SECONDS, limit=256)
            if done.status:
                self._log.warning("notify.failed", detail=done.stderr.text.strip())
        except HostError as error:
            self._log.warning("notify.failed", detail=str(error))
        finally:
            self._running -= 1

"""Telling the user that an agent needs them, or has finished."""

import os
import shutil

import trio

from gateway.core.gate import Gate
from gateway.services.agents.presence import Presence
from gateway.services.terminal.pane import Pane
from gateway.system import processes
from gateway.system.command import Command

MAX_AT_ONCE = 8  # An agent that flickers must not fill the machine with processes.
SECONDS = 10
_NEWS = {"attention": "needs your attention", "finished": "has finished"}


class Notifier:
    def __init__(self, gate: Gate, nursery: trio.Nursery) -> None:
        self._gate, self._nursery, self._running = gate, nursery, 0

    def state_changed(self, pane: Pane, presence: Presence) -> None:
        grant, settings = pane.grant, self._gate.config.notify
        name, workspace = (
            presence.agent.name if presence.agent else presence.kind,
            grant.workspace.path,
        )
        self._gate.log.info(
            "agent.state", workspace=workspace, grant=grant.name, target=name, state=presence.state
        )
        if presence.state in settings.states and settings.command and self._running < MAX_AT_ONCE:
            facts = {
                "AGENT": name,
                "STATE": presence.state,
                "PANE": str(pane.id),
                "WORKSPACE": workspace,
            }
            env = os.environ | {f"GATEWAYD_{key}": value for key, value in facts.items()}
            text = f"Agent {name} {_NEWS[presence.state]}", f"gatewayd attach {pane.id}"
            if shutil.which(settings.command[0]):  # Without a desktop there is no notify-send.
                self._running += 1
                self._nursery.start_soon(self._run, Command([*settings.command, *text], env, "/"))

    async def _run(self, command: Command) -> None:
        try:
            done = await processes.run(command, seconds=SECONDS, limit=256)
            if done.status:
                self._gate.log.warning("notify.failed", detail=done.stderr.text.strip())
        except Exception as error:
            self._gate.report_fault("notifying", error)
        finally:
            self._running -= 1

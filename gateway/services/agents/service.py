"""The parts of the agents service, put together."""

import os

import trio
from msgspec import UNSET

from gateway.core.errors import Refused
from gateway.core.gate import Gate
from gateway.core.grants import Grant
from gateway.core.registry import Registry
from gateway.core.state import State
from gateway.core.text import readable
from gateway.services.agents.detection import Detection
from gateway.services.agents.forks import Forks
from gateway.services.agents.kinds import identify, kind_called
from gateway.services.agents.notifying import Notifier
from gateway.services.agents.roster import Roster
from gateway.services.agents.starting import Starter
from gateway.services.agents.talking import Talking
from gateway.services.agents.wiring import Wiring
from gateway.services.agents.worktrees import Worktrees
from gateway.services.terminal.launcher import Needs
from gateway.services.terminal.pane import Pane
from gateway.services.terminal.service import Terminals
from gateway.services.terminal.views import ProcessView
from gateway.system import process_trees
from gateway.system.paths import Paths


class Agents:
    def __init__(
        self,
        gate: Gate,
        registry: Registry,
        state: State,
        paths: Paths,
        terminals: Terminals,
        nursery: trio.Nursery,
    ) -> None:
        self.gate = gate
        self.wiring = Wiring(paths)
        self.roster = Roster(gate, state, nursery)
        self.detection = Detection(gate, registry, terminals, self.roster)
        self.starter = Starter(
            gate, registry, state, terminals, self.roster, self.detection, self.wiring
        )
        self.talking = Talking(gate, terminals, self.detection, nursery)
        self.worktrees = Worktrees(terminals.planner)
        self.forks = Forks(gate, state, self.worktrees)
        self.detection.on_state = Notifier(gate, nursery).state_changed
        terminals.world.observer = self.detection
        terminals.launcher.needs_of = self.needs_of

    async def restore(self) -> None:
        """After the terminals have been restored."""
        await self.roster.restore()
        self.detection.restore()
        in_use = {agent.worktree.path for agent in self.roster if agent.worktree and agent.pane_id}
        await self.forks.undo_interrupted(in_use)

    def needs_of(self, grant: Grant, program: str = "") -> Needs:
        """For an agent's grant or, under `gatewayd run`, for a program that is a known agent."""
        agent, config = self.roster.of_grant(grant), self.gate.config
        kind = agent.kind if agent else kind_called(config, program)
        return self.wiring.needs(grant, config.kinds.get(kind or ""))

    async def processes_in(self, pane: Pane) -> list[ProcessView]:
        """The pane's shell and its descendants, with those that are agents marked."""
        found = await trio.to_thread.run_sync(process_trees.tree, pane.pid)
        if not found:
            details = {"root_pid": pane.pid, "reason": "the shell has gone"}
            raise Refused("process_query_failed", "the pane's processes cannot be read", details)
        return [
            ProcessView(
                pid=process.pid,
                parent_pid=process.parent,
                executable=readable(process.executable),
                display_name=readable(os.path.basename(process.name)),
                depth=process.depth,
                agent_kind=identify(self.gate.config, process.argv) or UNSET,
            )
            for process in found
        ]

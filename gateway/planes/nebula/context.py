"""What a Nebula method works with."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import TypeVar

import trio

from gateway.core.authority import Authority
from gateway.core.errors import GatewayError
from gateway.core.gate import Call
from gateway.core.text import readable
from gateway.planes.methods import MethodTable
from gateway.planes.nebula import wire
from gateway.services.agents.service import Agents
from gateway.services.terminal.pane import Pane
from gateway.services.terminal.service import Terminals
from gateway.services.terminal.views import Snapshot

A = TypeVar("A")
WAITS = "waits"  # Given up when the client hangs up or the daemon stops.
_CODES = {
    "frame_too_large": "request_too_large",
    "frame_stalled": "invalid_request",
    "shutting_down": "runtime_unavailable",
    "program_missing": "runtime_unavailable",
    "too_many_panes": "action_failed",
}


@dataclass
class Context:
    call: Call
    authority: Authority
    terminals: Terminals
    agents: Agents
    until_closed: ExitStack  # Lasts as long as the connection.
    events: trio.MemoryReceiveChannel[Snapshot] | None = None

    def pane(self, params: wire.PaneParams) -> Pane:
        """A pane to look at."""
        self.call.target = f"pane {params.pane_id}"
        return self.terminals.world.find(self.authority, params.pane_id, params.window_id)

    def own_pane(self, params: wire.PaneParams) -> Pane:
        """A pane to drive."""
        self.call.target = f"pane {params.pane_id}"
        return self.terminals.world.find_own(self.authority, params.pane_id, params.window_id)

    def place(self, pane: Pane) -> tuple[int, int]:
        self.call.target = f"pane {pane.id}"
        return pane.tab.window, pane.id

    def snapshot(self) -> Snapshot:
        return self.terminals.world.snapshot(self.authority)

    def acted(self, action: A) -> wire.Acted[A]:
        return wire.Acted(action, self.snapshot())


def wire_error(error: GatewayError) -> wire.Error:
    """Where Nebula has no code of its own for a cause, the log's reason is the code."""
    return wire.Error(_CODES.get(error.reason, error.reason), readable(str(error)), error.details)


METHODS: MethodTable[Context] = MethodTable()

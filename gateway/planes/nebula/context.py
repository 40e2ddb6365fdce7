"""The context that Nebula's method handlers get, their table, and the mapping of errors."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import trio

from gateway.core.authority import Authority
from gateway.core.dispatcher import Call
from gateway.core.errors import GatewayError
from gateway.core.methods import MethodTable
from gateway.core.text import readable
from gateway.planes.nebula import wire
from gateway.services.agents.service import Agents
from gateway.services.terminal.handles import PaneControl, PaneReader
from gateway.services.terminal.service import Terminals
from gateway.services.terminal.views import Snapshot
from gateway.system.reasons import Reason

A = TypeVar("A")
_CODES = {
    Reason.FRAME_TOO_LARGE: "request_too_large",
    Reason.FRAME_STALLED: "invalid_request",
    Reason.SHUTTING_DOWN: "runtime_unavailable",
    Reason.PROGRAM_MISSING: "runtime_unavailable",
    Reason.TOO_MANY_PANES: "action_failed",
}


@dataclass
class Context:
    """The call, authority and services that a Nebula method works with."""

    call: Call
    authority: Authority
    terminals: Terminals
    agents: Agents
    until_closed: ExitStack  # Lasts as long as the connection.
    events: trio.MemoryReceiveChannel[Snapshot] | None = None

    async def perform(self, step: Call, params: object) -> Any:
        """Have the dispatcher check and run one step of this request's workflow."""
        admitted = step.admit(METHODS[step.method], self.authority.grant, params)
        return await admitted.run(replace(self, call=step, authority=admitted.authority))

    def pane(self, params: wire.PaneParams) -> PaneReader:
        """The pane that `params` names, for reading."""
        self.call.target = f"pane {params.pane_id}"
        return self.terminals.reader(self.authority, params.pane_id, params.window_id)

    def controlled_pane(self, params: wire.PaneParams | wire.FocusParams) -> PaneControl:
        """The pane that `params` names, or else the focused one, for controlling."""
        if params.pane_id is not None:
            self.call.target = f"pane {params.pane_id}"
        return self.terminals.control(self.authority, params.pane_id, params.window_id)

    def place(self, pane: PaneReader) -> tuple[int, int]:
        """The window id and pane id of a pane, which also becomes the call's logged target."""
        self.call.target = f"pane {pane.id}"
        return pane.window_id, pane.id

    def snapshot(self) -> Snapshot:
        return self.terminals.snapshot(self.authority)

    def acted(self, action: A) -> wire.Acted[A]:
        return wire.Acted(action, self.snapshot())


def wire_error(error: GatewayError) -> wire.Error:
    """The error as Nebula sends it.

    Where Nebula has no code for a cause, the log's reason is the code.
    """
    return wire.Error(_CODES.get(error.reason, error.reason), readable(str(error)), error.details)


METHODS: MethodTable[Context] = MethodTable()

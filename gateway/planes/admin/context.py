"""The table of admin methods, and the context that each is called with."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from gateway.core.authority import Authority
from gateway.core.dispatcher import Call
from gateway.core.grants import Grant
from gateway.core.methods import MethodTable
from gateway.core.progress import Progress
from gateway.core.registry import Registry
from gateway.core.settings import Settings
from gateway.planes.admin.wire import Health, Launched
from gateway.services.agents.merge_and_discard import MergeAndDiscard
from gateway.services.agents.service import Agents
from gateway.services.checks.service import Checks
from gateway.services.files.writes import Writer
from gateway.services.grants.service import Grants
from gateway.services.grants.workspaces import Workspaces
from gateway.services.history.service import History
from gateway.services.memory.service import Memories
from gateway.services.network.service import Networks
from gateway.services.sandbox.watch import SandboxWatch
from gateway.services.terminal.service import Terminals
from gateway.system.peers import Peer


@dataclass(frozen=True)
class AdminServices:
    """The daemon's services, as the admin methods use them.

    The callables stand for parts of the daemon that this plane may not import.
    """

    settings: Settings
    registry: Registry
    workspaces: Workspaces
    grants: Grants
    memories: Memories
    sandbox_watch: SandboxWatch
    terminals: Terminals
    agents: Agents
    checks: Checks
    writer: Writer
    history: History
    merge_and_discard: MergeAndDiscard
    networks: Networks
    describe_pi: Callable[[Authority, str], Awaitable[object]]
    is_pi_bound: Callable[[Grant], bool]
    tcp_port: int | None
    port_file: Callable[[Grant], Path] | None
    launched: Launched
    stop: Callable[[], None]
    reload: Callable[[], None]
    examine: Callable[[], Awaitable[Health]]


@dataclass
class Context:
    """What one call of an admin method works with: the services, the caller and its authority."""

    host: AdminServices
    call: Call
    peer: Peer
    granted: Authority | None
    progress: Progress  # Sends the client a `progress` notification.

    @property
    def authority(self) -> Authority:
        assert self.granted, "the method is declared to need no grant"
        return self.granted


METHODS: MethodTable[Context] = MethodTable()

"""What an admin method works with."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

import trio

from gateway.core.authority import Authority
from gateway.core.gate import Call, Gate
from gateway.core.grants import Grant
from gateway.core.registry import Registry
from gateway.planes.admin.wire import Launched
from gateway.planes.methods import MethodTable
from gateway.services.agents.service import Agents
from gateway.services.checks.service import Checks
from gateway.services.memory.service import Memories
from gateway.services.terminal.service import Terminals
from gateway.system.paths import Paths
from gateway.system.peers import Peer

OWNER_ONLY = "owner only"  # Not offered on a control socket.


@dataclass
class Host:
    """The daemon's parts. The callables stand for planes that this one may not import."""

    gate: Gate
    registry: Registry
    paths: Paths
    memories: Memories
    terminals: Terminals
    agents: Agents
    checks: Checks
    describe_pi: Callable[[Grant, str], Awaitable[object]]
    is_pi_bound: Callable[[Grant], bool]
    port_file: Callable[[Grant], Path] | None
    launched: Launched
    stop: Callable[[], None]
    naming: trio.Lock = field(default_factory=trio.Lock)  # Held from choosing a name to taking it.


@dataclass
class Context:
    host: Host
    call: Call
    peer: Peer
    caller: Grant | None  # The grant of a control socket; None on the admin socket.
    granted: Authority | None

    @property
    def memories(self) -> Memories:
        return self.host.memories

    @property
    def authority(self) -> Authority:
        assert self.granted, "the method's parameters name no workspace"
        return self.granted


METHODS: MethodTable[Context] = MethodTable()

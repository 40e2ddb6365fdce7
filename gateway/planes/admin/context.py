"""What an admin method works with."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from gateway.core.authority import Authority
from gateway.core.gate import Call, Gate
from gateway.core.grants import Grant
from gateway.core.registry import Registry
from gateway.planes.methods import MethodTable
from gateway.services.memory.service import Memories
from gateway.services.terminal.service import Terminals
from gateway.system.paths import Paths

OWNER_ONLY = "owner only"  # Not offered on a control socket.


@dataclass
class Host:
    """The daemon's parts. The callables stand for planes that this one may not import."""

    gate: Gate
    registry: Registry
    paths: Paths
    memories: Memories
    terminals: Terminals
    describe_pi: Callable[[Grant, str], Awaitable[object]]
    port_file: Callable[[Grant], Path] | None
    stop: Callable[[], None]


@dataclass
class Context:
    host: Host
    call: Call
    caller: Grant | None  # The grant of a control socket; None on the admin socket.
    granted: Authority | None

    @property
    def authority(self) -> Authority:
        assert self.granted, "the method's parameters name no workspace"
        return self.granted


METHODS: MethodTable[Context] = MethodTable()

"""How many connections each client may have, so that no grant can shut another out."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import trio

from gateway.core.audit import AuditLog
from gateway.core.errors import Unavailable
from gateway.core.grants import Grant
from gateway.system.process_trees import namespace_of
from gateway.system.reasons import Reason
from gateway.system.sockets import Connection

MAX_CONNECTIONS = 512  # Of one grant on one socket; and of those that have named no grant yet.
MAX_CONNECTIONS_OF_A_FAMILY = 2048  # Of a grant that the owner made, with its descendants.


@dataclass
class _Stranger:
    """A connection to a shared socket that has not shown a credential yet."""

    pid: int | None
    scope: trio.CancelScope

    @cached_property
    def origin(self) -> object:
        """Its sandbox, or outside any its process. All whose process is unknown count as one."""
        namespace = namespace_of(self.pid) if self.pid else None
        return self.pid if namespace == namespace_of(os.getpid()) else namespace


class Connections:
    """The count of open connections on all sockets, and the limits on it.

    `descriptors` is how many the daemon may have open.
    """

    def __init__(self, log: AuditLog, descriptors: int) -> None:
        self._log = log
        self._family_limit = min(MAX_CONNECTIONS_OF_A_FAMILY, descriptors // 4)
        self._stranger_limit = min(MAX_CONNECTIONS, descriptors // 4)
        self._strangers: dict[Connection, _Stranger] = {}  # Oldest first.
        self._counts: Counter[object] = Counter()

    def has(self, grant: Grant, socket: str) -> bool:
        return (grant, socket) in self._counts

    @contextmanager
    def stranger(self, connection: Connection) -> Iterator[None]:
        """Until `counted` names its grant, the block may be cancelled to make room.

        A newcomer is never the one turned away: it would have had no chance to say who it is.
        """
        if len(self._strangers) >= self._stranger_limit:
            self._evict()
        with trio.CancelScope() as scope:
            self._strangers[connection] = _Stranger(connection.peer.pid, scope)
            try:
                yield
            finally:
                self._strangers.pop(connection, None)

    def _evict(self) -> None:
        """The oldest of whoever has the most."""
        ((greediest, _),) = Counter(s.origin for s in self._strangers.values()).most_common(1)
        oldest = next(c for c, s in self._strangers.items() if s.origin == greediest)
        self._strangers.pop(oldest).scope.cancel()
        self.log_refusal(oldest, None)

    @contextmanager
    def counted(
        self, connection: Connection, grant: Grant | None, socket: str, limit: int = MAX_CONNECTIONS
    ) -> Iterator[None]:
        """Count it as the grant's, or refuse it. None stands for the user of the admin socket."""
        limits: dict[object, int] = {(grant, socket): limit}
        if grant and not grant.is_owner:
            limits[grant.head] = self._family_limit
        for key, most in limits.items():
            if self._counts[key] >= most:
                message = f"a grant has at most {most} connections at once"
                raise Unavailable(Reason.TOO_MANY_CONNECTIONS, message)
        self._strangers.pop(connection, None)
        for key in limits:
            self._counts[key] += 1
        try:
            yield
        finally:
            for key in limits:
                self._counts[key] -= 1
                if not self._counts[key]:
                    del self._counts[key]

    def log_refusal(self, connection: Connection, grant: Grant | None) -> None:
        self._log.warning(
            "connection.refused",
            reason="too_many_connections",
            peer_pid=connection.peer.pid,
            workspace=grant.workspace.path if grant else None,
            grant=grant.name if grant else None,
        )

"""The sockets being served. Each accepts in its own task and contains its clients' failures."""

from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from pathlib import Path

import trio

from gateway.core.errors import Ended
from gateway.core.gate import Gate
from gateway.core.grants import Grant
from gateway.system.sockets import Connection, Listener

MAX_CONNECTIONS = 512  # On each socket.
Handler = Callable[[Connection], Awaitable[None]]


class Endpoints:
    def __init__(self, gate: Gate, nursery: trio.Nursery) -> None:
        self._gate, self._nursery = gate, nursery
        self._open: dict[Path, tuple[Listener, trio.CancelScope]] = {}

    def open(self, path: Path, handler: Handler, grant: Grant | None = None) -> None:
        """Serve `path` unless it is being served. The end of `grant` closes its connections."""
        if path in self._open and self._open[path][0].is_reachable():
            return
        self.stop_listening(path)
        self.serve(path, Listener.unix(path), handler, grant)

    def serve(self, key: Path, listener: Listener, handler: Handler, grant: Grant | None) -> None:
        scope = trio.CancelScope()
        self._open[key] = listener, scope
        self._nursery.start_soon(self._accept, listener, scope, handler, grant)

    def stop_listening(self, path: Path) -> None:
        """Remove the socket. Its connections go on."""
        if path in self._open:
            self._open.pop(path)[0].close()

    def close(self, path: Path) -> None:
        """Remove the socket and end its connections."""
        if path in self._open:
            self._open[path][1].cancel()
            self.stop_listening(path)

    def stop_all(self) -> None:
        for path in list(self._open):
            self.stop_listening(path)

    async def _accept(
        self, listener: Listener, scope: trio.CancelScope, handler: Handler, grant: Grant | None
    ) -> None:
        with scope:
            async with trio.open_nursery() as clients:
                connected: set[Connection] = set()
                while connection := await listener.accept():
                    if len(connected) < MAX_CONNECTIONS:
                        connected.add(connection)
                        clients.start_soon(self._serve, connection, connected, handler, grant)
                    else:
                        self._gate.log.warning("connection.refused", reason="too_many_connections")
                        connection.close()

    async def _serve(
        self,
        connection: Connection,
        connected: set[Connection],
        handler: Handler,
        grant: Grant | None,
    ) -> None:
        try:
            with grant.hold() if grant else nullcontext():
                await handler(connection)
        except* (ConnectionError, Ended):
            pass
        except* Exception as failures:
            self._gate.report_fault("serving a connection", failures)
        finally:
            connected.remove(connection)
            connection.close()

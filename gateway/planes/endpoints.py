"""The sockets being served. Each accepts in its own task and contains its clients' failures."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, closing
from pathlib import Path

import trio

from gateway.core.audit import AuditLog
from gateway.core.errors import Ended, Unavailable
from gateway.core.grants import Grant
from gateway.core.tasks import Tasks, open_tasks
from gateway.planes.connections import Connections
from gateway.system.sockets import Connection, Listener

Handler = Callable[[Connection], Awaitable[None]]


class Endpoints:
    """The set of listening sockets.

    A socket is either shared, and then its plane learns each client's grant from a credential, or
    it speaks for one grant.
    """

    def __init__(self, log: AuditLog, connections: Connections, tasks: Tasks) -> None:
        self._log, self._connections, self._tasks = log, connections, tasks
        self._open: dict[Path, tuple[Listener, trio.CancelScope]] = {}

    def open_shared(self, path: Path, handler: Handler, listener: Listener | None = None) -> None:
        """Serve `path` unless it is being served. With a `listener`, the path is only its name."""

        async def serve(connection: Connection) -> None:
            with self._connections.stranger(connection):
                await handler(connection)

        self._listen(path, serve, listener)

    def open_for(self, grant: Grant | None, path: Path, handler: Handler) -> None:
        """As `open_shared`. The end of `grant` closes its connections; None is the user's."""

        async def serve(connection: Connection) -> None:
            with ExitStack() as stack:
                try:
                    stack.enter_context(self._connections.counted(connection, grant, path.name))
                except Unavailable:
                    self._connections.log_refusal(connection, grant)
                    return
                if grant:
                    stack.enter_context(grant.hold("a connection"))
                await handler(connection)

        self._listen(path, serve, None)

    def _listen(self, path: Path, serve: Handler, listener: Listener | None) -> None:
        if path in self._open and self._open[path][0].is_reachable():
            return
        self.stop_listening(path)
        self._open[path] = listener or Listener.unix(path), trio.CancelScope()
        self._tasks.spawn(f"listening on {path}", self._accept, *self._open[path], serve)

    def stop_listening(self, path: Path) -> None:
        """Remove the socket. Its connections go on."""
        if path in self._open:
            self._open.pop(path)[0].close()

    def close(self, path: Path) -> None:
        """Remove the socket and end its connections."""
        if path in self._open:
            self._open[path][1].cancel()
            self.stop_listening(path)

    def listeners(self) -> dict[Path, Listener]:
        return {path: listener for path, (listener, _) in self._open.items()}

    def stop_all(self) -> None:
        for path in list(self._open):
            self.stop_listening(path)

    async def _accept(self, listener: Listener, scope: trio.CancelScope, serve: Handler) -> None:
        with scope:
            async with trio.open_nursery() as clients:
                while connection := await listener.accept():
                    clients.start_soon(self._contain, serve, connection)

    async def _contain(self, serve: Handler, connection: Connection) -> None:
        with closing(connection):
            try:
                await serve(connection)
            except* (ConnectionError, Ended):
                pass
            except* Exception as failures:
                self._log.report_fault("serving a connection", failures)


@asynccontextmanager
async def open_endpoints(log: AuditLog, connections: Connections) -> AsyncIterator[Endpoints]:
    """Leaving the block removes the sockets, and ends their connections."""
    async with open_tasks(log) as tasks:
        endpoints = Endpoints(log, connections, tasks)
        try:
            yield endpoints
        finally:
            endpoints.stop_all()

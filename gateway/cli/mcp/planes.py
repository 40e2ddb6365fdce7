"""The MCP server's clients for the planes of the grant that it runs under."""

import os
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

from gateway.client import AdminClient, ClientError, FilesClient, MemoryClient, TerminalClient

T = TypeVar("T")
MAX_WAIT_SECONDS = 900
_BINDING_LOST = ("connection_lost", "no_reply", "out_of_step")


class Planes:
    """The clients through which the tools reach the daemon.

    Several threads may use it at once. It keeps working across a restart of the daemon, since a
    grant's sockets and token outlast that.
    """

    def __init__(self) -> None:
        self.admin = AdminClient(timeout=MAX_WAIT_SECONDS)
        access = self.admin.access()
        self.grant = next(g for g in self.admin.status().grants if g.name == access.name)
        self.memory = MemoryClient(access.ee, "mcp")
        self.terminals = TerminalClient(access.nebula)
        self.pane = int(os.environ.get("PEBREL_PANE_ID") or 0)
        self._idle: SimpleQueue[FilesClient] = SimpleQueue()

    def relative(self, path: str) -> str:
        """The path relative to the root, since models often give absolute ones.

        A path outside the root is left for the daemon to refuse.
        """
        return (path + "/").removeprefix(self.grant.root + "/").removeprefix("./")[:-1] or "."

    def with_files(self, call: Callable[[FilesClient], T]) -> T:
        """Run `call` with an idle file client, or else with a new one.

        Clients are reused, since each new one takes a handle that the daemon stores until the grant
        is forgotten.
        """
        with suppress(Empty):
            while True:
                try:
                    return self._use(self._idle.get_nowait(), call)
                except ClientError as error:
                    # The binding died while idle. Only a call that was never sent is repeated.
                    if not isinstance(error.__context__, BrokenPipeError):
                        raise
        descriptor = self.admin.descriptor()
        assert descriptor, "file tools are offered only to a grant with files"
        return self._use(FilesClient(descriptor), call)

    def _use(self, files: FilesClient, call: Callable[[FilesClient], T]) -> T:
        try:
            result = call(files)
        except ClientError as error:
            if error.code in _BINDING_LOST:
                files.close()
            else:
                self._idle.put(files)
            raise
        self._idle.put(files)
        return result

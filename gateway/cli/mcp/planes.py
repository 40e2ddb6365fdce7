"""How the MCP server reaches the planes of the grant that it runs under."""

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
    """For several threads at once. A grant's sockets and token outlast a restart of the daemon."""

    def __init__(self) -> None:
        self.admin = AdminClient(timeout=MAX_WAIT_SECONDS)
        access = self.admin.access()
        self.grant = next(g for g in self.admin.status().grants if g.name == access.name)
        self.memory, self.terminals = MemoryClient(access.ee, "mcp"), TerminalClient(access.nebula)
        self.pane = int(os.environ.get("PEBREL_PANE_ID") or 0)
        self._idle: SimpleQueue[FilesClient] = SimpleQueue()

    def relative(self, path: str) -> str:
        """Models often give absolute paths. The daemon judges whatever is left."""
        return (path + "/").removeprefix(self.grant.root + "/").removeprefix("./")[:-1] or "."

    def with_files(self, call: Callable[[FilesClient], T]) -> T:
        """Bindings are kept, since the daemon stores each handle until the grant is forgotten."""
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
            files.close() if error.code in _BINDING_LOST else self._idle.put(files)
            raise
        self._idle.put(files)
        return result

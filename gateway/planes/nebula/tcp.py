"""The opt-in loopback listener, and the port files by which stock Nebula clients find it."""

import os
from contextlib import suppress
from pathlib import Path

import trio

from gateway.core.credentials import Credentials
from gateway.core.grants import Grant
from gateway.core.registry import GrantObserver
from gateway.core.state import State
from gateway.system.paths import Paths, workspace_hash
from gateway.system.private_files import make_private_directory, write_private_file
from gateway.system.sockets import LOOPBACK, Listener

_FILE = "runtime.port"
_PING_SECONDS = 1


def stock_port_file(paths: Paths) -> Path | None:
    """The port file that Nebula's own clients read.

    With `GATEWAYD_HOME` set, their default location is left alone.
    """
    if given := os.environ.get("PEBREL_CONFIG_DIR") or os.environ.get("NEBULA_CONFIG_DIR"):
        return Path(given).resolve() / _FILE
    import platformdirs

    return None if paths.home else platformdirs.user_config_path("pebrel").resolve() / _FILE


class TcpEndpoint(GrantObserver):
    """The loopback port, and for each workspace a file with that port and the owner's token."""

    def __init__(self, paths: Paths, credentials: Credentials) -> None:
        self._paths, self._credentials = paths, credentials
        self._stock = stock_port_file(paths)
        self._written: dict[Path, tuple[Grant, bytes]] = {}
        self.port = 0

    async def listen(self, state: State) -> Listener:
        """Listen on the last port again if it is free: panes have it in their environment."""
        earlier = await state.records("nebula-port")
        listener = Listener.loopback(int(earlier[0]) if earlier else 0)
        self.port = listener.port
        await state.put_record("nebula-port", "", str(self.port).encode())
        if self._stock and await _is_live(self._stock):
            self._stock = None
        return listener

    def port_file(self, owner: Grant) -> Path:
        return self._paths.runtime / "nebula" / workspace_hash(owner.root.path) / _FILE

    def opened(self, grant: Grant) -> None:
        """Write a workspace's port file. The first workspace also gets the stock port file."""
        if not grant.is_owner:
            return
        files = [self.port_file(grant)]
        make_private_directory(files[0].parent)
        if self._stock:
            self._stock.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            files.append(self._stock)
            self._stock = None  # A real Nebula may start later, and take it over.
        content = f"{self.port} {self._credentials.token_of(grant)} 1\n".encode()
        for file in files:
            write_private_file(file, content)
            self._written[file] = grant, content

    async def release(self, grant: Grant) -> None:
        self.withdraw(grant)

    def withdraw(self, only: Grant | None = None) -> None:
        """Remove the port files of one grant, or of all, unless someone has rewritten them."""
        for file, (grant, content) in list(self._written.items()):
            if only in (None, grant):
                del self._written[file]
                with suppress(OSError):
                    if file.read_bytes() == content:
                        file.unlink()


async def _is_live(file: Path) -> bool:
    """Whether the server that wrote `file` still answers. One that is slow counts as live."""
    with trio.move_on_after(_PING_SECONDS):
        try:
            port, token, *_ = (await trio.Path(file).read_bytes()).split()
            async with await trio.open_tcp_stream(LOOPBACK, int(port)) as stream:
                await stream.send_all(b"PING %s\n" % token)
                return (await stream.receive_some(16)).startswith(b"OK")
        except (OSError, ValueError, OverflowError, trio.BrokenResourceError):
            return False
    return True

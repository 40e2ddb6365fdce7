"""Listening sockets, and the connections that they accept."""

import errno
import math
import os
import resource
import select
import socket
from contextlib import suppress
from pathlib import Path

import trio

from gateway.system.errors import HostError
from gateway.system.heap import read_some
from gateway.system.paths import MAX_SOCKET_PATH
from gateway.system.peers import peer_of
from gateway.system.private_files import make_private_directory
from gateway.system.reasons import Reason

LOOPBACK = "127.0.0.1"
_BACKLOG = 512
_OUT_OF_RESOURCES = {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM}


class Connection:
    """One client's socket.

    Unlike Trio's streams it sends without a checkpoint when the kernel has room. With the
    checkpoint a stat takes 12% longer.
    """

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._socket = sock
        self._sending = trio.StrictFIFOLock()
        self.peer = peer_of(sock)

    async def receive(self) -> bytes:
        """The next bytes, or none at the end of input."""
        while True:
            await trio.lowlevel.wait_readable(self._socket)
            try:
                return read_some(self._socket.fileno())
            except BlockingIOError:
                continue

    async def send(self, data: bytes, stall_seconds: float = math.inf) -> None:
        """Send `data` whole, after whatever other tasks sent before it."""
        rest = memoryview(data)
        if self._sending.locked():
            await self._sending.acquire()
        else:
            rest = self._send_some(rest)
            if not rest:
                return
            self._sending.acquire_nowait()
        try:
            while rest:
                with trio.move_on_after(stall_seconds) as stall:
                    await trio.lowlevel.wait_writable(self._socket)
                if stall.cancelled_caught:
                    raise ConnectionAbortedError("the client stopped reading")
                rest = self._send_some(rest)
        finally:
            if rest:  # Nothing may follow half a frame.
                with suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)
            self._sending.release()

    def _send_some(self, data: memoryview) -> memoryview:
        try:
            return data[self._socket.send(data, socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            return data

    async def wait_hung_up(self) -> None:
        """Return when the client has closed both directions. A half close does not count."""
        with select.epoll() as watch:
            watch.register(self._socket, select.EPOLLHUP)
            await trio.lowlevel.wait_readable(watch)

    def close(self) -> None:
        self._socket.close()


class Listener:
    """A listening socket, on a path or on loopback."""

    def __init__(self, sock: socket.socket, path: Path | None = None) -> None:
        sock.setblocking(False)
        sock.listen(_BACKLOG)
        self._socket = sock
        self._path = path
        self._inode = path.lstat().st_ino if path else None

    @classmethod
    def unix(cls, path: Path) -> "Listener":
        """Listen at `path` with mode 0600. A dead socket there is replaced, a live one is not."""
        check_socket_path(path)
        make_private_directory(path.parent)
        require_unserved(path)
        # Another program could still bind between the check and here. Another gatewayd with the
        # same state cannot: it holds no lock.
        path.unlink(missing_ok=True)
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.bind(bytes(path))
            path.chmod(0o600)
        except OSError:
            sock.close()
            raise
        return cls(sock, path)

    @classmethod
    def loopback(cls, preferred_port: int) -> "Listener":
        """On any free port if that one is taken, or is 0."""
        sock = socket.socket()
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            sock.bind((LOOPBACK, preferred_port))
        except OSError:
            sock.bind((LOOPBACK, 0))
        return cls(sock)

    @property
    def port(self) -> int:
        return int(self._socket.getsockname()[1])

    async def accept(self) -> Connection | None:
        """The next client, or None once the listener is closed."""
        while self._socket.fileno() >= 0:
            try:
                await trio.lowlevel.wait_readable(self._socket)
                return Connection(self._socket.accept()[0])
            except trio.ClosedResourceError:
                break
            except OSError as error:
                if error.errno in _OUT_OF_RESOURCES:
                    await trio.sleep(0.1)  # No event says that a descriptor has become free.
        return None

    def is_reachable(self) -> bool:
        """False once the socket's file has been removed or replaced."""
        try:
            return self._path is None or self._path.lstat().st_ino == self._inode
        except OSError:
            return False

    def close(self) -> None:
        if self._socket.fileno() < 0:
            return
        if self._path and self.is_reachable():
            with suppress(OSError):  # Its folder has been made read-only.
                self._path.unlink()
        trio.lowlevel.notify_closing(self._socket)
        self._socket.close()


def allow_descriptors(wanted: int) -> int:
    """Raise this process's limit, as far as the hard one lets it. Returns the new limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, min(hard, wanted))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return soft


def check_socket_path(path: Path) -> None:
    if (size := len(os.fsencode(path))) > MAX_SOCKET_PATH:
        raise HostError(
            Reason.SOCKET_PATH_TOO_LONG,
            f"the socket path {path} is too long ({size} bytes, at most {MAX_SOCKET_PATH}); "
            "set GATEWAYD_HOME to a shorter directory",
        )


def require_unserved(path: Path) -> None:
    if is_served(path):
        raise HostError(Reason.SOCKET_IN_USE, f"another process is serving {path}")


def is_served(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(bytes(path)) in (0, errno.EAGAIN)

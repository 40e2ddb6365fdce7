"""The blocking connection and the errors that all the clients share."""

import os
import socket
from typing import Any, Self

from gateway.planes.framing import Codec
from gateway.system.peers import peer_of

DEFAULT_TIMEOUT = 120.0


class ClientError(Exception):
    """A request that the daemon refused, or that did not reach it.

    `code` says why, in the terms of the plane that was called.
    """

    def __init__(self, code: str, message: str, details: Any = None) -> None:
        super().__init__(message)
        self.code, self.details = code, details


class NotRunning(ClientError):
    """The error for a socket that nothing serves."""


class Transport:
    """One connection to a Unix socket that the same user serves. `codec` splits the replies."""

    def __init__(self, path: str | os.PathLike[str], codec: Codec, timeout: float | None) -> None:
        self._codec = codec
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            self._socket.connect(os.fspath(path))
        except OSError as error:
            self._socket.close()
            if isinstance(error, FileNotFoundError | ConnectionRefusedError):
                raise NotRunning("not_running", f"nothing is serving {path}") from None
            raise ClientError("unreachable", f"cannot connect to {path}: {error}") from None
        # Anyone can make the fallback directories under /tmp first, and be sent our secrets.
        if peer_of(self._socket).uid != os.geteuid():
            self._socket.close()
            raise ClientError("foreign_daemon", f"{path} is served by another user")
        self._socket.settimeout(timeout)

    def exchange(self, request: bytes) -> bytes:
        self.send(request)
        return self.receive()

    def send(self, request: bytes) -> None:
        try:
            self._socket.sendall(request)
        except OSError as error:
            raise ClientError("connection_lost", f"the connection was lost: {error}") from None

    def receive(self) -> bytes:
        while (frame := self._codec.next_frame()) is None:
            try:
                data = self._socket.recv(65536)
            except TimeoutError:
                message = f"the daemon (pid {peer_of(self._socket).pid}) did not answer in time"
                raise ClientError("no_reply", message) from None
            except ConnectionError:
                data = b""
            if not data:
                raise ClientError(
                    "connection_lost",
                    "the daemon closed the connection; `gatewayd logs --denied` may say why",
                )
            self._codec.feed(data)
        return frame

    def close(self) -> None:
        self._socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

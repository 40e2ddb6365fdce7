"""The client for the admin socket or, inside a pane, for that grant's control socket."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from gateway.client.transport import DEFAULT_TIMEOUT, ClientError, NotRunning, Transport
from gateway.core.lines import Lines
from gateway.planes.admin import wire
from gateway.planes.framing import encode_line
from gateway.system.paths import GRANT_DIR_VARIABLE, MAX_SOCKET_PATH, GrantDirectory, Paths

T = TypeVar("T")
Meanwhile = Callable[[], object] | None  # What the caller does while the daemon works.
_MAX_REPLY_BYTES = 256 << 20


def default_socket() -> Path:
    if directory := os.environ.get(GRANT_DIR_VARIABLE):
        return GrantDirectory(Path(directory)).control_socket
    return Paths().admin_socket


class AdminClient:
    """A client that makes, lists and revokes grants, and gets the caller's credentials.

    `directory` picks the workspace. Each call is one connection, so a client outlasts a restart of
    the daemon.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] = ".",
        *,
        socket: str | os.PathLike[str] | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        on_progress: Callable[[str], None] | None = None,
    ) -> None:
        self._on_progress = on_progress
        self.directory = ""
        with suppress(FileNotFoundError):  # `status` and `stop` work from a deleted directory too.
            self.directory = os.path.realpath(directory)
        self.socket = socket or default_socket()
        self.timeout = timeout
        self._uses_admin_socket = not socket and GRANT_DIR_VARIABLE not in os.environ

    def status(self) -> wire.Status:
        return self.call("status", {}, wire.Status)

    def grant(
        self,
        name: str,
        *,
        profile: str | None = None,
        read: Sequence[str] = (),
        write: Sequence[str] = (),
        ttl_seconds: float | None = None,
        pi_host: str = "local",
        replace: bool = False,
    ) -> wire.Granted:
        """Make a grant. `profile` is by default the workspace's in the config, or else `agent`."""
        params: dict[str, Any] = {"name": name, "read": read, "write": write}
        if profile is not None:
            params["profile"] = profile
        more = {"ttl_seconds": ttl_seconds, "pi_host": pi_host, "replace": replace}
        return self.call_here("grant", params | more, wire.Granted)

    def access(self) -> wire.Access:
        """The caller's own credentials: the owner's, or inside a pane that grant's."""
        return self.call_here("access", {}, wire.Access)

    def descriptor(self) -> dict[str, Any] | None:
        """A new descriptor of the caller's own files, for `FilesClient`.

        None if it has no files.
        """
        found = self.call_here("descriptor", {}, object)
        return found if isinstance(found, dict) else None

    def revoke(self, name: str, *, forget: bool = False) -> wire.Revoked:
        return self.call_here("revoke", {"name": name, "forget": forget}, wire.Revoked)

    def call_here(
        self, method: str, params: dict[str, Any], result: type[T], meanwhile: Meanwhile = None
    ) -> T:
        """Call an admin method that is about this client's workspace."""
        if not self.directory:
            raise ClientError("unknown_workspace", "the current directory no longer exists")
        return self.call(method, params | {"directory": self.directory}, result, meanwhile)

    def call(
        self, method: str, params: dict[str, Any], result: type[T], meanwhile: Meanwhile = None
    ) -> T:
        """Call any admin method. Their names and parameters are private to the command line."""
        request = {"jsonrpc": "2.0", "id": os.urandom(4).hex(), "method": method, "params": params}
        with self._connect() as transport:
            transport.send(encode_line(request))
            if meanwhile:
                meanwhile()
            reply = msgspec.json.decode(transport.receive())
            while reply.get("method") == "progress":
                if self._on_progress:
                    self._on_progress(reply["params"]["text"])
                reply = msgspec.json.decode(transport.receive())
        if error := reply.get("error"):
            if error["data"]["reason"] == "method_not_found":
                error["message"] += "; if gatewayd has been upgraded, run `gatewayd restart`"
            raise ClientError(error["data"]["reason"], error["message"], error["data"]["details"])
        try:
            return msgspec.convert(reply["result"], result)
        except msgspec.ValidationError:
            message = "the daemon is of another version than this command; run `gatewayd restart`"
            raise ClientError("other_version", message) from None

    def _connect(self) -> Transport:
        with suppress(NotRunning):
            return Transport(self.socket, Lines(_MAX_REPLY_BYTES), self.timeout)
        message = "gatewayd is not running; start it with `gatewayd start`"
        if GRANT_DIR_VARIABLE in os.environ:
            message = "this terminal's grant has ended, or gatewayd is not running"
        elif self._uses_admin_socket:
            from gateway.system.lock import lock_holder

            paths = Paths()
            if len(bytes(paths.spare_admin_socket)) <= MAX_SOCKET_PATH:
                with suppress(ClientError):
                    return Transport(
                        paths.spare_admin_socket, Lines(_MAX_REPLY_BYTES), self.timeout
                    )
            if holder := lock_holder(paths.state):
                message = (
                    f"gatewayd (pid {holder.pid}) is starting, or has lost its socket; "
                    "if that lasts, run `gatewayd restart`"
                )
        raise NotRunning("not_running", message)

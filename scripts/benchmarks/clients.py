"""Lean blocking clients. Each decodes every reply and raises on a refusal, and does no more."""

import itertools
import socket
import subprocess
from contextlib import AbstractContextManager

from msgspec.json import decode, encode

_TIMEOUT = 120
_BUFFER = 1 << 16
_ids = itertools.count(1)


def connect(path):
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(_TIMEOUT)
    connection.connect(str(path))
    return connection


def _accepted(reply):
    if "error" in reply:
        raise RuntimeError(f"refused: {reply['error']}")
    return reply


class _Client(AbstractContextManager):
    def __init__(self, connection):
        self._socket, self._reader = connection, connection.makefile("rb", _BUFFER)

    def fileno(self):
        return self._socket.fileno()

    def __exit__(self, *_):
        self._reader.close()
        self._socket.close()


class _Lines(_Client):
    """A subclass gives `request`, which makes a frame, and `result`, which reads one reply."""

    def send(self, *frames):
        self._socket.sendall(b"\n".join([*map(encode, frames), b""]))

    def receive(self):
        return _accepted(decode(self._reader.readline()))

    def call(self, name, /, **params):
        self.send(self.request(name, params))
        return self.result()

    def batch(self, count, name, /, **params):
        """`count` calls in flight at once."""
        self.send(*(self.request(name, params) for _ in range(count)))
        return [self.result() for _ in range(count)]


class Pi(_Lines):
    def __init__(self, grant):
        descriptor = grant["pi"]
        super().__init__(connect(descriptor["endpoint"]["path"]))
        bind = {k: v for k, v in descriptor.items() if k not in ("endpoint", "binding")}
        bind |= descriptor["binding"]
        self._identity = {
            k: v for k, v in bind.items() if k not in ("capabilityHandle", "operations", "limits")
        }
        self.send(bind | {"kind": "bind"})
        self.receive()

    def request(self, name, params):
        key = f"r{next(_ids)}"
        call = {"requestId": key, "idempotencyKey": key, "operation": name, "payload": params}
        return {**self._identity, "kind": "invoke", **call}

    def result(self):
        return self.receive()["data"]


class Mcp(_Lines):
    """Starts a stdio server. Its stdio is a Unix socket, as under a Node.js host."""

    def __init__(self, command, **options):
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                command, stdin=theirs, stdout=theirs, stderr=subprocess.DEVNULL, **options
            )
        ours.settimeout(_TIMEOUT)
        super().__init__(ours)
        client = {"name": "bench", "version": "1"}
        hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
        self.send({"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": hello})
        self.receive()
        self.send({"jsonrpc": "2.0", "method": "notifications/initialized"})

    def request(self, name, params):
        call = {"name": name, "arguments": params}
        return {"jsonrpc": "2.0", "id": next(_ids), "method": "tools/call", "params": call}

    def result(self):
        result = self.receive()["result"]
        if result.get("isError"):
            raise RuntimeError(f"refused: {result['content']}")
        return result["content"][0]["text"]

    def __exit__(self, *_):
        super().__exit__()
        self.process.terminate()
        self.process.wait()


class Ee(_Client):
    def __init__(self, grant):
        super().__init__(connect(grant["ee"]["socket"]))
        self._workspace = grant["ee"]["workspace_id"]

    def call(self, method, /, **params):
        envelope = {"schema": "ee.daemon.request.v1", "agent_id": "bench"}
        ids = {"request_id": f"e{next(_ids)}", "workspace_id": self._workspace}
        body = encode({**envelope, **ids, "method": f"ee.daemon.{method}", "params": params})
        self._socket.sendall(len(body).to_bytes(4, "big") + body)
        size = int.from_bytes(self._reader.read(4), "big")
        return _accepted(decode(self._reader.read(size)))["result"]

    def search(self, query, **params):
        fixed = {"schema": "ee.daemon.search.request.v2", "workspacePath": self._workspace}
        return self.call("search", query=query, **fixed, **params)


class Nebula:
    """One connection for each request, as the protocol has it."""

    def __init__(self, grant):
        self._path, token = grant["nebula"]["socket"], grant["nebula"]["token"]
        self._envelope = {"protocol": "nebula.runtime", "version": 1, "token": token}

    def call(self, method, /, **params):
        with self.begin(method, **params) as line:
            return line.receive()["result"]

    def begin(self, method, /, **params):
        """Send a request, and return its connection."""
        line = _Lines(connect(self._path))
        line.send(self._envelope | {"id": f"n{next(_ids)}", "method": method, "params": params})
        return line

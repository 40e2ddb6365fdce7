"""Blocking clients that check each reply against the published contract."""

import itertools
import json
import socket

from tests.support import contracts

TIMEOUT = 30
_ids = itertools.count(1)


class Refusal(Exception):
    """An error reply. With `pytest.raises`, match on its code."""

    def __init__(self, error):
        super().__init__(f"{error['code']}: {error['message']}")
        self.code, self.message = error["code"], error["message"]
        self.details = error.get("details")


class Closed(Exception):
    """The daemon closed the connection without a reply."""


class Wire:
    def __init__(self, address):
        self.socket = socket.socket(
            socket.AF_INET if isinstance(address, tuple) else socket.AF_UNIX
        )
        try:
            self.socket.connect(address if isinstance(address, tuple) else str(address))
        except OSError:
            self.socket.close()
            raise
        self.socket.settimeout(TIMEOUT)  # Before, it would make a full backlog an error.
        self._file = self.socket.makefile("rb")

    def send_bytes(self, data):
        try:
            self.socket.sendall(data)
        except ConnectionError:
            raise Closed from None

    def send_line(self, frame):
        self.send_bytes(json.dumps(frame).encode() + b"\n")

    def read(self, size=None):
        """A line, or `size` bytes."""
        try:
            data = self._file.readline() if size is None else self._file.read(size)
        except ConnectionError:
            data = b""
        if not data:
            raise Closed
        return data

    def close(self):
        self._file.close()
        self.socket.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class Pi(Wire):
    """`changes` replace keys of the bind frame."""

    def __init__(self, descriptor, **changes):
        super().__init__(descriptor["endpoint"]["path"])
        bind = {k: v for k, v in descriptor.items() if k not in ("endpoint", "binding")}
        bind |= descriptor["binding"] | changes
        self.handle, self.limits = bind["capabilityHandle"], bind["limits"]
        self.identity = {
            k: v for k, v in bind.items() if k not in ("capabilityHandle", "operations", "limits")
        }
        self.send_line(bind | {"kind": "bind"})
        self.bound = self.receive()

    def receive(self):
        line = self.read()
        assert len(line) <= self.limits["maxResponseBytes"]
        assert self.handle.encode() not in line
        frame = json.loads(line)
        assert {key: frame[key] for key in self.identity} == self.identity
        definition = frame["kind"]
        if definition == "result":
            definition = f"result{frame['operation'][3:].title()}" if frame["ok"] else "errorResult"
        contracts.check(contracts.PI, frame, definition)
        return frame

    def invoke(self, operation, payload, key=None):
        """Send a call without waiting. Returns its request id."""
        request_id = f"r{next(_ids)}"
        ids = {"requestId": request_id, "idempotencyKey": key or f"k-{request_id}"}
        call = {"kind": "invoke", "operation": f"fs.{operation}", "payload": payload}
        self.send_line(self.identity | ids | call)
        return request_id

    def call(self, operation, key=None, **payload):
        request_id = self.invoke(operation, payload, key)
        reply = self.receive()
        assert reply["requestId"] == request_id
        if not reply["ok"]:
            raise Refusal(reply["error"])
        return reply["data"]


class Ee(Wire):
    def __init__(self, access):
        super().__init__(access["socket"])
        self.workspace = access["workspace_id"]

    def send_frame(self, body):
        self.send_bytes(len(body).to_bytes(4, "big") + body)

    def receive(self):
        return json.loads(self.read(int.from_bytes(self.read(4), "big")))

    def request(self, method, params, **changes):
        """The whole reply. `changes` replace keys of the envelope, and None removes one."""
        frame = {
            "schema": "ee.daemon.request.v1",
            "request_id": f"e{next(_ids)}",
            "agent_id": "test",
            "workspace_id": self.workspace,
            "method": f"ee.daemon.{method}",
            "params": params,
        } | changes
        self.send_frame(json.dumps({k: v for k, v in frame.items() if v is not None}).encode())
        return self.receive()

    def call(self, method, **params):
        reply = self.request(method, params)
        if "error" in reply:
            raise Refusal(reply["error"])
        return reply["result"]

    def search(self, query, **params):
        fixed = {"schema": "ee.daemon.search.request.v2", "workspacePath": self.workspace}
        return self.call("search", query=query, **fixed | params)


class Nebula:
    """One connection for each request, half closed after it, as the real clients do."""

    _BARE = {
        "runtime.snapshot": "snapshot",
        "pane.wait": "snapshot",
        "pane.read": "pane_read",
        "agents.list": "agents_result",
    }

    def __init__(self, access):
        self.address, self.token = access["socket"], access["token"]

    def begin(self, method, **params):
        """Send a request, and return the connection for `finish`."""
        wire = Wire(self.address)
        wire.method = method
        envelope = {"protocol": "nebula.runtime", "version": 1, "id": f"n{next(_ids)}"}
        wire.send_line(envelope | {"token": self.token, "method": method, "params": params})
        wire.socket.shutdown(socket.SHUT_WR)
        return wire

    def receive(self, wire):
        frame = json.loads(wire.read())
        contracts.check(contracts.NEBULA, frame, "event" if "event" in frame else "response")
        return frame

    def finish(self, wire):
        with wire:
            reply = self.receive(wire)
        if not reply["ok"]:
            raise Refusal(reply["error"])
        result = reply["result"]
        if wire.method in self._BARE:
            contracts.check(contracts.NEBULA, result, self._BARE[wire.method])
        for holder in (result, result.get("action", {})):
            for key, definition in (("snapshot", "snapshot"), ("agent", "managed_agent")):
                if key in holder:
                    contracts.check(contracts.NEBULA, holder[key], definition)
        return result

    def call(self, method, **params):
        return self.finish(self.begin(method, **params))

    def new_pane(self, **params):
        return self.call("tab.new", **params)["action"]["pane_id"]

    def panes(self, snapshot=None):
        windows = (snapshot or self.call("runtime.snapshot"))["windows"]
        return {p["id"]: p for w in windows for tab in w["tabs"] for p in tab["panes"]}

    def screen(self, pane):
        return self.call("pane.read", pane_id=pane, lines=2000)["text"]

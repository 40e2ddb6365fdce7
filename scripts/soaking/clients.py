"""Clients that check that each reply is to their request, and note which requests were answered."""

import itertools

from benchmarks import clients
from benchmarks.clients import connect
from msgspec.json import decode, encode

ID_PREFIX = "soak-"
_numbers = itertools.count(1)
answered = set()


class Refusal(Exception):
    """An error reply."""


class Crossed(Exception):
    """A reply to some other request."""


def _new_id():
    return f"{ID_PREFIX}{next(_numbers)}"


def _whole(data, complete):
    if not complete:
        raise ConnectionResetError("the daemon closed the connection")
    return decode(data)


def _line(reader):
    line = reader.readline()
    return _whole(line, line.endswith(b"\n"))


def _result(sent, reply, id_key, result_key):
    if reply[id_key] != sent:
        raise Crossed(sent, reply)
    answered.add(sent)
    if "error" in reply:
        raise Refusal(reply["error"])
    return reply[result_key]


def _exchange(path, request):
    request["id"] = _new_id()
    with connect(path) as connection, connection.makefile("rb") as reader:
        connection.sendall(encode(request) + b"\n")
        return _result(request["id"], _line(reader), "id", "result")


class Pi(clients.Pi):
    def __init__(self, grant):
        try:
            super().__init__(grant)
        except ConnectionError:
            if hasattr(self, "_reader"):  # It had connected.
                self.__exit__()
            raise

    def receive(self):
        return _line(self._reader)

    def begin(self, name, /, **params):
        key = _new_id()
        self.send(self.request(name, params) | {"requestId": key, "idempotencyKey": key})
        return key

    def call(self, name, /, **params):
        return _result(self.begin(name, **params), self.receive(), "requestId", "data")


class Ee(clients.Ee):
    def call(self, method, /, **params):
        key, envelope = _new_id(), {"schema": "ee.daemon.request.v1", "agent_id": "soak"}
        ids = {"request_id": key, "workspace_id": self._workspace}
        body = encode({**envelope, **ids, "method": f"ee.daemon.{method}", "params": params})
        self._socket.sendall(len(body).to_bytes(4, "big") + body)
        size = int.from_bytes(self._reader.read(4), "big")
        body = self._reader.read(size)
        return _result(key, _whole(body, 0 < size == len(body)), "request_id", "result")


class Nebula(clients.Nebula):
    def call(self, method, /, **params):
        return _exchange(self._path, self._envelope | {"method": method, "params": params})

    def new_pane(self):
        return self.call("tab.new")["action"]["pane_id"]


class Admin:
    def __init__(self, socket, directory):
        self._socket, self._directory = socket, str(directory)

    def call(self, method, /, **params):
        params["directory"] = self._directory
        return _exchange(self._socket, {"jsonrpc": "2.0", "method": method, "params": params})

    def grant(self, name, **options):
        return self.call("grant", name=name, **options)

    def revoke(self, name):
        return self.call("revoke", name=name)

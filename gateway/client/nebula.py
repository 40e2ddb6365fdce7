"""The client for terminals and agents, which speaks the Nebula Runtime API."""

import os
from collections.abc import Iterator
from typing import Any

import msgspec

from gateway.client.transport import DEFAULT_TIMEOUT, ClientError, Transport
from gateway.core.lines import Lines
from gateway.planes.admin.wire import NebulaAccess
from gateway.planes.framing import encode_line

Json = dict[str, Any]
_MAX_REPLY_BYTES = 256 << 20


class TerminalClient:
    """A client for panes and agents. Parameters and results are Nebula's, as plain dicts."""

    def __init__(self, access: NebulaAccess) -> None:
        self._access = access

    def call(self, method: str, /, **params: Any) -> Json:
        timeout = DEFAULT_TIMEOUT + params.get("timeout_ms", 0) / 1000
        with self._connect(None if method == "runtime.orchestrate" else timeout) as transport:
            return self._request(transport, method, params)

    def panes(self) -> list[Json]:
        """Every visible pane, each with its `window_id`, `tab_index` and `label` added."""
        return [
            pane | {"window_id": window["id"], "tab_index": tab["index"], "label": tab["label"]}
            for window in self.call("runtime.snapshot")["windows"]
            for tab in window["tabs"]
            for pane in tab["panes"]
        ]

    def snapshots(self) -> Iterator[Json]:
        """The current snapshot, then each change."""
        with self._connect(None) as transport:
            self._request(transport, "events.subscribe", {})
            while True:
                yield msgspec.json.decode(transport.receive())["data"]

    def _connect(self, timeout: float | None) -> Transport:
        return Transport(self._access.socket, Lines(_MAX_REPLY_BYTES), timeout)

    def _request(self, transport: Transport, method: str, params: Json) -> Json:
        envelope = {"protocol": "nebula.runtime", "version": 1, "id": os.urandom(4).hex()}
        request = envelope | {"token": self._access.token, "method": method, "params": params}
        reply = msgspec.json.decode(transport.exchange(encode_line(request)))
        if error := reply.get("error"):
            raise ClientError(error["code"], error["message"], error.get("details"))
        result: Json = reply["result"]
        return result

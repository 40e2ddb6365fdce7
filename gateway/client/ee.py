"""The client for a workspace's memories, which speaks the ee daemon RPC."""

import os
from typing import Any

import msgspec

from gateway.client.transport import DEFAULT_TIMEOUT, ClientError, Transport
from gateway.planes.admin.wire import EeAccess
from gateway.planes.ee.codec import EeCodec, encode_frame

_SCHEMAS = {
    "search": "ee.daemon.search.request.v2",
    "orient_hook": "ee.daemon.orient_hook.request.v1",
    "recall": "ee.daemon.recall.request.v1",
}


def complete_params(method: str, params: dict[str, Any], workspace: str) -> dict[str, Any]:
    """Add the parameters that are the same in every request."""
    fixed = {"schema": _SCHEMAS[method]} if method in _SCHEMAS else {}
    return fixed | ({"workspacePath": workspace} if method == "search" else {}) | params


class MemoryClient:
    """A client for memories. Parameters and results are the ee protocol's, as plain dicts."""

    def __init__(self, access: EeAccess, agent_id: str = "python") -> None:
        self._access, self._agent_id = access, agent_id

    def call(self, method: str, /, **params: Any) -> dict[str, Any]:
        """Call `ee.daemon.METHOD`. The parameters `schema` and `workspacePath` are filled in."""
        request = {
            "schema": "ee.daemon.request.v1",
            "request_id": os.urandom(4).hex(),
            "agent_id": self._agent_id,
            "workspace_id": self._access.workspace_id,
            "method": f"ee.daemon.{method}",
            "params": complete_params(method, params, self._access.workspace_id),
        }
        with Transport(self._access.socket, EeCodec(), DEFAULT_TIMEOUT) as transport:
            reply = msgspec.json.decode(transport.exchange(encode_frame(request)))
        if error := reply.get("error"):
            raise ClientError(error["code"], error["message"])
        result: dict[str, Any] = reply["result"]
        return result

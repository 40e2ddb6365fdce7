"""The server of the admin plane, which decodes each request and dispatches it.

A request on the admin socket acts as the owner, and one on a control socket as that socket's grant.
"""

from contextlib import ExitStack, closing
from functools import partial

import msgspec

from gateway.core.decoding import decode_json
from gateway.core.dispatcher import Call, Dispatcher, User
from gateway.core.errors import (
    Denied,
    GatewayError,
    InternalError,
    Invalid,
    NotFound,
    invalid_params,
)
from gateway.core.grants import Grant
from gateway.core.lines import Lines
from gateway.core.progress import Progress
from gateway.core.text import encodable
from gateway.core.workspaces import Root
from gateway.planes.admin import agents, checks, daemon, grants, history, memory, network, wire  # noqa: F401  They fill METHODS.
from gateway.planes.admin.context import METHODS, AdminServices, Context
from gateway.planes.channel import Channel, Inspector
from gateway.planes.conversation import converse
from gateway.planes.framing import encode_line
from gateway.system.reasons import Reason
from gateway.system.sockets import Connection

__all__ = ["METHODS", "AdminPlane"]

_requests = msgspec.json.Decoder(wire.Request)
_CODES = {
    Reason.INVALID_REQUEST: -32600,
    Reason.METHOD_NOT_FOUND: -32601,
    Reason.STALE_BASELINE: -32011,
    Reason.INVALID_CHANGESET: -32013,
}


def _refusal(error: GatewayError, request_id: wire.RequestId | None = None) -> wire.Response:
    match error:
        case Invalid():
            code = -32602
        case InternalError():
            code = -32603
        case Denied() if not isinstance(error, NotFound):
            code = -32012
        case _:
            code = -32000
    data = wire.ErrorData(error.reason, error.details)
    problem = wire.Error(_CODES.get(error.reason, code), encodable(str(error)), data)
    return wire.Response("2.0", request_id, error=problem)


def _decode(call: Call, line: bytes) -> wire.Request:
    try:
        return decode_json(_requests, line)
    except Invalid:
        call.check_peer()  # Another user is refused for being one, whatever it sent.
        raise


class AdminPlane:
    """The server of `admin.sock`, for which `caller` is None, and of every control socket."""

    def __init__(
        self, dispatcher: Dispatcher, host: AdminServices, inspector: Inspector | None
    ) -> None:
        self._dispatcher, self._host, self._inspector = dispatcher, host, inspector

    async def serve(self, caller: Grant | None, connection: Connection) -> None:
        channel = Channel(connection, Lines(wire.MAX_LINE_BYTES), encode_line, self._inspector)

        async def progress(text: str) -> None:
            notification = wire.Notification(
                "2.0", "progress", wire.ProgressParams(encodable(text))
            )
            await channel.send(encode_line(notification))

        async def answer(call: Call, line: bytes) -> bool:
            request_id = None
            try:
                with call:
                    request = _decode(call, line)
                    request_id = request.id
                    result = await self._dispatch(call, connection, caller, request, progress)
                    reply = channel.encode(wire.Response("2.0", request_id, result), call.method)
            except GatewayError as error:
                reply = channel.encode(_refusal(error, request_id))
            await channel.send(reply)
            return True

        await converse(self._dispatcher, "admin", caller, channel, answer, _refusal)

    async def _dispatch(
        self,
        call: Call,
        connection: Connection,
        caller: Grant | None,
        request: wire.Request,
        progress: Progress,
    ) -> object:
        call.method = request.method
        call.request_id = str(request.id)
        call.check_peer()
        with ExitStack() as opened:
            user = User(partial(self._locate, opened))
            admitted = call.admit(METHODS.find(request.method), caller or user, request.params)
            context = Context(self._host, call, connection.peer, admitted.granted, progress)
            return await admitted.run(context, connection.wait_hung_up)

    def _locate(
        self, opened: ExitStack, params: wire.InWorkspace | wire.HookParams
    ) -> tuple[Grant, Root | None]:
        """Which workspace a request on the admin socket is about, and which worktree of it."""
        host = self._host
        if isinstance(params, wire.HookParams):
            return host.terminals.workspace_owner_of(params.pane_id), None
        if params.directory is None and len(host.registry.owners) != 1:
            raise invalid_params("`directory` is needed to find the workspace")
        directory = params.directory or next(iter(host.registry.owners))
        is_revoke = isinstance(params, wire.RevokeParams)  # It must work after a move too.
        owner, top = host.workspaces.locate(directory, for_revoke=is_revoke)
        return owner, None if top == owner.root.path else opened.enter_context(closing(Root(top)))

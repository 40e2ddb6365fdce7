"""The admin socket speaks for the owner, and each control socket for its grant."""

from contextlib import ExitStack, closing
from functools import partial

import msgspec

from gateway.core.config import Action
from gateway.core.errors import Denied, GatewayError, InternalError, Invalid, Rule, invalid_params
from gateway.core.gate import Call
from gateway.core.grants import Grant
from gateway.core.lines import Lines
from gateway.core.text import encodable
from gateway.core.workspaces import Root
from gateway.planes.admin import agents, checks, daemon, grants, memory, running, wire  # noqa: F401  They fill METHODS.
from gateway.planes.admin.context import METHODS, OWNER_ONLY, Context, Host
from gateway.planes.channel import Channel, Inspector
from gateway.planes.conversation import converse
from gateway.planes.framing import decode_json, encode_line
from gateway.planes.waiting import while_wanted
from gateway.system.sockets import Connection

__all__ = ["METHODS", "AdminPlane"]

_requests = msgspec.json.Decoder(wire.Request)
_CODES = {
    "invalid_request": -32600,
    "method_not_found": -32601,
    "stale_baseline": -32011,
    "invalid_changeset": -32013,
}


def _refusal(error: GatewayError, request_id: wire.RequestId | None = None) -> wire.Response:
    match error:
        case Invalid():
            code = -32602
        case InternalError():
            code = -32603
        case Denied():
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
        call.admit()  # A stranger is refused as one, whatever it sent.
        raise


class AdminPlane:
    def __init__(self, host: Host, inspector: Inspector | None) -> None:
        self._host, self._gate, self._inspector = host, host.gate, inspector

    async def serve(self, caller: Grant | None, connection: Connection) -> None:
        channel = Channel(connection, Lines(wire.MAX_LINE_BYTES), encode_line, self._inspector)

        async def answer(call: Call, line: bytes) -> bool:
            request_id = None
            try:
                with call:
                    request = _decode(call, line)
                    request_id = request.id
                    result = await self._dispatch(call, connection, caller, request)
                    reply = channel.encode(wire.Response("2.0", request_id, result), call.method)
            except GatewayError as error:
                reply = channel.encode(_refusal(error, request_id))
            await channel.send(reply)
            return True

        await converse(self._gate, "admin", caller, channel, answer, _refusal)

    async def _dispatch(
        self, call: Call, connection: Connection, caller: Grant | None, request: wire.Request
    ) -> object:
        call.method, call.request_id = request.method, str(request.id)
        call.admit()
        method = METHODS.find(request.method)
        authority = call.authorize(caller, method.action) if caller else None
        if caller and OWNER_ONLY in method.traits:
            raise Denied(
                "owner_only",
                f"{method.name} is for the owner (rule: no way up); run it outside this grant",
                Rule("no_way_up"),
            )
        params = method.decode(request.params)
        with ExitStack() as stack:
            if not caller and isinstance(params, wire.InWorkspace):
                registry = self._host.registry
                if params.directory is None and len(registry.owners) != 1:
                    raise invalid_params("`directory` is needed to find the workspace")
                owner, top = registry.locate(params.directory or next(iter(registry.owners)))
                root = None if top == owner.root.path else stack.enter_context(closing(Root(top)))
                authority = call.authorize(owner, method.action, root)
            if method.changes:
                call.require_log()
            if authority:
                stack.enter_context(authority.grant.hold())
            context = Context(self._host, call, connection.peer, caller, authority)
            work = partial(method.handler, context, params)
            if method.action is Action.CHECKS:  # A check holds its providers while it runs.
                return await while_wanted(self._gate, connection, work)
            return await work()

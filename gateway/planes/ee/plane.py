"""The server of the ee sockets. Each socket belongs to one grant, and is the credential."""

import time
from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

import msgspec
import trio
from msgspec import UNSET

from gateway.core.decoding import decode_json
from gateway.core.dispatcher import Call, Dispatcher
from gateway.core.errors import Denied, GatewayError, Invalid, NotFound, StorageError
from gateway.core.grants import Grant
from gateway.planes.channel import Channel, Inspector
from gateway.planes.conversation import converse
from gateway.planes.ee import wire
from gateway.planes.ee.codec import EeCodec, encode_frame
from gateway.planes.ee.methods import METHODS, SHUTDOWN, Context, Statistics, require_workspace
from gateway.planes.framing import salvage
from gateway.services.memory.service import Memories
from gateway.system.reasons import Reason
from gateway.system.sockets import Connection

_SHUTDOWN_REPLY_SECONDS = 1
_requests = msgspec.json.Decoder(wire.Request)
_CODES = {
    Reason.INVALID_REQUEST: "daemon_invalid_request",
    Reason.FRAME_INCOMPLETE: "daemon_invalid_request",
    Reason.FRAME_STALLED: "daemon_invalid_request",
    Reason.FRAME_TOO_LARGE: "daemon_frame_too_large",
    Reason.METHOD_NOT_FOUND: "daemon_unknown_method",
    Reason.TOO_MANY_MEMORIES: "daemon_storage_error",
    Reason.MEMORY_QUOTA: "daemon_storage_error",
    Reason.STORE_DELETED: "daemon_storage_error",
    Reason.SECRET_REFUSED: "daemon_secret_refused",
}


def _error(error: GatewayError) -> wire.Error:
    match error:
        case Denied():
            code = "daemon_method_unauthorized"
        case Invalid() | NotFound():
            code = "daemon_invalid_params"
        case StorageError():
            code = "daemon_storage_error"
        case _:
            code = "daemon_internal_error"
    return wire.Error(_CODES.get(error.reason, code), str(error))


def _response(error: GatewayError | None = None) -> wire.Response:
    problem = _error(error) if error else UNSET
    return wire.Response("ee.daemon.response.v1", "unknown", "unknown", error=problem)


class EePlane:
    """The server of every grant's ee socket."""

    def __init__(
        self, dispatcher: Dispatcher, memories: Memories, inspector: Inspector | None
    ) -> None:
        self._dispatcher, self._memories, self._inspector = dispatcher, memories, inspector
        self._statistics: WeakKeyDictionary[Grant, Statistics] = WeakKeyDictionary()

    def track(self, grant: Grant) -> None:
        if grant.owner not in self._statistics:
            self._statistics[grant.owner] = Statistics()

    async def serve(
        self, grant: Grant, close_endpoint: Callable[[], None], connection: Connection
    ) -> None:
        channel = Channel(connection, EeCodec(), encode_frame, self._inspector)

        async def answer(call: Call, frame: bytes) -> bool:
            response, started = _response(), time.perf_counter()
            try:
                with call:
                    response.result = await self._dispatch(call, grant, frame, response)
                    reply = channel.encode(response, call.method)
            except GatewayError as error:
                response.result, response.error = UNSET, _error(error)
                reply = channel.encode(response)
            failed = response.error is not UNSET
            if method := METHODS.get(call.method):
                seconds = time.perf_counter() - started
                self._statistics[grant.owner].record(method.name, seconds, failed=failed)
                if method.name == SHUTDOWN and not failed:
                    close_endpoint()  # This task too is cancelled, so the reply is shielded.
                    with trio.CancelScope(shield=True, relative_deadline=_SHUTDOWN_REPLY_SECONDS):
                        await channel.send(reply)
                    return False
            await channel.send(reply)
            return True

        await converse(self._dispatcher, "ee", grant, channel, answer, _response)

    async def _dispatch(
        self, call: Call, grant: Grant, frame: bytes, response: wire.Response
    ) -> object:
        try:
            request = decode_json(_requests, frame)
        except Invalid:
            for key, value in salvage(frame, "request_id", "agent_id", "workspace_id").items():
                if isinstance(value, str) and 0 < len(value) <= 256:
                    setattr(response, key, value)
            call.check_peer()
            raise
        call.method, call.request_id = request.method, request.request_id
        response.request_id, response.agent_id = request.request_id, request.agent_id
        response.workspace_id = request.workspace_id
        call.check_peer()
        in_workspace = partial(
            require_workspace, claimed=request.workspace_id or "", field="workspace_id"
        )
        admitted = call.admit(
            METHODS.find(request.method), grant, request.params, also=in_workspace
        )
        statistics = self._statistics[grant.owner]
        return await admitted.run(
            Context(call, self._memories, statistics, request.agent_id, admitted.granted)
        )

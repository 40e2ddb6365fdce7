"""The server of Nebula connections: one request, one response, and a subscription's events."""

from contextlib import ExitStack, suppress
from functools import partial

import trio

from gateway.core.config import Action
from gateway.core.credentials import Credentials
from gateway.core.dispatcher import Call, Dispatcher
from gateway.core.errors import (
    Cancelled,
    GatewayError,
    Invalid,
    NotFound,
    Unavailable,
)
from gateway.core.grants import Grant
from gateway.core.lines import FrameTooLarge
from gateway.core.methods import Effect, MethodTable, Who
from gateway.planes.channel import Channel, Inspector
from gateway.planes.connections import Connections
from gateway.planes.framing import encode_line
from gateway.planes.nebula import agents, orchestrate, panes, runtime, windows, wire  # noqa: F401  They fill METHODS.
from gateway.planes.nebula.codec import Legacy, NebulaCodec, decode_request, read_claim
from gateway.planes.nebula.context import METHODS, Context, wire_error
from gateway.services.agents.service import Agents
from gateway.services.terminal.service import Terminals
from gateway.system.reasons import Reason
from gateway.system.sockets import Connection

__all__ = ["METHODS", "NebulaPlane"]

IO_SECONDS = 5
MAX_CONNECTIONS_PER_GRANT = 64
# Errors that are answered before the token has been checked. Any other closes in silence.
_ANSWERED_TO_ANYONE = (Reason.FRAME_TOO_LARGE, Reason.INVALID_REQUEST, Reason.WORKSPACE_REPLACED)

LEGACY_VERBS: MethodTable[Context] = MethodTable()


@LEGACY_VERBS.add("PING", Who.ANY_GRANT, Effect.READS)
async def ping(context: Context, params: None) -> None:
    """Do nothing: a PING only asks whether its token is good."""


@LEGACY_VERBS.add("ATTACH", Action.TERMINAL, Effect.CHANGES)
async def attach(context: Context, params: None) -> None:
    with suppress(NotFound):
        await context.terminals.control(context.authority, None).focus(keep_zoom=True)


class NebulaPlane:
    """The server of `nebula.sock`, and of the loopback port if there is one."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        credentials: Credentials,
        connections: Connections,
        terminals: Terminals,
        agent_service: Agents,
        inspector: Inspector | None,
    ) -> None:
        self._dispatcher = dispatcher
        self._credentials = credentials
        self._connections = connections
        self._terminals = terminals
        self._agents = agent_service
        self._inspector = inspector

    async def serve(self, connection: Connection) -> None:
        channel = Channel(connection, NebulaCodec(), encode_line, self._inspector, IO_SECONDS)
        call = self._dispatcher.call("nebula", connection.peer)
        response = wire.Response(wire.PROTOCOL, wire.VERSION, id="unknown", ok=False)
        try:
            call.check_peer()
            line = await channel.receive(IO_SECONDS)
        except GatewayError as error:
            call.reject(error)
            if isinstance(error, FrameTooLarge):
                response.error = wire_error(error)
                await channel.send(channel.encode(response))
                await _discard_input(connection)
            return
        if line is not None:
            with ExitStack() as until_closed:
                await self._answer(call, channel, line, response, until_closed)

    async def _answer(
        self, call: Call, channel: Channel, line: bytes, response: wire.Response, stack: ExitStack
    ) -> None:
        connection, is_answered = channel.connection, False
        try:
            with call:
                claim = read_claim(line)
                if isinstance(claim, Legacy):
                    if claim.verb not in LEGACY_VERBS:
                        raise Invalid(
                            Reason.UNKNOWN_VERB, "the line is neither JSON nor a legacy verb"
                        )
                    call.method = claim.verb
                    grant = await self._identify(call, claim.token, connection, stack)
                    method, params = LEGACY_VERBS[claim.verb], None
                else:
                    call.request_id = claim.id if isinstance(claim.id, str) else None
                    call.method = claim.method if isinstance(claim.method, str) else "unknown"
                    grant = await self._identify(call, claim.token, connection, stack)
                    response.id = claim.id if isinstance(claim.id, str) else "unknown"
                    is_answered = True
                    request = decode_request(line)
                    method, params = METHODS.find(request.method), request.params
                admitted = call.admit(method, grant, params)
                context = Context(call, admitted.authority, self._terminals, self._agents, stack)
                response.result = await admitted.run(context, connection.wait_hung_up)
                response.ok = True
                reply = channel.encode(response, call.method) if is_answered else b"OK\n"
        except GatewayError as error:
            if is_answered or error.reason in _ANSWERED_TO_ANYONE:
                failure = wire.Response(wire.PROTOCOL, wire.VERSION, id=response.id, ok=False)
                failure.error = wire_error(error)
                await channel.send(channel.encode(failure))
            return
        await channel.send(reply)
        if context.events:
            try:
                with grant.hold("a subscription"):
                    stream = partial(_stream, context, channel)
                    await self._dispatcher.while_wanted(connection.wait_hung_up, stream)
            except* (Cancelled, Unavailable):
                pass  # A stream has no frame for its end.

    async def _identify(
        self, call: Call, token: object, connection: Connection, until_closed: ExitStack
    ) -> Grant:
        text = token if isinstance(token, str) else ""
        grant = await self._credentials.grant_for_token(call, text)
        until_closed.enter_context(
            self._connections.counted(connection, grant, "nebula", MAX_CONNECTIONS_PER_GRANT)
        )
        return grant


async def _stream(context: Context, channel: Channel) -> None:
    assert context.events
    async for snapshot in context.events:
        event = wire.Event(
            wire.PROTOCOL, wire.VERSION, "runtime.snapshot", snapshot.revision, snapshot
        )
        await channel.send(channel.encode(event))


async def _discard_input(connection: Connection) -> None:
    """Read and drop input for a moment.

    Closing with input unread would reset the connection, and the client would lose our answer.
    """
    with trio.move_on_after(1):
        while await connection.receive():
            pass

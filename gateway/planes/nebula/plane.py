"""Serving one Nebula connection: one request, one response, and for a subscription its events."""

from contextlib import ExitStack, suppress
from functools import partial

import trio

from gateway.core.config import Action
from gateway.core.credentials import Credentials
from gateway.core.errors import Cancelled, GatewayError, Invalid, NotFound, Unavailable
from gateway.core.gate import Call, Gate
from gateway.core.grants import Grant
from gateway.core.lines import FrameTooLarge
from gateway.planes.channel import Channel, Inspector
from gateway.planes.framing import encode_line
from gateway.planes.headcount import Headcount
from gateway.planes.nebula import agents, orchestrate, panes, runtime, windows, wire  # noqa: F401  They fill METHODS.
from gateway.planes.nebula.codec import Legacy, NebulaCodec, decode_request, read_claim
from gateway.planes.nebula.context import METHODS, WAITS, Context, wire_error
from gateway.planes.waiting import while_wanted
from gateway.services.agents.service import Agents
from gateway.services.terminal.service import Terminals
from gateway.system.sockets import Connection

__all__ = ["METHODS", "NebulaPlane"]

IO_SECONDS = 5
MAX_CONNECTIONS_PER_GRANT = 64
# Errors that are answered before the token has been checked. Any other closes in silence.
_ANSWERED_TO_ANYONE = ("frame_too_large", "invalid_request")


class NebulaPlane:
    def __init__(
        self,
        gate: Gate,
        credentials: Credentials,
        terminals: Terminals,
        agent_service: Agents,
        inspector: Inspector | None,
    ) -> None:
        self._gate, self._credentials, self._terminals = gate, credentials, terminals
        self._agents, self._inspector = agent_service, inspector
        self._connections = Headcount()

    async def serve(self, connection: Connection) -> None:
        channel = Channel(connection, NebulaCodec(), encode_line, self._inspector, IO_SECONDS)
        call = self._gate.call("nebula", connection.peer)
        response = wire.Response(wire.PROTOCOL, wire.VERSION, "unknown", False)
        try:
            call.admit()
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
        context = None
        try:
            with call:
                claim = read_claim(line)
                if isinstance(claim, Legacy):
                    await self._obey(call, claim)
                    reply = b"OK\n"
                else:
                    call.request_id = claim.id if isinstance(claim.id, str) else None
                    call.method = claim.method if isinstance(claim.method, str) else "unknown"
                    grant = await self._identify(call, claim.token, stack)
                    response.id = claim.id if isinstance(claim.id, str) else "unknown"
                    context = Context(
                        call, call.authorize(grant), self._terminals, self._agents, stack
                    )
                    response.result = await self._dispatch(context, channel.connection, line)
                    response.ok = True
                    reply = channel.encode(response, call.method)
        except GatewayError as error:
            if not context and error.reason not in (*_ANSWERED_TO_ANYONE, "workspace_replaced"):
                return
            failure = wire.Response(wire.PROTOCOL, wire.VERSION, response.id, False)
            failure.error = wire_error(error)
            await channel.send(channel.encode(failure))
            return
        await channel.send(reply)
        if context and context.events:
            try:
                with context.authority.grant.hold():
                    stream = partial(_stream, context, channel)
                    await while_wanted(self._gate, channel.connection, stream)
            except* (Cancelled, Unavailable):
                pass  # A stream has no frame for its end.

    async def _identify(self, call: Call, token: object, stack: ExitStack) -> Grant:
        grant = await self._credentials.grant_for_token(
            call, token if isinstance(token, str) else ""
        )
        call.record = grant.record
        if self._connections[grant] >= MAX_CONNECTIONS_PER_GRANT:
            message = f"a grant has at most {MAX_CONNECTIONS_PER_GRANT} connections at once"
            raise Unavailable("too_many_connections", message)
        stack.enter_context(self._connections.counting(grant))
        return grant

    async def _dispatch(self, context: Context, connection: Connection, line: bytes) -> object:
        request = decode_request(line)
        method = METHODS.find(request.method)
        if method.action:
            context.authority.require(method.action)
        params = method.decode(request.params)
        if method.changes:
            context.call.require_log()
        with context.authority.grant.hold():
            if WAITS in method.traits and getattr(params, "wait", True):
                return await while_wanted(
                    self._gate, connection, lambda: method.handler(context, params)
                )
            return await method.handler(context, params)

    async def _obey(self, call: Call, legacy: Legacy) -> None:
        if legacy.verb not in ("PING", "ATTACH"):
            raise Invalid("unknown_verb", "the line is neither JSON nor a legacy verb")
        call.method = legacy.verb
        grant = await self._credentials.grant_for_token(call, legacy.token)
        authority = call.authorize(grant, Action.TERMINAL if legacy.verb == "ATTACH" else None)
        if legacy.verb == "ATTACH":
            arrangement = self._terminals.arrangement
            with grant.hold(), suppress(NotFound):
                await arrangement.focus(
                    arrangement.default_pane(authority, None, None), keep_zoom=True
                )


async def _stream(context: Context, channel: Channel) -> None:
    assert context.events
    async for snapshot in context.events:
        event = wire.Event(
            wire.PROTOCOL, wire.VERSION, "runtime.snapshot", snapshot.revision, snapshot
        )
        await channel.send(channel.encode(event))


async def _discard_input(connection: Connection) -> None:
    """Closing on unread input would reset the connection, and take our answer with it."""
    with trio.move_on_after(1):
        while await connection.receive():
            pass

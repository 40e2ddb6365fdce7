"""Descriptors, and the bind that turns one into a session."""

from contextlib import ExitStack
from typing import NamedTuple

import msgspec

from gateway import __version__
from gateway.core.authority import Authority
from gateway.core.credentials import Credentials
from gateway.core.dispatcher import Call, Dispatcher
from gateway.core.errors import Denied, GatewayError, Invalid, Rule, invalid_params
from gateway.core.grants import Grant
from gateway.core.methods import Effect, MethodTable, Who
from gateway.core.settings import Settings
from gateway.core.text import CONTROL_CHARACTER
from gateway.planes.channel import STALL_SECONDS, Channel, Inspector
from gateway.planes.connections import Connections
from gateway.planes.framing import encode_json, encode_line
from gateway.planes.pi import wire
from gateway.planes.pi.codec import PiCodec, decode_request
from gateway.planes.pi.operations import OPERATIONS
from gateway.planes.pi.session import Session
from gateway.services.files.search import Searcher
from gateway.services.files.writes import Writer
from gateway.system.reasons import Reason
from gateway.system.sockets import Connection

_MAX_HOST_UNITS = 128


class _Terms(msgspec.Struct):
    """What a descriptor promised. Stored with its handle, so it outlives an upgrade."""

    adapter_version: str
    host: str
    limits: wire.Limits


class _Binder(NamedTuple):
    authority: Authority
    credentials: Credentials
    terms: _Terms


BINDING: MethodTable[_Binder] = MethodTable()


# It spends the handle, but reading must go on while the log's disk is full.
@BINDING.add("bind", Who.ANY_GRANT, Effect.READS)
async def bind(context: _Binder, params: wire.Bind) -> None:
    grant, terms = context.authority.grant, context.terms
    asked, offered = msgspec.structs.astuple(params.limits), msgspec.structs.astuple(terms.limits)
    agrees = {
        "adapterId": params.adapter_id == wire.ADAPTER_ID,
        "adapterVersion": params.adapter_version == terms.adapter_version,
        "hostInstanceId": params.host_instance_id == terms.host,
        "sessionId": params.session_id == grant.name,
        "generation": params.generation == grant.generation,
        # A host may narrow a descriptor, never widen it.
        "operations": set(params.operations) <= set(_operations_of(grant)),
        "limits": all(a <= o for a, o in zip(asked, offered, strict=True)),
    }
    if wrong := [name for name, agreed in agrees.items() if not agreed]:
        raise Denied(
            Reason.BINDING_MISMATCH,
            f"{', '.join(wrong)} of the bind differs from the descriptor of its handle; "
            "bind with the descriptor as `gatewayd grant --json` printed it",
            Rule("credential"),
        )
    await context.credentials.spend_handle(params.capability_handle)


class PiPlane:
    """The server of `pi.sock`. It issues descriptors, and binds them to sessions."""

    def __init__(
        self,
        settings: Settings,
        dispatcher: Dispatcher,
        credentials: Credentials,
        connections: Connections,
        writer: Writer,
        inspector: Inspector | None,
    ) -> None:
        self._settings, self._dispatcher, self._credentials = settings, dispatcher, credentials
        self._connections, self._inspector = connections, inspector
        self._searcher, self._writer = Searcher(settings.programs), writer

    def is_bound(self, grant: Grant) -> bool:
        return self._connections.has(grant, "pi")

    async def describe(self, authority: Authority, host: str) -> wire.Descriptor | None:
        """A descriptor with a new handle, or None for a grant without files."""
        if len(host.encode("utf-16-le")) > 2 * _MAX_HOST_UNITS or CONTROL_CHARACTER.search(host):
            raise invalid_params("a Pi host id is at most 128 UTF-16 units, without controls")
        grant, operations = authority.grant, _operations_of(authority.grant)
        if not operations:
            return None
        limits = wire.Limits(**msgspec.structs.asdict(self._settings.config.pi))
        terms = encode_json(_Terms(__version__, host, limits))
        handle = await self._credentials.mint_handle(grant, terms)
        endpoint = wire.Endpoint("unix", str(self._settings.paths.pi_socket))
        binding = wire.Binding(host, grant.name, grant.generation, handle)
        return wire.Descriptor(
            "1.0", wire.ADAPTER_ID, __version__, endpoint, binding, operations, limits
        )

    async def serve(self, connection: Connection) -> None:
        codec = PiCodec()
        channel = Channel(connection, codec, encode_line, self._inspector)
        call = self._dispatcher.call("pi", connection.peer, "bind")
        try:
            call.check_peer()
            line = await channel.receive(STALL_SECONDS)
        except GatewayError as error:
            call.reject(error)
            return
        if line is None:
            return
        with ExitStack() as stack:
            try:
                with call:
                    grant, frame = await self._bind(call, line, connection, stack)
            except GatewayError:
                return  # The protocol has no frame that refuses a bind.
            codec.limit = frame.limits.max_request_bytes
            with grant.hold("a Pi session"):
                bound = wire.Bound(*frame.identity(), frame.operations, frame.limits)
                await channel.send(channel.encode(bound))
                session = Session(
                    self._dispatcher, grant, channel, frame, self._searcher, self._writer
                )
                await session.serve()

    async def _bind(
        self, call: Call, line: bytes, connection: Connection, until_closed: ExitStack
    ) -> tuple[Grant, wire.Bind]:
        frame = decode_request(line)
        if not isinstance(frame, wire.Bind):
            raise Invalid(Reason.NOT_BOUND, "the first frame must be a bind")
        grant, stored = await self._credentials.grant_for_handle(call, frame.capability_handle)
        until_closed.enter_context(self._connections.counted(connection, grant, "pi"))
        admitted = call.admit(BINDING["bind"], grant, frame)
        terms = msgspec.json.decode(stored, type=_Terms)
        await admitted.run(_Binder(admitted.authority, self._credentials, terms))
        return grant, frame


def _operations_of(grant: Grant) -> list[wire.Operation]:
    names = [name for name, method in OPERATIONS.items() if method.action in grant.rules.actions]
    return msgspec.convert(names, list[wire.Operation])

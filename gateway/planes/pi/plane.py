"""Descriptors, and the bind that turns one into a session."""

import msgspec

from gateway import __version__
from gateway.core.credentials import Credentials
from gateway.core.errors import Denied, GatewayError, Invalid, Rule, invalid_params
from gateway.core.gate import Call, Gate
from gateway.core.grants import Grant
from gateway.core.text import CONTROL_CHARACTER
from gateway.planes.channel import STALL_SECONDS, Channel, Inspector
from gateway.planes.framing import encode_json, encode_line
from gateway.planes.headcount import Headcount
from gateway.planes.pi import wire
from gateway.planes.pi.codec import PiCodec, decode_request
from gateway.planes.pi.operations import OPERATIONS
from gateway.planes.pi.session import Session
from gateway.services.files.search import Searcher
from gateway.services.files.writing import Writer
from gateway.system.sockets import Connection

_MAX_HOST_UNITS = 128


class _Terms(msgspec.Struct):
    """What a descriptor promised. Stored with its handle, so it outlives an upgrade."""

    adapter_version: str
    host: str
    limits: wire.Limits


class PiPlane:
    def __init__(
        self,
        gate: Gate,
        credentials: Credentials,
        socket_path: str,
        writer: Writer,
        inspector: Inspector | None,
    ) -> None:
        self._gate, self._credentials, self._socket_path = gate, credentials, socket_path
        self._searcher, self._writer, self._inspector = Searcher(), writer, inspector
        self._bindings = Headcount()

    def is_bound(self, grant: Grant) -> bool:
        return grant in self._bindings

    async def describe(self, grant: Grant, host: str) -> wire.Descriptor | None:
        """A descriptor with a new handle, or None for a grant without files."""
        if len(host.encode("utf-16-le")) > 2 * _MAX_HOST_UNITS or CONTROL_CHARACTER.search(host):
            raise invalid_params("a Pi host id is at most 128 UTF-16 units, without controls")
        operations = _operations_of(grant)
        if not operations:
            return None
        limits = wire.Limits(**msgspec.structs.asdict(self._gate.config.pi))
        terms = encode_json(_Terms(__version__, host, limits))
        handle = await self._credentials.mint_handle(grant, terms)
        endpoint = wire.Endpoint("unix", self._socket_path)
        binding = wire.Binding(host, grant.name, grant.generation, handle)
        return wire.Descriptor(
            "1.0", wire.ADAPTER_ID, __version__, endpoint, binding, operations, limits
        )

    async def serve(self, connection: Connection) -> None:
        codec = PiCodec()
        channel = Channel(connection, codec, encode_line, self._inspector)
        call = self._gate.call("pi", connection.peer, "bind")
        try:
            call.admit()
            line = await channel.receive(STALL_SECONDS)
        except GatewayError as error:
            call.reject(error)
            return
        if line is None:
            return
        try:
            with call:
                grant, bind = await self._bind(call, line)
        except GatewayError:
            return  # The protocol has no frame that refuses a bind.
        codec.limit = bind.limits.max_request_bytes
        with grant.hold(), self._bindings.counting(grant):
            bound = wire.Bound(*bind.identity(), bind.operations, bind.limits)
            await channel.send(channel.encode(bound))
            await Session(self._gate, grant, channel, bind, self._searcher, self._writer).serve()

    async def _bind(self, call: Call, line: bytes) -> tuple[Grant, wire.Bind]:
        bind = decode_request(line)
        if not isinstance(bind, wire.Bind):
            raise Invalid("not_bound", "the first frame must be a bind")
        grant, stored = await self._credentials.grant_for_handle(call, bind.capability_handle)
        call.authorize(grant)
        terms = msgspec.json.decode(stored, type=_Terms)
        asked, offered = msgspec.structs.astuple(bind.limits), msgspec.structs.astuple(terms.limits)
        agrees = {
            "adapterId": bind.adapter_id == wire.ADAPTER_ID,
            "adapterVersion": bind.adapter_version == terms.adapter_version,
            "hostInstanceId": bind.host_instance_id == terms.host,
            "sessionId": bind.session_id == grant.name,
            "generation": bind.generation == grant.generation,
            # A host may narrow a descriptor, never widen it.
            "operations": set(bind.operations) <= set(_operations_of(grant)),
            "limits": all(a <= o for a, o in zip(asked, offered, strict=True)),
        }
        if wrong := [name for name, agreed in agrees.items() if not agreed]:
            raise Denied(
                "binding_mismatch",
                f"{', '.join(wrong)} of the bind differs from the descriptor of its handle; "
                "bind with the descriptor as `gatewayd grant --json` printed it",
                Rule("credential"),
            )
        await self._credentials.spend_handle(bind.capability_handle)
        return grant, bind


def _operations_of(grant: Grant) -> list[wire.Operation]:
    names = [name for name, method in OPERATIONS.items() if method.action in grant.rules.actions]
    return msgspec.convert(names, list[wire.Operation])

"""Every connection out of a filtered sandbox passes the core's check, and is one log event."""

import os
import socket
from contextlib import suppress
from typing import NamedTuple

import trio

from gateway.core.authority import Authority
from gateway.core.dispatcher import Call, Dispatcher
from gateway.core.errors import Ended, GatewayError, Invalid, Unavailable
from gateway.core.hosts import Destination
from gateway.core.methods import Effect, MethodTable, Who
from gateway.planes.net import dns
from gateway.planes.net.connection import ProxiedConnection
from gateway.services.network.grant_network import GrantNetwork
from gateway.system.peers import Peer
from gateway.system.tcp import TcpStream

_CONNECT = "network/connect"


class _Context(NamedTuple):
    authority: Authority
    carrier: ProxiedConnection


METHODS: MethodTable[_Context] = MethodTable()


# It changes nothing here, and an agent must reach its model while the log's disk is full.
@METHODS.add(_CONNECT, Who.ANY_GRANT, Effect.READS)
async def connect(context: _Context, params: Destination) -> None:
    await context.carrier.carry(context.authority, params)


class NetPlane:
    """A socket's namespace says whose it is. Only that grant's sandboxes, of our UID, are there."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._peer = dispatcher, Peer(os.geteuid(), None)

    async def answer_names(self, network: GrantNetwork, datagrams: socket.socket) -> None:
        datagrams.setblocking(False)
        while True:
            await trio.lowlevel.wait_readable(datagrams)
            with suppress(OSError):
                message, client = datagrams.recvfrom(dns.MAX_MESSAGE_BYTES)
                if query := dns.decode(message):
                    datagrams.sendto(_answer(network, query), client)

    async def serve(self, network: GrantNetwork, client: TcpStream) -> None:
        carrier = ProxiedConnection(network, client)
        try:
            with network.share.counted():
                try:
                    while await self._serve_next(network, carrier):
                        pass
                except Ended:
                    return
                except GatewayError as error:
                    with network.grant.hold("a refusal"):
                        await carrier.refuse(error)
            client.close()
        except Unavailable as error:  # It is one too many.
            self._call(network).reject(error)
            await carrier.turn_away(error)
        finally:
            client.cut()

    async def _serve_next(self, network: GrantNetwork, carrier: ProxiedConnection) -> bool:
        """Returns whether the client has gone on to another destination."""
        try:
            with network.grant.hold("a connection"):
                destination = await carrier.read_destination()
        except Invalid as error:
            self._call(network).reject(error)
            raise
        if destination:
            await self._connect(network, carrier, destination)
        return carrier.request is not None

    async def _connect(
        self, network: GrantNetwork, carrier: ProxiedConnection, destination: Destination
    ) -> None:
        with self._call(network) as call:
            call.target = str(destination)
            admitted = call.admit(METHODS[_CONNECT], network.grant, destination)
            try:
                await admitted.run(_Context(admitted.authority, carrier))
            except Ended:  # A command's grant ends before the host has seen the command hang up.
                if not (network.grant.ended == "finished" and carrier.has_client_finished):
                    raise
            finally:
                if carrier.route:
                    call.traffic = carrier.route.wire.sent, carrier.route.wire.received

    def _call(self, network: GrantNetwork) -> Call:
        call = self._dispatcher.call("net", self._peer, _CONNECT)
        call.record = network.grant.record
        return call


def _answer(network: GrantNetwork, query: dns.Query) -> bytes:
    """Nothing is asked outside, so a name carries nothing out."""
    if query.name is None:
        return dns.encode(query, dns.NO_SUCH_NAME)
    if not query.wants_ipv4:
        return dns.encode(query, dns.NO_ERROR)
    address = network.names.address_of(query.name)
    return dns.encode(query, dns.NO_ERROR if address else dns.SERVER_FAILURE, address)

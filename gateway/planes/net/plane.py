"""The server of the proxy and DNS sockets in filtered sandboxes.

Every connection out passes the core's check, and is one log event.
"""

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
    connection: ProxiedConnection


METHODS: MethodTable[_Context] = MethodTable()


# A connection counts as a read: it changes nothing in the daemon, and an agent must be able to
# reach its model while the log's disk is full.
@METHODS.add(_CONNECT, Who.ANY_GRANT, Effect.READS)
async def connect(context: _Context, params: Destination) -> None:
    await context.connection.relay(context.authority, params)


class NetPlane:
    """The server of the sockets in every grant's network namespace.

    A socket's namespace identifies the caller: only that grant's sandboxes are in it, and they run
    with our UID.
    """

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
        connection = ProxiedConnection(network, client)
        try:
            with network.share.counted():
                try:
                    while await self._serve_next(network, connection):
                        pass
                except Ended:
                    return
                except GatewayError as error:
                    with network.grant.hold("a refusal"):
                        await connection.refuse(error)
            client.close()
        except Unavailable as error:  # The grant has too many connections.
            self._call(network).reject(error)
            await connection.refuse_at_once(error)
        finally:
            client.cut()

    async def _serve_next(self, network: GrantNetwork, connection: ProxiedConnection) -> bool:
        """Serve one destination. Returns whether the client has gone on to another."""
        try:
            with network.grant.hold("a connection"):
                destination = await connection.read_destination()
        except Invalid as error:
            self._call(network).reject(error)
            raise
        if destination:
            await self._connect(network, connection, destination)
        return connection.request is not None

    async def _connect(
        self, network: GrantNetwork, connection: ProxiedConnection, destination: Destination
    ) -> None:
        with self._call(network) as call:
            call.target = str(destination)
            admitted = call.admit(METHODS[_CONNECT], network.grant, destination)
            try:
                await admitted.run(_Context(admitted.authority, connection))
            except Ended:  # A command's grant ends before the host has seen the command hang up.
                if not (network.grant.ended == "finished" and connection.has_client_finished):
                    raise
            finally:
                if connection.route:
                    call.traffic = connection.route.wire.sent, connection.route.wire.received

    def _call(self, network: GrantNetwork) -> Call:
        call = self._dispatcher.call("net", self._peer, _CONNECT)
        call.record = network.grant.record
        return call


def _answer(network: GrantNetwork, query: dns.Query) -> bytes:
    """The reply to a DNS query. No outside server is asked, so a name cannot carry data out."""
    if query.name is None:
        return dns.encode(query, dns.NO_SUCH_NAME)
    if not query.wants_ipv4:
        return dns.encode(query, dns.NO_ERROR)
    address = network.names.address_of(query.name)
    return dns.encode(query, dns.NO_ERROR if address else dns.SERVER_FAILURE, address)

"""Ports inside a grant's namespace that are offered on the host's 127.0.0.1."""

import os
import socket
from contextlib import closing, suppress

import trio

from gateway.core.errors import NotFound, Refused, Unavailable
from gateway.services.grant_processes import GrantProcesses
from gateway.services.network.grant_network import GrantNetwork
from gateway.system import tcp
from gateway.system.errors import HostError
from gateway.system.network_namespace import listening_sockets, member_of
from gateway.system.reasons import Reason
from gateway.system.sockets import LOOPBACK
from gateway.system.tcp import TcpStream

MAX_PUBLISHED = 64
_CONNECT_SECONDS = 10


class PublishedPorts:
    """The ports that one grant has published. `ports` maps each port inside to the host's."""

    def __init__(self, network: GrantNetwork, processes: GrantProcesses) -> None:
        self._network, self._processes = network, processes
        self.ports = network.record.stored.published
        self._listeners: dict[int, socket.socket] = {}

    def publish(self, port: int) -> int:
        """Offer a port on the host, at the same number if that is free. Returns the host's port."""
        if self._network.answers_at(port):
            message = f"port {port} inside leads out, by one of the grant's host rules"
            raise Refused(Reason.UNUSABLE_PORT, message)
        if port not in self.ports:
            if len(self.ports) >= MAX_PUBLISHED:
                raise Refused(
                    Reason.TOO_MANY_PORTS, f"a grant publishes at most {MAX_PUBLISHED} ports"
                )
            self._listen(port, port)
            try:
                self._network.record.save()
            except OSError:
                self._forget(port)
                raise
        return self.ports[port]

    def withdraw(self, port: int) -> int:
        """Stop offering a port, and return the host's port. Open connections go on."""
        if port not in self.ports:
            raise NotFound(Reason.UNKNOWN_PORT, f"port {port} is not published")
        host_port = self.ports[port]
        self._forget(port)
        self._network.record.save()
        return host_port

    async def listening(self) -> list[int]:
        """The ports of the grant's own servers."""
        network = self._network
        running = self._processes.running(network.grant)
        member = network.namespace and member_of(network.namespace.inode, running)
        if not member:
            return []
        found = await trio.to_thread.run_sync(listening_sockets, member)
        ours = {os.fstat(listener.fileno()).st_ino for listener in network.listeners}
        return sorted({port for inode, port in found.items() if inode not in ours})

    def restore(self) -> None:
        stored = dict(self.ports)
        self.ports.clear()  # So that none is reported which could not be listened on.
        for port, host_port in stored.items():
            if self._listen(port, host_port) != host_port:
                self._network.report(
                    "port.moved",
                    f"port {host_port} was taken, so port {port} of {self._network.grant.name!r} "
                    f"is now at {LOOPBACK}:{self.ports[port]}",
                    "A published port has moved",
                )
        self._network.record.save()

    def close(self) -> None:
        for listener in self._listeners.values():
            tcp.close_listener(listener)

    def _forget(self, port: int) -> None:
        del self.ports[port]
        tcp.close_listener(self._listeners.pop(port))

    def _listen(self, port: int, preferred: int) -> int:
        try:
            listener = tcp.listen(socket.socket(), LOOPBACK, preferred)
        except OSError:
            listener = tcp.listen(socket.socket(), LOOPBACK, 0)
        self._listeners[port], self.ports[port] = listener, listener.getsockname()[1]
        self._network.spawn("accepting for a published port", self._accept, listener, port)
        return self.ports[port]

    async def _accept(self, listener: socket.socket, port: int) -> None:
        with self._network.grant.hold("a published port"):
            async for client in tcp.clients_of(listener):
                self._network.spawn("serving a published port", self._serve, client, port)

    async def _serve(self, client: TcpStream, port: int) -> None:
        network = self._network
        try:
            with suppress(Unavailable), network.share.counted(), network.grant.hold("a connection"):
                if server := await self._connect(port):
                    with closing(server):
                        if await tcp.copy_both_ways(client, server):
                            client.close()
        finally:
            client.cut()

    async def _connect(self, port: int) -> TcpStream | None:
        if (namespace := self._network.namespace) and not self._network.answers_at(port):
            with trio.move_on_after(_CONNECT_SECONDS):
                for family, address in (socket.AF_INET, LOOPBACK), (socket.AF_INET6, "::1"):
                    with suppress(OSError, HostError):
                        return await tcp.connect(await namespace.socket(family), address, port)
        return None

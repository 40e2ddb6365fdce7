"""One grant's network: its namespace, its host names, and the listeners and connections in it."""

import socket
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from ipaddress import IPv4Address
from pathlib import Path
from typing import NamedTuple, Protocol

import trio

from gateway.core.audit import AuditLog
from gateway.core.authority import Authority
from gateway.core.errors import Denied, Ended, Unavailable
from gateway.core.grants import Grant
from gateway.core.host_policy import HostPolicy
from gateway.core.hosts import (
    LOCALHOST,
    USUAL_PORTS,
    Destination,
    HostRule,
    address_in,
    is_same_host,
)
from gateway.core.settings import Settings
from gateway.core.tasks import Tasks
from gateway.services.grant_processes import GrantProcesses
from gateway.services.network.keys import HiddenKeys
from gateway.services.network.questions import Questions
from gateway.services.network.record import NetworkRecord
from gateway.services.network.trust import Issuer, Trust
from gateway.services.network.upstream import Route, Upstream
from gateway.services.notices import Notices, Place
from gateway.system import tcp
from gateway.system.launcher import Launcher
from gateway.system.network_namespace import NetworkNamespace
from gateway.system.reasons import Reason
from gateway.system.sockets import LOOPBACK
from gateway.system.tcp import TcpStream

PROXY_PORT = 1023  # A sandbox cannot bind one below 1024, so it cannot take it during a restart.
MAX_CONNECTIONS = 512  # Of a grant that the owner made, with its descendants.
MAX_LISTENERS = 64
_LOOKUPS_AT_ONCE = 8
_EVERY_ADDRESS = "0.0.0.0"
_ALWAYS_LISTENED = (*USUAL_PORTS, 22)  # So that a first use of ssh asks too.
_DNS_PORT = 53
MAX_NAMES = 16384
# With no other address than 127.0.0.1, the C library takes IPv4 for absent and resolves nothing.
OWN_ADDRESS = "127.77.0.1"
_FIRST_NAME_ADDRESS = int(IPv4Address(OWN_ADDRESS)) + 1


class NameTable:
    """The addresses that stand for host names inside a grant's namespace.

    Each name gets a loopback address of its own, without any look-up outside. A program that knows
    nothing of proxies connects to that, and so tells the daemon which name it means.

    The names are stored in `file`, one on each line, since programs keep their addresses across a
    restart of the daemon.
    """

    def __init__(self, file: Path) -> None:
        self._file = file
        self._names: list[str] = []
        with suppress(OSError):
            self._names = file.read_text("ascii", "replace").split("\n")[:-1]
        self._numbers = {name: number for number, name in enumerate(self._names)}
        self._size = sum(len(name) + 1 for name in self._names)

    def address_of(self, name: str) -> str | None:
        """The address of a name, assigned on first use.

        None if there is no room for another name.
        """
        if name == LOCALHOST:
            return LOOPBACK
        if name not in self._numbers:
            if len(self._names) >= MAX_NAMES or not self._store(name):
                return None
            self._numbers[name] = len(self._names)
            self._names.append(name)
        return str(IPv4Address(_FIRST_NAME_ADDRESS + self._numbers[name]))

    def name_at(self, address: str) -> str | None:
        number = int(IPv4Address(address)) - _FIRST_NAME_ADDRESS
        return self._names[number] if 0 <= number < len(self._names) else None

    def _store(self, name: str) -> bool:
        """Append a name to the file, and return whether that worked.

        An address that is not stored could stand for another name after a restart.
        """
        with suppress(OSError):
            with self._file.open("a", encoding="ascii") as file:
                file.truncate(self._size)  # A full disk may have left half a line.
                file.write(f"{name}\n")
            self._size += len(name) + 1
            return True
        return False


class Plane(Protocol):
    """The server of the sockets in a namespace, which `planes.net` implements."""

    async def answer_names(self, network: "GrantNetwork", datagrams: socket.socket) -> None: ...

    async def serve(self, network: "GrantNetwork", client: TcpStream) -> None: ...


class SharedServices(NamedTuple):
    """The services and limits that the networks of all grants work with."""

    settings: Settings
    log: AuditLog
    policy: HostPolicy
    launcher: Launcher
    notices: Notices
    processes: GrantProcesses
    issuer: Issuer
    plane: Plane
    tasks: Tasks
    descriptors: int  # How many the daemon may have open.


@dataclass
class FamilyShare:
    """The connection and look-up quotas of a grant that the owner made and its descendants.

    They keep one family of grants from starving another.
    """

    most_connections: int
    connections: int = 0
    lookups: trio.CapacityLimiter = field(
        default_factory=lambda: trio.CapacityLimiter(_LOOKUPS_AT_ONCE)
    )

    @contextmanager
    def counted(self) -> Iterator[None]:
        if self.connections >= self.most_connections:
            message = f"a grant has at most {self.most_connections} connections at once"
            raise Unavailable(Reason.TOO_MANY_CONNECTIONS, message)
        self.connections += 1
        try:
            yield
        finally:
            self.connections -= 1


@dataclass(eq=False)
class OpenConnection:
    """A connection that the rules allowed. `route` is set once the host has answered."""

    authority: Authority
    destination: Destination
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    route: Route | None = None
    denial: Denied | None = None  # Why it was cut.


class GrantNetwork:
    """The network namespace of one grant, with its listeners, keys and open connections.

    `ancestors` are the networks of those of the grant's ancestors that have one.
    """

    def __init__(
        self,
        shared: SharedServices,
        grant: Grant,
        share: FamilyShare,
        ancestors: list["GrantNetwork"],
    ) -> None:
        self._shared, self.grant, self.share = shared, grant, share
        settings = shared.settings
        self.record = NetworkRecord(settings.paths.network_records / grant.record.key)
        self.names = NameTable(self.record.folder / "names")
        self.keys: HiddenKeys = HiddenKeys(
            settings, grant, self.record, [each.keys for each in ancestors]
        )
        self.trust = Trust(settings, grant, shared.issuer)
        self.upstream = Upstream(share.lookups, self.trust.client_context)
        self.questions = Questions(grant, shared.policy, shared.log, shared.notices)
        self.namespace: NetworkNamespace | None = None
        self.connections: set[OpenConnection] = set()
        # A check provider has only the proxy, and of its hosts only those that it has asked for.
        self.provider_wants: Callable[[Destination], bool] | None = None
        self.launch_lock = trio.Lock()
        self._listeners: dict[tuple[str, int], socket.socket] = {}
        self._unavailable: set[tuple[str, int]] = set()
        self._namespace_lock = trio.Lock()
        self._scopes: set[trio.CancelScope] = set()
        self._is_stopped = False

    def spawn(self, doing: str, work: Callable[..., Awaitable[object]], *args: object) -> None:
        """Start a task that `stop` cancels."""
        scope = trio.CancelScope()
        self._scopes.add(scope)
        if self._is_stopped:
            scope.cancel()

        async def run() -> None:
            try:
                with scope, suppress(Ended):
                    await work(*args)
            finally:
                self._scopes.remove(scope)

        self._shared.tasks.spawn(doing, run)

    async def enter(self) -> NetworkNamespace:
        """Return the namespace in which the grant's programs run, or make one if there is none."""
        async with self._namespace_lock:
            if not self.namespace:
                launcher = self._shared.launcher
                await self._open(await self._rejoin() or await NetworkNamespace.make(launcher))
        assert self.namespace
        return self.namespace

    async def restore(self) -> None:
        async with self._namespace_lock:
            if namespace := await self._rejoin():
                await self._open(namespace)

    async def _rejoin(self) -> NetworkNamespace | None:
        if not (inode := self.record.stored.namespace):
            return None
        running = self._shared.processes.running(self.grant)
        return await NetworkNamespace.rejoin(self._shared.launcher, inode, running)

    async def _open(self, namespace: NetworkNamespace) -> None:
        try:
            self.record.stored.namespace = namespace.inode
            self.record.save()
            namespace.add_address(OWN_ADDRESS)
            namespace.datagrams.bind((LOOPBACK, _DNS_PORT))
            await self._listen_as_the_rules_say(namespace)
        except BaseException:
            self._close_listeners()
            namespace.close()
            raise
        self.namespace = namespace
        self.spawn("answering names", self._answer_names, namespace.datagrams)

    async def _answer_names(self, datagrams: socket.socket) -> None:
        with self.grant.hold("its name server"):
            await self._shared.plane.answer_names(self, datagrams)

    async def follow_rules(self) -> None:
        """Apply changed host rules: cut what they now forbid, and listen for what they allow."""
        for connection in self.connections:
            try:
                self._shared.policy.decide(connection.authority, connection.destination)
            except Denied as denial:
                connection.denial = denial
                connection.scope.cancel()
        self.questions.rules_have_changed()
        async with self._namespace_lock:
            if self.namespace:
                await self._listen_as_the_rules_say(self.namespace)

    async def _listen_as_the_rules_say(self, namespace: NetworkNamespace) -> None:
        wanted = self._places_to_listen()
        for place in self._listeners.keys() - wanted.keys():
            tcp.close_listener(self._listeners.pop(place))
        for place, rule in wanted.items():
            if place in self._listeners:
                continue
            if len(self._listeners) >= MAX_LISTENERS:
                self._report_unavailable(place, rule, f"at most {MAX_LISTENERS} ports")
                break
            address, port = place
            if address != _EVERY_ADDRESS and not IPv4Address(address).is_loopback:
                namespace.add_address(address)
            if (_EVERY_ADDRESS, port) in self._listeners:
                continue
            sock = await namespace.socket()
            try:
                self._listeners[place] = tcp.listen(sock, address, port)
            except OSError as error:
                if not rule:
                    raise
                self._report_unavailable(place, rule, error.strerror)
            else:
                self.spawn("accepting connections", self._accept, sock)

    def _places_to_listen(self) -> dict[tuple[str, int], HostRule | None]:
        """The addresses and ports to listen on, each with the rule that asks for it.

        As far as possible, 127.0.0.1 is left to the sandbox's own servers.
        """
        places: dict[tuple[str, int], HostRule | None] = {(LOOPBACK, PROXY_PORT): None}
        if self.provider_wants:
            return places
        rules: list[HostRule] = []
        for rule in self._shared.policy.own_rules(self.grant):
            if not rule.refuses:
                rules.append(rule)
            elif not rule.is_wildcard:
                rules = [r for r in rules if not (r.port and rule.matches(_named_by(r)))]
        places |= {(_EVERY_ADDRESS, port): None for port in _ALWAYS_LISTENED}
        for rule in sorted(rules, key=lambda rule: not rule.is_wildcard):
            for port in rule.ports:
                is_covered = (_EVERY_ADDRESS, port) in places and not address_in(rule.host)
                if port == PROXY_PORT or is_covered:
                    continue
                if address := self._address_for(rule):
                    places.setdefault((address, port), rule)
        return places

    def _address_for(self, rule: HostRule) -> str | None:
        if rule.is_wildcard:
            return _EVERY_ADDRESS
        if is_same_host(rule.host, LOOPBACK):
            return LOOPBACK
        if address_in(rule.host):
            return None if ":" in rule.host else rule.host
        return self.names.address_of(rule.host)

    def _report_unavailable(
        self, place: tuple[str, int], rule: HostRule | None, why: object
    ) -> None:
        if place not in self._unavailable:
            self._unavailable.add(place)
            text = f"{self.grant.name!r} reaches {rule} only by its proxy variables ({why})"
            self.report("network.reduced", text)

    def report(self, event: str, text: str, headline: str | None = None) -> None:
        place = Place(self.grant.workspace.path, self.grant.root.path)
        self._shared.notices.report(place, event, text, headline=headline)

    async def _accept(self, listener: socket.socket) -> None:
        with self.grant.hold("its proxy"):
            async for client in tcp.clients_of(listener):
                self.spawn("serving a connection", self._shared.plane.serve, self, client)

    @property
    def listeners(self) -> Iterable[socket.socket]:
        return self._listeners.values()

    def answers_at(self, port: int) -> bool:
        """Whether it is the daemon that listens on that port of 127.0.0.1 inside."""
        return any((address, port) in self._listeners for address in (LOOPBACK, _EVERY_ADDRESS))

    @contextmanager
    def tracked_connection(
        self, authority: Authority, destination: Destination
    ) -> Iterator[OpenConnection]:
        """Register a connection for the length of the block.

        When the rules no longer allow it, the block is cancelled and the denial is raised.
        """
        connection = OpenConnection(authority, destination)
        self.connections.add(connection)
        try:
            with connection.scope:
                yield connection
        finally:
            self.connections.remove(connection)
        if connection.denial:
            raise connection.denial

    def stop(self) -> None:
        self._is_stopped = True
        for scope in self._scopes:
            scope.cancel()

    def close(self) -> None:
        self.stop()
        self._close_listeners()
        if self.namespace:
            trio.lowlevel.notify_closing(self.namespace.datagrams)
            self.namespace.close()
            self.namespace = None

    def _close_listeners(self) -> None:
        while self._listeners:
            tcp.close_listener(self._listeners.popitem()[1])


def _named_by(rule: HostRule) -> Destination:
    return Destination(rule.host, rule.port or 0)

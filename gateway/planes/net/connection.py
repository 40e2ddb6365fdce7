"""One proxied connection from a sandbox: a tunnel, plain HTTP, or TLS with hidden keys put in."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from enum import Enum, auto
from functools import partial

import h11
import trio

from gateway.core.authority import Authority
from gateway.core.errors import Denied, GatewayError, Invalid, Rule, Unavailable
from gateway.core.host_policy import Permit
from gateway.core.hosts import LOCALHOST, Destination, address_in, host_named, is_same_host
from gateway.planes.net import forwarding
from gateway.planes.net.client_hello import ACCESS_DENIED, Opening, OpeningReader
from gateway.planes.net.forwarding import Forwarder
from gateway.services.network.grant_network import PROXY_PORT, GrantNetwork
from gateway.services.network.http_end import HttpEnd
from gateway.services.network.upstream import CONNECT_SECONDS, Route, verified
from gateway.system import tcp
from gateway.system.reasons import Reason
from gateway.system.sockets import LOOPBACK
from gateway.system.tcp import TcpStream

OPENING_SECONDS = 30  # For a request's head, or a TLS handshake.
_CLOSING_SECONDS = 1
_HTTP_PORT, _TLS_PORT = 80, 443
# Failures that the user is not told of: the program reports them, or falls back on something else.
_NOT_REPORTED = (
    Reason.UNREACHABLE,
    Reason.UNKNOWN_HOST,
    Reason.BAD_RESPONSE,
    Reason.INVALID_REQUEST,
    Reason.WEBSOCKET,
)
_ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"


class ConnectionMode(Enum):
    """The means by which a program named its destination."""

    CONNECT = auto()
    URL = auto()  # A request to the proxy for a whole URL.
    NAME = auto()  # It connected to the address that stands for a name.
    ADDRESS = auto()  # It connected to another address, most likely seeking a server inside.


class ProxiedConnection:
    """One client connection to a grant's network.

    A client of the proxy port may name one host after another.
    """

    def __init__(self, network: GrantNetwork, client: TcpStream) -> None:
        self._network, self._client = network, client
        self._arrived_at: tuple[str, int] = client.socket.getsockname()
        self.mode = ConnectionMode.ADDRESS
        self.route: Route | None = None
        self.request: h11.Request | None = None  # A request that is still to be served.
        self._http: HttpEnd | None = None  # Set while a refusal can be sent as an HTTP response.
        # The bytes that the proxy itself has sent. Once the client has had more than these, it
        # would take a refusal of ours for data from the host.
        self._sent_as_proxy = 0

    @property
    def has_client_finished(self) -> bool:
        return self._client.has_finished and self.route is not None

    async def read_destination(self) -> Destination | None:
        """Find out where the client wants to go.

        None if a client of the proxy port leaves without sending a request.
        """
        address, port = self._arrived_at
        if port != PROXY_PORT:
            name = self._network.names.name_at(address)
            self.mode = ConnectionMode.NAME if name else ConnectionMode.ADDRESS
            return Destination(name or (LOCALHOST if address == LOOPBACK else address), port)
        self._http = self._http or HttpEnd(self._client, h11.SERVER)
        if not (request := self.request or await self._first_request(self._http)):
            return None
        self.request, self.route = request, None
        self.mode = ConnectionMode.CONNECT if request.method == b"CONNECT" else ConnectionMode.URL
        return forwarding.destination_of(request)

    async def _first_request(self, http: HttpEnd) -> h11.Request | None:
        with trio.move_on_after(OPENING_SECONDS):
            return await forwarding.next_request(http)
        return None

    async def relay(self, authority: Authority, destination: Destination) -> None:
        """Check the destination against the rules, connect to it, and pass the traffic on."""
        network = self._network
        try:
            permit = await self._permit(authority, destination)
            with network.tracked_connection(authority, destination) as connection:
                is_http = destination.port == _HTTP_PORT
                if self.mode is ConnectionMode.URL and self.request:
                    is_http = not forwarding.asks_for_tls(self.request)
                route = await network.upstream.open(permit, for_http=is_http)
                self.route = connection.route = route
                try:
                    await self._relay(destination, route, is_http)
                    route.wire.close()
                finally:
                    route.wire.cut()
        except GatewayError as error:
            if error.reason not in _NOT_REPORTED:
                network.questions.note_refusal(destination, error)
            raise

    async def _permit(self, authority: Authority, destination: Destination) -> Permit:
        wants = self._network.provider_wants
        if wants and not wants(destination):
            raise Denied(
                Reason.OUT_OF_SCOPE,
                "it is not in the provider's `network` list; add it there",
                Rule("providers.network", authority.grant.name, "connect", str(destination)),
            )
        may_ask = self.mode is not ConnectionMode.ADDRESS
        return await self._network.questions.permit(authority, destination, may_ask=may_ask)

    async def _relay(self, destination: Destination, route: Route, is_http: bool) -> None:
        request, self.request = self.request, None
        if self.mode is ConnectionMode.URL:
            assert self._http and request
            keys = None if is_http else self._network.keys
            route = route if is_http else await self._secured(destination, route)
            forwarder = Forwarder(self._http, destination, route, keys)
            self.request = await forwarder.run(request, is_proxy=True)
            return
        if self._http:
            self._client.unread(self._http.unparsed)
            with suppress(trio.BrokenResourceError):
                await self._client.send_all(_ESTABLISHED)
            self._http, self._sent_as_proxy = None, self._client.sent
        if is_http:
            await self._forward(self._client, destination, route, with_keys=False)
        elif self._network.keys.swaps_for(destination):
            await self._intercept_or_tunnel(destination, route)
        else:
            await self._tunnel(route, partial(self._check_opening, destination))

    async def _forward(
        self, stream: trio.abc.Stream, destination: Destination, route: Route, *, with_keys: bool
    ) -> None:
        self._http = http = HttpEnd(stream, h11.SERVER)
        if request := await self._first_request(http):
            keys = self._network.keys if with_keys else None
            await Forwarder(http, destination, route, keys).run(request, is_proxy=False)

    async def _tunnel(self, route: Route, check: Callable[[], Awaitable[object]] | None) -> None:
        if not await tcp.copy_both_ways(self._client, route.stream, check):
            self._client.cut()
            route.wire.cut()

    async def _intercept_or_tunnel(self, destination: Destination, route: Route) -> None:
        """Intercept TLS to put hidden keys in.

        Anything else is tunnelled: keys go only over TLS.
        """
        with trio.move_on_after(OPENING_SECONDS) as opening_time:
            opening = await self._check_opening(destination)
        if opening_time.cancelled_caught:
            return
        if not opening.is_tls:
            await self._tunnel(route, None)
            return
        secured = await self._answer_as(destination.host)
        self._http = http = HttpEnd(secured, h11.SERVER)
        try:
            route = await self._secured(destination, route)
        except Unavailable:
            await self._first_request(http)  # A client takes no response before it has asked.
            raise
        await self._forward(secured, destination, route, with_keys=True)
        with trio.move_on_after(_CLOSING_SECONDS):
            await secured.aclose()

    async def _secured(self, destination: Destination, route: Route) -> Route:
        context = await self._network.trust.client_context()
        with trio.move_on_after(CONNECT_SECONDS):
            return Route(await verified(route.stream, destination.host, context), route.wire)
        raise Unavailable(Reason.UNREACHABLE, f"{destination} does not finish its handshake")

    async def _answer_as(self, host: str) -> trio.abc.Stream:
        """Do the server's side of the client's TLS handshake, with a certificate for `host`."""
        context = await self._network.trust.issuer.context_for(host)
        secured = trio.SSLStream(self._client, context, server_side=True, https_compatible=True)
        with trio.move_on_after(OPENING_SECONDS), suppress(trio.BrokenResourceError):
            await secured.do_handshake()
            return secured
        raise Invalid(
            Reason.PROXY_NOT_TRUSTED,
            f"the program broke off TLS with the proxy, which answers for {host} to put in a "
            "hidden key. Have it trust the file that SSL_CERT_FILE names in the sandbox",
        )

    async def _check_opening(self, destination: Destination) -> Opening:
        """Check the server name in the client's first bytes, and put them back to be read again."""
        reader, opening = OpeningReader(expected=destination.port == _TLS_PORT), None
        try:
            while opening is None:
                if not (data := await self._client.receive_some()):
                    return Opening(is_tls=False)  # Of half a hello, nothing is passed on.
                opening = reader.feed(data)
        except trio.BrokenResourceError:
            return Opening(is_tls=False)
        self._client.unread(bytes(reader.received))
        if opening.is_tls:
            _require_matching_server_name(opening.server_name, destination)
        return opening

    async def refuse_at_once(self, error: GatewayError) -> None:
        """Refuse the client, as `refuse` does, but without waiting for anything from it."""
        if self._arrived_at[1] in (PROXY_PORT, _HTTP_PORT):
            await forwarding.refuse(HttpEnd(self._client, h11.SERVER), error)
            self._client.close()

    async def refuse(self, error: GatewayError) -> None:
        """Tell the client of a refusal, in the protocol that it speaks.

        A TLS alert has no room for a cause.
        """
        client = self._client
        if not self._http and client.sent == self._sent_as_proxy:
            await self._refuse_by_its_first_bytes(error)
        elif self._http and self._http.state.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            await forwarding.refuse(self._http, error)
        else:
            client.cut()
            return
        client.finish_sending()
        # Closing with input unread would reset the connection, and the refusal with it.
        with trio.move_on_after(_CLOSING_SECONDS), suppress(trio.BrokenResourceError):
            while await client.receive_some():
                pass

    async def _refuse_by_its_first_bytes(self, error: GatewayError) -> None:
        first = b""
        with suppress(trio.BrokenResourceError):
            with trio.move_on_after(_CLOSING_SECONDS):
                first = await self._client.receive_some()
            if first.startswith(b"\x16") or error.reason == Reason.BAD_TLS:
                await self._client.send_all(ACCESS_DENIED)
            elif b" HTTP/1." in first.partition(b"\n")[0]:
                await forwarding.refuse(HttpEnd(self._client, h11.SERVER), error)
            else:
                with trio.move_on_after(_CLOSING_SECONDS):
                    await self._client.send_all(f"gatewayd: {error}\r\n".encode())


def _require_matching_server_name(server_name: str | None, destination: Destination) -> None:
    """Refuse a TLS hello that names another server than the destination.

    Hosts that share an address are told apart by this name. A client never sends an address as a
    server name, so a connection to an address may have none.
    """
    if server_name is None:
        if address_in(destination.host) or is_same_host(destination.host, LOOPBACK):
            return
    else:
        with suppress(Invalid):
            if is_same_host(host_named(server_name), destination.host):
                return
    named = f"the server name {server_name[:253]!a}" if server_name else "no server name"
    raise Denied(
        Reason.WRONG_SERVER_NAME,
        f"a connection to {destination} has {named} in its TLS hello",
        Rule("server_name", subject=str(destination)),
    )

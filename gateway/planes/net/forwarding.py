"""The HTTP forwarder, which streams requests to one host and its responses back."""

import re
from collections.abc import Collection
from contextlib import suppress
from http import HTTPStatus

import h11
import trio

from gateway.core.errors import Denied, GatewayError, Invalid, Refused, Rule, Unavailable
from gateway.core.hosts import Destination, is_same_host
from gateway.planes.net.key_masking import Mask, with_keys
from gateway.services.network.http_end import HttpEnd
from gateway.services.network.keys import HiddenKeys
from gateway.services.network.upstream import Headers, Route
from gateway.system import tcp
from gateway.system.reasons import Reason

IDLE_SECONDS = 300  # Between two requests.
SILENT_SECONDS = 3600  # Within one. A model can think for long before it answers.
_FINAL_WRITE_SECONDS = 1
_URL = re.compile(rb"(?i)https?://(?:[^/?#@]*@)?([^/?#]*)(.*)")
_FOR_THE_PROXY = (b"proxy-authorization", b"proxy-connection")
_STATUSES = {Reason.WEBSOCKET: 426, Reason.TOO_MANY_CONNECTIONS: 503, Reason.REQUEST_TOO_LARGE: 431}


async def next_request(client: HttpEnd) -> h11.Request | None:
    """Read the head of the client's next request. None if the client has left."""
    try:
        event = await client.receive()
    except h11.RemoteProtocolError as error:  # Its text can quote a header.
        if error.error_status_hint == HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE:
            raise Invalid(Reason.REQUEST_TOO_LARGE, "the request's headers are too long") from None
        raise Invalid(Reason.INVALID_REQUEST, "that is not an HTTP/1 request") from None
    except trio.BrokenResourceError:
        return None
    return event if isinstance(event, h11.Request) else None


def asks_for_tls(request: h11.Request) -> bool:
    """Whether a request to the proxy leaves the TLS to the proxy.

    Some clients, such as axios, send it an https:// URL instead of CONNECT.
    """
    return request.target[:8].lower() == b"https://"


def destination_of(request: h11.Request) -> Destination:
    """The destination that a request to a proxy names."""
    if request.method == b"CONNECT":
        return Destination.parse(request.target.decode())
    if url := _URL.fullmatch(request.target):
        return Destination.parse(url[1].decode(), 443 if asks_for_tls(request) else 80)
    raise Invalid(Reason.INVALID_REQUEST, "a proxy takes CONNECT, or a whole URL")


async def refuse(client: HttpEnd, error: GatewayError) -> None:
    """Answer with an HTTP error.

    The status line has the cause too, since clients show nothing else of a refused CONNECT.
    """
    if isinstance(error, Invalid):
        usual = 400
    elif isinstance(error, Unavailable):
        usual = 502
    else:
        usual = 403
    text = f"gatewayd: {error}".encode("ascii", "backslashreplace")
    headers = [("Content-Type", "text/plain"), ("Content-Length", str(len(text) + 1))]
    response = h11.Response(
        status_code=_STATUSES.get(error.reason, usual),
        reason=re.sub(rb"[^ -~]", b" ", text),
        headers=[*headers, ("Connection", "close")],
    )
    # It is too late if a response has begun, and one to HEAD has no body.
    with (
        suppress(h11.LocalProtocolError, trio.BrokenResourceError),
        trio.move_on_after(_FINAL_WRITE_SECONDS),
    ):
        await client.send(response)
        await client.send(h11.Data(data=text + b"\n"), h11.EndOfMessage())


def _without(headers: Headers, names: Collection[bytes]) -> Headers:
    return [(name, value) for name, value in headers if name.lower() not in names]


def _headers_of(message: h11.Request | h11.Response | h11.InformationalResponse) -> Headers:
    """A message's headers, without Content-Length if the body is chunked.

    With two ways to tell where the body ends, the next hop could choose the other one.
    """
    is_chunked = any(name == b"transfer-encoding" for name, _ in message.headers)
    return _without(message.headers.raw_items(), [b"content-length"] if is_chunked else [])


class Forwarder:
    """The relay of one client's HTTP requests to one destination, over one connection.

    With `keys`, the connection to the host is TLS, and its certificate has been verified.
    """

    def __init__(
        self, client: HttpEnd, destination: Destination, route: Route, keys: HiddenKeys | None
    ) -> None:
        self._client, self._server = client, HttpEnd(route.stream, h11.CLIENT)
        self._destination = destination
        self._proxy_headers = route.proxy_headers
        self._keys = keys
        self._is_reused = False
        self._secrets: set[bytes] = set()  # In the request that is under way.

    async def run(self, request: h11.Request, *, is_proxy: bool) -> h11.Request | None:
        """Forward requests until either side is done.

        Returns the next request if a client of the proxy goes on to another destination.
        """
        is_tls = asks_for_tls(request)
        while await self._exchange(await self._rewritten(request, is_proxy)):
            if not (following := await self._next_request()):
                break
            request = following
            if is_proxy and (
                asks_for_tls(request) != is_tls or not self._has_same_destination(request)
            ):
                return request
        return None

    def _has_same_destination(self, request: h11.Request) -> bool:
        with suppress(Invalid):
            return request.method != b"CONNECT" and destination_of(request) == self._destination
        return False

    async def _next_request(self) -> h11.Request | None:
        """Wait for another request.

        None if the client leaves or stays idle, or if the host hangs up meanwhile. The client then
        sees its connection close, as it would without a proxy.
        """

        async def watch_server() -> None:
            with suppress(trio.BrokenResourceError):
                await self._server.stream.receive_some(1)
            waiting.cancel()

        request, failure = None, None
        with trio.move_on_after(IDLE_SECONDS) as waiting:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(watch_server)
                try:
                    request = await next_request(self._client)
                except Invalid as error:
                    failure = error
                nursery.cancel_scope.cancel()
        if failure:
            raise failure
        return None if waiting.cancel_called else request

    async def _rewritten(self, request: h11.Request, is_proxy: bool) -> h11.Request:
        headers, target = _without(_headers_of(request), _FOR_THE_PROXY), request.target
        given = dict(request.headers)
        host = given.get(b"host", str(self._destination).encode())
        if is_proxy and (url := _URL.fullmatch(target)):
            host = url[1]
            target = url[2] if url[2].startswith(b"/") else b"/" + url[2]
        self._check_request(request, host, target)
        headers = _without(headers, [b"host"])
        is_websocket = given.get(b"upgrade", b"").lower() == b"websocket"
        if not is_websocket:  # After any other upgrade there would be requests that we cannot see.
            headers = _without(headers, (b"upgrade", b"http2-settings"))
        if self._keys:
            swaps = self._keys.swaps_for(self._destination)
            headers, secrets = await with_keys(headers, swaps, self._keys)
            self._secrets = secrets
            if secrets and is_websocket:
                raise Refused(Reason.WEBSOCKET, "a hidden key cannot go with a WebSocket; use HTTP")
            if secrets:  # A key could not be found in a compressed response.
                headers = _without(headers, [b"accept-encoding"])
                headers.append((b"Accept-Encoding", b"identity"))
        if self._proxy_headers is not None:
            # The proxy goes where the URL says, so that has the port which was checked.
            host = str(self._destination).removesuffix(":80").encode()
            target, headers = b"http://" + host + target, headers + self._proxy_headers
        try:
            return h11.Request(
                method=request.method, target=target, headers=[(b"Host", host), *headers]
            )
        except h11.LocalProtocolError:
            raise Invalid(Reason.INVALID_REQUEST, "a key cannot go in that header") from None

    def _check_request(self, request: h11.Request, host: bytes, target: bytes) -> None:
        destination = self._destination
        named = Destination.parse(host.decode("ascii", "replace"))
        if not is_same_host(named.host, destination.host):
            raise Denied(
                Reason.WRONG_HOST,
                f"a request for {named.host} cannot go over a connection to {destination}",
                Rule("server_name", subject=named.host),
            )
        if not target.startswith(b"/") or request.method == b"CONNECT":
            raise Invalid(Reason.INVALID_REQUEST, "a request to a host needs a path")
        if self._keys and request.method.upper() in (b"TRACE", b"TRACK"):
            message = "TRACE would show the key that is hidden"
            raise Denied(Reason.TRACE, message, Rule("keys", subject=str(destination)))

    async def _exchange(self, request: h11.Request) -> bool:
        """Forward one request and its response.

        Returns whether both connections can take another request.
        """
        client, server = self._client, self._server
        failures: list[GatewayError] = []
        # h11 must know of the request first, since a host may answer before it has been sent.
        head = server.state.send(request)
        watching_client = trio.CancelScope()

        async def upload() -> None:
            with suppress(trio.BrokenResourceError):  # The host may have answered all the same.
                await server.stream.send_all(head)
                while client.state.their_state is h11.SEND_BODY:
                    try:
                        event = await client.receive()
                    except (h11.RemoteProtocolError, trio.BrokenResourceError):
                        if client.state.our_state is h11.SEND_RESPONSE:  # Else it has its answer.
                            failures.append(
                                Invalid(Reason.INVALID_REQUEST, "the request broke off")
                            )
                        exchange.cancel_scope.cancel()
                        return
                    assert isinstance(event, h11.Data | h11.EndOfMessage)
                    silence.relative_deadline = SILENT_SECONDS
                    await server.send(event)
                with watching_client:  # So that a model stops when its turn is interrupted.
                    if await client.hangs_up():
                        exchange.cancel_scope.cancel()

        with trio.move_on_after(SILENT_SECONDS) as silence:
            async with trio.open_nursery() as exchange:
                exchange.start_soon(upload)
                try:
                    await self._download(silence)
                except Unavailable as error:
                    # A host may close an idle connection just as a request sets out. The client
                    # knows to try that again, if it finds its own closed too.
                    has_answered = client.state.our_state is not h11.SEND_RESPONSE
                    if has_answered or not self._is_reused or error.reason != Reason.BAD_RESPONSE:
                        failures.append(error)
                watching_client.cancel()
                # A host that answers early may never read the rest.
                exchange.cancel_scope.relative_deadline = _FINAL_WRITE_SECONDS
        if silence.cancelled_caught:
            raise Unavailable(
                Reason.UNREACHABLE, f"{self._destination} is silent for {SILENT_SECONDS} s"
            )
        if failures:
            raise failures[0]
        if exchange.cancel_scope.cancelled_caught:
            return False
        if server.state.their_state is h11.SWITCHED_PROTOCOL:
            await self._pass_through()
        ends = client.state, server.state
        is_done = all(state is h11.DONE for end in ends for state in end.states.values())
        if not is_done or server.unparsed:
            return False
        for end in ends:
            end.start_next_cycle()
        self._is_reused = True
        return True

    async def _download(self, silence: trio.CancelScope) -> None:
        client, mask = self._client, Mask(self._secrets)
        with suppress(trio.BrokenResourceError):  # The client has left.
            while self._server.state.their_state in (h11.IDLE, h11.SEND_RESPONSE, h11.SEND_BODY):
                event = await self._from_server()
                silence.relative_deadline = SILENT_SECONDS
                if isinstance(event, h11.Data):
                    if data := mask.feed(bytes(event.data)):
                        await client.send(h11.Data(data=data))
                elif isinstance(event, h11.Response | h11.InformationalResponse):
                    self._require_searchable(event)
                    await client.send(_passed_back(event, mask))
                else:
                    held = [h11.Data(data=data)] if (data := mask.finish()) else []
                    await client.send(*held, h11.EndOfMessage())

    def _require_searchable(self, response: h11.Response | h11.InformationalResponse) -> None:
        encodings = {v.lower() for name, v in response.headers if name == b"content-encoding"}
        if self._secrets and encodings - {b"identity", b""}:
            raise Unavailable(
                Reason.COMPRESSED_RESPONSE,
                f"{self._destination} compressed its response although it was asked not to, so "
                "a hidden key in it could not be found",
            )

    async def _from_server(self) -> object:
        try:
            return await self._server.receive()
        except (h11.RemoteProtocolError, trio.BrokenResourceError):
            message = f"{self._destination} broke off, or does not speak HTTP/1"
            raise Unavailable(Reason.BAD_RESPONSE, message) from None

    async def _pass_through(self) -> None:
        """Copy bytes both ways, after the upgrade to a WebSocket."""
        client, server = self._client, self._server
        with suppress(trio.BrokenResourceError):
            for source, sink in (client, server), (server, client):
                if source.unparsed:
                    await sink.stream.send_all(source.unparsed)
            await tcp.copy_both_ways(client.stream, server.stream)


def _passed_back(
    response: h11.Response | h11.InformationalResponse, mask: Mask
) -> h11.Response | h11.InformationalResponse:
    headers = [(mask.whole(name), mask.whole(value)) for name, value in _headers_of(response)]
    if response.http_version < b"1.1":  # The client will be told 1.1, and would expect more.
        headers = [*_without(headers, [b"connection"]), (b"Connection", b"close")]
    return type(response)(
        status_code=response.status_code, reason=mask.whole(response.reason), headers=headers
    )

"""Outgoing connections to allowed hosts, made directly or through the user's own proxy."""

import base64
import socket
import ssl
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from http import HTTPStatus
from ipaddress import ip_network
from typing import NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit

import h11
import trio

from gateway.core.errors import Unavailable
from gateway.core.host_policy import Permit
from gateway.core.hosts import LOCALHOST, Destination, address_in, kind_of
from gateway.services.network.http_end import HttpEnd
from gateway.system import tcp
from gateway.system.reasons import Reason
from gateway.system.tcp import TcpStream

CONNECT_SECONDS = 30
PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
_LOOKUP_SECONDS_BESIDE_A_PROXY = 2  # Behind one, a name often cannot be resolved at all.
_MAX_ADDRESSES = 16
Headers = list[tuple[bytes, bytes]]


def proxies_in(environ: Mapping[str, str]) -> dict[str, str]:
    """The proxy variables that are set, by their lower-case names, which outrank upper case."""
    found = {name: environ.get(name, environ.get(name.upper(), "")) for name in PROXY_VARIABLES}
    return {name: value.strip() for name, value in found.items() if value.strip()}


def without_passwords(proxies: Mapping[str, str]) -> dict[str, str]:
    def bare(url: str) -> str:
        scheme, separator, _ = url.partition("://")
        return (scheme + separator if separator else "") + url.rpartition("@")[2]

    return {name: bare(url) if "@" in url else url for name, url in proxies.items()}


class Route(NamedTuple):
    """An open connection towards a host."""

    stream: trio.abc.Stream
    wire: TcpStream  # What `stream` runs over.
    proxy_headers: Headers | None = None  # If it ends at a proxy, which takes whole URLs.


class _Proxy(NamedTuple):
    host: str
    port: int
    speaks_tls: bool
    headers: Headers


class Upstream:
    """The opener of one grant's outgoing connections.

    `lookups` bounds the threads that wait for a name server.
    """

    def __init__(
        self, lookups: trio.CapacityLimiter, client_context: Callable[[], Awaitable[ssl.SSLContext]]
    ) -> None:
        self._lookups, self._client_context = lookups, client_context
        self._proxy_lookups = trio.CapacityLimiter(1)  # The others may all be stuck.
        self.proxies: dict[str, str] = {}

    async def open(self, permit: Permit, *, for_http: bool) -> Route:
        destination = permit.destination
        with trio.move_on_after(CONNECT_SECONDS):
            if proxy := self._proxy_for(destination, for_http):
                return await self._through(proxy, permit, for_http)
            wire = await _dial(
                _permitted(permit, await self._resolve(destination.host)), destination
            )
            return Route(wire, wire)
        raise Unavailable(
            Reason.UNREACHABLE, f"{destination} did not answer in {CONNECT_SECONDS} s"
        )

    async def _resolve(self, host: str, *, is_proxy: bool = False) -> list[str]:
        if host == LOCALHOST:
            return ["127.0.0.1", "::1"]
        if address_in(host):
            return [host]
        try:
            found = await trio.to_thread.run_sync(
                lambda: socket.getaddrinfo(host.encode(), None, type=socket.SOCK_STREAM),
                limiter=self._proxy_lookups if is_proxy else self._lookups,
                abandon_on_cancel=True,
            )
        except OSError as error:
            raise Unavailable(Reason.UNKNOWN_HOST, f"{host}: {error.strerror}") from None
        return list(dict.fromkeys(str(entry[4][0]) for entry in found))

    def _proxy_for(self, destination: Destination, for_http: bool) -> _Proxy | None:
        if not self.proxies:
            return None
        variable = "http_proxy" if for_http else "https_proxy"
        variable = variable if variable in self.proxies else "all_proxy"
        url, address = self.proxies.get(variable), address_in(destination.host)
        is_local = destination.host == LOCALHOST or (address and kind_of(address) == "local")
        if not url or is_local or _is_exempt(destination, self.proxies.get("no_proxy", "")):
            return None
        with suppress(ValueError):
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme in ("http", "https") and parts.hostname and parts.hostname.isascii():
                login = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
                header = b"Proxy-Authorization", b"Basic " + base64.b64encode(login)
                speaks_tls = parts.scheme == "https"
                port = parts.port or (443 if speaks_tls else 80)
                return _Proxy(parts.hostname, port, speaks_tls, [header] if parts.username else [])
        message = (
            f"your {variable} is not an http:// or https:// proxy, and gatewayd knows no other"
        )
        raise Unavailable(Reason.UNUSABLE_PROXY, message)

    async def _through(self, proxy: _Proxy, permit: Permit, for_http: bool) -> Route:
        """Connect through the user's proxy.

        That proxy resolves the name for itself, so every address that the name has from here must
        be permitted.
        """
        with trio.move_on_after(_LOOKUP_SECONDS_BESIDE_A_PROXY), suppress(Unavailable):
            for address in await self._resolve(permit.destination.host):
                _permitted(permit, [address])
        at = Destination(proxy.host, proxy.port)
        wire = await _dial(await self._resolve(proxy.host, is_proxy=True), at)
        try:
            stream: trio.abc.Stream = wire
            if proxy.speaks_tls:
                stream = await verified(wire, proxy.host, await self._client_context())
            if for_http:
                return Route(stream, wire, proxy.headers)
            await _ask_for_tunnel(stream, wire, permit.destination, proxy.headers)
            return Route(stream, wire)
        except BaseException:
            wire.close()
            raise


def _permitted(permit: Permit, addresses: list[str]) -> list[str]:
    denials = {address: permit.against(address) for address in addresses}
    if allowed := [address for address, denial in denials.items() if not denial]:
        return allowed
    raise next(denial for denial in denials.values() if denial)


async def _dial(addresses: list[str], destination: Destination) -> TcpStream:
    try:
        return await tcp.dial(addresses[:_MAX_ADDRESSES], destination.port)
    except OSError as error:
        raise Unavailable(Reason.UNREACHABLE, f"{destination}: {error.strerror}") from None


async def verified(stream: trio.abc.Stream, host: str, context: ssl.SSLContext) -> trio.abc.Stream:
    """TLS over `stream`, once the certificate has been found to be that of `host`."""
    secured = trio.SSLStream(stream, context, server_hostname=host, https_compatible=True)
    try:
        await secured.do_handshake()
    except trio.BrokenResourceError as error:
        if isinstance(cause := error.__cause__, ssl.SSLCertVerificationError):
            raise Unavailable(
                Reason.UNTRUSTED_CERTIFICATE,
                f"the certificate of {host} is not trusted ({cause.verify_message}). If it is from "
                "an authority of your own, name that in SSL_CERT_FILE and start the grant again",
            ) from None
        raise Unavailable(Reason.UNREACHABLE, f"the TLS handshake with {host} failed") from None
    return secured


async def _ask_for_tunnel(
    stream: trio.abc.Stream, wire: TcpStream, destination: Destination, headers: Headers
) -> None:
    proxy, target = HttpEnd(stream, h11.CLIENT), str(destination).encode()
    request = h11.Request(method="CONNECT", target=target, headers=[(b"Host", target), *headers])
    answer = None
    with suppress(h11.RemoteProtocolError, trio.BrokenResourceError):
        await proxy.send(request, h11.EndOfMessage())
        answer = await proxy.receive()
    status = answer.status_code if isinstance(answer, h11.Response) else 0
    if not 200 <= status < 300 or (proxy.unparsed and stream is not wire):
        said = f"answered {status}" if status else "gave no answer"
        if status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
            said += " (if gatewayd has restarted, it needs the proxy's password in its variables)"
        raise Unavailable(Reason.UNUSABLE_PROXY, f"your own proxy {said} for {destination}")
    wire.unread(proxy.unparsed)
    wire.sent, wire.received = 0, len(proxy.unparsed)


def _is_exempt(destination: Destination, no_proxy: str) -> bool:
    """By the entries that curl and Go both know: `*`, a domain, a network, or HOST:PORT."""
    address = address_in(destination.host)
    for entry in no_proxy.lower().replace(",", " ").split():
        name = entry.removesuffix(f":{destination.port}").lstrip("*.").strip("[]")
        if entry == "*" or (name and f".{destination.host}".endswith(f".{name}")):
            return True
        with suppress(ValueError):
            if address and address in ip_network(entry, strict=False):
                return True
    return False

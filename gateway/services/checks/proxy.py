"""The HTTP proxy that is a provider's only way to the network."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

import trio

from gateway.core.dispatcher import Dispatcher
from gateway.core.errors import Denied, GatewayError, Rule, Unavailable, invalid_params
from gateway.core.grants import Grant
from gateway.core.methods import Effect, MethodTable, Who
from gateway.services.checks.asp import Destination
from gateway.system.sockets import Connection, Listener

MAX_CONNECTIONS = 32
_MAX_HEAD_BYTES = 16384
_SECONDS = 10
_CONNECT = "network/connect"
_USUAL_PORTS = {"http": 80, "https": 443}


def destinations(allowed: Sequence[str], asked: Sequence[Destination] | None) -> list[Destination]:
    """The config's `HOST:PORT` entries, cut down to those that the provider named, if it did."""
    entries = [
        Destination(u.hostname or "", u.port or 443) for u in (urlsplit(f"//{a}") for a in allowed)
    ]

    def is_wanted(entry: Destination, wish: Destination) -> bool:
        port = wish.port or _USUAL_PORTS.get(str(wish.proto), entry.port)
        return (wish.host.lower(), port) == (entry.host, entry.port)

    return [e for e in entries if asked is None or any(is_wanted(e, wish) for wish in asked)]


class _Context(NamedTuple):
    grant: Grant
    allowed: Sequence[Destination]


METHODS: MethodTable[_Context] = MethodTable()


@METHODS.add(_CONNECT, Who.ANY_GRANT, Effect.READS)
async def connect(context: _Context, params: Destination) -> trio.SocketStream:
    if params not in context.allowed:
        raise Denied(
            "out_of_scope",
            "it is not in the provider's `network` list; add it there",
            Rule(
                "providers.network", context.grant.name, "connect", f"{params.host}:{params.port}"
            ),
        )
    with trio.move_on_after(_SECONDS), suppress(OSError):
        return await trio.open_tcp_stream(params.host, params.port or 0)
    raise Unavailable("unreachable", "the destination does not answer")


async def serve_proxy(
    listener: Listener,
    dispatcher: Dispatcher,
    grant: Grant,
    allowed: Callable[[], Sequence[Destination]],
) -> None:
    slots = trio.Semaphore(MAX_CONNECTIONS)

    async def serve(client: Connection) -> None:
        try:
            await _tunnel(client, dispatcher, grant, allowed())
        except* (OSError, trio.BrokenResourceError):
            pass
        finally:
            client.close()
            slots.release()

    async with trio.open_nursery() as nursery:
        while client := await listener.accept():
            await slots.acquire()
            nursery.start_soon(serve, client)


async def _tunnel(
    client: Connection, dispatcher: Dispatcher, grant: Grant, allowed: Sequence[Destination]
) -> None:
    try:
        with dispatcher.call("asp", client.peer, _CONNECT) as call:
            call.record = grant.record
            target, first_bytes, is_connect = await _read_request(client)
            call.target = f"{target.host}:{target.port}"
            admitted = call.admit(METHODS[_CONNECT], grant, target)
            upstream: trio.SocketStream = await admitted.run(_Context(grant, allowed))
    except GatewayError as error:
        status = b"403 Forbidden" if isinstance(error, Denied) else b"502 Bad Gateway"
        await client.send(b"HTTP/1.1 %s\r\nContent-Length: 0\r\n\r\n" % status, _SECONDS)
        return

    async def upload() -> None:
        await upstream.send_all(first_bytes)
        while data := await client.receive():
            await upstream.send_all(data)
        await upstream.send_eof()

    async with upstream, trio.open_nursery() as nursery:
        if is_connect:
            await client.send(b"HTTP/1.1 200 OK\r\n\r\n")
        nursery.start_soon(upload)
        while data := await upstream.receive_some():
            await client.send(bytes(data))
        nursery.cancel_scope.cancel()


async def _read_request(client: Connection) -> tuple[Destination, bytes, bool]:
    """Where it wants to go, what to send there first, and whether it asked for a tunnel."""
    head = b""
    with trio.move_on_after(_SECONDS):
        while (
            b"\r\n\r\n" not in head
            and len(head) < _MAX_HEAD_BYTES
            and (data := await client.receive())
        ):
            head += data
    try:
        line, rest = head.split(b"\r\n", 1)
        method, target, version = line.decode("ascii").split(" ")
        url = urlsplit(f"//{target}" if method == "CONNECT" else target)
        destination = Destination(url.hostname or "", url.port or 80)
    except ValueError:
        raise invalid_params("that is not an HTTP proxy request") from None
    if method == "CONNECT":
        return destination, head.partition(b"\r\n\r\n")[2], True
    local = url._replace(scheme="", netloc="").geturl() or "/"
    return destination, f"{method} {local} {version}\r\n".encode() + rest, False

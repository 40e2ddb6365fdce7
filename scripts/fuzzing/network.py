"""What a sandbox sends to its name server and its proxy, and what a host sends back."""

import ssl
from contextlib import suppress

import h11

from fuzzing.target import pieces, target
from gateway.core.errors import Invalid
from gateway.core.hosts import Destination, HostRule
from gateway.planes.net import dns as name_server
from gateway.planes.net.client_hello import Opening, OpeningReader
from gateway.planes.net.forwarding import destination_of
from gateway.planes.net.key_masking import Mask

SECRET = b"sk-sk-0123456789"


@target([b"id\1\0\0\1\0\0\0\0\0\0\3www\7Example\4test\0\0\1\0\1"], [b"\0\0\1\0\1", b"\xc0\x0c"])
def dns(data: bytes) -> None:
    if query := name_server.decode(data):
        reply = name_server.encode(query, name_server.NO_ERROR, "127.0.0.2")
        assert reply[:2] == data[:2] and len(reply) <= 512
        assert name_server.decode(reply) is None  # So two of them cannot keep each other busy.
        assert query.name is None or Destination.parse(query.name).host == query.name


def _hello(name: str) -> bytes:
    sent, context = ssl.MemoryBIO(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    return sent.read()


def _opening(chunks: list[bytes]) -> Opening | str | None:
    reader = OpeningReader(expected=True)
    try:
        return next(filter(None, map(reader.feed, chunks)), None)
    except Invalid:
        return "refused"


_names_seen: list[str | None] = []
_server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
_server.sni_callback = lambda connection, name, context: _names_seen.append(name)


@target([_hello("a.test"), _hello("192.0.2.1")], [b"\x16\3\1", b"\0\0\0\x0b\0\t\0\0\6b.test"])
def hello(data: bytes) -> None:
    """Whatever is let through, OpenSSL finds no other name in it."""
    opening = _opening([data])
    assert _opening(pieces(data)) == opening
    if isinstance(opening, Opening):
        received = ssl.MemoryBIO()
        received.write(data)
        _names_seen.clear()
        with suppress(ssl.SSLError):
            _server.wrap_bio(received, ssl.MemoryBIO(), server_side=True).do_handshake()
        assert set(_names_seen) <= {None, opening.server_name}


@target(
    [b"!*.a.test:22", b"[::ffff:1.2.3.4]:80", b"http://me@a.test:81/?a", "bücher。test".encode()],
    [b"http://", b"*.", b"[::1]", b"0x7f", b"xn--", b"localhost", b"%", b"@", b":65535"],
)
def hosts(data: bytes) -> None:
    """Each has one spelling, which is safe in a message and in a command."""
    found: list[HostRule | Destination] = []
    with suppress(Invalid):
        found.append(HostRule.parse(data.decode(errors="replace")))
    for method in (b"CONNECT", b"GET"):
        with suppress(Invalid, h11.LocalProtocolError):
            request = h11.Request(method=method, target=data, headers=[(b"Host", b"")])
            found.append(destination := destination_of(request))
            assert destination.rule.matches(destination)
    for each in found:
        assert type(each).parse(str(each)) == each
        assert not each.host.strip("abcdefghijklmnopqrstuvwxyz0123456789_-.:")


@target([b"x " + SECRET * 2 + b"\n"], [SECRET, SECRET[:3], SECRET[3:], b"\n"])
def mask(data: bytes) -> None:
    masking = Mask([SECRET])
    passed = b"".join([*map(masking.feed, pieces(data)), masking.finish()])
    assert passed == data.replace(SECRET, b"*" * len(SECRET))

"""The proxy's parsers against real peers' bytes, and its waits in virtual time."""

import socket
import ssl
from contextlib import closing, suppress
from functools import partial

import h11
import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

from gateway.core.errors import Invalid, Unavailable
from gateway.core.hosts import Destination
from gateway.planes.net import dns
from gateway.planes.net.client_hello import Opening, OpeningReader
from gateway.planes.net.forwarding import Forwarder
from gateway.planes.net.key_masking import Mask
from gateway.services.network import grant_network
from gateway.services.network.certificates import CertificateAuthority
from gateway.services.network.http_end import HttpEnd
from gateway.services.network.upstream import Route
from gateway.system import tcp


def hello(name):
    sent, context = ssl.MemoryBIO(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    return sent.read()


def in_records(message, size):
    parts = (message[at : at + size] for at in range(0, len(message), size))
    return b"".join(b"\x16\3\1" + len(part).to_bytes(2) + part for part in parts)


def read(data, step=1 << 20, *, expected=True):
    reader = OpeningReader(expected=expected)
    fed = (reader.feed(data[at : at + step]) for at in range(0, len(data), step))
    return next(filter(None, fed), None)


HELLO = hello("a.test")


@given(st.integers(1, 600), st.integers(1, 600))
def test_the_name_is_found_however_the_hello_is_split(record_size, step):
    assert read(in_records(HELLO[5:], record_size), step) == Opening(True, "a.test")


def test_other_openings():
    assert read(hello("192.0.2.1")) == Opening(True, None)
    assert read(HELLO[:-1]) is None
    assert read(b"SSH-2.0") == read(b"\x16\0\0\0\1", expected=False) == Opening(False)
    assert read(b"\x16\0" + HELLO[2:]) == Opening(True, "a.test")
    two_names = HELLO.replace(b"\0\0\6a.test", b"\0\0\2ab\0\0\1c")
    too_long = in_records(b"\1\xff\xff\xff" + bytes(40_000), 16384)
    for data in (b"\x14\3\3\0\1\1" + HELLO, b"\x16\3\1\0\0" + HELLO, two_names, too_long):
        with pytest.raises(Invalid):
            read(data)


@given(st.binary(max_size=40))
def test_any_query_gets_a_reply_or_none(name):
    query = dns.decode(b"id\1\0\0\1" + bytes(6) + name + b"\0\0\1\0\1")
    assert query is None or dns.encode(query, dns.NO_ERROR, "127.0.0.2")[:2] == b"id"


def test_names_keep_their_addresses_up_to_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("gateway.services.network.grant_network.MAX_NAMES", 2)
    file = tmp_path / "names"
    first = grant_network.NameTable(file).address_of("a.test")
    file.write_text(file.read_text() + "half")
    second = grant_network.NameTable(file).address_of("b.test")
    again = grant_network.NameTable(file)
    assert [again.name_at(address) for address in (first, second)] == ["a.test", "b.test"]
    assert again.address_of("c.test") is None and again.name_at("127.0.0.1") is None


SECRET = b"sk-0123456789"


@given(st.lists(st.sampled_from([SECRET, SECRET[:5], b"s", b" ", b"\n"])), st.integers(1, 20))
def test_a_key_is_masked_however_the_body_is_split(parts, step):
    body, mask = b"".join(parts), Mask([SECRET])
    fed = [mask.feed(body[at : at + step]) for at in range(0, len(body), step)]
    assert b"".join([*fed, mask.finish()]) == body.replace(SECRET, b"*" * len(SECRET))


def test_what_a_mask_holds_back_confirms_no_guess():
    assert Mask([SECRET]).feed(b"x sk-012") == Mask([SECRET]).feed(b"x sk-099") == b"x "
    assert Mask([SECRET]).feed(b"data: sk-012\n\n") == b"data: sk-012\n\n"


@pytest.mark.parametrize("host", ["a.test", "192.0.2.1"])
async def test_the_authority_vouches_for_a_grants_hosts_alone(tmp_path, host):
    authority = CertificateAuthority(tmp_path / "key")
    trusting = ssl.create_default_context(cadata=authority.certificate_for([host]).decode())
    trusting.verify_flags |= ssl.VERIFY_X509_STRICT

    async def shake(stream):
        with suppress(trio.BrokenResourceError):
            await stream.do_handshake()
            shaken.append(stream)
            return
        await stream.transport_stream.aclose()

    for name in ("a.test", "b.test", "192.0.2.1", "192.0.2.2"):
        (near, far), shaken = trio.testing.memory_stream_pair(), []
        client = trio.SSLStream(near, trusting, server_hostname=name)
        serving = CertificateAuthority(tmp_path / "key").context_for(name)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(shake, trio.SSLStream(far, serving, server_side=True))
            await shake(client)
        assert (client in shaken) == (name == host)


async def forward(answer):
    (program, ours), (towards, host) = (trio.testing.memory_stream_pair() for _ in "12")
    await program.send_all(b"GET / HTTP/1.1\r\nHost: a.test\r\n\r\n")
    if answer:
        await host.send_all(answer)
    client = HttpEnd(ours, h11.SERVER)
    forwarder = Forwarder(client, Destination("a.test", 80), Route(towards, None), None)
    await forwarder.run(await client.receive(), is_proxy=False)


async def test_an_idle_client_and_a_silent_host_are_dropped(autojump_clock):
    await forward(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
    assert trio.current_time() == 300
    with pytest.raises(Unavailable, match="silent"):
        await forward(b"")
    assert trio.current_time() == 300 + 3600


async def test_a_host_that_never_finishes_is_dropped(autojump_clock):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        program, host = (socket.create_connection(listener.getsockname()) for _ in "12")
        one, other = (tcp.TcpStream(listener.accept()[0]) for _ in "12")
    program.close()
    with host, closing(one), closing(other):
        assert not await tcp.copy_both_ways(one, other)
    assert trio.current_time() == 300


async def test_a_host_may_answer_before_it_has_heard(autojump_clock):
    for _ in range(20):  # Trio runs the two directions in either order.
        await forward(b"HTTP/1.1 503 Busy\r\nConnection: close\r\nContent-Length: 0\r\n\r\n")
    assert trio.current_time() == 0


async def test_a_kept_connection_that_the_host_has_closed_is_closed_for_the_client_too():
    (program, ours), (towards, host) = (trio.testing.memory_stream_pair() for _ in "12")
    request, response = b"GET / HTTP/1.1\r\nHost: a.test\r\n\r\n", b"HTTP/1.1 204 No\r\n\r\n"
    await program.send_all(request * 2)
    client = HttpEnd(ours, h11.SERVER)
    forwarder = Forwarder(client, Destination("a.test", 80), Route(towards, None), None)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(partial(forwarder.run, await client.receive(), is_proxy=False))
        await host.receive_some()
        await host.send_all(response)
        assert await host.receive_some() == request
        await host.aclose()
    assert await program.receive_some() == response

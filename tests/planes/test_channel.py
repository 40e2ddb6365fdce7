"""Deadlines, over a real socket and in virtual time."""

import socket

import pytest
import trio

from gateway.core.errors import Invalid
from gateway.core.lines import Lines
from gateway.planes.channel import STALL_SECONDS, Channel
from gateway.planes.framing import encode_line
from gateway.system.sockets import Connection


@pytest.fixture
def pair():
    ours, client = socket.socketpair()
    with ours, client:
        yield Channel(Connection(ours), Lines(1024), encode_line, None), client


async def drip(client, chunks, seconds):
    for chunk in chunks:
        client.send(chunk)
        await trio.sleep(seconds)


@pytest.mark.parametrize("chunks", [[], [b"\n"] * 100, [b"\r", b"\n"] * 50])
async def test_a_client_that_sends_no_frame_is_idle(pair, autojump_clock, nursery, chunks):
    channel, client = pair
    nursery.start_soon(drip, client, chunks, 7)
    assert await channel.receive(60) is None
    assert 60 <= trio.current_time() <= 67


async def test_silence_between_frames_is_not_a_stall(pair, autojump_clock, nursery):
    channel, client = pair

    async def speak():
        await drip(client, [b"\r", b"\n"], 1)
        await trio.sleep(86_400)
        await drip(client, [b"a", b"b\n"], STALL_SECONDS - 1)

    nursery.start_soon(speak)
    assert await channel.receive() == b"ab"


async def test_a_dripped_frame_has_one_deadline(pair, autojump_clock, nursery):
    channel, client = pair
    nursery.start_soon(drip, client, [b"a"] * 100, 7)
    with pytest.raises(Invalid) as caught:
        await channel.receive()
    assert (caught.value.reason, trio.current_time()) == ("frame_stalled", STALL_SECONDS)


@pytest.mark.parametrize("rest", [b"", b"half"])
async def test_the_end_of_input(pair, autojump_clock, rest):
    channel, client = pair
    client.send(b"a\nb\n" + rest)
    client.shutdown(socket.SHUT_WR)
    assert [await channel.receive(), await channel.receive()] == [b"a", b"b"]
    if rest:
        with pytest.raises(Invalid, match="ended inside a frame"):
            await channel.receive()
    else:
        assert await channel.receive() is None


async def test_a_client_that_stops_reading_is_dropped(pair, autojump_clock):
    channel, _ = pair
    with pytest.raises(ConnectionAbortedError):
        await channel.send(bytes(16 << 20))
    assert trio.current_time() == STALL_SECONDS
    with pytest.raises(BrokenPipeError):  # Nothing may follow half a frame.
        await channel.send(b"next\n")

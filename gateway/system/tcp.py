"""TCP connections that are passed through: accepting, dialling and copying."""

import errno
import os
import socket
import struct
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress

import trio

from gateway.system.sockets import LOOPBACK

CHUNK_BYTES = 128 << 10  # More would be faster still, and hold up other requests for longer.
HALF_CLOSED_SECONDS = 300  # Of silence from one end, once the other has finished sending.
_NEXT_ADDRESS_SECONDS = 0.25  # As RFC 8305 advises.
_BACKLOG = 512
_OUT_OF_RESOURCES = {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM}
# All connections read into this, so that an idle one holds no buffer.
_scratch = memoryview(bytearray(CHUNK_BYTES))


class TcpStream(trio.abc.Stream):
    """A TCP connection that, unlike Trio's, counts its bytes, can unread some, and can be reset."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.socket = sock
        self.sent = self.received = 0
        self.has_finished = False  # The other end will send no more.
        self._unread = b""

    def unread(self, data: bytes) -> None:
        self._unread = data + self._unread

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        most = max_bytes or CHUNK_BYTES
        if self._unread:
            data, self._unread = self._unread[:most], self._unread[most:]
            return data
        # The first bytes are usually there already. Later reads let other tasks run first.
        must_wait = self.received > 0
        while True:
            if must_wait:
                await trio.lowlevel.wait_readable(self.socket)
            must_wait = True
            try:
                size = self.socket.recv_into(_scratch[:most])
            except BlockingIOError:
                continue
            except OSError as error:
                self.has_finished = True
                raise trio.BrokenResourceError from error
            self.received += size
            self.has_finished = not size
            return _scratch[:size].tobytes()

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            try:
                size = self.socket.send(rest, socket.MSG_NOSIGNAL)
            except BlockingIOError:
                await trio.lowlevel.wait_writable(self.socket)
            except OSError as error:
                raise trio.BrokenResourceError from error
            else:
                self.sent += size
                rest = rest[size:]

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.wait_writable(self.socket)

    def finish_sending(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    def cut(self) -> None:
        """Drop what is unsent, and have the other end see an error rather than an end."""
        with suppress(OSError):
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close()

    def close(self) -> None:
        if self.socket.fileno() >= 0:
            trio.lowlevel.notify_closing(self.socket)
            self.socket.close()

    async def aclose(self) -> None:
        self.close()
        await trio.lowlevel.checkpoint()


def listen(sock: socket.socket, address: str, port: int) -> socket.socket:
    """Make `sock` listen, and return it. It is closed if that fails."""
    try:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind((address, port))
        sock.listen(_BACKLOG)
    except OSError:
        sock.close()
        raise
    sock.setblocking(False)
    return sock


def close_listener(listener: socket.socket) -> None:
    if listener.fileno() >= 0:
        trio.lowlevel.notify_closing(listener)
        listener.close()


async def clients_of(listener: socket.socket) -> AsyncIterator[TcpStream]:
    """Accept connections until `close_listener`."""
    while listener.fileno() >= 0:
        try:
            await trio.lowlevel.wait_readable(listener)
            client = TcpStream(listener.accept()[0])
        except trio.ClosedResourceError:
            break
        except OSError as error:
            if error.errno in _OUT_OF_RESOURCES:
                await trio.sleep(0.1)  # No event says that a descriptor has become free.
        else:
            yield client


async def connect(sock: socket.socket, address: str, port: int) -> TcpStream:
    """Connect `sock`. It is closed if that fails."""
    try:
        stream = TcpStream(sock)
        code = sock.connect_ex((address, port))
        if code == errno.EINPROGRESS:
            if not _is_connected(sock):  # On this machine, it is at once.
                await trio.lowlevel.wait_writable(sock)
            code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code))
    except BaseException:
        sock.close()
        raise
    return stream


def _is_connected(sock: socket.socket) -> bool:
    with suppress(OSError):
        return bool(sock.getpeername())
    return False


def _socket_for(address: str) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)


async def dial(addresses: Sequence[str], port: int) -> TcpStream:
    """Connect to the first of the `addresses` to answer. Trio's own would look a name up again."""
    first, *others = addresses
    if not others or first == LOOPBACK:  # Then there is no race to run.
        try:
            return await connect(_socket_for(first), first, port)
        except OSError as error:
            with suppress(OSError):
                if others:
                    return await dial(others, port)
            raise error
    return await _race(addresses, port)


async def _race(addresses: Sequence[str], port: int) -> TcpStream:
    made: list[TcpStream] = []
    failures: list[OSError] = []

    async def attempt(address: str, failed: trio.Event) -> None:
        try:
            made.append(await connect(_socket_for(address), address, port))
            nursery.cancel_scope.cancel()
        except OSError as error:
            failures.append(error)
            failed.set()

    try:
        async with trio.open_nursery() as nursery:
            for address in addresses:
                failed = trio.Event()
                nursery.start_soon(attempt, address, failed)
                with trio.move_on_after(_NEXT_ADDRESS_SECONDS):
                    await failed.wait()
        if not made:
            raise failures[0]
        return made.pop(0)
    finally:
        for spare in made:
            spare.close()


async def copy_both_ways(
    one: trio.abc.Stream,
    other: trio.abc.Stream,
    validate: Callable[[], Awaitable[object]] | None = None,
) -> bool:
    """Copy between two streams until both have finished.

    False if either broke, or stayed silent after the other's end. Nothing of `one` is passed on
    until `validate` has returned. Meanwhile `other` may speak.
    """
    is_half_closed = has_ended = False
    refusal = None

    async def copy(source: trio.abc.Stream, sink: trio.abc.Stream) -> None:
        nonlocal is_half_closed, has_ended
        while True:
            try:
                data = await source.receive_some(CHUNK_BYTES)
            except trio.BrokenResourceError:
                scope.cancel()
                return
            if not data:
                break
            if is_half_closed:
                scope.relative_deadline = HALF_CLOSED_SECONDS
            try:
                await sink.send_all(data)
            except trio.BrokenResourceError:  # What it sent before it left is still to be read.
                break
            del data  # Or a connection that falls idle would keep it.
        if is_half_closed:  # The caller closes both.
            return
        is_half_closed = True
        if isinstance(sink, TcpStream):
            sink.finish_sending()
            scope.relative_deadline = HALF_CLOSED_SECONDS
        else:  # TLS has no half close.
            has_ended = True
            scope.cancel()

    async with trio.open_nursery() as nursery:
        scope = nursery.cancel_scope
        nursery.start_soon(copy, other, one)
        try:
            if validate:
                await validate()
        except Exception as error:  # It is raised as it is, and not in a group.
            refusal = error
            scope.cancel()
        else:
            await copy(one, other)
    if refusal:
        raise refusal
    return has_ended or not scope.cancel_called

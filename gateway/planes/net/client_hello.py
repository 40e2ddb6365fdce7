"""A parser for the server name at the start of a TLS connection (RFC 8446 and RFC 6066)."""

from typing import NamedTuple

from gateway.core.errors import Invalid
from gateway.system.reasons import Reason

MAX_HELLO_BYTES = 32 << 10  # With its records' headers.
ACCESS_DENIED = b"\x15\x03\x03\x00\x02\x02\x31"  # A fatal alert.
_RECORD_TYPES = range(20, 25)
_HANDSHAKE, _CLIENT_HELLO, _MAJOR_VERSION = 22, 1, 3
_SERVER_NAME, _HOST_NAME = b"\0\0", b"\0"
_RECORD_HEADER_BYTES, _MESSAGE_HEADER_BYTES, _VERSION_AND_RANDOM_BYTES = 5, 4, 34


class Opening(NamedTuple):
    """What a client's first bytes show: whether it speaks TLS, and which server it names."""

    is_tls: bool
    server_name: str | None = None


def _malformed(what: str) -> Invalid:
    return Invalid(Reason.BAD_TLS, f"the connection does not begin as TLS must: {what}")


class OpeningReader:
    """A parser of a client's first bytes, which it keeps in `received` to be passed on.

    Anything that a lenient server could take for TLS has to be a well-formed hello, or the name in
    it could slip past unchecked. Where TLS is not `expected`, the bytes count as TLS only if its
    version is there too: a length or a message type of another protocol can have the value of a
    record's type.
    """

    def __init__(self, *, expected: bool) -> None:
        self._is_expected = expected
        self.received = bytearray()
        self._read = 0
        self._message = bytearray()

    def feed(self, data: bytes) -> Opening | None:
        """Take more bytes. Returns None until enough have come to decide."""
        self.received += data
        first, version = self.received[:1], self.received[1:2]
        if first and first[0] not in _RECORD_TYPES:
            return Opening(is_tls=False)
        if version and version[0] != _MAJOR_VERSION and not self._is_expected:
            return Opening(is_tls=False)
        while len(self.received) >= (start := self._read + _RECORD_HEADER_BYTES):
            size = int.from_bytes(self.received[start - 2 : start])
            if self.received[self._read] != _HANDSHAKE or not size:
                raise _malformed("something comes before its hello")
            if start + size > MAX_HELLO_BYTES:
                raise _malformed(f"its hello is over {MAX_HELLO_BYTES} bytes")
            if len(self.received) < start + size:
                break
            self._message += self.received[start : start + size]
            self._read = start + size
            whole = _MESSAGE_HEADER_BYTES + int.from_bytes(self._message[1:_MESSAGE_HEADER_BYTES])
            if len(self._message) >= whole:
                return Opening(True, _server_name_in(bytes(self._message[:whole])))
        return None


class _Fields:
    """A cursor over the fields of a TLS message. It is true while bytes are left."""

    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    def __bool__(self) -> bool:
        return self._at < len(self._data)

    def take(self, size: int) -> bytes:
        self._at += size
        if self._at > len(self._data):
            raise _malformed("its hello is cut short")
        return self._data[self._at - size : self._at]

    def length_prefixed(self, length_bytes: int) -> bytes:
        return self.take(int.from_bytes(self.take(length_bytes)))


def _server_name_in(message: bytes) -> str | None:
    if message[0] != _CLIENT_HELLO:
        raise _malformed("its first message is no hello")
    hello = _Fields(message[_MESSAGE_HEADER_BYTES:])
    hello.take(_VERSION_AND_RANDOM_BYTES)
    hello.length_prefixed(1)  # The session id.
    hello.length_prefixed(2)  # The cipher suites.
    hello.length_prefixed(1)  # The compression methods.
    extensions = _Fields(hello.length_prefixed(2) if hello else b"")
    names = []
    while extensions:
        kind, content = extensions.take(2), extensions.length_prefixed(2)
        if kind == _SERVER_NAME:
            entries = _Fields(_Fields(content).length_prefixed(2))
            while entries:
                names.append((entries.take(1), entries.length_prefixed(2)))
    if len(names) > 1 or any(kind != _HOST_NAME or not name.isascii() for kind, name in names):
        raise _malformed("its hello names more than one host, or something else")
    return names[0][1].decode() if names else None

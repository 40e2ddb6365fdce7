"""The name server's codec (RFC 1035). It handles one question per message, and IPv4 answers."""

import socket
import struct
from typing import NamedTuple

from gateway.core.errors import Invalid
from gateway.core.hosts import address_in, host_named

MAX_MESSAGE_BYTES = 4096
NO_ERROR, SERVER_FAILURE, NO_SUCH_NAME = 0, 2, 3
_HEADER = struct.Struct("!6H")
_IS_REPLY, _OPCODE, _WANTS_RECURSION, _HAS_RECURSION = 0x8000, 0x7800, 0x100, 0x80
_A_IN_THE_INTERNET = b"\0\1\0\1"
_THE_QUESTIONS_NAME = b"\xc0\x0c"
_TTL_SECONDS = 3600
_MAX_LABEL_BYTES, _MAX_NAME_BYTES = 63, 255


class Query(NamedTuple):
    """A decoded DNS query."""

    id: int
    flags: int
    question: bytes  # As it was sent, since some clients check the case of its letters.
    name: str | None  # None if it is not a valid host name.

    @property
    def wants_ipv4(self) -> bool:
        return self.question.endswith(_A_IN_THE_INTERNET)


def decode(message: bytes) -> Query | None:
    """Parse a query. None for anything but a plain query; such a message gets no reply."""
    if len(message) < _HEADER.size:
        return None
    number, flags, questions, *_ = _HEADER.unpack_from(message)
    if flags & (_IS_REPLY | _OPCODE) or questions != 1:
        return None
    labels, at = [], _HEADER.size
    while at < len(message) and (size := message[at]):
        if size > _MAX_LABEL_BYTES or at - _HEADER.size + size + 2 > _MAX_NAME_BYTES:
            return None
        labels.append(message[at + 1 : at + 1 + size])
        at += 1 + size
    if len(message) < (end := at + 1 + len(_A_IN_THE_INTERNET)):
        return None
    return Query(number, flags, message[_HEADER.size : end], _name_of(labels))


def _name_of(labels: list[bytes]) -> str | None:
    if not all(label.isascii() and b"." not in label for label in labels):
        return None
    try:
        name = host_named(b".".join(labels).decode())
    except Invalid:
        return None
    return None if address_in(name) else name


def encode(query: Query, code: int, address: str | None = None) -> bytes:
    flags = _IS_REPLY | _HAS_RECURSION | query.flags & _WANTS_RECURSION | code
    reply = _HEADER.pack(query.id, flags, 1, 1 if address else 0, 0, 0) + query.question
    if address:
        reply += _THE_QUESTIONS_NAME + _A_IN_THE_INTERNET
        reply += struct.pack("!IH", _TTL_SECONDS, 4) + socket.inet_aton(address)
    return reply

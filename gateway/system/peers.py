"""Who is at the other end of a socket, as the kernel tells it."""

import socket
import struct
from typing import NamedTuple


class Peer(NamedTuple):
    """`None` stands for what the kernel would not tell."""

    uid: int | None
    pid: int | None


_CREDENTIALS = struct.Struct("iII")


def peer_of(sock: socket.socket) -> Peer:
    raw = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _gid = _CREDENTIALS.unpack(raw)
    return Peer(uid, pid or None)

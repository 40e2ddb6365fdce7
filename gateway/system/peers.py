"""Who is at the other end of a socket, as the kernel tells it."""

import socket
import struct
from typing import NamedTuple


class Peer(NamedTuple):
    """The user and process at a socket's other end. None is what the kernel would not tell."""

    uid: int | None
    pid: int | None


_CREDENTIALS = struct.Struct("iII")


_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ANY = 0xFFFFFFFF
_UID_AND_INODE = struct.Struct("=80xII")  # After the netlink header and the socket's address.


def peer_of(sock: socket.socket) -> Peer:
    if sock.family == socket.AF_INET:
        return Peer(_owner_of_tcp_client(sock), None)
    raw = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _gid = _CREDENTIALS.unpack(raw)
    return Peer(uid, pid or None)


def _owner_of_tcp_client(sock: socket.socket) -> int | None:
    """Look up the client's own end of a loopback connection."""
    try:
        (host, port), (our_host, our_port) = sock.getpeername(), sock.getsockname()
        addresses = socket.inet_aton(host), socket.inet_aton(our_host)
        ends = struct.pack("!HH16s16s", port, our_port, *addresses)
        query = struct.pack("=BBxxI", socket.AF_INET, socket.IPPROTO_TCP, _ANY) + ends
        query += struct.pack("=III", 0, _ANY, _ANY)
        header = struct.pack("=IHHII", 16 + len(query), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(header + query)
            reply = kernel.recv(4096, socket.MSG_DONTWAIT)
        uid, inode = _UID_AND_INODE.unpack_from(reply)
    except (OSError, struct.error):
        return None
    # The kernel falls back to a listener on that port, and reports a closed client as root's.
    is_row = struct.unpack_from("=4xH", reply)[0] == _SOCK_DIAG_BY_FAMILY
    return uid if is_row and reply[20:24] == ends[:4] and inode else None

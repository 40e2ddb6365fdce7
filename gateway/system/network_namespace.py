"""A network namespace that only the daemon's descriptors hold, and the sockets that it has there.

A socket belongs to the namespace in which it was made, and a process with threads cannot change
its own. So a short-lived helper makes blank sockets there and hands them out. The user who made a
namespace has every right in it, so the daemon can bind them to any port.
"""

import fcntl
import os
import socket
import struct
import sys
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

import trio

from gateway.system.errors import HostError
from gateway.system.launcher import Launcher
from gateway.system.process_identity import Identity
from gateway.system.reasons import Reason
from gateway.system.sandbox import SharedNetwork

_HELPER = """\
import _socket, os, sys
channel, family, count = map(int, sys.argv[1:])
made = [_socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)]
made += [_socket.socket(family) for _ in range(count)]
fds = [os.open("/proc/self/ns/net", os.O_RDONLY), *(each.fileno() for each in made)]
packed = b"".join(fd.to_bytes(4, sys.byteorder) for fd in fds)
_socket.socket(fileno=channel).sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed)])
"""
_PYTHON = os.path.realpath(sys.executable)  # Taken now, since a reinstall may remove the link.
_FIRST_SOCKETS, _MORE_SOCKETS = 4, 16
_NS_GET_USERNS, _SIOCSIFADDR, _SIOCSIFNETMASK = 0xB701, 0x8916, 0x891C
_LISTENING = "0A"  # A state in /proc/net/tcp.


class NetworkNamespace:
    """A network namespace that has only loopback. `datagrams` is a UDP socket in it."""

    def __init__(self, launcher: Launcher, net: int, datagrams: socket.socket) -> None:
        self._launcher, self._net, self.datagrams = launcher, net, datagrams
        self._user = fcntl.ioctl(net, _NS_GET_USERNS)
        self.inode = os.fstat(net).st_ino
        self.paths = _paths(net, self._user)
        self._spare: defaultdict[int, list[socket.socket]] = defaultdict(list)
        self._refilling = trio.Lock()
        self._addresses: set[str] = set()

    @classmethod
    async def make(
        cls, launcher: Launcher, existing: SharedNetwork | None = None
    ) -> "NetworkNamespace":
        net, datagrams, spare = await _fetch(launcher, existing, socket.AF_INET, _FIRST_SOCKETS)
        namespace = cls(launcher, net, datagrams)
        namespace._spare[socket.AF_INET] = spare
        return namespace

    @classmethod
    async def rejoin(
        cls, launcher: Launcher, inode: int, processes: Iterable[Identity]
    ) -> "NetworkNamespace | None":
        """The namespace that an earlier daemon made, if one of these processes is still in it."""
        if not (member := member_of(inode, processes)):
            return None
        with open(f"/proc/{member.pid}/ns/net", "rb") as net:
            if os.fstat(net.fileno()).st_ino != inode:  # Its pid has just gone to another.
                return None
            with open(fcntl.ioctl(net, _NS_GET_USERNS), "rb") as user:
                return await cls.make(launcher, _paths(net.fileno(), user.fileno()))

    async def socket(self, family: int = socket.AF_INET) -> socket.socket:
        """A new TCP socket in the namespace."""
        async with self._refilling:
            if not self._spare[family]:
                net, datagrams, self._spare[family] = await _fetch(
                    self._launcher, self.paths, family, _MORE_SOCKETS
                )
                os.close(net)
                datagrams.close()
            return self._spare[family].pop()

    def add_address(self, address: str) -> None:
        """Give loopback one more IPv4 address, so that a connection to it can be accepted."""
        if address not in self._addresses:
            label = f"lo:{int(ip_address(address)):x}".encode()
            for request, value in (_SIOCSIFADDR, address), (_SIOCSIFNETMASK, "255.255.255.255"):
                change = struct.pack("16sH2x4s16x", label, socket.AF_INET, socket.inet_aton(value))
                fcntl.ioctl(self.datagrams, request, change)
            self._addresses.add(address)

    def close(self) -> None:
        for sock in (self.datagrams, *(s for spare in self._spare.values() for s in spare)):
            sock.close()
        os.close(self._net)
        os.close(self._user)


def _paths(net: int, user: int) -> SharedNetwork:
    return SharedNetwork(*(f"/proc/{os.getpid()}/fd/{fd}" for fd in (net, user)))


async def _fetch(
    launcher: Launcher, existing: SharedNetwork | None, family: int, count: int
) -> tuple[int, socket.socket, list[socket.socket]]:
    """Have the helper hand out the namespace's descriptor, a UDP socket, and `count` TCP ones."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        numbers = map(str, (theirs.fileno(), int(family), count))
        argv = [_PYTHON, "-I", "-S", "-c", _HELPER, *numbers]
        await launcher.run_in_network(existing, argv, theirs.fileno())
        ours.setblocking(False)
        _, fds, _, _ = socket.recv_fds(ours, 1, count + 2)
    if len(fds) != count + 2:
        for fd in fds:
            os.close(fd)
        raise HostError(Reason.OUT_OF_RESOURCES, "the daemon has too many open files")
    datagrams, *streams = (socket.socket(fileno=fd) for fd in fds[1:])
    return fds[0], datagrams, streams


def member_of(inode: int, processes: Iterable[Identity]) -> Identity | None:
    """One of the processes that is in that namespace."""
    for process in processes:
        with suppress(OSError):  # It has exited.
            if os.stat(f"/proc/{process.pid}/ns/net").st_ino == inode and process.exists():
                return process
    return None


def listening_sockets(member: Identity) -> dict[int, int]:
    """The port of each TCP listener in the member's namespace, by the socket's inode. It blocks."""
    found = {}
    for table in ("tcp", "tcp6"):
        with suppress(OSError), Path(f"/proc/{member.pid}/net/{table}").open() as rows:
            for fields in map(str.split, rows):
                if fields[3] == _LISTENING:
                    found[int(fields[9])] = int(fields[1].rpartition(":")[2], 16)
    return found

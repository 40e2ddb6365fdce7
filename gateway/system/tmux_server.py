"""The search for a tmux server's process, which may have outlived its socket and program."""

import os
import signal
import socket
from contextlib import suppress
from pathlib import Path

import psutil
import trio

from gateway.system import inotify
from gateway.system.kill import is_running, send_signal
from gateway.system.paths import Paths
from gateway.system.peers import peer_of
from gateway.system.private_files import make_private_directory, write_private_file
from gateway.system.process_identity import Identity, identify

_REOPEN_SECONDS = 3


def serving(path: Path) -> Identity | None:
    """The process that listens on the socket, even if it is stopped."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(bytes(path)) != 0:
            return None
        peer = peer_of(probe)
    return next(iter(identify([peer.pid])), None) if peer.pid and peer.uid == os.geteuid() else None


def started_for(path: Path) -> Identity | None:
    """The newest server that was started with this socket, by its command line. It blocks."""
    found = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if Path(f"/proc/{pid}/comm").read_bytes() == b"tmux: server\n":
                # A sandbox can give a process any name, but only in a namespace of its own.
                is_outside = os.path.samefile(f"/proc/{pid}/ns/pid", "/proc/self/ns/pid")
                if is_outside and psutil.Process(pid).cmdline()[1:4] == ["-u", "-S", str(path)]:
                    found += identify([pid])
    return max(found, key=lambda server: server.started, default=None)


def note_socket(paths: Paths) -> None:
    """Record the socket's path for the next daemon, whose runtime directory may be another."""
    with suppress(OSError):  # A full disk must not keep a pane from opening.
        write_private_file(paths.last_tmux_socket, bytes(paths.tmux_socket))


def last_socket(paths: Paths) -> Path:
    with suppress(FileNotFoundError):
        if not paths.home:  # A copy of that folder must not take the original's panes.
            return Path(os.fsdecode(paths.last_tmux_socket.read_bytes()))
    return paths.tmux_socket


async def reopen_socket(server: Identity, path: Path) -> None:
    """Have the server make its socket again, as it does on SIGUSR1, and wait a little for that."""
    make_private_directory(path.parent)
    with inotify.Watch() as watch, trio.move_on_after(_REOPEN_SECONDS):
        watch.add(path.parent, inotify.APPEARED)
        send_signal(server, signal.SIGUSR1)
        while not serving(path) and is_running(server):
            await trio.lowlevel.wait_readable(watch.fd)
            watch.acknowledge()


def program_of(server: Identity) -> tuple[str, str] | None:
    """A path that runs the server's very program, though it be deleted; and where that was."""
    with suppress(OSError):
        link = f"/proc/{server.pid}/exe"
        return link, os.readlink(link).removesuffix(" (deleted)")
    return None

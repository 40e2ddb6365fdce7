"""Runs a provider that has no network, with a proxy on its own loopback that leads to the host's.

Usage: `… relay PROXY_SOCKET COMMAND…`.
"""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from threading import Thread


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def _relay(client: socket.socket, path: str) -> None:
    with suppress(OSError), client, socket.socket(socket.AF_UNIX) as proxy:
        proxy.connect(path)
        Thread(target=_copy, args=(client, proxy), daemon=True).start()
        _copy(proxy, client)


def _accept(listener: socket.socket, path: str) -> None:
    while True:
        Thread(target=_relay, args=(listener.accept()[0], path), daemon=True).start()


if __name__ == "__main__":
    server = socket.create_server(("127.0.0.1", 0))
    Thread(target=_accept, args=(server, sys.argv[1]), daemon=True).start()
    names = "http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"
    proxies = dict.fromkeys(names, f"http://127.0.0.1:{server.getsockname()[1]}")
    sys.exit(subprocess.call(sys.argv[2:], env=os.environ | proxies))

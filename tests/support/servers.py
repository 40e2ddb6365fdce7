"""The servers of a small internet.

Usage: servers.py FOLDER, as the first process of a network and a mount namespace.
It gives loopback the addresses below, puts its own name server in /etc/resolv.conf, prints a line,
and serves until its input ends. FOLDER has the certificate, and gets a line for each thing seen.

    53        names, by `ADDRESSES`
    80, 443   files of FOLDER/www, Git repositories in FOLDER/git, the paths of `Web`, and the model
    22, 5432  a greeting, and then an echo
    3128      a proxy that wants a password
"""

import ctypes
import fcntl
import gzip
import json
import os
import select
import socket
import socketserver
import ssl
import struct
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from mock_model import Model, bring_up_loopback

PUBLIC, PRIVATE, LINK_LOCAL = "11.22.33.44", "10.9.0.1", "169.254.7.7"
# By a name's first label. Any other is public.
ADDRESSES = {"private": PRIVATE, "loopback": "127.0.0.1", "link": LINK_LOCAL, "missing": None}
FOLDER = Path(sys.argv[1])
_NOTING = threading.Lock()


def note(kind, **facts):
    with _NOTING, open(FOLDER / "seen.jsonl", "a") as file:
        file.write(json.dumps({"kind": kind, **facts}) + "\n")


class Names(socketserver.BaseRequestHandler):
    def handle(self):
        query, sock = self.request
        labels, at = [], 12
        while size := query[at]:
            labels.append(query[at + 1 : at + 1 + size].decode())
            at += 1 + size
        address, question = ADDRESSES.get(labels[0], PUBLIC), query[12 : at + 5]
        answer = b""
        if question.endswith(b"\0\1\0\1"):
            note("lookup", name=".".join(labels))
            if address:
                answer = b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + socket.inet_aton(address)
        header = struct.pack("!5H", 0x8180 if address else 0x8183, 1, bool(answer), 0, 0)
        sock.sendto(query[:2] + header + question + answer, self.client_address)


class Web(Model):
    def parse_request(self):
        if is_request := super().parse_request():
            headers = {name.lower(): value for name, value in self.headers.items()}
            is_tls = isinstance(self.connection, ssl.SSLSocket)
            port = self.client_address[1]
            note("request", path=self.path, headers=headers, tls=is_tls, client_port=port)
        return is_request

    def send(self, content, status=200, **headers):
        self.send_response(status)
        for name, value in {"content-length": len(content), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        file = FOLDER / "www" / path.strip("/")
        file = file / "index.html" if file.is_dir() else file
        if path.startswith("/git/"):
            self.git(b"")
        elif path == "/socket":
            self.send(b"", 101, upgrade="websocket", connection="upgrade")
            self.wfile.write(self.rfile.readline().upper())
            self.close_connection = True
        elif path == "/hello":
            self.send(f"hello from {self.headers['host']}\n".encode())
        elif path == "/compressed":
            self.send(gzip.compress(str(self.headers).encode()), **{"content-encoding": "gzip"})
        elif path == "/echo":
            self.send(str(self.headers).encode(), said=self.headers["authorization"])
        elif path == "/stream":  # The second part comes once FOLDER/more exists.
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"first\n")
            deadline = time.monotonic() + 60
            while not (FOLDER / "more").exists() and time.monotonic() < deadline:
                time.sleep(0.02)
            self.wfile.write(b"second\n")
            self.close_connection = True
        elif file.is_file():
            kind = "text/html" if file.suffix == ".html" else "application/json"
            self.send(file.read_bytes(), **{"content-type": kind})
        else:
            super().do_GET()

    def do_POST(self):
        if self.path.startswith("/git/"):
            self.git(self.read_body())
        elif self.path == "/count":
            self.send(b"%d\n" % len(self.read_body()))
        else:
            super().do_POST()

    def git(self, body):
        if "private" in self.path and not self.headers["authorization"]:
            self.send(b"", 401, **{"www-authenticate": "Basic"})
            return
        url = urlsplit(self.path)
        env = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(FOLDER),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "anyone",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": url.path,
            "QUERY_STRING": url.query,
            "CONTENT_TYPE": self.headers["content-type"] or "",
            "HTTP_CONTENT_ENCODING": self.headers["content-encoding"] or "",
        }
        said = subprocess.run(["git", "http-backend"], input=body, env=env, capture_output=True)
        head, _, content = said.stdout.partition(b"\r\n\r\n")
        self.send(content, **dict(line.split(": ", 1) for line in head.decode().splitlines()))


class Server(ThreadingHTTPServer):
    request_queue_size = 1024
    folder = FOLDER

    def server_bind(self):
        socketserver.TCPServer.server_bind(self)  # Without a look-up of its own name.

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)


class TlsServer(Server):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(FOLDER / "server.pem")
    context.sni_callback = lambda sock, name, context: note("hello", name=name)

    def finish_request(self, request, client_address):
        with self.context.wrap_socket(request, server_side=True) as secured:
            super().finish_request(secured, client_address)


class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.sendall(b"greetings from %s\n" % self.request.getsockname()[0].encode())
        while data := self.request.recv(65536):
            self.request.sendall(data)


class Proxy(socketserver.StreamRequestHandler):
    rbufsize = 0

    def handle(self):
        head = list(iter(self.rfile.readline, b"\r\n"))
        method, target, _ = head[0].decode().split()
        if b"Proxy-Authorization: Basic bWU6cEBzcw==\r\n" not in head:  # me:p@ss
            self.wfile.write(b"HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n")
            return
        note("proxied", method=method, target=target)
        port = int(target.rpartition(":")[2]) if method == "CONNECT" else 80
        with socket.create_connection((PUBLIC, port)) as server:
            if method == "CONNECT":
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                server.sendall(b"".join([*head, b"\r\n"]))
            other = {server: self.request, self.request: server}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                other[ready].sendall(data)


def take_over_the_network():
    bring_up_loopback()
    with socket.socket() as sock:
        for number, address in enumerate((PUBLIC, PRIVATE, LINK_LOCAL)):
            for request, value in (0x8916, address), (0x891C, "255.255.255.255"):
                label, packed = b"lo:%d" % number, socket.inet_aton(value)
                fcntl.ioctl(sock, request, struct.pack("16sH2x4s16x", label, 2, packed))
    texts = {"resolv.conf": "nameserver 127.0.0.1\n"}
    texts["hosts"] = f"127.0.0.1 localhost\n{PUBLIC} in-hosts.example.test\n"
    for name, text in texts.items():
        (FOLDER / name).write_text(text)
        bind, source, target = 4096, bytes(FOLDER / name), f"/etc/{name}".encode()
        assert ctypes.CDLL(None).mount(source, target, None, bind, None) == 0


if __name__ == "__main__":
    take_over_the_network()
    servers = [socketserver.UDPServer(("127.0.0.1", 53), Names), TlsServer(("", 443), Web)]
    handlers = {80: Web, 22: Echo, 5432: Echo, 3128: Proxy}
    servers += [Server(("", port), handler) for port, handler in handlers.items()]
    for server in servers:
        threading.Thread(target=server.serve_forever, daemon=True).start()
    print("serving", flush=True)
    with suppress(KeyboardInterrupt):
        sys.stdin.read()

"""The proxy beside sandbox-runtime's, with a server on the host's loopback."""

import json
import select
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial

from benchmarks.clients import Nebula, Pi
from benchmarks.harness import compare, interleave, scratch_daemon, timings
from benchmarks.report import Row
from benchmarks.suites.sandbox import PEER

MIB = 256
CONFIG = """
keys.token = {variable = "TOKEN", hosts = ["example.test"]}
profiles.guarded.keys = ["token"]
"""
# It sends as many MiB as it is asked for, and then one byte.
SERVER = """
import os, socket, socketserver
block = os.memfd_create("block")
os.write(block, bytes(1 << 20))
class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        for _ in range(int(self.rfile.readline() or 0)):
            os.sendfile(self.request.fileno(), block, 0, 1 << 20)
        self.wfile.write(b".")
        self.rfile.read()  # If the server closes first, the peer can drop the last byte.
server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
server.handle_error = lambda *_: None
print(server.server_address[1], flush=True)
server.serve_forever()
"""
# For each line "MIB COUNT", it prints the median seconds of so many downloads through the proxy.
CLIENT = """
import base64, os, socket, statistics, sys, time
from urllib.parse import unquote, urlsplit
proxy, buffer = urlsplit(os.environ["https_proxy"]), bytearray(1 << 20)
head = f"CONNECT localhost:{sys.argv[1]} HTTP/1.1\\r\\nHost: localhost\\r\\n"
if proxy.username:
    login = base64.b64encode(unquote(f"{proxy.username}:{proxy.password}").encode()).decode()
    head += f"Proxy-Authorization: Basic {login}\\r\\n"
def download(mib):
    start = time.perf_counter()
    with socket.create_connection(("127.0.0.1", proxy.port)) as sock:
        sock.sendall(f"{head}\\r\\n".encode())
        assert b" 200 " in sock.recv(4096)
        sock.sendall(b"%d\\n" % mib)
        left = (mib << 20) + 1
        while left:
            left -= sock.recv_into(buffer) or sys.exit(f"cut {left} bytes short by {proxy.port}")
    return time.perf_counter() - start
for line in sys.stdin:
    mib, count = map(int, line.split())
    print(statistics.median(download(mib) for _ in range(count)), flush=True)
"""


@contextmanager
def _started(daemon, *argv):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(argv, env=daemon.env, cwd=daemon.workspace, **pipes) as process:
        yield process


def _download(client, mib, count):
    print(mib, count, file=client.stdin)
    return float(client.stdout.readline())


def run(options):
    with scratch_daemon() as daemon, _started(daemon, sys.executable, "-c", SERVER) as server:
        try:
            port = server.stdout.readline().strip()
            (daemon.workspace / "client.py").write_text(CLIENT)
            (daemon.home / "config.toml").write_text(CONFIG)
            daemon.env["TOKEN"] = "made-up-for-the-benchmark"
            (daemon.workspace / "file").write_text("x" * 4096)
            yield from _through_the_proxy(options.rounds, daemon.start(), port)
            yield from _launches(options.rounds, daemon)
        finally:
            server.terminate()


def _through_the_proxy(rounds, daemon, port):
    settings, client = daemon.base / "srt.json", (sys.executable, "client.py", port)
    network = {"allowedDomains": ["localhost"], "deniedDomains": []}
    files = {"denyRead": [], "allowWrite": ["."], "denyWrite": []}
    settings.write_text(json.dumps({"network": network, "filesystem": files}))
    with (
        _started(daemon, "gatewayd", "run", "--host", f"localhost:{port}", "--", *client) as ours,
        _started(daemon, PEER, "--settings", settings, *client) as theirs,
        Pi(daemon.grant("files")) as pi,
    ):
        bulk = interleave(rounds, *(partial(_download, c, MIB, 1) for c in (ours, theirs)))
        speeds = (MIB / seconds for seconds in bulk)
        yield Row("download, against sandbox-runtime", *speeds, unit="MiB/s", at_least=3)
        short = interleave(rounds, *(partial(_download, c, 0, 30) for c in (ours, theirs)))
        yield Row("a connection, against sandbox-runtime", *short, speedup=True, at_least=3)

        def idle():
            return statistics.median(timings(partial(pi.call, "fs.read", path="file"), 200))

        def beside_a_download():
            print(4 * MIB, 1, file=ours.stdin)
            time.sleep(0.05)
            seconds = idle()
            if select.select([ours.stdout], [], [], 0)[0]:
                raise RuntimeError("the download ended before the reads did")
            ours.stdout.readline()
            return seconds

        figures = interleave(rounds, beside_a_download, idle)
        yield Row("Pi read beside a download", *figures, at_most=3)


def _launches(rounds, daemon):
    def execute(profile):
        nebula = Nebula(daemon.grant(profile, profile=profile))
        pane = nebula.call("tab.new")["action"]["pane_id"]
        return partial(nebula.call, "pane.exec", pane_id=pane, argv=["true"])

    def run(profile):
        return partial(daemon.command, "gatewayd", "run", "--profile", profile, "--", "true")

    for work, launch, count in ("pane.exec", execute, 10), ("gatewayd run", run, 2):
        figures = compare(rounds, count, launch("guarded"), launch("agent"))
        yield Row(f"{work}, filtered and with a key, against open", *figures, at_most=1.25)

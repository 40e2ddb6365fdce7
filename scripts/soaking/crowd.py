"""Many clients on all planes, each of which keeps getting a grant, using it and losing it."""

import hashlib
import os
import random
import socketserver
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil
from benchmarks.harness import resident_mib

from soaking import clients
from soaking.clients import Admin, Ee, Nebula, Pi
from soaking.rig import (
    Broken,
    add_workspace,
    commit,
    events,
    eventually,
    owner,
    require,
    require_ended,
    rigged,
)

SAMPLES = 120
GROWTH = 1.05  # From the second quarter of the run to the last.


class Size(NamedTuple):
    clients: int
    seconds: float
    pause: float  # The mean, between two steps of a client.
    steps: int  # The most under one grant.


FULL, SHORT = Size(200, 600, 1, 60), Size(20, 2, 0.05, 10)


class Usage(NamedTuple):
    memory_mib: float
    descriptors: int
    threads: int
    children: int


SLACK = Usage(0, 10, 3, 2)  # What happens to be in use at the moment of a sample.


# Each role yields a step. A step gets a word that no other step has, and must get it back.


@contextmanager
def files(daemon, grant):
    path = f"{grant['name']}/note.txt"

    def step(word):
        pi.call("fs.write", path=path, content=f"{word}\n" * 100 + "old\n")
        pi.call("fs.edit", path=path, edits=[{"oldText": "old", "newText": "new"}])
        content = pi.call("fs.read", path=path)["content"]
        require(content == f"{word}\n" * 100 + "new\n", word, content)
        if word.endswith("00"):
            found = pi.call("fs.search", path=grant["name"], query=word, maxResults=1)["matches"]
            require([match["path"] for match in found] == [path], word, found)

    with Pi(grant) as pi:
        yield step
        for _ in range(4):  # The revoke meets these in flight.
            pi.begin("fs.write", path=path, content="last")
        owner(daemon).revoke(grant["name"])


@contextmanager
def memory(daemon, grant):
    def step(word):
        stored = ee.call("write", content=word)["id"]
        hits = ee.search(word, limit=1)["results"]
        found = [(hit["id"], hit["content"], hit["grant"]) for hit in hits]
        require(found == [(stored, word, grant["name"])], word, hits)

    with Ee(grant) as ee:
        yield step
        owner(daemon).revoke(grant["name"])


@contextmanager
def terminal(daemon, grant):
    nebula = Nebula(grant)
    pane = nebula.new_pane()

    def step(word):
        ran = nebula.call("pane.run", pane_id=pane, command=f"printf '<%s>\\n' {word}")
        screen = nebula.call("pane.read", pane_id=pane, lines=60)["text"]
        require(f"<{word}>" in screen, word, screen, ran)
        windows = nebula.call("runtime.snapshot")["windows"]
        seen = [p["id"] for window in windows for tab in window["tabs"] for p in tab["panes"]]
        require(seen == [pane], pane, seen)

    yield step
    owner(daemon).revoke(grant["name"])


@contextmanager
def control(daemon, grant):
    def step(word):
        access = Admin(grant["control_socket"], daemon.workspace).call("access")
        require(access["nebula"] == grant["nebula"], grant["name"], access["name"])

    yield step
    owner(daemon).revoke(grant["name"])


@contextmanager
def checks(daemon, grant):
    host = owner(daemon, daemon.base / "checked")
    baseline = host.call("host/status")["workspace"]["baseline"]

    def step(word):
        text = f"print({word})\n"
        after = f"blob:sha256:{hashlib.sha256(text.encode()).hexdigest()}"
        changes = [{"path": "new.py", "kind": "create", "after": after}]
        verdict = host.call(
            "host/evaluateChangeset",
            callSite="gate",
            changeset={"baseline": baseline, "changes": changes},
            blobs=[{"encoding": "utf-8", "bytes": text}],
        )
        messages = [finding["diagnostic"]["message"] for finding in verdict["findings"]]
        require(messages == [f"Undefined name `{word}`"], word, verdict)

    yield step
    owner(daemon).revoke(grant["name"])


class _Echo(socketserver.StreamRequestHandler):
    def handle(self):
        with suppress(OSError):
            for line in self.rfile:
                self.wfile.write(line)


@cache
def _echo_port():
    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Echo)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_address[1]


@contextmanager
def network(daemon, grant):
    nebula, name, port = Nebula(grant), grant["name"], _echo_port()
    pane, echo = nebula.new_pane(), f"exec 3<>/dev/tcp/localhost/{port}"

    def run(script):
        return nebula.call("pane.exec", pane_id=pane, argv=["bash", "-c", script])["stdout"]

    def step(word):
        refused = run(f"head -1 </dev/tcp/{word}.test/22")
        require(f"gatewayd allow {name} {word}.test:22" in refused, word, refused)
        owner(daemon).call("hosts.allow", name=name, host=f"localhost:{port}")
        echoed = run(f"{echo}; echo {word} >&3; head -1 <&3")
        require(echoed == f"{word}\n", word, echoed)
        owner(daemon).call("hosts.deny", name=name, host="localhost")

    owner(daemon).call("publish", name=name, ports=[port + 1])
    yield step
    owner(daemon).call("hosts.allow", name=name, host=f"localhost:{port}")
    nebula.call("pane.run", pane_id=pane, command=echo)  # The revoke meets this one open.
    owner(daemon).revoke(name)


def _grant_for(daemon, role, name):
    return owner(daemon).grant(name, hosts=["example.test"] if role is network else [])


ROLES = [*[files, memory, control, files] * 2, terminal, memory] * 10
ROLES[18::20] = [network] * 5
ROLES[10] = checks


def _client(daemon, number, size, seed, over):
    rng, name, grants = random.Random(f"{seed} {number}"), f"c{number}", 0
    role = ROLES[number % len(ROLES)]
    try:
        while not over.wait(rng.uniform(0, size.pause)):
            grant, grants = _grant_for(daemon, role, name), grants + 1
            require((grant["name"], grant["generation"]) == (name, grants), name, grants)
            with role(daemon, grant) as step:
                for _ in range(rng.randint(1, size.steps)):
                    step(f"w{rng.randrange(10**15)}")
                    if over.wait(rng.uniform(0, 2 * size.pause)):
                        break
            require_ended(grant)
    finally:
        over.set()
    return grants


def _usage(process):
    children = len(process.children())
    return Usage(resident_mib(process.pid), process.num_fds(), process.num_threads(), children)


def _warm_up(daemon):
    """What the daemon opens on first use, and keeps, is no leak."""
    for role in dict.fromkeys(ROLES):
        with role(daemon, _grant_for(daemon, role, "first")) as step:
            step("first")


def _is_back_to(rest, process):
    now = _usage(process)
    return now.descriptors <= rest.descriptors and now.children <= rest.children


def _settled_usage(process):
    def tmux_has_left():
        with suppress(psutil.NoSuchProcess):
            return not any("tmux" in child.name() for child in process.children())

    eventually(tmux_has_left, "tmux ends with the last pane")
    time.sleep(1)  # Soon after a deletion in the runtime directory, its watch is renewed.
    return _usage(process)


def _require_flat(samples):
    quarter, grown = len(samples) // 4, []
    for name, slack, values in zip(Usage._fields, SLACK, zip(*samples, strict=True), strict=True):
        early, late = map(statistics.median, (values[quarter : 2 * quarter], values[-quarter:]))
        yield f"{name}: {early:.1f} in the second quarter, {late:.1f} in the last"
        grown += [name] * (late > early * GROWTH + slack)
    require(not grown, f"{', '.join(grown)} grew")


def _require_logged_once(daemon):
    logged = Counter(
        event["request_id"]
        for event in events(daemon)
        if event["event"] == "request" and (event["request_id"] or "").startswith(clients.ID_PREFIX)
    )
    missing = clients.answered - logged.keys()
    require(not missing, "answered and not logged", sorted(missing)[:10])
    require(max(logged.values()) == 1, "logged twice", logged.most_common(3))
    return len(clients.answered)


def run(options):
    size, over, samples = SHORT if options.short else FULL, threading.Event(), []
    clients.answered.clear()
    with rigged() as daemon:
        checked = daemon.make_repository("checked")
        commit(daemon, {"ruff.toml": 'lint.select = ["F821"]\n'}, checked)
        process = psutil.Process(daemon.start().process.pid)
        add_workspace(daemon, checked)
        _warm_up(daemon)
        rest, began = _settled_usage(process), time.monotonic()
        with ThreadPoolExecutor(size.clients) as pool:
            try:
                crowd = [
                    pool.submit(_client, daemon, number, size, options.seed, over)
                    for number in range(size.clients)
                ]
                while time.monotonic() < began + size.seconds:
                    if over.wait(size.seconds / SAMPLES):
                        break
                    samples.append(_usage(process))
            finally:
                over.set()
        grants = sum(client.result() for client in crowd)
        share = sum(process.cpu_times()[:2]) / (time.monotonic() - began)
        yield f"{size.clients} clients, {size.seconds} s, {grants} grants, {share:.2f} of a core"
        yield f"{_require_logged_once(daemon)} replies, each right and logged once"
        try:
            eventually(lambda: _is_back_to(rest, process), f"usage returns to {rest}")
        except Broken as error:
            held = sorted(map(os.readlink, Path(f"/proc/{process.pid}/fd").iterdir()))
            error.add_note(f"it is {_usage(process)}, with {held}")
            raise
        yield f"at rest again: {rest.descriptors} descriptors, {rest.children} child processes"
        if not options.short:  # Seconds show no trend.
            yield from _require_flat(samples)

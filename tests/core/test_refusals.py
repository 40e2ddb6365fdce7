"""Every socket refuses the same things."""

import json
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import pytest

from gateway.client import ClientError
from tests.support.clients import Closed, Refusal
from tests.support.daemon import eventually

NOBODY = 65534
CLIENT = """
import socket, sys
client = socket.socket(socket.AF_UNIX)
client.settimeout(20)
client.connect(sys.argv[1])
try:
    client.sendall(sys.stdin.buffer.read())
    sys.stdout.buffer.write(client.recv(65536))
except ConnectionError:
    pass
"""


def valid_requests(daemon, grant):
    def line(frame):
        return json.dumps(frame).encode() + b"\n"

    pi, nebula = grant["pi"], grant["nebula"]
    bind = {k: v for k, v in pi.items() if k not in ("endpoint", "binding")} | pi["binding"]
    snapshot = {"protocol": "nebula.runtime", "version": 1, "id": "1", "method": "runtime.snapshot"}
    echo = {"schema": "ee.daemon.request.v1", "request_id": "1", "agent_id": "a"}
    echo = line(echo | {"method": "ee.daemon.echo"})
    echo = len(echo).to_bytes(4, "big") + echo
    status = line({"jsonrpc": "2.0", "id": 1, "method": "status"})
    return [
        ("pi", pi["endpoint"]["path"], line(bind | {"kind": "bind"}), b'"bound"'),
        ("nebula", nebula["socket"], line(snapshot | {"token": nebula["token"]}), b'"result"'),
        ("ee", grant["ee"]["socket"], echo, b'"result"'),
        ("ee", daemon.owner()["ee"]["socket"], echo, b'"result"'),
        ("admin", grant["control_socket"], status, b'"result"'),
        ("admin", daemon.admin().socket, status, b'"result"'),
    ]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_is_refused_with_good_credentials_and_open_modes(daemon):
    def exchange(path, request, user):
        command = ["/usr/bin/python3", "-I", "-c", CLIENT, path]
        return subprocess.check_output(command, input=request, user=user, cwd="/", env={})

    requests = valid_requests(daemon, daemon.grant(profile="trusted"))
    for path in (daemon.base, daemon.home, *daemon.home.rglob("*")):
        if path.is_dir() or path.is_socket():
            path.chmod(0o711 if path.is_dir() else 0o666)
    for _, path, request, success in requests:
        assert success not in exchange(path, request, NOBODY), path
        assert success in exchange(path, request, 0), path
    logged = [(e["plane"], e["outcome"], e["reason"]) for e in daemon.events(peer_uid=NOBODY)]
    assert logged == [(plane, "denied", "peer_uid") for plane, *_ in requests]


def test_another_workspace_is_refused(daemon):
    other = daemon.make_repository(daemon.base / "other")
    (other / "theirs").write_text("theirs")
    (daemon.workspace / "link").symlink_to(other)
    daemon.admin().call("workspace.add", {"path": str(other)}, dict)
    ours, theirs = daemon.grant(profile="trusted"), daemon.grant("b", other, profile="trusted")

    with pytest.raises(Closed):
        daemon.pi(ours, sessionId="b")
    for path in ("theirs", "link/theirs", "../other/theirs", str(other / "theirs")):
        with pytest.raises((Refusal, Closed)):
            daemon.pi(daemon.grant("c", profile="trusted")).call("read", path=path)
    assert daemon.pi(theirs).call("read", path="theirs")["content"] == "theirs"

    daemon.ee(theirs).call("write", content="theirs")
    ee = daemon.ee(ours)
    reply = ee.request("write", {"content": "ours"}, workspace_id=str(other))
    assert reply["error"]["code"] == "daemon_method_unauthorized"
    with pytest.raises(Refusal, match="daemon_method_unauthorized"):
        ee.search("theirs", workspacePath=str(other))
    assert ee.search("theirs")["results"] == []

    with pytest.raises(ClientError, match="no live grant"):
        daemon.admin().revoke("b")

    pane = daemon.nebula(theirs).new_pane()
    for stranger in (daemon.nebula(ours), daemon.nebula()):
        assert stranger.panes() == {}
        for method in ("pane.read", "pane.close"):
            with pytest.raises(Refusal, match="target_not_found"):
                stranger.call(method, pane_id=pane)
    assert list(daemon.nebula(theirs).panes()) == [pane]


def test_an_old_generation_is_refused(daemon):
    unbound, old = daemon.grant(profile="trusted"), daemon.grant(profile="trusted")
    pi, ee = daemon.pi(old), daemon.ee(old)
    ee.call("echo")
    new = daemon.grant(profile="trusted")
    assert new["generation"] == 3

    for attempt in (
        lambda: pi.call("write", path="late", content=""),
        lambda: daemon.pi(unbound),
        lambda: daemon.pi(unbound, generation=3),
        lambda: daemon.pi(new, generation=2),
        lambda: ee.call("write", content="late"),
    ):
        with pytest.raises(Closed):
            attempt()
    with pytest.raises(FileNotFoundError):
        daemon.ee(old)
    assert not os.path.exists(old["control_socket"])
    assert daemon.pi(new).call("list", path=".")["truncated"] is False
    assert not (daemon.workspace / "late").exists()
    assert daemon.ee(new).call("telemetry")["memories"] == 0

    with pytest.raises(Closed):
        daemon.nebula(old).call("runtime.snapshot")
    assert daemon.nebula(new).panes() == {}
    late = {(e["plane"], e["generation"]) for e in daemon.events(reason="grant_replaced")}
    assert late == {("pi", 1), ("nebula", 2)}


def test_no_write_lands_after_a_revoke_which_holds_after_a_crash(unstarted):
    daemon = unstarted.start(strict=False)
    grant, unbound, kept = daemon.grant(), daemon.grant("unbound"), daemon.grant("kept")
    pi, ee, remembered = daemon.pi(grant), daemon.ee(grant), threading.Event()

    def write_files():
        with suppress(Closed):
            for number in count():
                pi.invoke("write", {"path": f"f{number}", "content": "x" * 20_000})
                if number >= 12:
                    pi.receive()

    def write_memories():
        with suppress(Closed, Refusal):
            for number in count():
                ee.call("write", content=f"note {number}")
                remembered.set()

    def landed():
        return sorted(os.listdir(daemon.workspace)), daemon.ee(kept).call("telemetry")["memories"]

    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(write_files), pool.submit(write_memories)]
        try:
            eventually(lambda: remembered.is_set() and (daemon.workspace / "f30").exists())
        finally:
            daemon.admin().revoke("a")
        at_revoke = landed()
    assert [writer.result() for writer in writers] == [None, None]
    assert landed() == at_revoke
    daemon.admin().revoke("unbound")
    daemon.kill()
    daemon.start(strict=False)

    assert landed() == at_revoke
    assert [g.name for g in daemon.admin().status().grants] == ["owner", "kept"]
    assert daemon.pi(kept).call("stat", path="f30")["size"] == 20_000
    with pytest.raises(Closed):
        daemon.pi(unbound)
    with pytest.raises(FileNotFoundError):
        daemon.ee(grant)
    assert daemon.grant()["generation"] == 2
    with pytest.raises(Closed):
        daemon.nebula(grant).call("runtime.snapshot")

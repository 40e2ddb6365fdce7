import json
import os
import socket
import subprocess
import threading
from contextlib import suppress

import pytest

from tests.support.clients import Closed, Nebula, Refusal, Wire
from tests.support.daemon import eventually


def exchange(address, data):
    with Wire(address) as wire:
        wire.send_bytes(data)
        wire.socket.shutdown(socket.SHUT_WR)
        try:
            return wire.read()
        except Closed:
            return None


def test_checks_come_in_the_published_order(daemon):
    access = daemon.owner()["nebula"]
    good = {"protocol": "nebula.runtime", "version": 1, "id": "7", "token": access["token"]}
    good |= {"method": "runtime.describe"}

    def answer(request):
        raw = request if isinstance(request, bytes) else json.dumps(request).encode()
        reply = exchange(access["socket"], raw)
        return reply and (json.loads(reply)["id"], json.loads(reply).get("error", {}).get("code"))

    assert answer(good) == ("7", None)  # Without params, and ended by EOF.
    assert answer(b"\xff{") is None
    assert answer(b"{" + b" " * 200_000) == ("unknown", "request_too_large")
    assert answer(b"{nope") == ("unknown", "invalid_request")
    assert answer(b'{"id":' + b"[" * 50_000) == ("unknown", "invalid_request")
    assert answer(good | {"token": "0" * 32, "extra": 1}) is None
    assert answer(good | {"token": 5}) is None
    assert answer(good | {"extra": 1, "version": 2}) == ("7", "invalid_request")
    assert answer(good | {"version": 2, "method": "x"}) == ("7", "protocol_version_mismatch")
    assert answer(good | {"method": "x"}) == ("7", "method_not_found")
    assert answer(good | {"method": "pane.read", "params": {"x": 1}}) == ("7", "invalid_params")
    assert len(daemon.events(plane="nebula")) == 11

    padded = json.dumps(good).encode().ljust(131071) + b"\n"
    assert answer(padded) == ("7", None)
    assert answer(b" " + padded) == ("unknown", "request_too_large")
    assert answer(good | {"id": access["token"]})[1] is None
    assert access["token"] not in json.dumps(daemon.events())


def test_describe_offers_only_methods_that_answer(daemon):
    nebula = daemon.nebula()
    assert nebula.call("runtime.snapshot")["windows"] == []
    for method in nebula.call("runtime.describe")["capabilities"]:
        if not method.startswith(("runtime.describe", "runtime.snapshot")):
            with pytest.raises(Refusal, match="invalid_params"):
                nebula.call(method, unknown=1)
    with pytest.raises(Refusal, match="action_not_allowed"):
        daemon.nebula(daemon.grant(profile="reviewer")).call("tab.new")


def test_a_grant_has_64_connections_and_a_client_that_left_frees_its_own(daemon):
    nebula, other = daemon.nebula(), daemon.nebula(daemon.grant(profile="trusted"))
    streams = [nebula.begin("events.subscribe", since_revision=99) for _ in range(64)]
    assert all(nebula.receive(stream)["ok"] for stream in streams)
    with pytest.raises(Closed):
        nebula.call("runtime.describe")
    assert other.call("runtime.describe")["protocol_version"] == 1
    for stream in streams:
        stream.close()

    def described():
        with suppress(Closed):
            return nebula.call("runtime.describe")

    assert eventually(described)["protocol_version"] == 1


def test_tcp_is_off_by_default(daemon):
    assert "nebula_port_file" not in daemon.cli_json("status")["workspaces"][0]
    assert "port" not in daemon.grant()["nebula"]


def test_tcp_serves_stock_clients(unstarted):
    stock = unstarted.base / "pebrel" / "runtime.port"
    unstarted.env["PEBREL_CONFIG_DIR"] = str(stock.parent)
    daemon = unstarted.start("--nebula-tcp")
    file = daemon.cli_json("status")["workspaces"][0]["nebula_port_file"]
    assert os.stat(file).st_mode & 0o777 == 0o600
    port, token, version = stock.read_text().split()
    assert (token, version) == (daemon.owner()["nebula"]["token"], "1")
    address = "127.0.0.1", int(port)

    assert exchange(address, f"PING {token}\n".encode()) == b"OK\n"
    assert exchange(address, f"ATTACH {token}\n".encode()) == b"OK\n"
    assert exchange(address, f"PING {'0' * 32}\n".encode()) is None
    assert exchange(address, f"OTHER {token}\n".encode()) is None

    grant = daemon.grant(profile="trusted")["nebula"]
    nebula = Nebula(grant | {"socket": ("127.0.0.1", grant["port"])})
    shown = nebula.call("pane.exec", pane_id=nebula.new_pane(), argv=["env"])["stdout"]
    assert f"PEBREL_RUNTIME_ENDPOINT={port} {grant['token']}\n" in shown
    assert {event["peer_uid"] for event in daemon.events(plane="nebula")} == {os.geteuid()}

    daemon.stop()
    assert not stock.exists()
    daemon.start("--nebula-tcp")
    assert len(nebula.panes()) == 1  # The same port.


def test_tcp_refuses_a_client_that_the_kernel_does_not_vouch_for(unstarted):
    daemon = unstarted.start("--nebula-tcp")
    access = daemon.owner()["nebula"]
    ping = f"PING {access['token']}\n"
    daemon.process.send_signal(19)  # Stopped, so that the client is gone before it is accepted.
    with Wire(("127.0.0.1", access["port"])) as wire:
        wire.send_bytes(ping.encode())
    daemon.process.send_signal(18)
    assert eventually(lambda: daemon.events(plane="nebula"))[0]["reason"] == "peer_uid"
    if os.geteuid() == 0:
        script = f"exec 3<>/dev/tcp/127.0.0.1/{access['port']}; cat >&3; cat <&3"
        done = subprocess.run(["bash", "-c", script], input=ping, user=4242, text=True, stdout=-1)
        assert done.stdout == ""
        assert daemon.events(peer_uid=4242)[0]["outcome"] == "denied"


def test_a_live_port_file_is_not_overwritten(unstarted):
    unstarted.env["PEBREL_CONFIG_DIR"] = str(unstarted.base)
    with socket.create_server(("127.0.0.1", 0)) as server:
        content = f"{server.getsockname()[1]} {'a' * 32} 1\n"
        (unstarted.base / "runtime.port").write_text(content)

        def answer():
            with server.accept()[0] as client:
                client.recv(100)
                client.sendall(b"OK\n")

        threading.Thread(target=answer, daemon=True).start()
        unstarted.start("--nebula-tcp").stop()
    assert (unstarted.base / "runtime.port").read_text() == content

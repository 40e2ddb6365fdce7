"""One grant's connections shut no other out."""

from contextlib import ExitStack

import pytest

from gateway.core.errors import Unavailable
from gateway.planes.connections import Connections
from tests.support.clients import Wire
from tests.support.daemon import eventually

LEAK = """
import os, resource, socket, time
resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
api, kept = os.path.dirname(os.environ["GATEWAYD_NEBULA_SOCKET"]), []
for name in ["pi.sock", "nebula.sock"] * 600:
    kept.append(socket.socket(socket.AF_UNIX))
    kept[-1].connect(f"{api}/{name}")
open("ready", "w")
time.sleep(600)
"""


def test_silent_connections_cost_only_their_own_sandbox(daemon):
    victim, greedy = daemon.grant("victim"), daemon.nebula(daemon.grant("greedy"))
    pi, nebula = victim["pi"], daemon.nebula(victim)
    bind = {k: v for k, v in pi.items() if k not in ("endpoint", "binding")} | pi["binding"]
    pane = greedy.new_pane()
    with (
        Wire(pi["endpoint"]["path"]) as slow,  # The oldest of all, and as silent.
        greedy.begin("pane.exec", pane_id=pane, argv=["python3", "-c", LEAK]),
    ):
        eventually((daemon.workspace / "ready").exists)
        assert nebula.panes() == {} and daemon.pi().call("stat", path=".")
        slow.send_line(bind | {"kind": "bind"})
        assert b'"bound"' in slow.read()
        evicted = daemon.events(event="connection.refused")
        assert evicted and len({event["peer_pid"] for event in evicted}) == 1
        daemon.admin().revoke("greedy")


def test_a_grants_descendants_draw_on_its_share():
    class Grant:
        def __init__(self, head=None):
            self.head, self.is_owner = head or self, False

    connections, greedy = Connections(None, descriptors=40), Grant()
    with ExitStack() as held:
        with pytest.raises(Unavailable, match="at most 10 connections"):
            for _ in range(11):
                held.enter_context(connections.counted(object(), Grant(greedy), "ee.sock"))
        held.enter_context(connections.counted(object(), other := Grant(), "ee.sock"))
        assert connections.has(other, "ee.sock")
    assert not connections.has(other, "ee.sock")

import hashlib
import os

import pytest

from gateway.planes.ee.codec import MAX_FRAME_BYTES
from tests.support.clients import Closed, Refusal


def test_memories_are_written_found_and_counted(daemon):
    grant = daemon.grant()
    ee = daemon.ee(grant)
    methods = {m["name"][10:]: m for m in ee.call("capabilities")["methods"]}
    assert {name for name in methods if not methods[name]["workspaceBound"]} == {
        "capabilities",
        "echo",
    }
    assert methods["search"]["requestSchema"] == "ee.daemon.search.request.v2"
    assert ee.request("echo", {"é": [None]}, request_id="r", workspace_id=None) == {
        "schema": "ee.daemon.response.v1",
        "request_id": "r",
        "agent_id": "test",
        "result": {"é": [None]},
    }

    first = ee.call("write", content="Deploy on Fridays", kind="rule", tags=["ops"])
    assert ee.call("write", content="Deploy on Fridays") == first | {"created": False}
    result = ee.search("deploy", kinds=["rule"], tags=["ops"], mode="lexical")
    (hit,) = result["results"]
    assert (hit["id"], hit["grant"], hit["generation"]) == (first["id"], "a", 1)
    assert (result["mode"], hit["agentId"]) == ("lexical", "test")
    assert ee.search("deploy", kinds=["fact"])["results"] == []
    second = ee.call("write", content="Deploy on Mondays", supersedes=first["id"])
    assert [hit["id"] for hit in daemon.ee().search("deploy")["results"]] == [second["id"]]
    telemetry = ee.call("telemetry")
    assert (telemetry["memories"], telemetry["methods"]["ee.daemon.write"]["count"]) == (1, 3)

    for number in range(12):  # Escaping makes each of these six times as long.
        ee.call("write", content=f"bulky {number} " + "\x01" * 65_000)
    result = ee.search("bulky", limit=12, mode="lexical")
    assert result["truncated"] and len(result["results"]) == 10


def test_errors_have_their_codes_and_spare_the_connection(daemon):
    ee = daemon.ee()

    def code(method, params, **changes):
        return ee.request(method, params, **changes)["error"]["code"]

    assert code("nothing", {}) == "daemon_unknown_method"
    reply = ee.request("echo", {}, extra=1, request_id="r")
    assert (reply["request_id"], reply["error"]["code"]) == ("r", "daemon_invalid_request")
    for body in (b"", b"[]", b"{", b'{"schema":"\xff"}', b'{"params":' + b"[" * 100_000):
        ee.send_frame(body)
        reply = ee.receive()
        assert (reply["agent_id"], reply["error"]["code"]) == ("unknown", "daemon_invalid_request")
    for params in ([], {}, {"content": " "}, {"content": "é" * 40_000}, {"content": "a", "b": 1}):
        assert code("write", params) == "daemon_invalid_params"
    for workspace in (None, "", " ", ".", "/", "/\0"):
        for method in ("write", "search", "telemetry", "shutdown"):
            assert code(method, {}, workspace_id=workspace) == "daemon_method_unauthorized"

    (daemon.workspace / "out").symlink_to(daemon.base)
    assert "result" in ee.request("telemetry", {}, workspace_id=f"{daemon.workspace}/out/ws/")
    for key in ("databasePath", "indexPath"):
        for path, error in (("out/a.db", "unauthorized"), ("a.db", "invalid_params")):
            with pytest.raises(Refusal, match=error):
                ee.search("a", **{key: str(daemon.workspace / path)})
    reviewer = daemon.ee(daemon.grant(profile="reviewer"))
    assert reviewer.search("a")["results"] == []
    with pytest.raises(Refusal, match=r"unauthorized.*memory\.write"):
        reviewer.call("write", content="a")

    ee.send_bytes((MAX_FRAME_BYTES + 1).to_bytes(4, "big"))
    assert ee.receive()["error"]["code"] == "daemon_frame_too_large"
    with pytest.raises(Closed):
        ee.receive()


def test_shutdown_closes_one_endpoint_and_a_damaged_store_is_named(daemon):
    grant, path = daemon.grant(), daemon.owner()["ee"]["socket"]
    digest = hashlib.sha256(bytes(daemon.workspace)).hexdigest()[:16]
    assert path == str(daemon.home / "ee" / f"d-{digest}.sock")
    ee, bystander = daemon.ee(), daemon.ee()
    bystander.call("echo")
    assert ee.call("shutdown") == {"stopping": True}
    assert not os.path.exists(path)
    for client in (ee, bystander):
        with pytest.raises(Closed):
            client.receive()
    assert daemon.ee(grant).call("echo") == {}
    daemon.grant("b")

    store = daemon.home / "data" / "memory" / f"{digest}.db"
    store.parent.mkdir(exist_ok=True)
    store.write_text("not a database " * 100)
    with pytest.raises(Refusal, match=f"daemon_storage_error.*{store.name}"):
        daemon.ee().search("a")

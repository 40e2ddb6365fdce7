"""Bind, revoke, and the input that ends a binding."""

import json

import pytest

from gateway.client import ClientError
from gateway.client.pi import FilesClient
from tests.support import contracts
from tests.support.clients import Closed, Refusal, Wire
from tests.support.daemon import eventually


def last_reason(daemon):
    return daemon.events(plane="pi")[-1].get("reason")


def refused_bind(daemon, descriptor, **changes):
    bind = {k: v for k, v in descriptor.items() if k not in ("endpoint", "binding")}
    with Wire(descriptor["endpoint"]["path"]) as wire, pytest.raises(Closed):
        wire.send_line(bind | descriptor["binding"] | {"kind": "bind"} | changes)
        wire.read()
    return last_reason(daemon)


def invoke_line(pi, payload):
    ids = {"kind": "invoke", "requestId": "r", "idempotencyKey": "k", "operation": "fs.stat"}
    return json.dumps(pi.identity | ids).encode()[:-1] + b',"payload":' + payload + b"}\n"


def test_a_bind_may_narrow_its_descriptor_and_nothing_else(unstarted):
    unstarted.configure("[pi]\nmax_request_bytes = 65536\nmax_response_bytes = 65536\n")
    daemon = unstarted.start()
    grant = daemon.grant(profile="reviewer")
    descriptor = grant["pi"]
    contracts.check(contracts.PI, descriptor, "descriptor")
    assert descriptor["operations"] == ["fs.list", "fs.stat", "fs.read", "fs.search"]
    limits = descriptor["limits"]
    for change in (
        {"adapterId": "other"},
        {"adapterVersion": "99.0.0"},
        {"hostInstanceId": "other"},
        {"sessionId": "other"},
        {"generation": descriptor["binding"]["generation"] + 1},
        {"operations": ["fs.read", "fs.write"]},
        *({"limits": limits | {name: value + 1}} for name, value in limits.items()),
    ):
        assert refused_bind(daemon, descriptor, **change) == "binding_mismatch", change
    assert refused_bind(daemon, descriptor, capabilityHandle="h" * 40) == "unknown_credential"
    assert refused_bind(daemon, descriptor, protocolVersion="2.0") == "invalid_request"
    assert refused_bind(daemon, descriptor, sessionId="a" * 9000) == "frame_too_large"

    narrow = {"operations": ["fs.stat", "fs.list"], "limits": limits | {"maxQueuedRequests": 0}}
    pi = daemon.pi(grant, **narrow)  # No refusal has spent the handle.
    assert pi.bound == pi.identity | narrow | {"kind": "bound"}
    with pytest.raises(Refusal, match="action_not_allowed"):
        pi.call("read", path="a")
    assert pi.handle not in json.dumps(daemon.events())


def test_a_handle_binds_once_and_ends_with_its_grant(daemon):
    spent, unused, old, revoked = (daemon.grant(name) for name in "abcd")
    pi = daemon.pi(spent)
    assert refused_bind(daemon, spent["pi"]) == "handle_spent"
    pi.send_line(pi.identity | {"kind": "revoke"})
    assert pi.receive()["kind"] == "revoked"
    with pytest.raises(Closed):
        pi.read()

    pi = daemon.pi(revoked)
    daemon.admin().revoke("d")
    with pytest.raises(Closed):
        pi.read()
    daemon.grant("c", replace=True)

    daemon.kill()
    daemon.start()
    assert refused_bind(daemon, spent["pi"]) == "handle_spent"
    assert refused_bind(daemon, old["pi"]) == "grant_replaced"
    assert refused_bind(daemon, revoked["pi"]) == "grant_revoked"
    with FilesClient(unused["pi"]) as files:
        digest = files.write("a", "one").digest
        files.edit("a", [("one", "two")], expected_digest=digest)
        with pytest.raises(ClientError):  # An empty guard is a mistake, not the absence of one.
            files.write("a", "three", expected_digest="")
        assert (files.read("a").content, files.stat("a").size) == ("two", 3)
        assert [match.path for match in files.search("two").matches] == ["a"]


def test_bad_input_costs_one_call_or_one_connection(daemon):
    bystander = daemon.pi()
    deep = b"[" * 200_000 + b"]" * 200_000
    fatal = [
        ("invalid_request", lambda pi: b"not json\n"),
        ("invalid_request", lambda pi: b'{"kind":"revoke","sessionId":"\xff"}\n'),
        ("invalid_request", lambda pi: b'{"kind":"\\ud83d","payload":{}}\n'),
        ("invalid_request", lambda pi: invoke_line(pi, deep)),
        ("invalid_request", lambda pi: invoke_line(pi, b'["\\ud83d",' + deep + b"]")),
        ("binding_mismatch", lambda pi: invoke_line(pi, b"{}").replace(b'"local"', b'"other"')),
    ]
    for number, (reason, line) in enumerate(fatal):
        name = f"g{number}"
        pi = daemon.pi(daemon.grant(name))
        with pytest.raises(Closed):
            pi.send_bytes(line(pi))
            pi.read()
        assert daemon.events(plane="pi", grant=name)[-1]["reason"] == reason

    with Wire(daemon.grant("early")["pi"]["endpoint"]["path"]) as wire:
        wire.send_bytes(invoke_line(bystander, b'{"path":"."}'))
        eventually(lambda: last_reason(daemon) == "not_bound")

    for payload in (b'{"path":"\xff"}', b"null", b'{"path":".","x":1}', b"[" * 50 + b"]" * 50):
        bystander.send_bytes(b"\r\n" + invoke_line(bystander, payload))
        assert bystander.receive()["error"]["code"] == "invalid_params"
    for half in ("\ud83d", "\ude00", "a\ud83db", "\ude00\ud83d"):
        for operation, payload in (
            ("read", {"path": half}),
            ("search", {"path": ".", "query": half}),
            ("write", {"path": "a", "content": half}),
            ("edit", {"path": "a", "edits": [{"oldText": "a", "newText": half}]}),
        ):
            with pytest.raises(Refusal, match="lone_surrogate"):
                bystander.call(operation, **payload)
    assert bystander.call("write", path="a", content="😀\\ud83d")["created"]


def test_no_reply_holds_the_handle(daemon):
    pi = daemon.pi()  # Its `receive` checks every line.
    (daemon.workspace / "leak").write_text(f"handle = {pi.handle}\n")
    (daemon.workspace / f"x{pi.handle}").touch()
    for code, operation, payload in (
        ("holds_handle", "read", {"path": "leak"}),
        ("holds_handle", "search", {"path": ".", "query": "handle ="}),
        ("holds_handle", "list", {"path": "."}),
        ("not_found", "stat", {"path": pi.handle}),
        ("invalid_params", "stat", {"path": ".", pi.handle: 1}),
    ):
        with pytest.raises(Refusal, match=code):
            pi.call(operation, **payload)
    assert pi.handle not in json.dumps(daemon.events())

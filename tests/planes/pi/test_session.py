"""Abort, replay and the seven limits."""

import json
import time
from collections import Counter

import psutil
import pytest

from tests.support.clients import Closed, Refusal
from tests.support.daemon import eventually
from tests.support.processes import descendants_named

SEARCH = {"path": ".", "query": "x"}


@pytest.fixture
def stuck(unstarted):
    """A daemon whose ripgrep never finishes, so that a search stays under way."""
    programs = unstarted.base / "bin"
    programs.mkdir()
    (programs / "rg").write_text("#!/bin/sh\nexec sleep 100\n")
    (programs / "rg").chmod(0o755)
    unstarted.env["PATH"] = f"{programs}:{unstarted.env['PATH']}"
    return unstarted.start()


def searches(daemon):
    return descendants_named(daemon.process.pid, "sleep")


def bind(daemon, name, **limits):
    grant = daemon.grant(name)
    return daemon.pi(grant, limits=grant["pi"]["limits"] | limits)


def invoke(request_id, operation, **payload):
    ids = {"requestId": request_id, "idempotencyKey": request_id}
    return ids | {"kind": "invoke", "operation": f"fs.{operation}", "payload": payload}


def abort(target):
    return {"kind": "abort", "requestId": f"abort-{target}", "targetRequestId": target}


def send_together(pi, *frames):
    pi.send_bytes("".join(json.dumps(pi.identity | frame) + "\n" for frame in frames).encode())


def was_stopped(pi, target):
    send_together(pi, abort(target))
    reply = pi.receive()
    assert reply.items() >= (abort(target) | {"kind": "aborted"}).items()
    return reply["aborted"]


def test_abort_and_the_window(stuck):
    pi = bind(stuck, "a", maxConcurrentRequests=1, maxQueuedRequests=1)
    running = pi.invoke("search", SEARCH)
    eventually(lambda: searches(stuck))
    queued = pi.invoke("write", {"path": "never", "content": ""})
    with pytest.raises(Refusal, match="overloaded"):
        pi.call("stat", path=".")
    assert was_stopped(pi, queued)
    waiting = pi.invoke("stat", {"path": "."})
    assert not was_stopped(pi, "unknown")  # Its answer overtakes the call that has no slot.
    send_together(pi, abort(running))
    replies = {reply["requestId"]: reply for reply in (pi.receive(), pi.receive())}
    assert replies[f"abort-{running}"]["aborted"] and replies[waiting]["ok"]
    assert not searches(stuck)
    assert not was_stopped(pi, waiting)
    assert not (stuck.workspace / "never").exists()
    assert len(stuck.events(outcome="cancelled", reason="aborted")) == 2

    pi = bind(stuck, "b", maxConcurrentRequests=1, maxQueuedRequests=0)
    send_together(pi, invoke("s", "search", **SEARCH), abort("s"), invoke("n", "stat", path="."))
    replies = {reply["requestId"]: reply for reply in (pi.receive(), pi.receive())}
    assert replies["abort-s"]["aborted"] and replies["n"]["ok"]  # The slot was free at once.

    pi = bind(stuck, "c")
    winners, delay = Counter(), 0.0001
    # The abort races the write, and the replies must tell who won. The delay follows the finish
    # line, however fast the machine is, until each side has won often.
    while min(winners[True], winners[False]) < 10:
        assert winners.total() < 1000, f"the race was not hit: {winners}"
        name = f"w{winners.total()}"
        send_together(pi, invoke(name, "write", path=name, content="x"))
        time.sleep(delay)
        send_together(pi, abort(name))
        reply = pi.receive()
        if landed := reply["kind"] == "result":
            assert reply["ok"]
            reply = pi.receive()
        assert (reply["targetRequestId"], reply["aborted"]) == (name, not landed)
        assert (stuck.workspace / name).exists() == landed
        winners[landed] += 1
        delay *= 0.7 if landed else 1.4
    assert not list(stuck.workspace.glob(".gatewayd-*"))


def test_whatever_ends_a_call_stops_its_search(stuck):
    pi = bind(stuck, "timeout", requestTimeoutMs=100)
    pi.invoke("search", SEARCH)
    error = pi.receive()["error"]
    assert (error["code"], error["retryable"]) == ("timeout", True)
    assert not searches(stuck)

    endings = {
        "revoke": lambda pi: send_together(pi, {"kind": "revoke"}),
        "hangup": lambda pi: pi.close(),
        "admin": lambda pi: stuck.admin().revoke("admin"),
        "duplicate": lambda pi: send_together(pi, invoke("s", "stat", path=".")),
    }
    for name, end in endings.items():
        pi = bind(stuck, name)
        send_together(pi, invoke("s", "search", **SEARCH))
        [search] = eventually(lambda: searches(stuck))
        end(pi)
        eventually(lambda search=search: not psutil.pid_exists(search))
        if name == "revoke":
            assert pi.receive()["kind"] == "revoked"
        if name != "hangup":
            with pytest.raises(Closed):
                pi.read()


def test_frames_keep_to_the_byte_limits(daemon):
    pi = bind(daemon, "a", maxRequestBytes=2048, maxResponseBytes=1024)  # `receive` checks sizes.
    text = '\x01"界😀' * 200
    (daemon.workspace / "escapes").write_text(text)
    pages, offset = [], 0
    while not (pages and pages[-1]["eof"]):
        pages.append(pi.call("read", path="escapes", offset=offset))
        offset += pages[-1]["bytesRead"]
    assert "".join(page["content"] for page in pages) == text

    for number in range(60):
        (daemon.workspace / f"file-{number}").write_text("needle\n")
    listing, found = pi.call("list", path="."), pi.call("search", path=".", query="needle")
    assert listing["entries"] and listing["truncated"]
    assert found["matches"] and found["truncated"]
    with pytest.raises(Refusal, match="not_found"):
        pi.call("stat", path="/".join(["n" * 200] * 8))

    line = json.dumps(pi.identity | invoke("r", "stat", path=".")).encode()
    pi.send_bytes(line.ljust(2047) + b"\n")
    assert pi.receive()["ok"]
    with pytest.raises(Closed):
        pi.send_bytes(line.ljust(2048) + b"\n")
        pi.read()
    assert daemon.events(reason="frame_too_large", grant="a")


def test_a_repeated_change_is_done_once(daemon):
    pi, file = bind(daemon, "a", maxIdempotencyKeys=2), daemon.workspace / "f"
    grow = {"path": "f", "edits": [{"oldText": "a", "newText": "ab"}]}
    created = pi.call("write", "w", path="f", content="a")
    edited = pi.call("edit", "e", **grow)
    assert pi.call("write", "w", path="f", content="a") == created
    assert pi.call("edit", "e", **grow) == edited
    with pytest.raises(Refusal, match="idempotency_conflict"):
        pi.call("write", "w", path="f", content="other")
    assert file.read_text() == "ab"

    pi.call("write", "third", path="g", content="")  # Pushes the oldest key out.
    assert not pi.call("write", "w", path="f", content="a")["created"]

    brief = bind(daemon, "b", idempotencyTtlMs=1000)  # Keys belong to one binding.
    brief.call("edit", "e", **grow)
    assert file.read_text() == "ab"
    time.sleep(1)
    brief.call("edit", "e", **grow)
    assert file.read_text() == "abb"

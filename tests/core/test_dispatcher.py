"""The one check: every method says who may call it, and none gets past that."""

import json
import os

import msgspec
import pytest
import trio

from gateway.client.log import read_events
from gateway.core import log_file
from gateway.core.authority import Authority
from gateway.core.config import Action
from gateway.core.decoding import decode_json
from gateway.core.dispatcher import User
from gateway.core.errors import Denied, InternalError, Invalid, StorageError, Unavailable
from gateway.core.methods import Effect, MethodTable, Who, always
from gateway.planes.admin.plane import METHODS as ADMIN
from gateway.planes.ee.methods import METHODS as EE
from gateway.planes.nebula.plane import LEGACY_VERBS
from gateway.planes.nebula.plane import METHODS as NEBULA
from gateway.planes.net.plane import METHODS as NET
from gateway.planes.pi.operations import OPERATIONS
from gateway.planes.pi.plane import BINDING
from gateway.planes.pi.session import WINDING_DOWN
from gateway.services.checks import callbacks
from gateway.system.peers import Peer

TABLES = (
    ADMIN,
    EE,
    NEBULA,
    LEGACY_VERBS,
    OPERATIONS,
    BINDING,
    WINDING_DOWN,
    callbacks.METHODS,
    NET,
)
# Spelled out, so that opening one to sandboxes, or adding one that is open, has to be meant.
OWNER_ONLY = """agents.everywhere amend attach grant grant.vet health launched notices reload
    run.begin run.end stop workspace.add workspace.remove worktrees
    checkpoints diff undo agent.log agent.merge agent.discard
    hosts.allow hosts.deny hosts.forget keys.supply network publish"""
WITHOUT_AN_ACTION = """access descriptor revoke revoke.targets status why runtime.describe PING bind
    abort why.connect network/connect ee.daemon.capabilities ee.daemon.echo ee.daemon.shutdown"""
WALK = """
import json, os, socket, sys
for method in sys.argv[1:]:
    client = socket.socket(socket.AF_UNIX)
    client.connect(os.environ["GATEWAYD_CONTROL_SOCKET"])
    request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": {"is no parameter": 1}}
    client.sendall(json.dumps(request).encode() + b"\\n")
    print(json.loads(client.makefile().readline())["error"]["data"]["reason"])
"""


def test_every_owner_only_method_is_refused_on_a_sandboxs_control_socket(daemon):
    methods = [method for table in TABLES for method in table.values()]
    for_owners = {m.name for m in methods if m.who in (Who.OWNER, Who.USER)}
    assert for_owners == set(OWNER_ONLY.split())
    assert {m.name for m in methods if not m.action} - for_owners == set(WITHOUT_AN_ACTION.split())

    names = sorted({method.name for method in methods})
    answers = daemon.cli("run", "--", "python3", "-c", WALK, *names).stdout.split()
    for name, answer in zip(names, answers, strict=True):
        # The parameters are read only after the check, so a complaint of them is no refusal.
        other = "invalid_params" if name in ADMIN else "method_not_found"
        assert answer == ("owner_only" if name in for_owners else other), name
    logged = daemon.events(grant="run", outcome="denied")
    assert {(e["method"], e["rule"]["name"]) for e in logged} == {
        (n, "no_way_up") for n in for_owners
    }


def method(who, effect=Effect.READS, **options):
    table = MethodTable()

    @table.add("test", who, effect, **options)
    async def handler(context, params: None) -> None:
        await trio.sleep_forever()

    return table["test"]


def admit(core, declared, caller, uid=None):
    with core.dispatcher.call("admin", Peer(os.geteuid() if uid is None else uid, 1)) as call:
        return call.admit(declared, caller, None)


def test_nothing_else_makes_an_authority_or_an_undeclared_method():
    with pytest.raises(TypeError, match="comes from the dispatcher"):
        Authority()
    with pytest.raises(TypeError, match="'who' and 'effect'"):
        MethodTable().add("open to all")


async def test_who_may_call(core):
    async with core.running():
        reader = await core.grant("reader", actions=(Action.FILES_READ,))
        user = User(lambda params: (core.owner, None))

        def answer(who, caller, uid=None):
            try:
                granted = admit(core, method(who), caller, uid).granted
            except Denied as denial:
                return denial.reason
            return granted and granted.grant.name

        for who, answers in {
            Who.PEER: (None, None, None),
            Who.USER_OR_GRANT: (None, "owner", "reader"),
            Who.ANY_GRANT: ("owner", "owner", "reader"),
            Action.TERMINAL: ("owner", "owner", "action_not_allowed"),
            Who.OWNER: ("owner", "owner", "owner_only"),
            Who.USER: (None, "owner_only", "owner_only"),
        }.items():
            assert tuple(answer(who, caller) for caller in (user, core.owner, reader)) == answers
            assert answer(who, user, os.geteuid() + 1) == "peer_uid"
        with pytest.raises(Denied, match="cannot act for 'owner'"):
            core.dispatcher.authorize(reader).as_descendant(core.owner)


async def test_only_what_ends_something_works_in_a_replaced_workspace_or_during_a_stop(core):
    ending, reading = method(Who.ANY_GRANT, Effect.ENDS), method(Who.ANY_GRANT, waits_if=always)
    async with core.running():
        waiting = admit(core, reading, core.owner)
        core.workspace.rename(away := core.workspace.with_name("away"))
        with pytest.raises(Denied, match="no longer the directory"):
            admit(core, reading, core.owner)
        assert admit(core, ending, core.owner).granted
        away.rename(core.workspace)
        await core.dispatcher.drain()
        with pytest.raises(Unavailable, match="stopping"):
            admit(core, reading, core.owner)
        with pytest.RaisesGroup(Unavailable):
            await waiting.run(None, trio.sleep_forever)
        assert admit(core, ending, core.owner).granted


async def test_no_call_is_served_whose_event_has_nowhere_to_wait(core, monkeypatch):
    def fail(*_):
        raise OSError(28, "full")

    def served(declared, caller):
        try:
            return bool(admit(core, declared, caller))
        except StorageError:
            return False

    monkeypatch.setattr(log_file, "MAX_WAITING_EVENTS", 50)
    reading = method(Who.ANY_GRANT)
    async with core.running():
        greedy, other = await core.grant("greedy"), await core.grant("other")
        with monkeypatch.context() as full:
            full.setattr(log_file, "_append_whole", fail)
            assert sum(served(reading, greedy) for _ in range(80)) == 50
            with pytest.raises(Denied):
                admit(core, method(Who.OWNER), other)
            assert served(reading, other)
            assert not served(method(Who.ANY_GRANT, Effect.CHANGES), other)
            assert not served(method(Who.ANY_GRANT, changes_if=always), other)
            assert served(method(Who.ANY_GRANT, Effect.ENDS), User(lambda _: (greedy, None)))
        assert served(reading, greedy)
    events = [json.loads(line) for line in core.paths.log_file.read_text().splitlines()]
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
    assert sum(event.get("outcome") == "ok" for event in events) == 53
    assert [e["grant"] for e in events if e.get("outcome") == "denied"] == ["other"]
    assert [(e["reason"], e["lost"]) for e in events if e["event"] == "log.gap"] == [
        ("unwritable", 30)
    ]


def test_a_workflows_steps_and_calls_on_anothers_pane_are_denials(daemon):
    theirs, low = daemon.nebula().new_pane(), daemon.nebula(daemon.grant("low"))
    steps = [
        {"id": "a", "op": "new_tab", "cwd": str(daemon.base)},
        {"id": "b", "op": "prompt", "target": {"pane_id": theirs}, "text": "x"},
        {"id": "c", "op": "new_tab"},
        {"id": "d", "op": "run", "target": {"step": "c", "field": "pane_id"}, "command": "true"},
    ]
    low.call("runtime.orchestrate", steps=steps, on_error="continue")
    *logged, whole = daemon.events(event="request", grant="low")
    assert [(e["method"], e["outcome"], e["request_id"], e["parent_request"]) for e in logged] == [
        (method, outcome, f"{whole['request_id']}/{step}", whole["request_id"])
        for method, outcome, step in [
            ("tab.new", "denied", "a"),
            ("pane.prompt", "denied", "b"),
            ("tab.new", "ok", "c"),
            ("pane.run", "ok", "d"),
        ]
    ]
    assert len(daemon.cli("why", whole["request_id"]).stdout.splitlines()) == 5

    def error_of(method, **params):
        with low.begin(method, **params) as call:
            return low.receive(call)["error"]

    for method, key, hidden in (("pane.read", "pane_id", theirs), ("window.close", "window_id", 1)):
        seen, absent = error_of(method, **{key: hidden}), error_of(method, **{key: 999})
        assert seen == absent | {"message": absent["message"].replace("999", str(hidden))}
        assert [event["outcome"] for event in daemon.events(method=method)] == ["denied", "error"]


async def test_a_bug_is_answered_and_logged_without_its_text(core):
    async with core.running():
        call = core.dispatcher.call("pi", Peer(os.geteuid(), 1))
        with pytest.raises(InternalError, match=r"^unexpected KeyError; see the log$"), call:
            raise KeyError("a user's text")
    event = list(read_events(core.paths.log_file))[-1]
    assert (event["outcome"], event["level"], event["exception"]) == ("error", "error", "KeyError")
    assert event["stack"][-1].startswith("test_dispatcher.py") and "user's text" not in str(event)


def test_json_that_is_not_utf8_is_refused():
    with pytest.raises(Invalid, match=r"(?i)utf-8"):
        decode_json(msgspec.json.Decoder(str), b'"caf\xe9"')

import json
import random

import pytest

from gateway.cli.validate.command import validate
from gateway.schemas import SCHEMAS, render

SECRET = "5ec2e7" * 6
NEBULA = {"protocol": "nebula.runtime", "version": 1, "id": "1"}
READ = NEBULA | {"token": SECRET, "method": "pane.read", "params": {"pane_id": 1}}
PI = {"protocolVersion": "1.0", "adapterId": "gatewayd", "adapterVersion": "1.0.0"}
PI |= {"hostInstanceId": "h", "sessionId": "s", "generation": 1}
CALL = PI | {"requestId": "r", "idempotencyKey": "k", "operation": "fs.read"}
INVOKE = CALL | {"kind": "invoke", "payload": {"path": "a"}}
EE = {"schema": "ee.daemon.request.v1", "request_id": "1", "agent_id": "a"}
RECALL = EE | {"method": "ee.daemon.recall", "params": {"schema": "ee.daemon.recall.request.v1"}}
PLAN = READ | {"method": "runtime.orchestrate"}


@pytest.fixture
def check(tmp_path, capsys):
    def check(text, name="frames", **options):
        (tmp_path / name).write_text(text)
        status = validate(str(tmp_path / name), json=True, **options)
        printed = capsys.readouterr().out
        assert SECRET[:12] not in printed
        problems = json.loads(printed)["problems"]
        assert status == bool(problems)
        return [(p["line"], p["path"], p["message"]) for p in problems]

    return check


@pytest.mark.parametrize(
    ("frame", "path", "words"),
    [
        (READ | {"version": 2}, "$.version", "must be 1"),
        (READ | {"token": [SECRET]}, "$.token", "must be a string, not a list"),
        (READ | {"method": "pane.raed"}, "$.method", "did you mean `pane.read`"),
        (READ | {"method": SECRET}, "$.method", "must be one of"),
        (READ | {SECRET: 1}, "$.<hidden>", "not a known field"),
        (NEBULA | {"token": SECRET, "method": "pane.read"}, "$.params", "is missing"),
        (READ | {"params": {"pane_id": 1, "window_id": -1}}, "$.params.window_id", "at least 0"),
        (READ | {"params": {"pane_id": 1.0}}, "$.params.pane_id", "daemon would refuse"),
        (READ | {"id": "x" * 200_000}, "$", "the limit is 131072"),
        (
            PLAN | {"params": {"steps": [{"id": "a", "op": "newtab"}]}},
            "$.params.steps[0].op",
            "new_tab",
        ),
        (NEBULA | {"ok": True}, "$.result", "is missing"),
        (INVOKE | {"kind": "invok"}, "$.kind", "did you mean `invoke`"),
        (INVOKE | {"generation": "1"}, "$.generation", "a whole number"),
        (INVOKE | {"payload": {"path": "a", "max_bytes": 1}}, "$.payload.max_bytes", "`maxBytes`"),
        (INVOKE | {"payload": {"path": "\ud83d"}}, "$.payload", "daemon would refuse"),
        (READ | {"params": {"pane_id": 1, "\ud800": 1}}, "$.params.?", "not a known field"),
        (CALL | {"kind": "result", "ok": False}, "$.error", "is missing"),
        (RECALL, "$.params", "daemon would refuse it: give at least one"),
        ({"jsonrpc": "2.0", "id": None, "method": "status"}, "$.id", "not null"),
        ([1], "$", "--schema"),
    ],
)
def test_it_names_the_one_thing_that_is_wrong(check, frame, path, words):
    [(line, found, message)] = check(f"{json.dumps(READ)}\n\n{json.dumps(frame)}\n")
    assert (line, found) == (3, path) and words in message


def test_lines_in_broken_and_indented_input(check):
    good = json.dumps(INVOKE)
    assert [p[0] for p in check(f'{good}\n{{"a":\n{good}\n{{"a" 1}}\n{good}')] == [2, 4]
    indented = json.dumps(INVOKE | {"payload": {"path": "a", "offset": -1}}, indent=2)
    [(line, _, _)] = check(indented)
    assert "offset" in indented.splitlines()[line - 1]
    assert check("") and check("[" * 100_000)
    assert len(check("{}\n" * 1000)) == 100
    reply = json.dumps(NEBULA | {"ok": True, "result": 5})
    assert check(reply) == []
    assert check(f"{json.dumps(READ)}\n{reply}")[0][:2] == (2, "$.result")


def test_any_damage_is_explained_under_any_schema(check):
    chance = random.Random(1)
    values = [None, True, -1, 0.5, "", SECRET, [], [SECRET], {}, {"kind": []}]
    for name in [name for name in SCHEMAS if name != "config"] * 8:
        frame = chance.choice([READ, INVOKE, RECALL])
        frame = frame | {chance.choice(list(frame)): chance.choice(values), "extra": 1}
        assert check(json.dumps(frame, indent=1), schema=name)
        assert check(json.dumps(chance.choice(values)), schema=name)


def test_the_config_schema_agrees_with_the_daemon(check):
    good = """
        [profiles.docs]
        actions = ["files.read"]
        env = { A = "b" }
        [providers.ruff]
        required = false
        [kinds.claude]
        command = ["claude"]
        [checks]
        gate_seconds = 1.5
    """
    assert check(good, "c.toml") == []
    assert check("[log]\nkeep = 0", "c.toml") == [(None, "$.log.keep", "must be at least 1")]
    assert "daemon would refuse" in check('[agents]\nprofile = "none"', "c.toml")[0][2]


def test_the_commands_on_what_a_real_daemon_writes(daemon):
    descriptor = daemon.grant()["pi"]
    log = (daemon.home / "state/log/gatewayd.jsonl").read_text()
    descriptor["binding"]["capabilityHandle"] += "!"
    printed = daemon.cli("validate", "-", input=f"{json.dumps(descriptor)}\n{log}", status=1).stdout
    problem, summary = printed.splitlines()
    assert problem.startswith("stdin:1: pi-descriptor: $.binding.capabilityHandle must match")
    assert descriptor["binding"]["capabilityHandle"][:12] not in printed
    assert "log-request" in summary
    assert daemon.cli("schema").stdout.split() == list(SCHEMAS)
    assert daemon.cli("schema", "config").stdout == render("config").decode()

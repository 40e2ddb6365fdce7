"""The decoders of parameters accept and reject what the published schema does."""

import json
import re

import msgspec
import pytest

from gateway.core.errors import Invalid
from gateway.planes.nebula import plane  # noqa: F401 (It fills the table.)
from gateway.planes.nebula.context import METHODS
from gateway.services.terminal import keys
from tests.support import contracts
from tests.support.mutations import ODD_VALUES, change, mutations

pytestmark = contracts.needs_contracts

WINDOW = {"window_id": 1}
NEW_TAB = WINDOW | {"cwd": "/a", "shell": "bash"}
TAB, PANE = WINDOW | {"tab_index": 0}, WINDOW | {"pane_id": 1}
MODIFIERS = {"shift": True, "alt": False, "control": True}
AGENT = {"agent": "a", "generation": 1}
LAUNCH = {"name": "n", "kind": "pi", "resume_session_id": "s"}
FORK = {"branch": "b", "base": "c", "path": "/p", "allow_dirty_source": True}
EARLIER = {"target": {"step": "s", "field": "pane_id"}}
STEPS = {
    "new_tab": WINDOW | {"cwd": "/a"},
    "focus": {"target": PANE},
    "split": WINDOW | EARLIER | {"direction": "left_right"},
    "prompt": EARLIER | {"text": "t", "submit": True},
    "run": EARLIER | {"command": "c", "wait": True, "timeout_ms": 5, "tail_lines": 5},
    "agent_launch": EARLIER | LAUNCH | {"initial_prompt": "t", "ready_timeout_ms": 5},
    "wait": EARLIER | {"state": "idle", "timeout_ms": 5, "tail_lines": 5},
}
PARAMS = {
    "agents.list": NEW_TAB,
    "agent.start": PANE | LAUNCH | {"cwd": "/a"},
    "agent.fork": WINDOW | LAUNCH | FORK | {"source_pane_id": 1, "source_cwd": "/a"},
    "agent.get": AGENT,
    "agent.prompt": AGENT | {"text": "t", "submit": True},
    "agent.paste": AGENT | {"text": "t", "submit": True},
    "agent.delegate": AGENT | {"text": "t", "origin_pane_id": 1},
    "agent.read": AGENT | {"lines": 5},
    "agent.wait": AGENT | {"state": "idle", "timeout_ms": 5, "after_seq": 1},
    "runtime.orchestrate": {"steps": [{"id": "a", "op": "new_tab"}], "on_error": "stop"},
    "events.subscribe": {"since_revision": 1},
    "window.create": NEW_TAB,
    "window.close": NEW_TAB,
    "window.focus": PANE,
    "tab.new": NEW_TAB,
    "tab.close": TAB,
    "tab.rename": TAB | {"name": "n"},
    "tab.move": TAB | {"to_index": 1},
    "pane.split": PANE | {"direction": "left_right"},
    "pane.close": PANE,
    "pane.zoom": PANE | {"zoomed": True},
    "pane.resize": PANE | {"ratio": 0.5},
    "pane.prompt": PANE | {"text": "t", "submit": True},
    "pane.paste": PANE | {"text": "t", "submit": True},
    "pane.read": PANE | {"lines": 5},
    "pane.procs": PANE,
    "pane.send_key": PANE | {"key": "up", "modifiers": MODIFIERS, "repeat": 2},
    "pane.run": PANE | {"command": "c", "wait": True, "timeout_ms": 5},
    "pane.exec": PANE | {"argv": ["a"], "timeout_ms": 5, "max_output_bytes": 5},
    "pane.wait": PANE | {"state": "idle", "timeout_ms": 5, "after_seq": 1},
}
HALF_A_CHARACTER = "\ud83d"
VALUES = (*ODD_VALUES, 0.049, 0.05, 0.95, 0.951, "x" * 32768, "x" * 32769, HALF_A_CHARACTER)
WORDS = {"key": (*keys.NAMES, "f13", "A", "up\n"), "state": ("settled", "Idle")}

# What the schema admits and the decoders refuse.
STRICTER = {
    "an integer is written without a fraction": lambda m: repr(m.value) == "1.0",
    "half a character has no UTF-8": lambda m: m.value == HALF_A_CHARACTER,
    "Python's `$`, unlike the schema's, passes a line end": lambda m: (
        m.value == "a\n" and m.where[-1] in ("id", "step")
    ),
}


def definition_for(method):
    if method == "window.create":  # The schema wants `{}`, but real clients send these.
        return "tab_new_params"
    for rule in contracts.schema(contracts.NEBULA)["$defs"]["request"]["allOf"]:
        wanted = rule["if"]["properties"]["method"]
        if method in wanted.get("enum", [wanted.get("const")]):
            return rule["then"]["properties"]["params"]["$ref"].rpartition("/")[2]
    raise AssertionError(f"the schema has no {method}")


def cases(params, definition):
    definitions = contracts.schema(contracts.NEBULA)["$defs"]
    text = json.dumps(definitions[definition])
    bounds = {int(number) for number in re.findall(r'"m(?:in|ax)\w+": (\d+)', text)}
    yield from mutations(params, VALUES, bounds=bounds)
    for name in params:
        rule = definitions[definition]["properties"][name]
        rule = definitions[rule["$ref"].rpartition("/")[2]] if "$ref" in rule else rule
        for word in (*rule.get("enum", ()), *WORDS.get(name, ())):
            yield change(params, (name,), word)


def compare(method, definition, near_misses, wrap=lambda frame: frame):
    validator, verdicts = contracts.validator(contracts.NEBULA, definition), set()
    for case in near_misses:
        try:
            METHODS[method].decode(msgspec.Raw(json.dumps(wrap(case.frame)).encode()))
            accepted = True
        except Invalid:
            accepted = False
        verdicts.add(accepted)
        if accepted == validator.is_valid(case.frame):
            continue
        if accepted:  # The config says which kinds there are, so the service checks that.
            assert case.where == ("kind",) and isinstance(case.value, str), case
        else:
            assert any(applies(case) for applies in STRICTER.values()), case
    assert verdicts == {True, False}


def test_every_method_is_compared():
    assert set(METHODS) - set(PARAMS) == {"runtime.describe", "runtime.snapshot"}


@pytest.mark.parametrize("method", PARAMS)
def test_params(method):
    definition = definition_for(method)
    compare(method, definition, cases(PARAMS[method], definition))


@pytest.mark.parametrize("source", [{"source_pane_id": 1}, {"source_cwd": "/a"}])
def test_a_fork_with_one_source(source):
    compare("agent.fork", "agent_fork_params", cases(LAUNCH | source, "agent_fork_params"))


@pytest.mark.parametrize("op", STEPS)
def test_steps(op):
    step, definition = {"id": "a", "op": op} | STEPS[op], f"orchestrate_{op}"
    ids = [change(step, ("id",), word) for word in ("a" * 64, "a" * 65, "_-", "-a")]
    near_misses = [*cases(step, definition), *ids]
    compare("runtime.orchestrate", definition, near_misses, lambda frame: {"steps": [frame]})

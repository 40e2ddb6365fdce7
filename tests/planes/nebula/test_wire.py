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
PARAMS = {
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


def test_every_method_is_compared():
    families = ("window.", "tab.", "pane.", "events.")
    assert {name for name in METHODS if name.startswith(families)} == set(PARAMS)


@pytest.mark.parametrize("method", PARAMS)
def test_params(method):
    definition = definition_for(method)
    validator, verdicts = contracts.validator(contracts.NEBULA, definition), set()
    for case in cases(PARAMS[method], definition):
        try:
            METHODS[method].decode(msgspec.Raw(json.dumps(case.frame).encode()))
            accepted = True
        except Invalid:
            accepted = False
        verdicts.add(accepted)
        if accepted != validator.is_valid(case.frame):
            assert not accepted, case
            assert any(applies(case) for applies in STRICTER.values()), case
    assert verdicts == {True, False}

"""The published schemas, read from `$GATEWAYD_CONTRACTS`."""

import json
import os
from functools import cache
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

DIRECTORY = os.environ.get("GATEWAYD_CONTRACTS")
PI, NEBULA, EE = "pi-tool-adapter", "nebula-runtime-v1", "ee-daemon-request-v1"

needs_contracts = pytest.mark.skipif(
    not DIRECTORY, reason="set GATEWAYD_CONTRACTS to the folder of the published schemas"
)


@cache
def schema(name):
    return json.loads(Path(DIRECTORY, f"{name}.schema.json").read_text())


@cache
def validator(name, definition=None):
    whole = schema(name)
    part = {"$defs": whole["$defs"], "$ref": f"#/$defs/{definition}"} if definition else whole
    return Draft202012Validator(part)


def check(name, document, definition=None):
    """Hold a frame to its contract, when the contracts are there."""
    if DIRECTORY:
        validator(name, definition).validate(document)

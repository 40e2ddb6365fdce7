import json
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from gateway.schemas import SCHEMAS, render

DIRECTORY = Path(__file__).parent.parent / "schemas"


@pytest.mark.parametrize("name", SCHEMAS)
def test_the_exported_schema_is_valid_and_current(name):
    Draft202012Validator.check_schema(json.loads(render(name)))
    exported = (DIRECTORY / f"{name}.schema.json").read_bytes()
    assert exported == render(name), "run scripts/export-schemas"


def test_no_schema_is_left_over():
    assert {path.name for path in DIRECTORY.glob("*.schema.json")} == {
        f"{name}.schema.json" for name in SCHEMAS
    }

"""jsonschema's errors in plain words."""

import difflib
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from jsonschema import ValidationError

Steps = Sequence[str | int]
_TYPES = {"integer": "a whole number", "boolean": "true or false", "null": "null"}
_TYPES |= {"string": "a string", "number": "a number", "array": "a list", "object": "an object"}
_FOUND = {bool: "a boolean", int: "a number", float: "a decimal", type(None): "null"}
_FOUND |= {str: "a string", list: "a list", dict: "an object"}
_BOUNDS = {
    "minimum": "must be at least {}",
    "maximum": "must be at most {}",
    "exclusiveMinimum": "must be more than {}",
    "exclusiveMaximum": "must be less than {}",
    "minLength": "is too short: its length must be at least {}",
    "maxLength": "is too long: its length must be at most {}",
    "minItems": "has too few items: it needs at least {}",
    "maxItems": "has too many items: it takes at most {}",
    "pattern": "must match the pattern {}",
}


def explain_all(errors: Iterable[ValidationError], limit: int) -> list[tuple[Steps, str]]:
    """One finding for each place: the first says enough."""
    found: dict[Steps, str] = {}
    for steps, message in islice((f for e in errors for f in _explain(e)), limit):
        found.setdefault(tuple(steps), message)
    return list(found.items())


def _explain(error: Any) -> Iterator[tuple[Steps, str]]:
    steps, rule, value = tuple(error.absolute_path), error.validator_value, error.instance
    match error.validator:
        case "anyOf":
            yield from _explain_union(error)
        case "required":
            yield from (((*steps, key), "is missing") for key in rule if key not in value)
        case "additionalProperties":
            known = list(error.schema.get("properties", ()))
            for key in (key for key in value if key not in known):
                advice = _nearest(key, known) or f"; the fields are: {', '.join(known) or 'none'}"
                yield (*steps, key), f"is not a known field{advice}"
        case "not" if isinstance(value, dict):
            yield (*steps, *rule["required"]), "contradicts the outcome of this reply"
        case "type" | "not":
            yield steps, _wrong_type([rule if error.validator == "type" else "object"], value)
        case "enum" | "const":
            yield steps, _not_among(rule if error.validator == "enum" else [rule], value)
        case keyword:
            message = _BOUNDS.get(keyword, f"breaks the rule `{keyword}`")
            subject = "has a key that " * ("propertyNames" in error.schema_path)
            yield steps, subject + message.format(str(rule).removesuffix(r"(?!\n)"))


def _explain_union(error: Any) -> Iterator[tuple[Steps, str]]:
    """Only the alternative that was meant is explained: by its tag, or else by its type."""
    steps, value = tuple(error.absolute_path), error.instance
    mistyped = [e for e in error.context if e.validator == "type" and not e.relative_path]
    meant = set(range(len(error.validator_value))) - {e.schema_path[0] for e in mistyped}
    if not meant:
        yield steps, _wrong_type([e.validator_value for e in mistyped], value)
        return
    if union := error.schema.get("discriminator"):
        key, tags = union["propertyName"], list(union["mapping"])
        if value.get(key) not in tags:
            yield (*steps, key), _not_among(tags, value.get(key))
            return
        meant = {error.validator_value.index({"$ref": union["mapping"][value[key]]})}
    for inner in error.context:
        if inner.schema_path[0] == min(meant):
            yield from _explain(inner)


def _wrong_type(wanted: list[str], value: object) -> str:
    names = " or ".join(_TYPES[name] for name in dict.fromkeys(wanted))
    return f"must be {names}, not {_FOUND.get(type(value), 'a date')}"


def _not_among(allowed: list[object], value: object) -> str:
    names = [json.dumps(choice) for choice in allowed]
    if len(names) == 1:
        return f"must be {names[0]}"
    if advice := _nearest(value, [choice for choice in allowed if isinstance(choice, str)]):
        return f"is not a known value{advice}"
    return f"must be one of {', '.join(names)}"


def _nearest(word: object, known: list[str]) -> str:
    close = difflib.get_close_matches(word[:64], known, 1, 0.75) if isinstance(word, str) else []
    return f"; did you mean `{close[0]}`?" if close else ""

"""A provider is untrusted: its text is cleaned and cut, and it may not speak for the host."""

import re
from typing import Any, TypeVar

import msgspec
from msgspec import UNSET

from gateway.services.checks.asp import Diagnostic, FailClass

T = TypeVar("T")
MAX_TEXT = 1000
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]+")
_HOST_OWNED = frozenset(
    """authority assurance decision disposition pass transactionGuarantee verdict applyReceipt
    policyDigest policyRef policyReference authorityEvidence hostDecision applyAttempt applyResult
    receipt apply fail transaction policy""".split()  # noqa: SIM905
)
_COMMANDS = frozenset({"command", "commands", "script"})


class Failure(Exception):
    """Why a provider gave no usable answer. `reason` is ASP's word; `fail_class` sets policy."""

    def __init__(self, reason: str, fail_class: FailClass, detail: str) -> None:
        super().__init__(contain(detail))
        self.reason, self.fail_class = reason, fail_class


def malformed(detail: str) -> Failure:
    return Failure("malformed", "contract", detail)


def contain(text: str) -> str:
    """One line, without control or direction characters."""
    cut = _UNSAFE.sub(" ", text[: MAX_TEXT + 1])
    return cut if len(text) <= MAX_TEXT else cut[: MAX_TEXT - 1] + "…"


def contain_all(value: Any) -> Any:
    match value:
        case str():
            return contain(value)
        case list():
            return [contain_all(item) for item in value]
        case dict():
            return {contain(key): contain_all(item) for key, item in value.items()}
    return value


def contain_diagnostic(diagnostic: Diagnostic, provider: str, sources: list[str]) -> Diagnostic:
    """Its source becomes the name that the host knows. Links and fixes are not passed on."""
    declared = any(diagnostic.code.startswith(f"{source}/") for source in sources)
    return msgspec.structs.replace(
        diagnostic,
        code=contain(diagnostic.code if declared else f"{provider}/{diagnostic.code}")[:200],
        source=provider,
        message=contain(diagnostic.message),
        fingerprint=contain(diagnostic.fingerprint),
        help=contain(diagnostic.help) if diagnostic.help else UNSET,
        code_description=UNSET,
        fix=UNSET,
    )


def read_reply(result: object, kind: type[T], *, is_edit: bool = False) -> T:
    banned = _HOST_OWNED | _COMMANDS if is_edit else _HOST_OWNED
    level = [result]
    for _ in range(64):
        if found := banned.intersection(
            k for item in level if isinstance(item, dict) for k in item
        ):
            raise malformed(f"the reply holds `{min(found)}`, which only the host may say")
        nested = (
            item.values() if isinstance(item, dict) else item
            for item in level
            if isinstance(item, dict | list)
        )
        if not (level := [value for values in nested for value in values]):
            break
    else:
        raise malformed("the reply is nested too deeply")
    try:
        return msgspec.convert(result, kind)
    except msgspec.ValidationError as error:
        raise malformed(str(error)) from None

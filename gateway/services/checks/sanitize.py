"""The sanitizing of a provider's replies.

A provider is untrusted: its text is cleaned and cut, and it may not speak for the host.
"""

import re
from typing import Any, TypeVar

import msgspec
from msgspec import UNSET

from gateway.core.text import CONTROLS, DIRECTIONS, SEPARATORS
from gateway.services.checks.asp import Diagnostic, FailClass

T = TypeVar("T")
MAX_TEXT = 1000
MAX_DEPTH = 64
MAX_VALUES = 300_000
_UNSAFE = re.compile(f"[{CONTROLS}{SEPARATORS}{DIRECTIONS}\u061c\u200e\u200f]+")
_HOST_OWNED = frozenset(
    """authority assurance decision disposition pass transactionGuarantee verdict applyReceipt
    policyDigest policyRef policyReference authorityEvidence hostDecision applyAttempt applyResult
    receipt apply fail transaction policy""".split()  # noqa: SIM905
)
_COMMANDS = frozenset({"command", "commands", "script"})


class Failure(Exception):
    """The error that a provider gave no usable answer.

    `reason` is ASP's word for why, and `fail_class` decides whether the check may fail open.
    """

    def __init__(self, reason: str, fail_class: FailClass, detail: str) -> None:
        super().__init__(sanitize_text(detail))
        self.reason, self.fail_class = reason, fail_class


def malformed(detail: str) -> Failure:
    return Failure("malformed", "contract", detail)


def sanitize_text(text: str) -> str:
    """The text as one short line, without control or direction characters."""
    cut = _UNSAFE.sub(" ", text[: MAX_TEXT + 1])
    return cut if len(text) <= MAX_TEXT else cut[: MAX_TEXT - 1] + "…"


def sanitize_json(value: Any) -> Any:
    match value:
        case str():
            return sanitize_text(value)
        case list():
            return [sanitize_json(item) for item in value]
        case dict():
            return {sanitize_text(key): sanitize_json(item) for key, item in value.items()}
    return value


def sanitize_diagnostic(diagnostic: Diagnostic, provider: str, sources: list[str]) -> Diagnostic:
    """The diagnostic with clean text, the provider's name as its source, and no link or fix."""
    declared = diagnostic.code.startswith(tuple(f"{source}/" for source in sources))
    return msgspec.structs.replace(
        diagnostic,
        code=sanitize_text(diagnostic.code if declared else f"{provider}/{diagnostic.code}")[:200],
        source=provider,
        message=sanitize_text(diagnostic.message),
        fingerprint=sanitize_text(diagnostic.fingerprint),
        help=sanitize_text(diagnostic.help) if diagnostic.help else UNSET,
        code_description=UNSET,
        fix=UNSET,
    )


def require_safe_reply(result: object, banned: frozenset[str] = _HOST_OWNED) -> None:
    """Refuses a reply that speaks for the host, or that would be slow to walk."""
    level, values = [result], 0
    for _ in range(MAX_DEPTH):
        below: list[object] = []
        for item in level:
            if isinstance(item, dict):
                if found := banned.intersection(item):
                    raise malformed(f"the reply holds `{min(found)}`, which only the host may say")
                below += item.values()
            elif isinstance(item, list):
                below += item
        if not below:
            return
        level, values = below, values + len(below)
        if values > MAX_VALUES:
            raise malformed(f"the reply holds over {MAX_VALUES} values")
    raise malformed("the reply is nested too deeply")


def read_reply(result: object, kind: type[T], *, is_edit: bool = False) -> T:
    require_safe_reply(result, _HOST_OWNED | _COMMANDS if is_edit else _HOST_OWNED)
    try:
        return msgspec.convert(result, kind)
    except msgspec.ValidationError as error:
        raise malformed(str(error)) from None

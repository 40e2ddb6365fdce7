"""The formats of well-known credentials, for finding them in a text and redacting them."""

import re

from gateway.core.credentials import HANDLE_PREFIX

_FORMATS = {
    "a private key": (
        r"PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn])*+"
        r"(?:[\w-]+: .{0,80}\s+){0,4}[\w+/=]{16}"
    ),
    "an AWS access key": r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b",
    "an AWS secret key": r"(?i:aws_secret_access_key)\W{1,5}[A-Za-z0-9/+]{40}",
    "a GitHub token": r"\b(?:gh[pousr]_[A-Za-z0-9]{30}|github_pat_\w{40})",
    "a GitLab token": r"\bglpat-[\w-]{20}",
    "a Slack token": r"\bxox[abeprs]-\d[\w-]{16}",
    "a model provider's key": r"\bsk-(?:(?:ant|proj|svcacct|or)-[\w-]{32}|[A-Za-z0-9]{32})",
    "a Stripe key": r"\b[sr]k_live_[A-Za-z0-9]{20}",
    "a Google API key": r"\bAIza[\w-]{35}",
    "a package registry token": r"\b(?:npm_[A-Za-z0-9]{36}|pypi-AgE[\w-]{40}|hf_[A-Za-z0-9]{34})",
    "a signed web token": r"(?<![\w-])eyJ[\w-]{8,}+\.eyJ[\w-]{8,}+\.[\w-]{16}",
    "a gatewayd handle": rf"{HANDLE_PREFIX}[\w-]{{43}}",
}
_PATTERNS = {what: re.compile(pattern, re.ASCII) for what, pattern in _FORMATS.items()}
REMOVED = "[removed]"
_KEY_BLOCK = re.compile(r"(?s)-----BEGIN [A-Z ]{0,32}PRIVATE KEY.*?(?:-----END [A-Z ]*-----|\Z)")
_WHOLE = [re.compile(rf"(?:{pattern})[\w+/=-]*", re.ASCII) for pattern in _FORMATS.values()]
_VALUE = r"""(?:"[^"$\n]{1,4096}"|'[^'\n]{1,4096}'|[^\s"'$&;|][^\s"'&;|]*)"""
_NAMED = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(://[^\s/:@]{0,256}:)[^\s/@]{1,4096}(?=@)",
        r"(\b(?:authorization: ?\w{1,16}|bearer|[\w-]{0,24}(?:api-key|token):) {1,4})[\w.+/=-]{8,}",
        rf"((?:token|secret|passw(?:or)?d|api[_-]?key|access[_-]?key)=){_VALUE}",
        rf"(--(?:token|password|api-key) {{1,4}}){_VALUE}",
    )
]


def name_of_secret_in(text: str) -> str | None:
    """The kind of credential that the text holds, such as "a GitHub token", or None."""
    return next((what for what, pattern in _PATTERNS.items() if pattern.search(text)), None)


def redact(text: str) -> str:
    """Replace each credential that is known by its format, or by the name in front of it."""
    text = _KEY_BLOCK.sub(REMOVED, text)
    for pattern in _WHOLE:
        text = pattern.sub(REMOVED, text)
    for pattern in _NAMED:
        text = pattern.sub(rf"\1{REMOVED}", text)
    return text

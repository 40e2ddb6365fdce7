"""What real credentials look like."""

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


def name_of_secret_in(text: str) -> str | None:
    """Such as "a GitHub token"."""
    return next((what for what, pattern in _PATTERNS.items() if pattern.search(text)), None)

"""Filters that take the credentials out of a tool's settings.

Comments are removed too, since they hold old tokens.
"""

import re
import tomllib
from collections.abc import Container
from typing import Any

import tomli_w

_SECRET_NAME = re.compile(
    r"(?i)token|secret|passw|passphrase|credential|header|cookie|api_?key|authorization"
    r"|(auth|authident|username|otp|(^|[_.-])(pass|pwd|pat|key|keys|dsn))$"
)
_SECRET_VALUE = re.compile(
    r"PRIVATE KEY|AGE-SECRET-KEY|\b(Bearer|Basic) \S{8}|\b(AKIA|ASIA)[A-Z0-9]{16}"
    r"|\b(gh[pousr]_|github_pat_|glpat-|xox[abeprs]-|sk-|[sr]k_live_|AIza|pypi-Ag|eyJ)[\w-]{16}"
    r"|\b(npm|hf)_[A-Za-z0-9]{30}"
)
_URL_PARTS = (
    # A password may hold a slash, but a port does not start one. `ssh://git@` names no secret.
    (re.compile(r"(?<=://)[^\s/:@\"']*:(?!\d+(?:[/\s,\"']|$))(?:(?!://)\S)*@"), ""),
    (re.compile(r"(?<!ssh://)(?<=://)[^\s/]*@"), ""),
    (re.compile(r"(?<![^\s=\"'])[\w.%+-]+:[^\s/\"']+@(?=[\w.-]+:\d)"), ""),  # A proxy's.
    (re.compile(r"(://[^\s/]+(?:/conda)?)/t/[^\s/]+"), r"\1"),  # A conda channel's token.
    (re.compile(r"(://[^\s?\"']*)\?[^\s\"']*"), r"\1"),
)
# `name = value` and `name: value` anywhere, and Yarn's `name "value"` at the start.
_NAMES = re.compile(r"""(?<![\w.-])([\w.-]+)(?:\[\])?["']?(?:\s*=|\s*:(?=[\s"']|$))""")
_FIRST_WORD = re.compile(r"""\s*(?:[^\s=]*:)?([\w.-]+)["']?\s+[^\s=]""")
_REFERENCE = re.compile(r"""[^=]*[=:]\s*["']?\$\{(\w+)\}["']?\s*""")
_COMMENT = re.compile(r"(^|\s)[#;].*")
_TABLES_OF_NAMES = ("tools", "plugins", "alias", "tool_alias", "registries", "source")
MAX_LINE = 4096  # A longer line or value is left out, since matching it could take long.


def scrub_urls(text: str) -> str:
    for pattern, replacement in _URL_PARTS:
        text = pattern.sub(replacement, text)
    return text


def scrub_lines(text: str, variables: Container[str] = ()) -> str:
    """Filter INI or YAML. A token given as `${NAME}` stays if NAME is one of the `variables`."""
    kept, left_out_at = [], None
    for whole in text.splitlines():
        indent = len(whole) - len(whole.lstrip())
        is_item = whole.lstrip().startswith("- ")
        if not whole.strip() or (left_out_at is not None and indent + is_item > left_out_at):
            continue  # This line continues the value that was left out.
        left_out_at = None
        if len(whole) > MAX_LINE:
            left_out_at = indent
            continue
        line = _COMMENT.sub("", scrub_urls(whole))
        reference = _REFERENCE.fullmatch(line)
        if _holds_secret(line) and not (reference and reference[1] in variables):
            left_out_at = indent + is_item
        elif line.strip():
            kept.append(line + "\n")
    return "".join(kept)


def scrub_versions(text: str) -> str:
    """Filter a list of tools and versions, where a name such as `git-secret` is only a tool's."""
    lines = (_COMMENT.sub("", line) for line in text.splitlines() if len(line) <= MAX_LINE)
    return "".join(f"{scrub_urls(line)}\n" for line in lines if line and not _is_secret(line))


def _holds_secret(line: str) -> bool:
    first = _FIRST_WORD.match(line)
    names = _NAMES.findall(line)
    if first:
        names.append(first[1])
    return any(map(_SECRET_NAME.search, names)) or bool(_SECRET_VALUE.search(line))


def scrub_toml(text: str) -> str:
    """Filter TOML. Raises ValueError for what is not TOML."""
    try:
        return tomli_w.dumps(_scrub_value(tomllib.loads(text), ""))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _scrub_value(value: Any, name: str) -> Any:
    if isinstance(value, dict):
        return {
            scrub_urls(key): _scrub_value(inner, key)
            for key, inner in value.items()
            if not _is_secret(key) and not _is_secret(inner)
            if name in _TABLES_OF_NAMES or not _SECRET_NAME.search(key)
        }
    if isinstance(value, list):
        return [_scrub_value(inner, name) for inner in value if not _is_secret(inner)]
    return scrub_urls(value) if isinstance(value, str) else value


def _is_secret(value: object) -> bool:
    return isinstance(value, str) and (len(value) > MAX_LINE or bool(_SECRET_VALUE.search(value)))


def scrub_xml(text: str) -> str:
    """Filter Maven's settings. Raises ValueError for what is not XML."""
    from xml.etree import ElementTree

    try:
        top = ElementTree.fromstring(text)
        for element in list(top.iter()):
            element.tag = element.tag.rpartition("}")[2]
        for element in list(top.iter()):
            element[:] = [
                child
                for child in element
                if child.tag != "servers"
                and not (_SECRET_NAME.search(child.tag) or _is_secret(child.text))
            ]
            element.text = scrub_urls(element.text or "")
        return ElementTree.tostring(top, encoding="unicode")
    except (ElementTree.ParseError, RecursionError) as error:
        raise ValueError(str(error)) from None

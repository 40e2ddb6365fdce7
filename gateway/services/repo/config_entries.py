"""Git's settings as data: reading what Git lists, writing a file, and leaving out credentials."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from gateway.core.secret_formats import name_of_secret_in

_CREDENTIAL_KEY = re.compile(
    r"credential\..*|core\.askpass|http\.(.*\.)?(extraheader|cookiefile|sslkey|(proxy)?sslcert.*)"
    r"|(?>.*\.)[^.]*(token|passw(or)?d|passphrase|secret|api-?key|access-?key|private-?key).*"
    r"|.*\.([^.]*-)?(pass|smtppass|auth|oauth|pat)",
    re.DOTALL,
)
# Over HTTP a user name alone is often a token. Over SSH it is only a name.
_LOGIN_IN_URL = re.compile(r"(?<=://)(?<!ssh://)[^/\s]*@|(?<=://)[^/\s:]*:[^/\s]*@")
_LOGIN_IN_PROXY = re.compile(r"^[^/\s]*@")
_IN_COMMAND = re.compile(r"authorization: ?\w+ +\w|\b(password|token|secret)=[^\s$]", re.IGNORECASE)
_INCLUDE = re.compile(r"include(if\..*)?\.path", re.DOTALL)
_RUNS_A_PROGRAM = re.compile(
    r"(alias|pager|filter|hook|include|includeif|sendemail|trace2|safe|protocol|man|browser)\..*"
    r"|lfs\.(customtransfer|extension)\..*|submodule\..*\.update|url\..*insteadof"
    r"|.*\.[^.]*(command|cmd|program|helper|editor|pager|driver|textconv|external|askpass|tool"
    r"|fsmonitor|hookspath|templatedir|difffilter|gitproxy|uploadpack|receivepack|hook|browser"
    r"|viewer|vcs|\bpath|twohead|octopus|mergeoptions|attributesfile)",
    re.DOTALL,
)
_LFS_COMMAND = re.compile(r"git-lfs (filter-process( --skip)?|(clean|smudge( --skip)?) -- %f)")
_FILTER_COMMAND = re.compile(r"filter\..*\.(clean|smudge|process)", re.DOTALL)
_ASKS_FOR_SECTION = re.compile(r"\bgit config (?:--[a-z]+ )*([a-z][a-z0-9-]*)\.")
_SECTIONS_WITH_LOGINS = {"core", "credential", "http", "lfs", "remote", "submodule", "url"}
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})


class Entry(NamedTuple):
    """One line of a config file."""

    key: str  # The section and the name are in lower case.
    value: str | None  # None for a name alone, which means true.
    scope: str = ""
    file: str = ""

    @property
    def is_include(self) -> bool:
        return bool(_INCLUDE.fullmatch(self.key))

    @property
    def may_run_program(self) -> bool:
        return bool(_RUNS_A_PROGRAM.fullmatch(self.key))

    @property
    def is_filter_command(self) -> bool:
        return bool(_FILTER_COMMAND.fullmatch(self.key))

    @property
    def is_usual_lfs(self) -> bool:
        """Whether it is one of the commands that `git lfs install` writes."""
        return self.is_filter_command and bool(_LFS_COMMAND.fullmatch(self.value or ""))

    @property
    def is_merge_driver(self) -> bool:
        return self.key.startswith("merge.") and self.key.endswith(".driver")

    @property
    def subsection(self) -> str:
        return self.key.partition(".")[2].rpartition(".")[0]

    @property
    def section(self) -> str:
        return self.key.partition(".")[0]

    def of_same_filter(self, name: str, value: str) -> "Entry":
        return self._replace(key=f"{self.key.rpartition('.')[0]}.{name}", value=value)


def parse(listing: bytes | bytearray, *, with_origins: bool = False) -> list[Entry]:
    """Parse the output of `git config --list -z`, perhaps with `--show-scope --show-origin`."""
    fields = os.fsdecode(bytes(listing)).split("\0")[:-1]
    step = 3 if with_origins else 1
    entries = []
    for start in range(0, len(fields) - step + 1, step):
        key, has_value, value = fields[start + step - 1].partition("\n")
        scope, origin = fields[start : start + 2] if with_origins else ("", "")
        file = os.path.normpath(origin[5:]) if origin.startswith("file:") else ""
        entries.append(Entry(key, value if has_value else None, scope, file))
    return entries


def render(entries: Iterable[Entry]) -> str:
    lines, last_header = [], ""
    for entry in entries:
        path, _, name = entry.key.rpartition(".")
        section, has_subsection, subsection = path.partition(".")
        quoted = f' "{subsection.translate(_ESCAPES)}"' if has_subsection else ""
        header = f"[{section}{quoted}]\n"
        if header != last_header:
            lines.append(header)
            last_header = header
        value = "" if entry.value is None else f' = "{entry.value.translate(_ESCAPES)}"'
        lines.append(f"\t{name}{value}\n")
    return "".join(lines)


def without_credentials(entries: Iterable[Entry]) -> list[Entry]:
    """The entries without their secrets.

    A URL stays, without its login. Any other entry that holds a secret is dropped.
    """
    kept = []
    for entry in entries:
        key, value = _LOGIN_IN_URL.sub("", entry.key), _LOGIN_IN_URL.sub("", entry.value or "")
        if key.endswith(".proxy"):
            value = _LOGIN_IN_PROXY.sub("", value)
        is_command_name = key.startswith("alias.")
        if (_CREDENTIAL_KEY.fullmatch(key) and not is_command_name) or _IN_COMMAND.search(value):
            continue
        if not name_of_secret_in(f"{key} {value}"):
            kept.append(entry._replace(key=key, value=value if entry.value else entry.value))
    return kept


def filters_turned_off(entries: Iterable[Entry]) -> list[Entry]:
    """Settings that turn off all but LFS. The others may run a script that an agent can write."""
    off = []
    for entry in entries:
        if entry.is_filter_command and not (entry.is_usual_lfs or entry.key.endswith(".smudge")):
            off += [Entry(entry.key, ""), entry.of_same_filter("required", "false")]
    return off


def sections_of_filters(entries: Iterable[Entry]) -> set[str]:
    """The sections in which filters keep settings of their own, such as a password."""
    commands = (entry.value or "" for entry in entries if entry.is_filter_command)
    asked_for = {name for command in commands for name in _ASKS_FOR_SECTION.findall(command)}
    return asked_for - _SECTIONS_WITH_LOGINS


def last(entries: Iterable[Entry], key: str) -> Entry | None:
    """The last entry with this key, which is the one in force."""
    return next((entry for entry in reversed(list(entries)) if entry.key == key), None)


def is_true(entry: Entry | None) -> bool:
    if entry is None:
        return False
    return entry.value is None or entry.value.lower() not in ("", "false", "no", "off", "0")

"""The options that several commands take, and the functions that read their values."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import PurePath
from typing import Annotated

from gateway.cli.arguments import Parameter, UsageError
from gateway.client import AdminClient
from gateway.core.errors import invalid_params
from gateway.core.text import readable
from gateway.system.paths import split_mounts

Json = Annotated[bool, Parameter(help="Print JSON.")]
Workspace = Annotated[
    str, Parameter(help="A directory in the workspace. By default, the current one.")
]
ProfileName = Annotated[
    str | None,
    Parameter(
        help="`agent`, `guarded`, `read-only`, `reviewer`, `trusted` or one from the config. "
        "By default the workspace's in the config, or else `agent`."
    ),
]
ReadGlobs = Annotated[tuple[str, ...], Parameter(help="Read only what matches. Repeatable.")]
WriteGlobs = Annotated[
    tuple[str, ...], Parameter(help="Write only what matches. Repeatable. By default, as `--read`.")
]
Ttl = Annotated[str | None, Parameter(help="End the grant after this long: `90s`, `30m`, `8h`.")]
AllowedSecrets = Annotated[
    tuple[str, ...], Parameter(help="Do not hide the secrets that match this glob. Repeatable.")
]
Mounts = Annotated[
    tuple[str, ...],
    Parameter(help="Show `DIR` in the sandbox too, or with `DIR:rw` writable. Repeatable."),
]
Hosts = Annotated[
    tuple[str, ...],
    Parameter(help="Reach `HOST[:PORT]` or `*.DOMAIN`, and refuse unlisted hosts. Repeatable."),
]
Ports = Annotated[
    tuple[int, ...],
    Parameter(help="Offer this port of a filtered sandbox on the host's 127.0.0.1. Repeatable."),
]
Yes = Annotated[bool, Parameter(help="Do not ask first.")]
Timeout = Annotated[str, Parameter(help="How long to wait, such as `30s` or `1h`.")]

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_MAX_INPUT_CHARACTERS = 1 << 17  # Over the limit of a prompt, so that the daemon refuses it.
_LONGEST = 100 * 366 * 86400
_PART = r"(\d+(?:\.\d+)?)(ms|[smhdw]|$)"


def seconds(duration: str) -> float:
    """The seconds in a duration such as `8h`, `1h30m`, or a bare number of seconds."""
    if not re.fullmatch(f"(?:{_PART})+", duration):
        raise invalid_params(f"{duration!r} is not a duration such as 90s, 30m, 8h or 2d")
    total = sum(float(number) * _UNITS[unit or "s"] for number, unit in re.findall(_PART, duration))
    if total > _LONGEST:
        raise invalid_params(f"{duration!r} is over a hundred years")
    return total


def ttl_seconds(ttl: str | None) -> float | None:
    return None if ttl is None else seconds(ttl)


def milliseconds(duration: str) -> int:
    return max(1, round(seconds(duration) * 1000))


def refuse_stray_words(words: Sequence[str], *, needs_dashes: bool = False) -> None:
    """Refuse any of `words` that stand before `--`: they may be a glob that the shell expanded."""
    if "--" not in sys.argv and not needs_dashes:
        return
    following = len(sys.argv) - sys.argv.index("--") - 1 if "--" in sys.argv else 0
    if stray := words[: max(0, len(words) - following)]:
        raise UsageError(
            f"{stray[0]!r} belongs to no option. What is for the program goes after `--`, and "
            "a glob needs quotes, as in --write 'src/**'"
        )


def text_or_input(text: str) -> str:
    """The text itself or, if it is `-`, what standard input holds."""
    return sys.stdin.read(_MAX_INPUT_CHARACTERS).rstrip("\r\n") if text == "-" else text


def environment() -> dict[str, str]:
    """This process's environment, without the variables that are not UTF-8 and so not JSON."""
    return {k: v for k, v in os.environ.items() if readable(k + v) == k + v}


def checked_ports(ports: Sequence[int]) -> Sequence[int]:
    if not all(1024 <= port <= 65535 for port in ports):
        raise invalid_params("a server in a sandbox has a port from 1024 to 65535")
    return ports


def extras_params(
    allow_secrets: Sequence[str], mounts: Sequence[str], hosts: Sequence[str], ports: Sequence[int]
) -> dict[str, Sequence[object]]:
    """The parameters for `--allow-secret`, `--mount`, `--host` and `--publish`, where given."""
    read_only, writable = split_mounts(mounts, os.getcwd()) if mounts else ((), ())
    for path in (*read_only, *writable):
        if not os.path.exists(path):
            raise invalid_params(f"{path} does not exist, so it cannot be mounted")
    given: dict[str, Sequence[object]] = {"mounts": read_only, "writable_mounts": writable}
    given |= {"allow_secrets": allow_secrets, "hosts": hosts, "publish": checked_ports(ports)}
    return {key: values for key, values in given.items() if values}


def resolve_path(admin: AdminClient, given: str) -> str:
    """The absolute form of a path that the user gave.

    Symlinks are followed on the way to the grant's root, and not within it.
    """
    path = os.path.normpath(os.path.join(admin.directory, given))
    if os.path.realpath(path) != path:
        root = admin.access().root
        for folder in (*reversed(PurePath(path).parents), PurePath(path)):
            if os.path.realpath(folder) == root:
                return os.path.normpath(os.path.join(root, os.path.relpath(path, folder)))
    return path

"""The operating system's own files, as every sandbox sees them. Distributions differ in these."""

import grp
import os
import pwd
from contextlib import suppress
from functools import cache
from pathlib import Path

from gateway.system.paths import is_within
from gateway.system.sandbox import Mount, hidden

SYSTEM_DIRECTORIES = (
    "/usr",
    "/etc",
    "/opt",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    "/nix/store",
    "/run/current-system",
    "/gnu/store",
    "/sys/devices/system/cpu",
)
# Some distributions make these symlinks into /run or /var. What they lead to is shown too.
SYMLINKED_SYSTEM_PATHS = (
    "/etc/resolv.conf",
    "/etc/hosts",
    "/etc/localtime",
    "/usr/local",
    "/opt",
    "/etc/ssl/certs",
    "/etc/ssl/cert.pem",
    "/etc/ssl/ca-bundle.pem",
    "/etc/pki/tls/certs",
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
)
_OPENSUSE_CERTIFICATES = "/var/lib/ca-certificates"  # Each of its links leads there by itself.
# Root needs no capability to read these, since it owns them.
_SECRETS_OF_ROOT = (
    "/etc/shadow",
    "/etc/shadow-",
    "/etc/gshadow",
    "/etc/gshadow-",
    "/etc/ssh",
    "/etc/ssl/private",
)
_MAX_LINK_HOPS = 40  # As in the kernel.


def is_system(path: str) -> bool:
    return any(is_within(path, directory) for directory in SYSTEM_DIRECTORIES)


def system_mounts() -> list[Mount]:
    mounts = [
        Mount("link", path, os.readlink(path)) if os.path.islink(path) else Mount("read", path)
        for path in SYSTEM_DIRECTORIES
        if os.path.exists(path)
    ]
    outside: list[str] = []
    for path in sorted(
        filter(None, map(_way_out, (*SYMLINKED_SYSTEM_PATHS, _OPENSUSE_CERTIFICATES)))
    ):
        holds_home = is_within(os.path.realpath(Path.home()), os.path.realpath(path))
        if not holds_home and not any(is_within(path, shown) for shown in outside):
            outside.append(path)
    mounts += [Mount("read", path) for path in outside]
    mounts += _with_line("/etc/passwd", _own_user()) + _with_line("/etc/group", _own_group())
    if os.geteuid() == 0:
        mounts += [hidden(path) for path in _SECRETS_OF_ROOT if os.path.exists(path)]
    return mounts


def place_inside(path: str) -> str:
    """Where a mount covers one of the files in `SYMLINKED_SYSTEM_PATHS`."""
    return _way_out(path) or os.path.realpath(path)


def replaced(path: str, content: str) -> list[Mount]:
    """The mount that shows `content` in place of a system file, if the system has that file."""
    return [Mount("text", place_inside(path), content=content)] if os.path.isfile(path) else []


def _way_out(path: str) -> str | None:
    """What `path` has become at the first symlink that leaves the system directories.

    Mounted there, it is found inside, whatever further links led to it outside.
    """
    if not os.path.exists(path):
        return None
    for _ in range(_MAX_LINK_HOPS):
        if not is_system(path):
            return path
        if os.path.realpath(path) == path:
            return None
        link = next(p for p in (*reversed(Path(path).parents), Path(path)) if p.is_symlink())
        path = os.path.normpath(link.parent / link.readlink() / Path(path).relative_to(link))
    return None


@cache
def _own_user() -> str:
    with suppress(KeyError):
        user = pwd.getpwuid(os.geteuid())
        return ":".join(map(str, (user.pw_name, "x", *user[2:])))
    return ""


@cache
def _own_group() -> str:
    with suppress(KeyError):
        return f"{grp.getgrgid(os.getegid()).gr_name}:x:{os.getegid()}:"
    return ""


def _with_line(database: str, line: str) -> list[Mount]:
    """A mount of /etc/passwd or /etc/group with `line` added, if the file lacks that id.

    This is for an account of SSSD, LDAP or systemd-homed, whose sockets a sandbox does not have.
    """
    with suppress(OSError):
        known = os.fsdecode(Path(database).read_bytes()).splitlines()
        if line and line.split(":")[2:3] not in (entry.split(":")[2:3] for entry in known):
            content = "\n".join([*known, line, ""])
            return [Mount("text", os.path.realpath(database), content=content)]
    return []

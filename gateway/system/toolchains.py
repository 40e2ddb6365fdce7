"""What must be visible for the programs on a PATH to work, and no more than that."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache

from gateway.system.paths import is_within
from gateway.system.sandbox import SYSTEM_DIRECTORIES, Mount, hidden, system_mounts

# Beside `PREFIX/bin`. Never the prefix itself: `~/.cargo` also holds `credentials.toml`.
_INSTALLED = ("bin", "lib", "lib64", "libexec", "include", "share", "ssl", "pyvenv.cfg")
_MAX_LINK_HOPS = 8


def installation(directory: str, home: str) -> list[str]:
    """`directory`, and for a `bin` the folders that its programs load from."""
    prefix, name = os.path.split(directory)
    if name != "bin" or is_within(home, prefix):
        return [directory]
    # `~/.local/share` is where every application keeps its data.
    parts = ("bin", "lib") if prefix == f"{home}/.local" else _INSTALLED
    return [path for part in parts if os.path.exists(path := f"{prefix}/{part}")]


def is_system(path: str) -> bool:
    return any(is_within(path, directory) for directory in SYSTEM_DIRECTORIES)


@lru_cache(maxsize=256)
def _link_targets(directory: str, home: str, _modified: int) -> tuple[str, ...]:
    """Installers such as uv and pipx put only symlinks on the PATH."""
    found: list[str] = []
    for entry in os.scandir(directory):
        path = entry.path
        for _ in range(_MAX_LINK_HOPS):
            if not os.path.islink(path):
                break
            path = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path)))
            if not is_system(path) and os.path.isfile(path) and os.access(path, os.X_OK):
                folder = os.path.dirname(path)
                found += installation(folder, home) if folder.endswith("/bin") else [path]
    return tuple(dict.fromkeys(found))


def _needed_by(directory: str, home: str) -> Iterator[str]:
    with suppress(OSError):
        modified = os.stat(directory).st_mtime_ns
        yield from installation(directory, home)
        yield from _link_targets(directory, home, modified)


def for_path(path: str, home: str, writable: Iterable[str]) -> list[str]:
    """Entries inside `writable` are passed over: an agent chooses what their symlinks name."""
    entries = [os.path.normpath(entry) for entry in path.split(":") if entry.startswith("/")]
    return [
        needed
        for entry in dict.fromkeys(entries)
        if not is_system(entry) or entry == "/usr/local/bin"
        if not any(is_within(os.path.realpath(entry), place) for place in writable)
        for needed in _needed_by(entry, home)
    ]


def outermost(paths: Iterable[str], home: str) -> list[str]:
    """Those that exist and are not covered already. The home directory is never a toolchain."""
    kept: list[str] = []
    for path in sorted(set(paths)):
        if is_system(path) or any(is_within(path, outer) for outer in kept):
            continue
        real = os.path.realpath(path)
        if os.path.exists(real) and not is_within(home, real) and real != "/tmp":
            kept.append(path)
    return kept


def base_mounts(tools: Iterable[str], home: str, closed: Iterable[str]) -> list[Mount]:
    """What every sandbox starts from: the system and `tools`, without the `closed` places."""
    mounts = [*system_mounts(), *(Mount("read", path) for path in outermost(tools, home))]
    shown = [mount.path for mount in mounts if mount.kind == "read"]
    inside = (place for place in closed if any(is_within(place, path) for path in shown))
    return mounts + [hidden(place) for place in inside if os.path.exists(place)]

"""The description of a sandbox. `launcher` starts programs in one."""

import os
from typing import Literal

import msgspec

SYSTEM_DIRECTORIES = (
    *("/usr", "/etc", "/opt", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"),
    *("/nix/store", "/sys/devices/system/cpu"),
)
# Root needs no capability to read these, since it owns them.
_SECRETS_OF_ROOT = ("/etc/shadow", "/etc/shadow-", "/etc/gshadow", "/etc/gshadow-", "/etc/ssh",
                    "/etc/ssl/private")  # fmt: skip


class Mount(msgspec.Struct, frozen=True):
    kind: Literal["read", "write", "hide-file", "hide-folder", "scratch", "link"]
    path: str
    source: str = ""  # By default, `path`.
    # For a source that a sandbox could swap for a symlink: it is opened without following any.
    guarded: bool = False
    size: int = 0  # The most bytes that a scratch folder holds.


class Limits(msgspec.Struct, frozen=True):
    """What one sandbox may use. The last two hold for each process, and 0 leaves them alone."""

    processes: int = 4096  # With their threads.
    shared_memory_bytes: int = 64 << 20
    data_bytes: int = 0
    descriptors: int = 0


class Sandbox(msgspec.Struct, frozen=True, tag=True):
    """Nothing is visible but `mounts`, and nothing is set but `env`."""

    mounts: list[Mount]
    env: dict[str, str]
    network: bool = False
    pinned: list[str] = []  # Folders that cannot be renamed.
    limits: Limits = Limits()
    notices: list[str] = []  # What the user must be told of it, since it would surprise them.


class Unconfined(msgspec.Struct, frozen=True, tag=True):
    """What a trusted grant's programs get in place of a sandbox."""

    env: dict[str, str]


Surroundings = Sandbox | Unconfined


def guarded(path: str, *, write: bool = False) -> list[Mount]:
    """A mount of what a sandbox could have replaced.

    Nothing for what is absent, since mounting there would create it, nor for a symlink.
    """
    if os.path.realpath(path) != path or not (os.path.isdir(path) or os.path.isfile(path)):
        return []
    return [Mount("write" if write else "read", path, guarded=True)]


def hidden(path: str) -> Mount:
    return Mount("hide-folder" if os.path.isdir(path) else "hide-file", path)


def system_mounts() -> list[Mount]:
    mounts = [
        Mount("link", path, os.readlink(path)) if os.path.islink(path) else Mount("read", path)
        for path in SYSTEM_DIRECTORIES
        if os.path.exists(path)
    ]
    resolver = os.path.realpath("/etc/resolv.conf")
    if not resolver.startswith("/etc/") and os.path.exists(resolver):
        mounts.append(Mount("read", resolver))
    if os.geteuid() == 0:
        mounts += [hidden(path) for path in _SECRETS_OF_ROOT if os.path.exists(path)]
    return mounts

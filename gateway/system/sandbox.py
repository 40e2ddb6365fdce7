"""The description of a sandbox. `launcher` starts programs in one."""

import os
from typing import Literal

import msgspec


class Mount(msgspec.Struct, frozen=True):
    """One path in a sandbox, and what is shown there."""

    kind: Literal["read", "write", "hide-file", "hide-folder", "scratch", "link", "text"]
    path: str
    source: str = ""  # By default, `path`.
    # For a source that a sandbox could swap for a symlink: it is opened without following any.
    guarded: bool = False
    size: int = 0  # The most bytes that a scratch folder holds.
    content: str = ""  # Of a text, which is a read-only file.


class Limits(msgspec.Struct, frozen=True):
    """The resources that one sandbox may use. The last two hold for each process."""

    processes: int = 4096  # With their threads.
    shared_memory_bytes: int = 64 << 20
    descriptors: int = 0  # 0 leaves it alone.
    core_files: bool = True


class SharedNetwork(msgspec.Struct, frozen=True):
    """A network namespace to start in, and the user namespace that owns it, by their paths."""

    net: str
    user: str


class Sandbox(msgspec.Struct, frozen=True, tag=True):
    """The description of a sandbox. Nothing is visible but `mounts`, and nothing set but `env`."""

    mounts: list[Mount]
    env: dict[str, str]
    network: bool = False  # Whether it has the host's network.
    pinned: list[str] = []  # Folders that cannot be renamed.
    limits: Limits = Limits()
    notices: list[str] = []  # What the user must be told of it, since it would surprise them.
    ends_with_parent: bool = True  # False for a short command that must not be cut in two.
    shared_network: SharedNetwork | None = None


class Unconfined(msgspec.Struct, frozen=True, tag=True):
    """What a trusted grant's programs get in place of a sandbox."""

    env: dict[str, str]


LaunchPlan = Sandbox | Unconfined


def guarded(path: str, *, write: bool = False) -> list[Mount]:
    """A mount of what a sandbox could have replaced.

    Nothing for what is absent, since mounting there would create it, nor for a symlink.
    """
    if os.path.realpath(path) != path or not (os.path.isdir(path) or os.path.isfile(path)):
        return []
    return [Mount("write" if write else "read", path, guarded=True)]


def mount_point_above(path: str, by_path: dict[str, Mount]) -> str:
    """The nearest folder above `path` that has a mount, or else `/`."""
    above = os.path.dirname(path)
    while above not in by_path and above != "/":
        above = os.path.dirname(above)
    return above


def hidden(path: str) -> Mount:
    return Mount("hide-folder" if os.path.isdir(path) else "hide-file", path)

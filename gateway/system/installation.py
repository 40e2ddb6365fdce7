"""The files of gatewayd itself, which may lie in a workspace, as in a project's `.venv`."""

import hashlib
import os
import sys
from functools import cache
from pathlib import Path

import msgspec

import gateway
from gateway.system import toolchains
from gateway.system.paths import is_within
from gateway.system.writable_places import WritablePlaces


@cache
def needed_paths() -> tuple[str, ...]:
    """What the `gatewayd` command needs in order to run."""
    home = str(Path.home())
    prefixes = sys.prefix, sys.base_prefix, os.path.realpath(sys.base_prefix)
    needed = [p for prefix in prefixes for p in toolchains.installation(f"{prefix}/bin", home)]
    needed += toolchains.for_path(os.path.dirname(sys.executable), home, ())
    dependencies = os.path.dirname(os.path.dirname(msgspec.__file__))
    return (*needed, dependencies, os.path.dirname(gateway.__file__))


def module_command(module: str) -> list[str]:
    """The command that runs one of gatewayd's modules.

    It also works where only `PYTHONPATH` led to them, as under Nix.
    """
    packages = gateway.__file__, msgspec.__file__
    folders = [os.path.dirname(os.path.dirname(file)) for file in packages]
    script = f"import runpy, sys; sys.path += {folders!a}; "
    script += f"runpy.run_module({module!a}, run_name='__main__')"
    return [sys.executable, "-P", "-c", script]


@cache
def protected_paths() -> tuple[str, ...]:
    """What no agent may change, because it would run at the user's next `gatewayd` command."""
    return tuple(sorted(set(map(os.path.realpath, (sys.prefix, sys.base_prefix, *needed_paths())))))


def protected_inside(folder: str) -> list[str]:
    return [path for path in protected_paths() if path != folder and is_within(path, folder)]


def exposed_import_paths(writable: WritablePlaces) -> list[str]:
    """The entries of `sys.path` that agents can write, such as a project installed as editable."""
    exposed = []
    for entry in sys.path:
        place = writable.holding(os.path.abspath(entry))
        real = os.path.realpath(entry)
        if place and not any(is_within(real, path) for path in protected_inside(place)):
            exposed.append(entry)
    return exposed


def forget_exposed_import_paths(writable: WritablePlaces) -> None:
    """Take the entries that agents can write off `sys.path`.

    Some modules are loaded on first use, and some that are optional are only looked for.
    """
    for entry in exposed_import_paths(writable):
        sys.path.remove(entry)


def code_digest() -> str:
    """A digest of gatewayd's source as it is on disk now.

    Two builds can have one version number.
    """
    digest, package = hashlib.sha256(), Path(gateway.__file__).parent
    for file in sorted(package.rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:16]

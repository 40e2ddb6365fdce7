"""The toolchains that a project or a Git hook points to.

A sandbox can write every one of these pointers. So a pointer counts only if it leads to a
recognised toolchain that no agent can write, and then only its program folders are shown.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from gateway.services.sandbox import host_secrets
from gateway.services.sandbox.host_view import HostView, is_usable
from gateway.system import toolchains
from gateway.system.paths import is_within
from gateway.system.system_mounts import is_system

MAX_POINTERS = 32  # Of each kind.
MAX_ENTRIES = 512  # Of the root and its folders, in the search for virtual environments.
_INTERPRETER = re.compile(r"(python|pypy|graalpy|ruby|perl|php|lua)[\d.]*t?|node|bun|deno|java|go")
_INTERPRETERS = ("python3", "python", "node", "ruby", "java", "go", "bun", "deno", "perl", "php")
_MARKS = ("pyvenv.cfg", "conda-meta", "INSTALL_RECEIPT.json", ".crates.toml")
_VENV_NAMES = (".venv", "venv")
_VERSION_FILES = ("mise.toml", ".mise.toml", "mise.local.toml", ".tool-versions")
_NOT_RECOGNISED = "it is not in a recognised toolchain that agents cannot write"


def show_for_root(view: HostView, path_entries: list[str]) -> None:
    """Show the interpreters of the root's virtual environments and `path:` tool versions."""
    active = [os.path.dirname(entry) for entry in path_entries if is_within(entry, view.root)]
    for venv in islice(dict.fromkeys([*active, *_venvs_in(view.root)]), MAX_POINTERS):
        if os.path.realpath(venv) == venv:
            _show_base_of(view, venv)
        else:
            show_recognised(view, f"{venv}/bin/python")
    for name in _VERSION_FILES:
        show_path_versions(view, toolchains.read_pointers(f"{view.root}/{name}"))


def _venvs_in(root: str) -> Iterator[str]:
    """The virtual environments: in the root by any name, two folders down by the usual names."""
    top = _folders_in(root, MAX_ENTRIES)
    below: list[str] = []
    for folder in top:
        if len(below) < MAX_ENTRIES and not os.path.basename(folder).startswith("."):
            below += _folders_in(folder, MAX_ENTRIES // 8)
    usual = (f"{folder}/{name}" for folder in (root, *top, *below) for name in _VENV_NAMES)
    return (venv for venv in (*top, *usual) if os.access(f"{venv}/pyvenv.cfg", os.F_OK))


def _folders_in(folder: str, limit: int) -> list[str]:
    with suppress(OSError), os.scandir(folder) as listing:
        folders = (entry for entry in islice(listing, limit) if entry.is_dir(follow_symlinks=False))
        return [entry.path for entry in folders if entry.name != "node_modules"]
    return []


def show_path_versions(view: HostView, settings: str) -> None:
    """Show the toolchains that `settings` names. mise and asdf take `path:FOLDER` for a version."""
    for folder in re.findall(r"""\bpath(?::|\s*=\s*["'])(~?/[^\s"']*)""", settings)[:MAX_POINTERS]:
        prefix = view.home + folder[1:] if folder.startswith("~") else folder
        if is_usable(prefix) and os.path.exists(prefix):
            programs = (f"{prefix}/bin/{name}" for name in _INTERPRETERS)
            show_recognised(view, next(filter(os.path.exists, programs), prefix))


def _show_base_of(view: HostView, venv: str) -> None:
    for program in toolchains.interpreters_of(venv):
        show_recognised(view, program, with_base=False)


def show_recognised(view: HostView, program: str, *, with_base: bool = True) -> None:
    """Make `program` work if it is part of a toolchain, and else say that it does not."""
    if not is_usable(program) or not os.path.exists(program):
        return
    had_it = view.has(program)
    # Each link on the way may lie in a toolchain too, as a virtual environment's Python does.
    ways = list(toolchains.spellings(toolchains.normalized(program)))
    for way in ways:
        folder = os.path.realpath(os.path.dirname(way))
        if _is_recognised(view, folder, os.path.basename(way)):
            _show_toolchain(view, way, folder)
            if with_base and os.path.exists(f"{folder}/../pyvenv.cfg"):
                _show_base_of(view, os.path.dirname(folder))
    real = os.path.realpath(program)
    if not had_it and not view.has(program):
        if view.has(real) and _is_recognised(view, *os.path.split(real), system=True):
            view.show_tool(program, real)  # By a lone symlink, such as `~/.local/bin/python3`.
        if not view.has(program):
            view.note_missing(real, _NOT_RECOGNISED)


def _is_recognised(view: HostView, folder: str, name: str, *, system: bool = False) -> bool:
    """Whether the program `name` in `folder` belongs to a toolchain that no agent can write.

    `folder` is a real path, so what is decided here cannot be changed by swapping a symlink.
    """
    program, prefix = f"{folder}/{name}", os.path.dirname(folder)
    if is_system(folder):
        return system and bool(_INTERPRETER.fullmatch(name))
    is_global_package = (toolchains.node_modules_of(folder) or "").endswith("/lib/node_modules")
    is_installed = folder.endswith("/bin") and (
        _INTERPRETER.fullmatch(name) or any(os.path.exists(f"{prefix}/{mark}") for mark in _MARKS)
    )
    return (
        bool(is_installed or is_global_package)
        and not is_within(view.real_home, prefix)
        and not view.is_off_limits(folder)
        and not view.is_in_checkout(folder)
        and not view.settings.writable.holding(folder)
        and not host_secrets.is_secret(view.settings.policy, folder)
        and os.path.isfile(program)
        and os.access(program, os.X_OK)
    )


def _show_toolchain(view: HostView, program: str, real_folder: str) -> None:
    if packages := toolchains.node_modules_of(real_folder):
        view.show_tool(packages)
        return
    real_prefix, prefix = os.path.dirname(real_folder), os.path.dirname(os.path.dirname(program))
    if os.path.realpath(prefix) != real_prefix:
        prefix = real_prefix
    for part in toolchains.program_folders(real_prefix, view.real_home):
        if real := view.follow(part):
            view.show_tool(prefix + part.removeprefix(real_prefix), real)
    if "/Cellar/" in real_prefix:
        for part in toolchains.installation(real_folder, view.real_home):
            view.show_tool(part)


def show_programs(view: HostView, programs: Iterable[str], main_checkout: str | None) -> None:
    """Show the programs that Git's hooks and filters name.

    Of `main_checkout`, only the environment that holds such a program is shown.
    """
    usable = dict.fromkeys(toolchains.normalized(path) for path in programs if is_usable(path))
    runnable = (path for path in usable if os.path.isfile(path) and not view.has(path))
    for program in list(islice(runnable, MAX_POINTERS)):
        is_shown = main_checkout and show_environment(view, program, main_checkout)
        if not is_shown and os.access(program, os.X_OK):
            show_recognised(view, program)


def show_environment(view: HostView, program: str, checkout: str) -> bool:
    """Show the `node_modules` or virtual environment of `checkout` that holds `program`, if any."""
    packages = toolchains.node_modules_of(program)
    folder = packages or os.path.dirname(os.path.dirname(program))
    if folder == checkout or not is_within(folder, checkout) or is_within(folder, view.root):
        return False
    if os.path.realpath(folder) != folder or not _may_be_shown(view, folder):
        return False
    if packages:
        if not view.has(packages) and (inside := view.show(packages, packages, guarded=True)):
            view.mask_secrets(inside, levels=1)
        return True
    is_venv = os.path.basename(folder) in _VENV_NAMES or os.path.isfile(f"{folder}/pyvenv.cfg")
    if not is_venv or os.path.dirname(program) != f"{folder}/bin":
        return False
    for part in toolchains.program_folders(folder, view.real_home):
        real = os.path.realpath(part)
        is_usual = real == part or (part, real) == (f"{folder}/lib64", f"{folder}/lib")
        if is_usual and not view.has(part) and (inside := view.show(part, real, guarded=True)):
            view.mask_secrets(inside)
    _show_base_of(view, folder)
    return True


def _may_be_shown(view: HostView, folder: str) -> bool:
    return not view.is_off_limits(folder) and not host_secrets.is_secret(
        view.settings.policy, folder
    )

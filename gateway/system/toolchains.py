"""The files that a sandbox must see for the programs on a PATH to work, and no more."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice

from gateway.system.directories import read_file
from gateway.system.paths import is_within
from gateway.system.sandbox import Mount, hidden
from gateway.system.system_mounts import is_system, system_mounts
from gateway.system.writable_places import MAX_LINK_HOPS, steps_to

# Beside `PREFIX/bin`. Never the prefix itself: `~/.cargo` also holds `credentials.toml`.
_INSTALLED = ("bin", "lib", "lib64", "libexec", "include", "share", "ssl", "pyvenv.cfg")
_CONDA_COMPILERS = ("compiler_compat", f"{os.uname().machine}-conda-linux-gnu")
# What some toolchains need beside those, by paths that only they have. One lies directly in the
# prefix, so that an agent that can write just `~/go/pkg` cannot make `~/go` pass for Go itself.
_LAYOUTS = {
    ("release", "lib/modules"): ("conf", "jmods", "release"),  # A JDK.
    ("release", "jre/lib"): ("jre", "release"),  # A JDK before version 9.
    ("VERSION", "pkg/tool"): ("api", "go.env", "misc", "pkg", "src", "VERSION"),  # Go.
    ("conda-meta",): _CONDA_COMPILERS,
    ("Cellar",): ("Cellar", "opt", "sbin", "etc/ca-certificates", "etc/openssl@3"),  # Homebrew.
}
_CONDA_ITSELF = ("conda-meta", "condabin", "envs", "etc/conda", "etc/profile.d")
_PROGRAM_FOLDERS = ("bin", "condabin")
MAX_ENTRIES = 20_000  # Of a folder on the PATH.
MAX_POINTER_BYTES = 64 << 10  # Of a file that is read for the paths that it names.


def program_folders(prefix: str, home: str) -> list[str]:
    """What the programs in `prefix/bin` load from."""
    if is_within(home, prefix):
        return [f"{prefix}/bin"]
    if prefix == f"{home}/.local":  # Its `share` is where every application keeps its data.
        return _existing(prefix, ("bin", "lib"))
    wanted = list(_INSTALLED)
    for marks, parts in _LAYOUTS.items():
        if all(os.path.exists(f"{prefix}/{mark}") for mark in marks):
            wanted += parts
    return _existing(prefix, dict.fromkeys(wanted))


def _existing(prefix: str, parts: Iterable[str]) -> list[str]:
    return [path for part in parts if os.path.exists(path := f"{prefix}/{part}")]


def installation(directory: str, home: str) -> list[str]:
    """`directory`, and for a `bin` the rest of its toolchain."""
    prefix, name = os.path.split(directory)
    if packages := node_modules_of(directory):
        return [packages]
    if name not in _PROGRAM_FOLDERS or is_within(home, prefix):
        return [directory]
    found = program_folders(prefix, home)
    if os.path.isdir(f"{prefix}/conda-meta"):
        found += _existing(prefix, _CONDA_ITSELF)
    if "/Cellar/" in prefix:  # A package of Homebrew's loads the libraries of the others.
        found += program_folders(prefix.rpartition("/Cellar/")[0], home)
    return found


def node_modules_of(path: str) -> str | None:
    """The outermost `node_modules` at or above `path`. A package loads those beside it."""
    above, found, _ = f"{path}/".partition("/node_modules/")
    return f"{above}/node_modules" if found else None


def spellings(path: str) -> Iterator[str]:
    """`path`, and what it becomes as each symlink in it is resolved. The last is the real one."""
    for _ in range(MAX_LINK_HOPS):
        yield path
        link = next((step for step, is_link in steps_to(path) if is_link), None)
        if not link or not is_within(path, link):
            return
        try:
            target = os.path.join(os.path.dirname(link), os.readlink(link))
        except OSError:
            return
        path = normalized(target + path.removeprefix(link))


def normalized(path: str) -> str:
    """`normpath` with one slash at the start, where `normpath` alone would keep two."""
    return "/" + os.path.normpath(path).lstrip("/")


def read_pointers(file: str) -> str:
    """The text of a small file at a real path. Empty for anything else, such as a FIFO."""
    with suppress(OSError):
        return os.fsdecode(read_real_file(file, MAX_POINTER_BYTES)).removeprefix("\ufeff")
    return ""


def read_real_file(file: str, limit: int) -> bytes:
    """Read a file, following no symlink on the way, since a sandbox may have swapped one in."""
    here = os.open("/", os.O_PATH)
    try:
        *folders, name = file.strip("/").split("/")
        for folder in folders:  # O_PATH, since some folders can be passed but not listed.
            child = os.open(folder, os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY, dir_fd=here)
            os.close(here)
            here = child
        return read_file(here, name, limit)
    finally:
        os.close(here)


def interpreters_of(venv: str) -> list[str]:
    """The programs that the real folder `venv` names as its Python, whoever wrote them there."""
    named = []
    with suppress(OSError):
        os.readlink(f"{venv}/bin/python")
        named.append(f"{venv}/bin/python")
    # A copied interpreter finds its library by `home`.
    settings = read_pointers(f"{venv}/pyvenv.cfg")
    for folder in re.findall(r"(?m)^home *= *(/[^\0\r\n]*)", settings)[:1]:
        programs = (normalized(f"{folder.strip()}/{name}") for name in ("python3", "python"))
        named += [program for program in programs if os.path.exists(program)][:1]
    return named


def _is_clear_of(path: str, writable: tuple[str, ...]) -> bool:
    folders = tuple(f"{place.rstrip('/')}/" for place in writable)
    return not any(f"{step}/".startswith(folders) for step, _ in steps_to(path))


def _toolchain_through_links(program: str, home: str, writable: tuple[str, ...]) -> list[str]:
    """A program's toolchain, wherever its symlinks lead. Empty if they pass through `writable`."""
    found: list[str] = []
    if os.path.isfile(program) and os.access(program, os.X_OK) and _is_clear_of(program, writable):
        for path in spellings(program):
            if not is_system(path):
                found += toolchain_of(path, home)
    return found


def toolchain_of(program: str, home: str) -> list[str]:
    """The toolchain that `program` lies in, or only itself. No symlink is followed."""
    folder = os.path.dirname(program)
    is_installed = folder.endswith("/bin") or node_modules_of(folder)
    return _installation_now(folder, home) if is_installed else [program]


def _installation_now(folder: str, home: str) -> list[str]:
    """`installation`, cached. Homebrew has thousands of links into a few hundred folders."""
    with suppress(OSError):
        return _installation_at(folder, home, os.stat(os.path.dirname(folder)).st_ctime_ns)
    return []


@lru_cache(maxsize=1024)
def _installation_at(folder: str, home: str, _changed: int) -> list[str]:
    return installation(folder, home)


def _base_interpreters(found: list[str], home: str, writable: tuple[str, ...]) -> list[str]:
    """The base toolchains of the virtual environments in `found`, as pipx and `uv tool` make."""
    venvs = {os.path.dirname(path) for path in found if path.endswith("/pyvenv.cfg")}
    return [
        path
        for venv in sorted(venvs)
        if _is_clear_of(f"{venv}/pyvenv.cfg", writable)
        for program in interpreters_of(os.path.realpath(venv))
        for path in _toolchain_through_links(program, home, writable)
    ]


@lru_cache(maxsize=256)
def _link_targets(
    directory: str, home: str, writable: tuple[str, ...], _modified: int
) -> tuple[str, ...]:
    """The toolchains that the symlinks in `directory` lead to.

    Installers such as uv and pipx put only symlinks on the PATH.
    """
    links = _links_in(directory)
    found = list(
        dict.fromkeys(
            path for link in links for path in _toolchain_through_links(link, home, writable)
        )
    )
    return tuple(dict.fromkeys(found + _base_interpreters(found, home, writable)))


def _links_in(directory: str) -> list[str]:
    with os.scandir(directory) as entries:
        return [entry.path for entry in islice(entries, MAX_ENTRIES) if entry.is_symlink()]


@lru_cache(maxsize=256)
def _links_through(directory: str, writable: tuple[str, ...], _modified: int) -> list[str]:
    return [link for link in _links_in(directory) if not _is_clear_of(link, writable)]


def unfollowed_links(directory: str, writable: Iterable[str]) -> list[str]:
    """The symlinks in an entry of a PATH that `for_path` does not follow."""
    with suppress(OSError):
        if _is_searched(directory):
            places = tuple(sorted(set(writable)))
            return _links_through(directory, places, os.stat(directory).st_mtime_ns)
    return []


def _is_searched(entry: str) -> bool:
    return not is_system(entry) or entry == "/usr/local/bin"


def _needed_by(directory: str, home: str, writable: tuple[str, ...]) -> Iterator[str]:
    with suppress(OSError):
        modified = os.stat(directory).st_mtime_ns
        found = [path for each in spellings(directory) for path in installation(each, home)]
        yield from found
        yield from _base_interpreters(found, home, writable)
        yield from _link_targets(directory, home, writable, modified)


def path_entries(path: str) -> list[str]:
    """The absolute entries of a PATH, each once."""
    return list(dict.fromkeys(normalized(e) for e in path.split(":") if e.startswith("/")))


def for_path(path: str, home: str, writable: Iterable[str]) -> list[str]:
    """The folders and files that the programs on a PATH need.

    What leads through `writable` is passed over: an agent chooses what symlinks there name.
    """
    places = tuple(sorted(set(writable)))
    return [
        needed
        for entry in path_entries(path)
        if _is_searched(entry) and _is_clear_of(entry, places)
        for needed in _needed_by(entry, home, places)
    ]


def outermost(paths: Iterable[str], home: str) -> list[str]:
    """The `paths` that exist and are not covered already.

    The home directory is never a toolchain.
    """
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

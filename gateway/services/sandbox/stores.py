"""The stores and caches that package managers write in place of the user's.

Where a project records a store's path, as `node_modules` and `.venv` do, gatewayd's own is mounted
at that same path, so that the project works on both sides. pnpm needs most care: it refuses a
`node_modules` that came from another store, so the last functions here work out where it keeps its
store outside.
"""

import glob
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gateway.services.sandbox.host_view import HostView, is_usable
from gateway.services.sandbox.tool_settings import PNPM_SETTINGS
from gateway.system import layered_folder, toolchains
from gateway.system.paths import is_within
from gateway.system.private_files import make_private_directory
from gateway.system.sandbox import Mount
from gateway.system.toolchains import normalized, read_real_file

CACHES = "/.gatewayd-caches"
MAX_MOUNTS = 128  # For the versions that one manager has installed.
_PNPM_PROGRAMS_ROOT = "/.gatewayd-pnpm"
# By variable: the folder in CACHES, and the usual place that it stands for.
_CACHES_BY_VARIABLE = {
    "npm_config_cache": ("npm", ".npm"),
    "pnpm_config_cache_dir": ("pnpm", ".cache/pnpm"),
    "YARN_GLOBAL_FOLDER": ("yarn-berry", ".yarn/berry"),
    "BUN_INSTALL_CACHE_DIR": ("bun", ".bun/install/cache"),
    "COREPACK_HOME": ("corepack", ".cache/node/corepack"),
    "DENO_DIR": ("deno", ".cache/deno"),
    "UV_CACHE_DIR": ("uv", ".cache/uv"),
    "PIP_CACHE_DIR": ("pip", ".cache/pip"),
    "POETRY_CACHE_DIR": ("poetry", ".cache/pypoetry"),
    "PDM_CACHE_DIR": ("pdm", ".cache/pdm"),
    "CONDA_PKGS_DIRS": ("conda", ".conda/pkgs"),
    "PRE_COMMIT_HOME": ("pre-commit", ".cache/pre-commit"),
    "MISE_CACHE_DIR": ("mise", ".cache/mise"),
    "GOMODCACHE": ("go-modules", "go/pkg/mod"),
    "GOCACHE": ("go-build", ".cache/go-build"),
    "COMPOSER_CACHE_DIR": ("composer", ".cache/composer"),
}
# These have no variable of their own. Each is mounted only where its program is on the PATH.
_CACHES_BY_PROGRAM = {
    "cargo": (".cargo/registry", ".cargo/git"),
    "java": (".m2/repository", ".gradle/caches", ".gradle/wrapper"),
    "yarn": (".cache/yarn",),
}

_MAX_MODULES_FILE_BYTES = 4 << 20
_RECORDED_PNPM_STORE = re.compile(r"""storeDir"?: {0,4}["']?(/[^\0\r\n"']{0,1000})/v\d+\b""")
_CONFIGURED_PNPM_STORE = re.compile(r"""(?m)^store(?:-dir|Dir) *[=:] *["']?([^\n"']+)""")


class Manager(NamedTuple):
    """A folder in which a version manager installs. The user's entries in it are read-only."""

    name: str
    usual: str  # Relative to the home directory.
    variable: str
    depths: Mapping[str, int]  # By its first name, how many names an entry's path has.
    depth: int  # For the other first names. 0 leaves them out.

    def place(self, home: str, environ: Mapping[str, str]) -> str:
        _, kind, rest = self.usual.split("/", 2)
        base = environ.get("XDG_STATE_HOME" if kind == "state" else "XDG_DATA_HOME", "")
        in_xdg = f"{base}/{rest}" if base else ""
        places = environ.get(self.variable, ""), in_xdg, f"{home}/{self.usual}"
        return toolchains.normalized(next(filter(is_usable, places)))


_UV_WORK = {".lock": 0, ".temp": 0, ".cache": 0}
_UV = Manager(
    name="uv-python",
    usual=".local/share/uv/python",
    variable="UV_PYTHON_INSTALL_DIR",
    depths=_UV_WORK,
    depth=1,
)
_MISE = Manager(
    name="mise",
    usual=".local/share/mise",
    variable="MISE_DATA_DIR",
    depths={"installs": 3, "downloads": 0},
    depth=2,
)
_TRUST = {"trusted-configs": 2, "ignored-configs": 2}
_MISE_TRUST = Manager(
    name="mise-state", usual=".local/state/mise", variable="MISE_STATE_DIR", depths=_TRUST, depth=0
)
_PNPM_DEPTHS = {"store": 0, ".tools": 3, "package-manager-store": 0}
_PNPM = Manager(
    name="pnpm", usual=".local/share/pnpm", variable="PNPM_HOME", depths=_PNPM_DEPTHS, depth=1
)
MANAGERS = (_UV, _MISE, _MISE_TRUST, _PNPM)


class Stores:
    """The package stores and caches of one sandbox.

    They lie in `folder`, which grants of equal rights share. `env` collects the variables that
    point the tools to them.
    """

    def __init__(
        self,
        view: HostView,
        folder: Path,
        environ: Mapping[str, str],
        chosen: list[str],
        texts: dict[str, str],
    ) -> None:
        """`chosen` are the paths that the profile mounts, which stay the user's own. `texts` are
        the settings files that the sandbox gets."""
        self._texts = texts
        self._view, self._folder, self._environ, self._chosen = view, folder, environ, chosen
        self.places = {manager.name: manager.place(view.home, environ) for manager in MANAGERS}
        self.env: dict[str, str] = {}

    def _is_chosen(self, place: str) -> bool:
        """Whether the profile gives the sandbox the user's own folder at `place`."""
        inside = self._view.resolve_inside(place)
        over = self._view.mount_over(inside)
        is_writable = self._view.writes_to_host(inside)
        is_users = is_writable and over and not over.source.startswith(str(self._folder))
        return place in self._chosen or bool(is_users)

    def _mount(self, name: str, place: str) -> Mount | None:
        inside = self._view.resolve_inside(place)
        if self._is_chosen(place) or not self._view.may_cover(inside):
            return None
        make_private_directory(self._folder / name)
        self._view.put(mount := Mount("write", inside, str(self._folder / name)))
        return mount

    def show_caches(self, path_entries: list[str]) -> None:
        home = self._view.home
        self._mount("caches", CACHES)
        for variable, (name, usual) in _CACHES_BY_VARIABLE.items():
            if not self._is_chosen(f"{home}/{usual}"):
                self.env[variable] = f"{CACHES}/{name}"
        for program, places in _CACHES_BY_PROGRAM.items():
            if any(os.access(f"{entry}/{program}", os.X_OK) for entry in path_entries):
                for place in places:
                    self._mount(place[1:].replace("/", "-"), f"{home}/{place}")

    def show_managers(self, wanted: list[str]) -> None:
        """Mount a private folder for each version manager.

        The user's entries are shown for the managers whose usual folder is in `wanted`.
        """
        for manager in MANAGERS:
            place, usual = self.places[manager.name], f"{self._view.home}/{manager.usual}"
            if place != usual:
                self.env[manager.variable] = place
            is_wanted = manager is _MISE_TRUST or any(
                is_within(path, folder) or is_within(folder, path)
                for path in wanted
                for folder in (place, usual)
            )
            self._layer(manager, place, self._view.follow(place) if is_wanted else None)

    def _layer(self, manager: Manager, place: str, real: str | None) -> None:
        view = self._view

        def depth_of(path: str) -> int:
            is_secret = view.settings.policy.secrets.covers(path)
            return 0 if is_secret else manager.depths.get(path.partition("/")[0], manager.depth)

        if real and view.is_off_limits(real):
            return
        entries = layered_folder.entries_of(real, depth_of) if real else {}
        mounted = [path for path, entry in (entries or {}).items() if entry.kind == "mount"]
        if entries is None or len(mounted) > MAX_MOUNTS:
            view.show_tool(place)
            view.add_notice(
                f"{place!a} has too many entries, so nothing can be installed there inside"
            )
        elif mount := self._mount(manager.name, place):
            if real and manager is _PNPM:
                self._set_pnpm_programs_apart(real, entries)
            layered_folder.update(Path(mount.source), real or "", entries)
            if real:
                view.put_layer(mount, real, entries)
                for path in (path for path in mounted if entries[path].kind == "mount"):
                    inside, source = f"{mount.path}/{path}", f"{real}/{path}"
                    read = Mount("read", inside, "" if inside == source else source, guarded=True)
                    view.put(read, source)
                if manager is not _MISE_TRUST:  # Its symlinks only name the trusted folders.
                    links = [path for path, entry in entries.items() if entry.kind == "link"]
                    view.show_linked_tools(mount.path, links)

    def _set_pnpm_programs_apart(self, real: str, entries: dict[str, layered_folder.Entry]) -> None:
        """Show pnpm's global programs and the user's store under another root.

        From pnpm 11 on, those programs are relative symlinks into the user's store, which
        gatewayd's own covers. Under the other root the symlinks still resolve.
        """
        view = self._view
        store = _configured_pnpm_store(view, self._environ, self._texts)
        versions = glob.glob(f"{glob.escape(store or f'{real}/store')}/v[0-9]*/links")
        links = [
            path for path in map(view.follow, versions) if path and not view.is_off_limits(path)
        ]
        if links and entries.get("global") == layered_folder.Entry("mount", ""):
            entries["global"] = layered_folder.Entry("link", f"{_PNPM_PROGRAMS_ROOT}{real}/global")
            for path in (f"{real}/global", *links):
                view.put(Mount("read", _PNPM_PROGRAMS_ROOT + path, path, guarded=True), path)

    def show_pnpm_store(self) -> None:
        """Mount a private store where pnpm has its store outside, and point pnpm to it.

        Unless it is told where, pnpm puts a store in a project that is on another mount.
        """
        view, texts = self._view, self._texts
        store = (
            _pnpm_store_in_use(view.root)
            or _configured_pnpm_store(view, self._environ, texts)
            or _pnpm_store_on_another_disk(view.root, view.home)
            or f"{self.places[_PNPM.name]}/store"
        )
        if not is_within(store, view.root):
            self._mount("pnpm-store", store)
        # Before version 11 it reads only npm's variables, and npm warns of those it does not know.
        self.env["pnpm_config_store_dir"] = store
        settings = f"{view.home}/{PNPM_SETTINGS}"
        texts[settings] = texts.get(settings, "") + f"store-dir={store}\n"
        if cache := self.env.get("pnpm_config_cache_dir"):
            texts[settings] += f"cache-dir={cache}\n"


def _pnpm_stores_above(root: str) -> list[str]:
    return [str(folder / ".pnpm-store") for folder in reversed(Path(root).parents)]


def _pnpm_store_in_use(root: str) -> str | None:
    """The store that the root's `node_modules` was installed from.

    A sandbox can write the file that says so. So that file only picks among the usual places.
    """
    with suppress(OSError):
        modules = read_real_file(f"{root}/node_modules/.modules.yaml", _MAX_MODULES_FILE_BYTES)
        start = max(modules.find(b"storeDir"), 0)
        if recorded := _RECORDED_PNPM_STORE.match(os.fsdecode(modules[start : start + 4096])):
            store = normalized(recorded[1])
            if store in _pnpm_stores_above(root) or is_within(store, root):
                return store
    return None


def _configured_pnpm_store(
    view: HostView, environ: Mapping[str, str], texts: Mapping[str, str]
) -> str | None:
    """The store that the user's variables or settings files name. `texts` has those by path."""
    variables = ("pnpm_config_store_dir", "npm_config_store_dir")
    named = [value for name, value in environ.items() if name.lower() in variables]
    for name in (".config/pnpm/config.yaml", ".npmrc", PNPM_SETTINGS):
        file = f"{view.home}/{name}"
        stores = _CONFIGURED_PNPM_STORE.findall(texts.get(file, ""))
        if stores and not view.settings.writable.holding(file):
            named.append(stores[-1].strip())
    return next(map(normalized, filter(is_usable, map(os.path.expanduser, named))), None)


def _pnpm_store_on_another_disk(root: str, home: str) -> str | None:
    """The store for a root that is on another file system than the home directory.

    pnpm then uses the highest folder of the root's file system that it can write.
    """
    with suppress(OSError):
        disk = os.stat(root).st_dev
        if disk == os.stat(home).st_dev:
            return None
        for store in _pnpm_stores_above(root):
            folder = os.path.dirname(store)
            if os.stat(folder).st_dev == disk and os.access(folder, os.W_OK):
                return store
    return None

"""The files and programs that the user's Git settings and hooks name."""

import os
import re
from collections.abc import Callable
from typing import NamedTuple

from gateway.services.repo.config_entries import Entry
from gateway.services.repo.config_reader import UserConfigs, not_followed
from gateway.services.repo.pointers import Checkout
from gateway.services.repo.user_config import UserConfig
from gateway.system import nofollow
from gateway.system.paths import is_within
from gateway.system.sandbox import Mount
from gateway.system.system_mounts import is_system

MAX_HOOKS = 256
MAX_PROGRAMS = 64
MAX_FILE_BYTES = 1 << 20
_NAMES_A_FILE = re.compile(
    r"core\.hookspath|commit\.template|init\.templatedir|blame\.ignorerevsfile|diff\.orderfile"
    r"|mailmap\.file|gpg\.ssh\.allowedsignersfile|fsck\.skiplist|http\.(.*\.)?sslca(info|path)"
)
_NAMES_A_PROGRAM = re.compile(
    r"filter\..*\.(clean|smudge|process)|diff\.(external|.*\.(command|textconv))|merge\..*\.driver"
    r"|hook\..*\.command|core\.fsmonitor"
)
_LFS_NAMES = {"objects", "tmp", "incomplete", "bad", "cache", "logs", "lockcache.db"}
_PATH_IN_COMMAND = re.compile(r"""(?<=["'])~?/[^"'\n]+(?=["'])|(?<![\w./$})-])~?/[^\s"';|&)]+""")


class NamedResources(NamedTuple):
    """The mounts and programs that a sandbox needs for the user's Git settings to work in it."""

    mounts: list[Mount]
    programs: list[str]  # Absolute paths, for which the caller may know a toolchain.
    hooks: dict[str, str]  # The real path of each hook in the Git directory that is a symlink.
    lfs_storage: str  # Empty unless `lfs.storage` names a folder.


class NamedFiles:
    """The finder of the files and programs that one checkout's settings and hooks name.

    It shows a sandbox no place that an agent could have chosen.
    """

    def __init__(self, configs: UserConfigs, config: UserConfig, checkout: Checkout | None) -> None:
        self._configs, self._config, self._checkout = configs, config, checkout
        self.notices: list[str] = []

    def rules(self, key: str, usual_name: str) -> bytes:
        """The content of the user's ignore or attributes file."""
        entry = self._config.last(key) or Entry(
            key, f"{self._configs.config_home}/git/{usual_name}"
        )
        path = self._configs.path_in(entry, self._checkout.top if self._checkout else "/")
        real = self._follow(path, entry.file) if os.path.isfile(path) else None
        if not real:
            return b""
        return nofollow.read(real, MAX_FILE_BYTES) or b""

    def filter_programs(self) -> list[str]:
        return [
            program
            for entry in self._config.entries
            if _NAMES_A_PROGRAM.fullmatch(entry.key)
            for program in _programs_in(entry.value or "")
            if is_system(program) or self._follow(program, entry.file)
        ]

    def lfs_storage(self) -> str:
        """The real folder that `lfs.storage` names, if it holds nothing but what git-lfs keeps."""
        entry, checkout = self._config.last("lfs.storage"), self._checkout
        if not (entry and entry.value and checkout):
            return ""
        path = os.path.normpath(os.path.join(checkout.common, entry.value))
        real = self._follow(path, entry.file) if os.path.isdir(path) else None
        if real and _LFS_NAMES.issuperset(nofollow.names(real, len(_LFS_NAMES) + 1)):
            return real
        self.notices.append(
            f"git-lfs here does not use {path}: it is missing, or is not only an LFS store. Run "
            "`git lfs env` outside to make it, or unset `lfs.storage`"
        )
        return ""

    def for_sandbox(self, root: str, is_project_file: Callable[[str], bool]) -> NamedResources:
        """Collect what a sandbox in `root` needs.

        `is_project_file` is true of the main checkout's files that are no secrets. It blocks.
        """
        shown: dict[str, str] = {}  # Real paths, by the path in the sandbox.
        folders: list[str] = []
        for entry in self._config.entries:
            if _NAMES_A_FILE.fullmatch(entry.key) and (entry.value or "").startswith(("/", "~")):
                path = self._configs.path_in(entry, "/")
                is_there = os.path.exists(path) and not is_within(path, root)
                if is_there and (real := self._follow(path, entry.file)):
                    shown[path] = real
                    if entry.key == "core.hookspath":
                        folders.append(real)
        in_git_dir = self._hooks_in_git_directory(is_project_file)
        hooks: list[str] = []
        linked_hooks: dict[str, str] = {}
        for path in (*in_git_dir, *(hook for folder in folders for hook in _hooks_in(folder))):
            real = os.path.realpath(path)
            if real != path:
                if not (is_project_file(real) or self._follow(path, "") == real):
                    continue
                shown[real] = real
                if path in in_git_dir:
                    linked_hooks[os.path.basename(path)] = real
            hooks.append(real)
        above_root = list(filter(is_project_file, self._hooks_above(root)))
        programs, needed = self.filter_programs(), list(above_root)
        for hook in (*hooks, *above_root):
            text = os.fsdecode(nofollow.read(hook, MAX_FILE_BYTES) or b"")
            programs += _programs_in(text)
            if hook in linked_hooks.values():
                needed += _files_named_in(text, os.path.dirname(hook))
            if self._checkout and self._checkout.top != root:  # Git runs hooks at the top.
                needed += _files_named_in(text, self._checkout.top)
        shown |= {path: path for path in needed if is_project_file(path)}
        mounts = [
            Mount("read", path, "" if path == real else real, guarded=True)
            for path, real in shown.items()
            if not (is_system(path) or is_within(path, root))
            and not is_within(os.path.realpath(os.path.expanduser("~")), real)
        ]
        programs = list(dict.fromkeys(programs))[:MAX_PROGRAMS]
        return NamedResources(mounts, programs, linked_hooks, self.lfs_storage())

    def _hooks_in_git_directory(self, is_project_file: Callable[[str], bool]) -> list[str]:
        if not self._checkout or not os.path.isdir(path := f"{self._checkout.common}/hooks"):
            return []
        if believed := self._checkout.believed(path):
            return _hooks_in(believed)
        real = os.path.realpath(path)
        if not (is_project_file(real) or self._follow(path, "")):
            return []
        return [path + hook.removeprefix(real) for hook in _hooks_in(real)]

    def _hooks_above(self, root: str) -> list[str]:
        """The hooks that a relative `core.hooksPath` names, for a root below the checkout's top."""
        entry, checkout = self._config.last("core.hookspath"), self._checkout
        if not (entry and checkout) or checkout.top == root:
            return []
        folder = self._configs.path_in(entry, checkout.top)
        is_huskys = os.path.basename(folder) == "_"  # Each of its hooks runs one in the parent.
        hooks = _hooks_in(folder) + (_hooks_in(os.path.dirname(folder)) if is_huskys else [])
        return [hook for hook in hooks if os.path.realpath(hook) == hook]

    def _follow(self, path: str, named_in: str) -> str | None:
        # A file that an agent can write might name the repository's config, to be shown it.
        checkout = None if named_in in self._config.doubted else self._checkout
        real = self._configs.follow(path, named_in, checkout)
        if real is None:
            self.notices.append(
                f"Git here lacks {path}, because {not_followed(named_in or path)}. If it is yours, "
                "add it to `mounts` in the profile"
            )
        return real


def _hooks_in(folder: str) -> list[str]:
    paths = (f"{folder}/{name}" for name in nofollow.names(folder, MAX_HOOKS))
    return [path for path in paths if not path.endswith(".sample") and os.path.isfile(path)]


def _files_named_in(script: str, folder: str) -> list[str]:
    """The folder's own regular files whose names stand in the script."""
    words = set(re.findall(r"[\w.-]+", script))
    paths = (f"{folder}/{name}" for name in nofollow.names(folder, MAX_HOOKS) if name in words)
    return [path for path in paths if os.path.isfile(path) and not os.path.islink(path)]


def _programs_in(command: str) -> list[str]:
    paths = (os.path.expanduser(path) for path in _PATH_IN_COMMAND.findall(command)[:MAX_PROGRAMS])
    return [
        os.path.normpath(path)
        for path in paths
        if "\0" not in path and os.path.isfile(path) and os.access(path, os.X_OK)
    ]

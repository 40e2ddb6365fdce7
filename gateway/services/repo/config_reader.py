"""The reader of the user's Git configuration, which resolves its includes."""

import hashlib
import os
from pathlib import Path

from gateway.core.errors import Refused
from gateway.core.settings import Settings
from gateway.services.repo import config_entries
from gateway.services.repo.config_entries import Entry
from gateway.services.repo.git import Git, complaint, output
from gateway.services.repo.pointers import Checkout
from gateway.services.repo.user_config import OF_REPOSITORY, UserConfig, file_signature, own_files
from gateway.system import nofollow
from gateway.system.paths import is_within
from gateway.system.reasons import Reason
from gateway.system.sandbox import Mount
from gateway.system.system_mounts import is_system

MAX_FILES = 64
MAX_FILE_BYTES = 1 << 20
MAX_ENTRIES = 25_000  # In all the files together. They are sorted out on the event loop.
_MAX_CACHED = 256
_MAX_CACHED_BYTES = 64 << 10
# Git takes these from the repository's own files alone.
_NOT_INCLUDABLE = ("core.worktree", "core.bare", "core.repositoryformatversion", "extensions.")
_IN_PREFIX = "%(prefix)/"
_WITH_ORIGINS = "--show-scope", "--show-origin"


class UserConfigs:
    """The reader of the user's Git settings, which caches them until one of the files changes."""

    def __init__(self, settings: Settings, git: Git) -> None:
        self._settings, self._git = settings, git
        self._home = str(Path.home())
        self.config_home = os.environ.get("XDG_CONFIG_HOME") or f"{self._home}/.config"
        self._cached: dict[str, UserConfig] = {}
        self._parsed: dict[bytes, list[Entry]] = {}

    async def read(self, checkout: Checkout | None) -> UserConfig:
        key = checkout.git_dir if checkout else ""
        if (config := self._cached.get(key)) is None or not config.is_current():
            config = await self._read(checkout)
            if len(self._cached) >= _MAX_CACHED:
                self._cached.clear()
            self._cached[key] = config
        return config

    async def parse(self, content: bytes) -> list[Entry] | None:
        """The entries of one file. None if Git cannot read it, or it has too many."""
        key = hashlib.sha256(content).digest()
        if key not in self._parsed:
            done = await self._git.parse_config("--file", "-", content=content)
            if done.status != 0 or done.stdout.truncated or done.stdout.head.count(0) > MAX_ENTRIES:
                return None
            entries = config_entries.parse(done.stdout.head)
            if len(content) > _MAX_CACHED_BYTES:
                return entries
            if len(self._parsed) >= 2 * _MAX_CACHED:
                self._parsed.clear()
            self._parsed[key] = entries
        return self._parsed[key]

    def follow(self, path: str, named_in: str, checkout: Checkout | None) -> str | None:
        """The real path of a file that a setting names, unless an agent may have chosen it."""
        believed = checkout and checkout.believed(path)
        return believed or self._settings.targets.follow(path, named_in or None)

    def path_in(self, entry: Entry, relative_to: str) -> str:
        """The path in an entry's value, expanded as Git does it."""
        value = os.path.expanduser(entry.value or "")
        if value.startswith(_IN_PREFIX):
            value, relative_to = value.removeprefix(_IN_PREFIX), self._git.prefix()
        return os.path.normpath(os.path.join(relative_to, value))

    async def _read(self, checkout: Checkout | None) -> UserConfig:
        # The daemon may have been started from a hook, so GIT_DIR and the like are left out.
        env = {k: v for k, v in os.environ.items() if k.startswith("GIT_CONFIG_")}
        env |= {"HOME": self._home, "XDG_CONFIG_HOME": self.config_home}
        config = UserConfig(signatures={"/etc/gitconfig": file_signature("/etc/gitconfig")})
        # Where the system's file is depends on how Git was built.
        asked = await self._git.parse_config(
            *_WITH_ORIGINS, env=env | {"GIT_CONFIG_GLOBAL": os.devnull}
        )
        found = config_entries.parse(asked.stdout.head, with_origins=True)
        usual = [f"{self.config_home}/git/config", f"{self._home}/.gitconfig"]
        scopes = {entry.file: "system" for entry in found if entry.file}
        named = env.get("GIT_CONFIG_GLOBAL")
        scopes |= dict.fromkeys([named] if named else usual, "global")
        if checkout:
            scopes |= own_files(checkout)
        await self._load_with_includes(config, checkout, scopes)
        entries = [entry for rows in config.files.values() for entry in rows]
        if any(entry.is_include for entry in entries):
            config.entries = await self._resolve_includes(config, checkout, env)
            return config
        if not config_entries.is_true(config_entries.last(entries, "extensions.worktreeconfig")):
            entries = [entry for entry in entries if entry.scope != "worktree"]
        config.entries = entries + [entry for entry in found if not entry.file]
        return config

    async def _load_with_includes(
        self, config: UserConfig, checkout: Checkout | None, scopes: dict[str, str]
    ) -> None:
        """Add these files, and all that they could include.

        It goes level by level, so that no file of an agent's can crowd out one of the user's.
        """
        queue = [(file, scope, "") for file, scope in scopes.items()]
        queued = set(scopes)
        for file, scope, named_in in queue:  # It grows as it goes.
            config.signatures[file] = file_signature(file)
            if not os.path.isfile(file):
                continue
            if why := await self._load(config, checkout, file, scope, named_in):
                config.notices.append(f"Git's settings in {file} are left out: {why}")
                if named_in:
                    config.left_out.append(file)
                continue
            inner_scope = "included" if scope in (*OF_REPOSITORY, "included") else scope
            for entry in config.files[file]:
                if not (entry.is_include and entry.value):
                    continue
                included = self.path_in(entry, os.path.dirname(file))
                if included in queued:
                    continue
                if len(queue) >= MAX_FILES:
                    config.notices.append(
                        f"Git's settings in {included} and in later includes of {file} are left "
                        f"out: at most {MAX_FILES} files are read"
                    )
                    break
                queued.add(included)
                queue.append((included, inner_scope, file))

    async def _load(
        self, config: UserConfig, checkout: Checkout | None, file: str, scope: str, named_in: str
    ) -> str | None:
        """Add one file, or return why not."""
        if not (real := self.follow(file, named_in, checkout)):
            return not_followed(named_in or file)
        if (content := nofollow.read(real, MAX_FILE_BYTES)) is None:
            return "it cannot be read, or is past a limit"
        too_many = f"at most {MAX_ENTRIES} entries are read"
        if (rows := await self.parse(content)) is None:
            done = await self._git.parse_config("--file", "-", content=content)
            return complaint(done) if done.status != 0 else too_many
        if named_in and len(rows) + sum(map(len, config.files.values())) > MAX_ENTRIES:
            return too_many
        config.files[file] = [row._replace(scope=scope, file=file) for row in rows]
        is_pinned = scope in OF_REPOSITORY
        if not is_pinned and self._settings.writable.resolve(file, content=True)[1]:
            config.doubted.add(file)
        return None

    async def _resolve_includes(
        self, config: UserConfig, checkout: Checkout | None, env: dict[str, str]
    ) -> list[Entry]:
        """The entries in force, with those of the included files.

        Git judges the includes' conditions, in a sandbox that has only the files which were loaded.
        """
        mounts = checkout.repository_mounts() if checkout else []
        shown = [mount.path for mount in mounts]
        for file, rows in config.files.items():
            if not is_system(file) and not any(is_within(file, path) for path in shown):
                mounts.append(Mount("text", file, content=config_entries.render(rows)))
            elif (real := os.path.realpath(file)) != file and not is_system(real):
                mounts.append(Mount("text", real, content=config_entries.render(rows)))
        if checkout and any("onbranch:" in e.key for rows in config.files.values() for e in rows):
            for name in ("HEAD", "reftable/tables.list"):
                path = f"{checkout.git_dir}/{name}"
                config.signatures[path] = file_signature(path)
        env = env | {"GIT_DIR": checkout.git_dir if checkout else os.devnull}
        done = await self._git.script(
            mounts, "/", '"$0" config -z --list "$@"', *_WITH_ORIGINS, env=env
        )
        listing = output(done)
        if listing.count(0) > 3 * 4 * MAX_ENTRIES:  # Three fields each. A file may come twice.
            raise Refused(
                Reason.GIT_QUERY_FAILED,
                f"your Git config has over {4 * MAX_ENTRIES} entries, with what it includes",
            )
        return _as_loaded(config, config_entries.parse(listing, with_origins=True))


def _as_loaded(config: UserConfig, entries: list[Entry]) -> list[Entry]:
    """Those of Git's entries that stand in a loaded file, or come from the environment.

    Git also sees what an agent has put in the Git directory, and names it as the agent spelled it.
    """
    loaded = {
        (os.path.normpath(file), row.key, row.value): row
        for file, rows in config.files.items()
        for row in rows
    }
    kept = []
    for entry in entries:
        row = loaded.get((entry.file, entry.key, entry.value))
        if not entry.file:
            kept.append(entry)
        elif row and (row.scope in OF_REPOSITORY or not row.key.startswith(_NOT_INCLUDABLE)):
            kept.append(entry._replace(file=row.file))
    return kept


def not_followed(pointer: str) -> str:
    return f"an agent could have changed {pointer} to lead there"

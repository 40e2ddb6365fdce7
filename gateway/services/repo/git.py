"""Running Git in a sandbox, where neither a planted filter nor a planted pointer gets anywhere."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path

from gateway.core.settings import Settings
from gateway.services.repo.pointers import Checkout
from gateway.system import processes, toolchains
from gateway.system.command import Command
from gateway.system.launcher import Launcher
from gateway.system.paths import is_within
from gateway.system.sandbox import Mount, Sandbox

SECONDS = 120
MAX_OUTPUT_BYTES = 256 << 20
_SCRATCH_BYTES = 256 << 20
_MAX_CONFIG_FILES = 64
_USER_SCOPES = ("system", "global", "command")
_SAFE_OPTIONS = ("-c", "core.fsmonitor=false", "-c", "core.hooksPath=/dev/null", "--no-pager")
_ENVIRONMENT = {
    # Looking up a missing object in a partial clone would run the remote's transport.
    "GIT_ALLOW_PROTOCOL": "none",
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_LITERAL_PATHSPECS": "1",
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_TERMINAL_PROMPT": "0",
    "LC_ALL": "C",
    "PATH": "/usr/local/bin:/usr/bin:/bin",
    "HOME": "/tmp",
}


class Git:
    """Each command sees the system and the mounts that it is given, and has no network."""

    def __init__(self, settings: Settings, launcher: Launcher) -> None:
        self._settings, self._launcher = settings, launcher
        self._home = str(Path.home())

    async def start(
        self, mounts: Sequence[Mount], cwd: str, *args: str, env: Mapping[str, str] = {}
    ) -> AbstractAsyncContextManager[processes.Child]:
        await self._launcher.require_sandbox()
        program = self._settings.programs.require("git")
        tools = toolchains.installation(os.path.dirname(program), self._home)
        base = toolchains.base_mounts(tools, self._home, ())
        scratch = Mount("scratch", "/tmp", size=_SCRATCH_BYTES)
        sandbox = Sandbox([*base, scratch, *mounts], {**_ENVIRONMENT, **env})
        return self._launcher.spawn(sandbox, [program, *_SAFE_OPTIONS, *args], cwd)

    async def run(
        self, mounts: Sequence[Mount], cwd: str, *args: str, env: Mapping[str, str] = {}
    ) -> processes.Finished:
        starting = await self.start(mounts, cwd, *args, env=env)
        return await processes.finish(starting, SECONDS, MAX_OUTPUT_BYTES)

    async def user_settings(self, checkout: Checkout | None, keys: str) -> dict[str, str]:
        """What the user's own config says, for this checkout, of the keys that match a regex."""
        files, has_conditions = await self._user_config_files()
        query, env = ("--show-scope", "-z", "--get-regexp", keys), self._config_environment()
        if checkout and has_conditions:  # Only then does the repository matter.
            mounts = checkout.repository_mounts()
            mounts += [
                Mount("read", path)
                for path in files
                if not (toolchains.is_system(path) or any(is_within(path, m.path) for m in mounts))
            ]
            env["GIT_DIR"] = checkout.git_dir
            done = await self.run(mounts, "/", "config", *query, env=env)
        else:
            done = await self._read_config(query, env)
        fields = os.fsdecode(bytes(done.stdout.head))
        scopes, rows = fields.split("\0")[:-1:2], fields.split("\0")[1::2]
        theirs = (r for scope, r in zip(scopes, rows, strict=False) if scope in _USER_SCOPES)
        return dict(row.partition("\n")[::2] for row in theirs)

    async def ignore_file_mounts(self, checkout: Checkout | None) -> list[Mount]:
        """The user's global ignore file, where the Git in the sandbox looks for one."""
        named = await self.user_settings(checkout, r"^core\.excludesfile$")
        file = os.path.expanduser(
            named.get("core.excludesfile", f"{self._config_home()}/git/ignore")
        )
        return [Mount("read", "/tmp/.config/git/ignore", file)] if os.path.isfile(file) else []

    def _config_home(self) -> str:
        return os.environ.get("XDG_CONFIG_HOME") or f"{self._home}/.config"

    def _config_environment(self) -> dict[str, str]:
        """The daemon may have been started from a hook, so GIT_DIR and the like are left out."""
        chosen = {k: v for k, v in os.environ.items() if k.startswith("GIT_CONFIG_")}
        return chosen | {"HOME": self._home, "XDG_CONFIG_HOME": self._config_home()}

    async def _user_config_files(self) -> tuple[list[str], bool]:
        """With every file that they could include; and whether any is included on a condition."""
        usual = f"{self._home}/.gitconfig", f"{self._config_home()}/git/config", "/etc/gitconfig"
        named = (os.environ.get(f"GIT_CONFIG_{scope}", "") for scope in ("GLOBAL", "SYSTEM"))
        files, has_conditions = [path for path in (*usual, *named) if os.path.isfile(path)], False
        query = "--no-includes", "--type=path", "-z", "--get-regexp", r"^include(if\..*)?\.path$"
        for file in files:  # It grows as it goes.
            done = await self._read_config(("--file", file, *query), {"HOME": self._home})
            for row in os.fsdecode(bytes(done.stdout.head)).split("\0")[:-1]:
                key, _, included = row.partition("\n")
                has_conditions |= key != "include.path"
                path = os.path.normpath(os.path.join(os.path.dirname(file), included))
                if path not in files and os.path.isfile(path) and len(files) < _MAX_CONFIG_FILES:
                    files.append(path)
        return files, has_conditions

    async def _read_config(self, query: Sequence[str], env: dict[str, str]) -> processes.Finished:
        """The one Git that runs outside a sandbox. It is in no repository, and only reads."""
        argv = [self._settings.programs.require("git"), "config", *query]
        command = Command(argv, env | {"GIT_DIR": os.devnull}, "/")
        return await processes.run(command, seconds=SECONDS, limit=1 << 20)

"""The runner of Git in a sandbox, where a planted filter or pointer can reach nothing."""

import os
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path

import msgspec
import trio

from gateway.core.errors import Refused
from gateway.core.settings import Settings
from gateway.system import processes, toolchains
from gateway.system.command import Command
from gateway.system.directories import signature
from gateway.system.launcher import Launcher
from gateway.system.private_files import make_private_directory
from gateway.system.reasons import Reason
from gateway.system.removal import remove_folder
from gateway.system.sandbox import Mount, Sandbox
from gateway.system.system_mounts import is_system

SECONDS = 120
SCRATCH = "/.gatewayd-scratch"
AS_GATEWAYD = {"GIT_COMMITTER_NAME": "gatewayd", "GIT_COMMITTER_EMAIL": "gatewayd@localhost"}
MAX_OUTPUT_BYTES = 256 << 20
_SCRATCH_BYTES = 256 << 20
MAX_COMPLAINT = 600
_SAFE_OPTIONS = ("-c", "core.fsmonitor=false", "-c", "core.hooksPath=/dev/null", "--no-pager")
_GIT_FUNCTION = f'git() {{ "$0" {" ".join(_SAFE_OPTIONS)} "$@"; }}'
_ENVIRONMENT = {
    # Looking up a missing object in a partial clone would run the remote's transport.
    "GIT_ALLOW_PROTOCOL": "none",
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_LITERAL_PATHSPECS": "1",
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_NO_REPLACE_OBJECTS": "1",
    "GIT_TERMINAL_PROMPT": "0",
    "LC_ALL": "C",
    "PATH": "/usr/local/bin:/usr/bin:/bin",
    "HOME": "/tmp",
}


class Git:
    """The runner of the daemon's Git commands, each in a sandbox of its own.

    A command sees the system and the mounts that it is given, and has no network.
    """

    def __init__(self, settings: Settings, launcher: Launcher) -> None:
        self._settings, self._launcher = settings, launcher
        self._home = str(Path.home())
        self._known_settings: tuple[str, set[str]] = "", set()

    async def start(
        self, mounts: Sequence[Mount], cwd: str, *args: str, env: Mapping[str, str] = {}
    ) -> AbstractAsyncContextManager[processes.Child]:
        program, sandbox = await self._sandbox(mounts, env)
        return self._launcher.spawn(sandbox, [program, *_SAFE_OPTIONS, *args], cwd)

    async def start_script(
        self, mounts: Sequence[Mount], cwd: str, script: str, env: Mapping[str, str]
    ) -> AbstractAsyncContextManager[processes.Child]:
        program, sandbox = await self._sandbox(mounts, env)
        return self._launcher.spawn(sandbox, _script_words(program, script), cwd)

    async def run(
        self,
        mounts: Sequence[Mount],
        cwd: str,
        *args: str,
        env: Mapping[str, str] = {},
        stdin: bytes = b"",
    ) -> processes.Finished:
        starting = await self.start(mounts, cwd, *args, env=env)
        return await processes.finish(starting, SECONDS, MAX_OUTPUT_BYTES, stdin)

    async def script(
        self,
        mounts: Sequence[Mount],
        cwd: str,
        script: str,
        *args: str,
        env: Mapping[str, str] = {},
        stdin: bytes = b"",
        holds_locks: bool = False,
    ) -> processes.Finished:
        """Run several commands in one sandbox, and stop at the first that fails.

        `script` is a constant: names go in `args`. A Git that is killed leaves its lock files, so
        one that `holds_locks` goes on to its end if the call is cancelled or the daemon dies.
        """
        program, sandbox = await self._sandbox(mounts, env)
        sandbox = msgspec.structs.replace(sandbox, ends_with_parent=not holds_locks)
        argv = [*_script_words(program, script), *args]
        await trio.lowlevel.checkpoint_if_cancelled()
        with trio.CancelScope(shield=holds_locks):
            starting = self._launcher.spawn(sandbox, argv, cwd)
            return await processes.finish(starting, SECONDS, MAX_OUTPUT_BYTES, stdin)
        raise AssertionError("nothing cancels that scope")

    @asynccontextmanager
    async def scratch(self) -> AsyncIterator[tuple[Path, Mount]]:
        """A folder on disk for the length of the block, and its mount at `SCRATCH`."""
        folder = self._settings.paths.scratch / f"{os.getpid()}-{os.urandom(8).hex()}"
        make_private_directory(folder)
        try:
            yield folder, Mount("write", SCRATCH, str(folder))
        finally:  # One that a cancellation leaves goes at the next start.
            await remove_folder(self._settings.programs, str(folder))

    async def _sandbox(
        self, mounts: Sequence[Mount], env: Mapping[str, str]
    ) -> tuple[str, Sandbox]:
        await self._launcher.require_sandbox()
        program = self._settings.programs.require("git")
        tools = (
            [] if is_system(os.path.realpath(program)) else self._tools(os.path.dirname(program))
        )
        base = toolchains.base_mounts([*tools, program], self._home, ())
        scratch = Mount("scratch", "/tmp", size=_SCRATCH_BYTES)
        return program, Sandbox([*base, scratch, *mounts], {**_ENVIRONMENT, **env})

    def _tools(self, path: str) -> list[str]:
        return toolchains.for_path(path, self._home, self._settings.writable.given())

    def for_filters(self, programs: Sequence[str]) -> tuple[list[Mount], dict[str, str]]:
        """The mounts and variables with which Git finds the user's filters, such as git-lfs."""
        safe = self._settings.programs
        folders = [os.path.dirname(program) for program in programs if safe.find(program)]
        path = ":".join([safe.environment()["PATH"], *folders])
        tools = [
            *self._tools(path),
            *map(os.path.expanduser, self._settings.config.sandbox.toolchains),
        ]
        shown = toolchains.outermost(tools, self._home)
        return [Mount("read", tool) for tool in shown], {"PATH": path}

    def prefix(self) -> str:
        """The folder that Git is installed in, such as /usr."""
        return str(Path(self._settings.programs.require("git")).resolve().parent.parent)

    async def knows_setting(self, key: str) -> bool:
        """Whether this Git has the setting `key`, given in lower case.

        Git is asked again once its program has been replaced.
        """
        program = os.path.realpath(self._settings.programs.require("git"))
        if (version := str(signature(os.stat(program)))) != self._known_settings[0]:
            listed = output(await self.run([], "/", "help", "--config"))
            self._known_settings = version, set(os.fsdecode(listed).lower().split())
        return key in self._known_settings[1]

    async def parse_config(
        self, *options: str, content: bytes = b"", env: Mapping[str, str] = {}
    ) -> processes.Finished:
        """Run `git config --list`, the only Git command that runs outside a sandbox.

        It is in no repository, and follows no includes.
        """
        argv = [self._settings.programs.require("git"), "config", "--no-includes", "-z", "--list"]
        command = Command([*argv, *options], {**env, "GIT_DIR": os.devnull, "LC_ALL": "C"}, "/")
        return await processes.run(command, seconds=SECONDS, limit=4 << 20, stdin=content)


def _script_words(program: str, script: str) -> list[str]:
    return ["/bin/sh", "-ec", f"{_GIT_FUNCTION}\n{script}", program]


def split_rows(listing: bytes) -> list[str]:
    """The rows that a Git command printed with `-z`, each of which ends in NUL."""
    return os.fsdecode(listing).split("\0")[:-1]


def join_rows(rows: Iterable[str]) -> bytes:
    """The input of a Git command that reads with `-z`."""
    return b"".join(os.fsencode(row) + b"\0" for row in rows)


def complaint(done: processes.Finished) -> str:
    """Why Git failed, in its own words and on one line."""
    if done.timed_out:
        return f"Git did not finish within {SECONDS} s"
    lines = (line for line in done.stderr.text.splitlines() if not line.startswith("hint:"))
    return " ".join(" ".join(lines).split())[:MAX_COMPLAINT] or f"Git exited with {done.status}"


def output(done: processes.Finished) -> bytes:
    """The standard output of a Git command. Raises if it failed, or printed too much."""
    if done.status != 0 or done.stdout.truncated:
        raise Refused(Reason.GIT_QUERY_FAILED, f"git failed: {complaint(done)}")
    return bytes(done.stdout.head)

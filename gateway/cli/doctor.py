"""`gatewayd doctor`: try what the daemon needs. It needs no daemon, and changes nothing."""

import os
import re
import shlex
import sqlite3
import stat
import sys
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import msgspec
import trio

from gateway import __version__
from gateway.cli.config import named_file
from gateway.cli.options import Json
from gateway.cli.output import complain, counted, print_json, print_table, say
from gateway.cli.serve import default_workspaces
from gateway.client import AdminClient, ClientError, NotRunning
from gateway.core.config_file import load_config, refuse_config_inside
from gateway.core.errors import GatewayError
from gateway.core.state import examine_state
from gateway.services.memory.store import MIGRATIONS
from gateway.services.sandbox.service import host_environment
from gateway.services.terminal.shells import find_shell
from gateway.system import installation, processes
from gateway.system.command import Command
from gateway.system.database import examine, is_damage
from gateway.system.errors import HostError
from gateway.system.launcher import Launcher
from gateway.system.paths import GRANT_DIR_VARIABLE, MAX_SOCKET_PATH, Paths
from gateway.system.programs import Programs
from gateway.system.sockets import check_socket_path
from gateway.system.tmux import ControlClient
from gateway.system.writable_places import WritablePlaces

SECONDS = 10  # For each program, and for the daemon's answer.
OLDEST_TMUX = (3, 2)
_OUTPUT_BYTES = 1024
_INSTALL_ELSEWHERE = "install gatewayd outside your workspaces, as `pipx` and `uv tool` do"
_EXTRAS = {
    "semantic": (
        "memory search is by words only",
        ("huggingface_hub", "numpy", "onnxruntime", "tokenizers"),
    ),
    "mcp": ("`gatewayd mcp` is not available", ("mcp",)),
}


class Finding(msgspec.Struct):
    check: str
    result: Literal["ok", "note", "failed"]
    detail: str
    fix: str | None = None


class Failed(Exception):
    def __init__(self, detail: str, fix: str | None = None) -> None:
        super().__init__(detail)
        self.fix = fix


class Note(Failed):
    """Worth knowing, but nothing is broken."""


def doctor(*, config: Path | None = None, json: Json = False) -> int:
    """Try what gatewayd needs, and say how to mend what fails. Exits with 1 if anything does.

    Args:
        config: The TOML file to check instead of the usual one.
    """
    if GRANT_DIR_VARIABLE in os.environ:
        complain("inside a grant this examines the sandbox, not the machine; run it outside")
    findings = trio.run(_examine, Paths(), named_file(config))
    failed = sum(finding.result == "failed" for finding in findings)
    if json:
        print_json({"ok": not failed, "checks": findings})
        return int(failed > 0)
    rows = [("CHECK", "RESULT", "DETAIL")]
    for finding in findings:
        rows.append((finding.check, finding.result, finding.detail))
        if finding.fix:
            rows.append(("", "", f"fix: {finding.fix}"))
    print_table(rows)
    say(f"\n{counted(failed, 'checks')} failed" if failed else "\nnothing needs mending")
    return int(failed > 0)


async def _examine(paths: Paths, config: Path | None) -> list[Finding]:
    move = "make it yours and writable, or set GATEWAYD_HOME to another place"
    places = {"runtime": paths.runtime, "ee socket": paths.ee, "state": paths.state}
    places |= {"data": paths.data, "cache": paths.cache}
    # A state directory that cannot be read is a finding of its own, below.
    is_readable = os.access(paths.writable_places, os.R_OK)
    writable = WritablePlaces(paths.writable_places if is_readable else Path(os.devnull))
    writable.suspect(_served_workspaces() or ())
    programs = Programs(writable)
    # Each has the fix for a failure that brings none of its own.
    checks: list[tuple[str, Callable[[], Awaitable[str]], str]] = [
        ("tmux", partial(_tmux, programs), "reinstall tmux, version 3.2 or later"),
        ("ripgrep", partial(_ripgrep, programs), "reinstall ripgrep"),
        ("git", partial(_git, programs), "mend the Git config that it names, or reinstall git"),
        ("sandbox", partial(_sandbox, programs), "reinstall bubblewrap, version 0.10 or later"),
        ("sqlite", _sqlite, "install gatewayd with a Python whose SQLite has FTS5"),
        *((f"{name} directory", partial(_directory, path), move) for name, path in places.items()),
        ("socket paths", partial(_socket_paths, paths), move),
        ("state store", partial(_state_store, paths), "see `gatewayd start` for the cause"),
        ("memory stores", partial(_memory_stores, paths), "make it readable and writable"),
        ("installation", partial(_installation, writable), _INSTALL_ELSEWHERE),
        ("config", partial(_config, programs, paths, config), "correct the file, or move it away"),
        *((f"{name} extra", partial(_extra, name), "reinstall gatewayd") for name in _EXTRAS),
        ("daemon", _daemon, "see `gatewayd logs`, then run `gatewayd restart`"),
    ]
    return [await _attempt(*check) for check in checks]


async def _attempt(name: str, check: Callable[[], Awaitable[str]], fix: str) -> Finding:
    try:
        return Finding(name, "ok", await check())
    except Failed as error:
        result: Literal["note", "failed"] = "note" if isinstance(error, Note) else "failed"
        return Finding(name, result, str(error), error.fix or fix)
    except HostError as error:  # Its message ends in the remedy.
        detail, *remedy = re.split(r"; (?=run: |set )|(?<=\))\. ", str(error), maxsplit=1)
        return Finding(name, "failed", detail, remedy[0] if remedy else fix)
    except (GatewayError, ClientError, OSError, sqlite3.Error) as error:
        return Finding(name, "failed", str(error), fix)


async def _output(programs: Programs, *argv: str, stdin: bytes = b"", cwd: str = "/") -> str:
    # It may be run from a Git hook, with GIT_DIR and the like set.
    env = {
        k: v
        for k, v in programs.environment().items()
        if not k.startswith("GIT_") or "CONFIG_" in k
    }
    command = Command(argv, env, cwd)
    done = await processes.run(command, seconds=SECONDS, limit=_OUTPUT_BYTES, stdin=stdin)
    if done.timed_out:
        raise Failed(f"{command.argv[0]} did not finish within {SECONDS} s")
    if done.status != 0:
        said = done.stderr.text.strip().partition("\n")[0]
        raise Failed(f"{command.argv[0]} ended with status {done.status}: {said}")
    return done.stdout.text.strip()


async def _tmux(programs: Programs) -> str:
    program = programs.require("tmux")
    version = await _output(programs, program, "-V")
    numbers = re.search(r"(\d+)\.(\d+)", version)  # A build from source may have none.
    if numbers and tuple(map(int, numbers.groups())) < OLDEST_TMUX:
        raise Failed(f"{version} is too old", "install tmux 3.2 or later")
    # Not under $TMPDIR, which may be too long for a socket.
    with tempfile.TemporaryDirectory(prefix="gatewayd-doctor-", dir="/tmp") as directory:
        tmux = [program, "-u", "-S", f"{directory}/tmux.sock", "-f", os.devnull]
        session = [*tmux, "-C", "new-session", "--", programs.require("sleep"), str(2 * SECONDS)]
        try:
            answered = await _answers_in_control_mode(
                Command(session, programs.environment(host_environment()), "/")
            )
        finally:
            with trio.CancelScope(shield=True):
                await processes.run(
                    Command([*tmux, "kill-server"], programs.environment()),
                    seconds=SECONDS,
                    limit=0,
                )
    if not answered:
        raise Failed(
            f"{version} does not answer in control mode",
            "run `tmux -L trial -f /dev/null new-session true` to see why; "
            "it needs a UTF-8 locale and /dev/pts",
        )
    return f"{version}: a private server answers in control mode"


async def _answers_in_control_mode(command: Command) -> bool:
    answer = None
    async with processes.spawn(command) as child, trio.open_nursery() as nursery:
        nursery.cancel_scope.relative_deadline = SECONDS
        client = ControlClient(child)
        nursery.start_soon(client.pump, lambda event: None)
        await client.attached.wait()
        with suppress(HostError):
            answer = await client.run(["display-message", "-p", "here"])
        nursery.cancel_scope.cancel()
    return answer == [[b"here"]]


async def _ripgrep(programs: Programs) -> str:
    program = programs.require("rg")
    search = [program, "--no-config", "--no-require-git", "--fixed-strings", "needle", "-"]
    if await _output(programs, *search, stdin=b"hay\nneedle\n") != "needle":
        raise Failed(f"{program} does not find what is there")
    version = await _output(programs, program, "--version")
    return f"{' '.join(version.split()[:2])}: finds a line"


async def _git(programs: Programs) -> str:
    program = programs.require("git")
    with tempfile.TemporaryDirectory(prefix="gatewayd-doctor-") as directory:
        await _output(programs, program, "init", "--quiet", "--template=", cwd=directory)
        await _output(programs, program, "rev-parse", "--git-dir", cwd=directory)
    return f"{await _output(programs, program, '--version')}: makes and reads a repository"


async def _sandbox(programs: Programs) -> str:
    program = programs.require("bwrap")
    await Launcher(programs.require).require_sandbox()
    return f"{await _output(programs, program, '--version')}: runs a confined command"


async def _sqlite() -> str:
    with closing(sqlite3.connect(":memory:")) as db:
        tokenizer = "porter unicode61 remove_diacritics 2"
        db.execute(f"CREATE VIRTUAL TABLE t USING fts5 (text, tokenize = '{tokenizer}')")
        db.execute("INSERT INTO t VALUES ('searching')")
        if not db.execute("SELECT 1 FROM t WHERE t MATCH 'search'").fetchone():
            raise Failed("FTS5 does not find what is there")
    return f"SQLite {sqlite3.sqlite_version}: FTS5 finds a word"


async def _directory(path: Path) -> str:
    return await trio.to_thread.run_sync(_try_directory, path)


def _try_directory(path: Path) -> str:
    nearest = next(p for p in (path, *path.parents) if os.path.lexists(p))
    if nearest == path:
        found = path.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
            raise Failed(
                f"{path} is not a directory that you own",
                "remove it, or set GATEWAYD_HOME to another place",
            )
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:  # It never has a name.
            file.write(b"\0")
    except OSError as error:
        raise Failed(f"cannot write in {nearest}: {error.strerror}") from None
    return str(path) if nearest == path else f"{path} can be made"


async def _socket_paths(paths: Paths) -> str:
    sockets = paths.grant_directory("0" * 12).control_socket, paths.ee_socket("/")
    longest = max(sockets, key=lambda path: len(bytes(path)))
    check_socket_path(longest)
    return f"the longest is {len(bytes(longest))} bytes of {MAX_SOCKET_PATH}"


async def _state_store(paths: Paths) -> str:
    try:
        examine_state(paths.state_store)
    except GatewayError as error:
        detail, _, remedy = str(error).rpartition("). ")
        raise Failed(f"{detail})", remedy) from None
    return "every page reads" if paths.state_store.exists() else "none yet"


async def _memory_stores(paths: Paths) -> str:
    stores = sorted(paths.memory_stores.glob("*.db"))
    for store in stores:
        try:
            examine(store, len(MIGRATIONS), every_page=True)
        except sqlite3.DatabaseError as error:
            remedy = (
                f"stop the daemon, and put back a copy or run `rm {shlex.quote(str(store))}*`, "
                "which loses that workspace's memories"
            )
            raise Failed(str(error), remedy if is_damage(error) else None) from None
    return f"{len(stores)}, and every page reads" if stores else "none yet"


async def _installation(writable: WritablePlaces) -> str:
    if exposed := installation.exposed_import_paths(writable):
        raise Failed(
            f"agents can write {os.path.abspath(exposed[0])}, from which Python loads code for "
            "each `gatewayd` command"
        )
    if place := writable.holding(sys.executable):
        if not os.path.realpath(sys.prefix) == sys.prefix != place:
            raise Failed(f"agents can replace {sys.executable}, through {place}")
        raise Note(f"{sys.prefix} is in {place}, so it is read-only in sandboxes")
    return "out of every agent's reach"


def _served_workspaces() -> list[str] | None:
    with suppress(ClientError):
        return [workspace.path for workspace in AdminClient(timeout=SECONDS).status().workspaces]
    return None


async def _config(programs: Programs, paths: Paths, given: Path | None) -> str:
    file = given or paths.config_file
    config = load_config(file, required=given is not None)
    for workspace in (_served_workspaces() or default_workspaces()) if given else ():
        refuse_config_inside(file, workspace, paths)
    try:
        shell = find_shell(programs, None, config.terminal.shell)
    except (GatewayError, HostError) as error:
        raise Failed(str(error), f"set `terminal.shell` in {file}, or $SHELL") from None
    return f"{file if file.exists() else 'the defaults'}, with the shell {shell}"


async def _extra(name: str) -> str:
    without, modules = _EXTRAS[name]
    if missing := [module for module in modules if not find_spec(module)]:
        raise Note(
            f"{without} (missing: {', '.join(missing)})",
            f"if you want it, install gatewayd again as `gatewayd[{name}]`",
        )
    return "installed"


async def _daemon() -> str:
    try:
        status = AdminClient(timeout=SECONDS).call("status", {}, dict[str, object])
    except NotRunning:
        raise Note("not running", "run `gatewayd start`") from None
    # Read loosely: another version's status may have other fields.
    pid, version = status.get("pid"), status.get("version")
    if version != __version__:
        raise Failed(
            f"the daemon (pid {pid}) is version {version}, and this command is {__version__}",
            "run `gatewayd restart`; panes keep running",
        )
    return f"pid {pid}, version {version}, the same as this command"

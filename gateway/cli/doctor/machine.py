"""The doctor's checks of the programs and libraries that gatewayd needs. Each is really run."""

import os
import re
import sqlite3
import tempfile
from contextlib import closing, suppress
from glob import glob
from importlib.util import find_spec

import trio

from gateway.cli.config import chosen_config_file
from gateway.cli.doctor.findings import SECONDS, Failed, Note, output_of
from gateway.core.config_file import load_config
from gateway.services.sandbox.service import without_terminal
from gateway.system import processes, tcp
from gateway.system.command import Command
from gateway.system.errors import HostError
from gateway.system.launcher import Launcher
from gateway.system.network_namespace import NetworkNamespace
from gateway.system.paths import Paths, is_within
from gateway.system.programs import Programs
from gateway.system.sandbox import Mount, Sandbox
from gateway.system.sockets import LOOPBACK
from gateway.system.system_mounts import SYMLINKED_SYSTEM_PATHS, is_system, system_mounts
from gateway.system.tmux import ControlClient

OLDEST_TMUX = (3, 2)
EXTRAS = {
    "semantic": (
        "memory search is by words only",
        ("huggingface_hub", "numpy", "onnxruntime", "tokenizers"),
    ),
    "mcp": ("`gatewayd mcp` is not available", ("mcp",)),
}


async def check_tmux(programs: Programs) -> str:
    program = programs.require("tmux")
    version = await output_of(programs, program, "-V")
    numbers = re.search(r"(\d+)\.(\d+)", version)  # A build from source may have none.
    if numbers and tuple(map(int, numbers.groups())) < OLDEST_TMUX:
        raise Failed(f"{version} is too old", "install tmux 3.2 or later")
    # Not under $TMPDIR, which may be too long for a socket.
    with tempfile.TemporaryDirectory(prefix="gatewayd-doctor-", dir="/tmp") as directory:
        tmux = [program, "-u", "-S", f"{directory}/tmux.sock", "-f", os.devnull]
        session = [*tmux, "-C", "new-session", "--", programs.require("sleep"), str(2 * SECONDS)]
        try:
            answered = await _answers_in_control_mode(
                Command(session, programs.environment(without_terminal(os.environ)), "/")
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
    if numbers and tuple(map(int, numbers.groups())) == OLDEST_TMUX:
        raise Note(
            f"{version} works, but lets a pane send escape sequences to an attached terminal",
            "install tmux 3.3 or later",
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


async def check_ripgrep(programs: Programs) -> str:
    program = programs.require("rg")
    search = [program, "--no-config", "--no-require-git", "--fixed-strings", "needle", "-"]
    if await output_of(programs, *search, stdin=b"hay\nneedle\n") != "needle":
        raise Failed(f"{program} does not find what is there")
    version = await output_of(programs, program, "--version")
    return f"{' '.join(version.split()[:2])}: finds a line"


async def check_git(programs: Programs) -> str:
    program = programs.require("git")
    with tempfile.TemporaryDirectory(prefix="gatewayd-doctor-") as directory:
        await output_of(programs, program, "init", "--quiet", "--template=", cwd=directory)
        await output_of(programs, program, "rev-parse", "--git-dir", cwd=directory)
    return f"{await output_of(programs, program, '--version')}: makes and reads a repository"


async def check_sandbox(programs: Programs) -> str:
    program = programs.require("bwrap")
    launcher = Launcher(programs.require)
    await launcher.require_sandbox()
    await _require_system_files_in_sandbox(launcher)
    return f"{await output_of(programs, program, '--version')}: runs a confined command"


async def _require_system_files_in_sandbox(launcher: Launcher) -> None:
    """Check that a sandbox sees the system's files for looking up host names and certificates."""
    certificates = sorted(glob("/etc/ssl/certs/*"))
    files = [*SYMLINKED_SYSTEM_PATHS, *certificates[:1], *certificates[-1:]]
    script = 'for file; do test -e "$file" || echo "$file"; done'
    argv = ["/bin/sh", "-c", script, "sh", *filter(os.path.exists, files)]
    sandbox = Sandbox(system_mounts(), {})
    done = await launcher.run(sandbox, argv, "/", seconds=SECONDS, limit=4096)
    if done.status != 0:
        raise Failed(f"/bin/sh does not run in the sandbox: {done.stderr.text.strip()}")
    if missing := done.stdout.text.splitlines():
        folder = os.path.dirname(os.path.realpath(missing[0]))
        shown = load_config(chosen_config_file(None) or Paths().config_file).sandbox.toolchains
        if not any(is_within(folder, os.path.expanduser(path)) for path in shown):
            raise Failed(
                f"{missing[0]} leads to {folder}, which sandboxes do not see",
                f"add {folder} to `sandbox.toolchains` in the config",
            )


async def check_network_filter(programs: Programs) -> str:
    launcher = Launcher(programs.require)
    with (
        closing(await NetworkNamespace.make(launcher)) as namespace,
        tcp.listen(await namespace.socket(), LOOPBACK, 80) as listener,
    ):
        bash = os.path.realpath(programs.require("bash"))
        mounts = [*system_mounts(), *([] if is_system(bash) else [Mount("read", bash)])]
        sandbox = Sandbox(mounts, {}, shared_network=namespace.paths)
        argv = [bash, "-c", f": > /dev/tcp/{LOOPBACK}/80"]
        done = await launcher.run(sandbox, argv, "/", seconds=SECONDS, limit=1024)
        if done.status != 0:
            raise Failed(f"a sandbox does not reach the proxy: {done.stderr.text.strip()}")
        listener.accept()[0].close()
    return "a sandbox in a namespace of its own reaches the proxy"


async def check_sqlite() -> str:
    with closing(sqlite3.connect(":memory:")) as db:
        tokenizer = "porter unicode61 remove_diacritics 2"
        db.execute(f"CREATE VIRTUAL TABLE t USING fts5 (text, tokenize = '{tokenizer}')")
        db.execute("INSERT INTO t VALUES ('searching')")
        if not db.execute("SELECT 1 FROM t WHERE t MATCH 'search'").fetchone():
            raise Failed("FTS5 does not find what is there")
    return f"SQLite {sqlite3.sqlite_version}: FTS5 finds a word"


async def check_extra(name: str) -> str:
    without, modules = EXTRAS[name]
    if missing := [module for module in modules if not find_spec(module)]:
        raise Note(
            f"{without} (missing: {', '.join(missing)})",
            f"if you want it, install gatewayd again as `gatewayd[{name}]`",
        )
    return "installed"

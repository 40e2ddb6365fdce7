"""The daemon that the runs share, and their ways to check it."""

import subprocess
import time
from contextlib import contextmanager, suppress

from benchmarks.harness import scratch_daemon

from gateway.client.log import read_events
from gateway.services.files.paths import STAGING_PREFIX
from soaking.clients import Admin, Nebula, Pi, Refusal

CONFIG = """
memory.semantic = false
log.keep = 100
notify.states = []
kinds.codex.command = ["sh", "-c", "exec cat"]
"""


class Broken(Exception):
    """The daemon did not keep a promise."""


def require(holds, *evidence):
    if not holds:
        raise Broken(*evidence)


def refusal(call, /, *arguments, **params):
    """The refusal that the call must meet."""
    try:
        result = call(*arguments, **params)
    except Refusal as error:
        return error
    raise Broken("not refused", arguments, result)


def require_ended(grant):
    """Nebula and Pi hang up on a credential that is not good."""
    for use in (lambda: Nebula(grant).call("runtime.snapshot"), lambda: Pi(grant)):
        with suppress(ConnectionResetError):
            use()
            raise Broken("an ended grant is served", grant["name"], grant["generation"])


def eventually(condition, what, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        require(time.monotonic() < deadline, f"never happened: {what}")
        time.sleep(0.02)


@contextmanager
def rigged():
    """Not started yet. Afterwards it must not have met a bug."""
    with scratch_daemon() as daemon:
        (daemon.home / "config.toml").write_text(CONFIG)
        yield daemon
        require_no_bug(daemon)


def require_no_bug(daemon):
    bugs = [event for event in events(daemon) if "stack" in event]
    require(not bugs, bugs[:3])
    errors = (daemon.base / "stderr").read_text()
    require("Traceback" not in errors, errors)


def events(daemon):
    return read_events(daemon.home / "state" / "log" / "gatewayd.jsonl")


def owner(daemon, directory=None):
    return Admin(daemon.home / "run" / "admin.sock", directory or daemon.workspace)


def add_workspace(daemon, directory):
    command = ["gatewayd", "workspace", "add", directory]
    subprocess.run(command, env=daemon.env, check=True, capture_output=True)


def kill(daemon):
    daemon.process.kill()
    daemon.process.wait()


def git(daemon, *arguments, cwd=None):
    identity = ["-c", "user.name=Soak", "-c", "user.email=soak@example.invalid"]
    command = ["git", *identity, *arguments]
    return subprocess.check_output(command, cwd=cwd or daemon.workspace, env=daemon.env, text=True)


def commit(daemon, files, directory=None):
    for name, text in files.items():
        ((directory or daemon.workspace) / name).write_text(text)
    git(daemon, "add", ".", cwd=directory)
    git(daemon, "commit", "-qm", "first", cwd=directory)


def require_no_temporary_file(daemon):
    left = list(daemon.workspace.rglob(f"{STAGING_PREFIX}*"))
    require(not left, "temporary files stayed", left)

"""A real daemon in a scratch home, and timing that is fair to both sides."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec
import psutil

from gateway.client import AdminClient, ClientError

TOOLS = Path(__file__).parents[2] / ".tools"
GATEWAYD = Path(sys.executable).with_name("gatewayd")
LARGE_FILES, _PER_FOLDER = 100_000, 100
_START_SECONDS = 30


class Daemon:
    """As users run it: authorization and the log on, `--strict` off."""

    def __init__(self, base):
        self.base, self.home = base, base / "gw"
        self.home.mkdir()
        (base / "home").mkdir()
        self.env = {
            "GATEWAYD_HOME": str(self.home),
            "HOME": str(base / "home"),
            "PATH": f"{GATEWAYD.parent}:{os.environ['PATH']}",
            "SHELL": "/bin/bash",
            "LANG": "C.UTF-8",
        }
        self.workspace = self.make_repository("ws")
        self.process = None

    def command(self, *argv, cwd=None, stdin=b""):
        """What it printed, with the daemon's environment. By default it runs in the workspace."""
        where = {"cwd": cwd or self.workspace, "env": self.env}
        return subprocess.run(argv, input=stdin, check=True, capture_output=True, **where).stdout

    def make_repository(self, name):
        self.command("git", "init", "-q", name, cwd=self.base)
        return self.base / name

    def make_large_repository(self, name):
        large = self.make_repository(name)
        for number in range(LARGE_FILES):
            folder = large / f"package{number // _PER_FOLDER}"
            folder.mkdir(exist_ok=True)
            (folder / f"module{number}.py").touch()
        return large

    def start(self, *arguments):
        errors = self.base / "stderr"
        with errors.open("wb") as stderr:
            self.process = subprocess.Popen(
                [GATEWAYD, *arguments],
                cwd=self.workspace,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stderr=stderr,
            )
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(ClientError):
                self.admin().status()
                return self
            time.sleep(0.005)
        raise RuntimeError(f"gatewayd did not start: {errors.read_text()}")

    def admin(self, directory=None):
        return AdminClient(directory or self.workspace, socket=self.home / "run" / "admin.sock")

    def grant(self, name, directory=None, **options):
        """What `gatewayd grant --json` prints."""
        return msgspec.to_builtins(self.admin(directory).grant(name, **options))

    def stop(self):
        if self.process:
            self.process.terminate()
            self.process.wait()

    def close(self):
        if self.process and self.process.poll() is None:
            # This waits for the shells, which write their history as they end.
            revoke = [GATEWAYD, "revoke", "--all"]
            subprocess.run(revoke, cwd=self.workspace, env=self.env, capture_output=True)
        self.stop()
        tmux = ["tmux", "-S", self.home / "run" / "tmux.sock", "kill-server"]
        subprocess.run(tmux, env=self.env, capture_output=True)


@contextmanager
def scratch_daemon():
    """Not started yet, so that a suite can first fill the workspace or write a config."""
    with tempfile.TemporaryDirectory(prefix="gwb") as base, ExitStack() as stack:
        daemon = Daemon(Path(base).resolve())
        stack.callback(daemon.close)
        yield daemon


def timings(work, count):
    """Seconds that each of `count` calls took."""
    samples = []
    for _ in range(count):
        start = time.perf_counter()
        work()
        samples.append(time.perf_counter() - start)
    return samples


def interleave(rounds, *sides):
    """Each side's median figure. They take turns, in alternating order, after one to warm up."""
    turns = [(side, []) for side in sides]
    for side in sides:
        side()
    for number in range(rounds):
        for side, figures in reversed(turns) if number % 2 else turns:
            figures.append(side())
    return [statistics.median(figures) for _, figures in turns]


def compare(rounds, count, *works):
    """Each work's median seconds for a call, from rounds of `count` calls."""
    sides = [lambda work=work: statistics.median(timings(work, count)) for work in works]
    return interleave(rounds, *sides)


def percentile(samples, share):
    return sorted(samples)[min(int(len(samples) * share), len(samples) - 1)]


def resident_mib(pid):
    return psutil.Process(pid).memory_info().rss / (1 << 20)

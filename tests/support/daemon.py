"""The real daemon, in a scratch home of its own."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import psutil
import pytest

from gateway.client import AdminClient, ClientError
from gateway.client.log import read_events
from gateway.system import tmux_server
from gateway.system.lock import lock_holder, wait_exited
from gateway.system.paths import Paths
from tests.support.clients import Ee, Nebula, Pi

not_as_root = pytest.mark.skipif(os.geteuid() == 0, reason="root passes permission checks")
GATEWAYD = str(Path(sys.executable).with_name("gatewayd"))
# Where tmux, Git and the rest are taken from.
PROGRAMS = os.environ.get("GATEWAYD_TEST_PATH", "/usr/local/bin:/usr/bin:/bin")
GIT_IDENTITY = "[user]\nname = Test\nemail = test@example.invalid\n[init]\ndefaultBranch = main\n"


def eventually(condition, seconds=20):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def _measured_late(env):
    """The words for `gatewayd`, and its environment. See measured.py."""
    env = dict(env)
    settings = env.pop("COVERAGE_PROCESS_CONFIG", None)
    is_another_installation = Path(GATEWAYD).parent != Path(sys.executable).parent
    if not settings or is_another_installation or "PYTHONPATH" in env:
        return [GATEWAYD], env
    script = str(Path(__file__).with_name("measured.py"))
    return [sys.executable, "-P", script], env | {"GATEWAYD_TEST_COVERAGE": settings}


class Daemon:
    def __init__(self, base, *, covers_commands=True):
        self.base = base
        self.home, self.user_home, self.workspace = base / "gw", base / "home", base / "ws"
        self.home.mkdir()
        self.user_home.mkdir()
        (self.user_home / ".gitconfig").write_text(GIT_IDENTITY)
        self.env = {
            "GATEWAYD_HOME": str(self.home),
            "HOME": str(self.user_home),
            "PATH": f"{Path(GATEWAYD).parent}:{PROGRAMS}",
            "SHELL": "/bin/bash",
            "LANG": "C.UTF-8",
            "TERM": "xterm",
            "GATEWAYD_DEBUG": "1",
            "HF_HUB_OFFLINE": "1",  # The tests that want the model bring it.
        }
        self.coverage = {k: v for k, v in os.environ.items() if k.startswith("COVERAGE_PROCESS_")}
        self.env |= self.coverage if covers_commands else {}
        self.process = None
        self.prefix = []  # Of the daemon's and the commands' own, as to enter a namespace.
        self._clients = []
        self.make_repository(self.workspace)

    def make_repository(self, path):
        path.mkdir()
        self.git("init", "-q", cwd=path)
        return path

    def git(self, *args, cwd=None):
        command = ["git", *map(str, args)]
        return subprocess.check_output(command, cwd=cwd or self.workspace, env=self.env, text=True)

    def configure(self, toml):
        (self.home / "config.toml").write_text(toml)

    def start(self, *args, strict=True, cwd=None):
        self._stderr = self.base / "stderr"
        with self._stderr.open("ab") as stderr:
            program, env = _measured_late(self.env | self.coverage)
            self.process = subprocess.Popen(
                [*self.prefix, *program, *map(str, args), *["--strict"] * strict],
                cwd=cwd or self.workspace,
                env=env,
                stdin=subprocess.DEVNULL,
                stderr=stderr,
            )
        eventually(self._is_serving)
        return self

    def _is_serving(self):
        assert self.process.poll() is None, self._stderr.read_text()
        with suppress(ClientError):
            return self.admin().status()

    def admin(self, directory=None):
        """Quicker than the command, for a test that is about something else."""
        return AdminClient(directory or self.workspace, socket=self.paths().admin_socket)

    def stop(self):
        self.process.terminate()
        assert self.process.wait(30) == 0, self._stderr.read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def cli(self, *args, status=0, cwd=None, **options):
        program, options["env"] = _measured_late(options.get("env", self.env))
        done = subprocess.run(
            [*self.prefix, *program, *map(str, args)],
            cwd=cwd or self.workspace,
            capture_output=True,
            text=True,
            timeout=90,
            **options if "input" in options else options | {"stdin": subprocess.DEVNULL},
        )
        assert "Traceback" not in done.stderr, done.stderr
        assert status is None or done.returncode == status, done.stdout + done.stderr
        return done

    def cli_json(self, *args, **options):
        return json.loads(self.cli(*args, "--json", **options).stdout)

    def grant(self, name="a", directory=None, **options):
        """What `gatewayd grant --json` prints."""
        return msgspec.to_builtins(self.admin(directory).grant(name, **options))

    def owner(self, directory=None):
        return msgspec.to_builtins(self.admin(directory).access())

    def pi(self, grant=None, **changes):
        self._clients.append(Pi((grant or self.grant())["pi"], **changes))
        return self._clients[-1]

    def ee(self, grant=None):
        self._clients.append(Ee((grant or self.owner())["ee"]))
        return self._clients[-1]

    def nebula(self, grant=None):
        return Nebula((grant or self.owner())["nebula"])

    def events(self, **wanted):
        """The log's events that have all the wanted fields."""
        events = read_events(self.paths().log_file)
        return [e for e in events if all(e.get(key) == value for key, value in wanted.items())]

    def tmux(self, *args):
        """Act on the daemon's tmux server, as an attached person does."""
        command = ["tmux", "-u", "-S", self.paths().tmux_socket, *map(str, args)]
        return subprocess.run(command, env=self.env, capture_output=True, text=True).stdout

    @contextmanager
    def tmux_stopped(self):
        """As a tmux that hangs."""
        server = psutil.Process(tmux_server.started_for(self.paths().tmux_socket).pid)
        server.suspend()
        try:
            yield
        finally:
            with suppress(psutil.NoSuchProcess):
                server.resume()

    def paths(self):
        """As its commands find them."""
        paths = Paths(self.env)
        if not paths.home:
            paths.state = self.user_home / ".local/state/gatewayd"
        return paths

    def use_xdg_directories(self):
        """As a user who sets no GATEWAYD_HOME. Returns the runtime directory of the login."""
        (login := self.base / "run-user" / "1000").mkdir(0o700, parents=True)
        del self.env["GATEWAYD_HOME"]
        self.env |= {"XDG_RUNTIME_DIR": str(login), "TMPDIR": str(self.base)}
        return login

    def doctor(self, status=0, **options):
        """Its findings, by the name of the check."""
        return {c["check"]: c for c in self.cli_json("doctor", status=status, **options)["checks"]}

    def close(self):
        """End the daemon, its tmux server and their descendants; fail if it met a bug."""
        for client in self._clients:
            client.close()
        if self.process and self.process.poll() is None:
            self.process.terminate()  # So that it writes its coverage.
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(20)
        paths = self.paths()
        if holder := lock_holder(paths.state):  # One that a command started.
            os.kill(holder.pid, signal.SIGTERM)
            wait_exited(holder.pid, 20)
        server = tmux_server.started_for(tmux_server.last_socket(paths))
        pids = [process.pid for process in (server, lock_holder(paths.state)) if process]
        hangs = self.process and self.process.poll() is None
        if hangs:
            pids.append(self.process.pid)
        for pid in reversed(pids):
            with suppress(psutil.NoSuchProcess):
                for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
        if self.process:
            self.process.wait()
            assert "Traceback" not in self._stderr.read_text(), self._stderr.read_text()
        assert not hangs, "the daemon did not stop"
        stacks = [event["stack"] for event in self.events() if "stack" in event]
        assert not stacks, stacks[0]

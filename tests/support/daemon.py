"""The real daemon, in a scratch home of its own."""

import json
import os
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
from tests.support.clients import Ee, Nebula, Pi

not_as_root = pytest.mark.skipif(os.geteuid() == 0, reason="root passes permission checks")
GATEWAYD = str(Path(sys.executable).with_name("gatewayd"))
GIT_IDENTITY = "[user]\nname = Test\nemail = test@example.invalid\n[init]\ndefaultBranch = main\n"


def eventually(condition, seconds=20):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


class Daemon:
    def __init__(self, base):
        self.base = base
        self.home, self.user_home, self.workspace = base / "gw", base / "home", base / "ws"
        self.home.mkdir()
        self.user_home.mkdir()
        (self.user_home / ".gitconfig").write_text(GIT_IDENTITY)
        self.env = {
            "GATEWAYD_HOME": str(self.home),
            "HOME": str(self.user_home),
            "PATH": f"{Path(GATEWAYD).parent}:/usr/local/bin:/usr/bin:/bin",
            "SHELL": "/bin/bash",
            "LANG": "C.UTF-8",
            "TERM": "xterm",
            "GATEWAYD_DEBUG": "1",
            "HF_HUB_OFFLINE": "1",  # The tests that want the model bring it.
        }
        self.env |= {k: v for k, v in os.environ.items() if k.startswith("COVERAGE_PROCESS_")}
        self.process = None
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
            self.process = subprocess.Popen(
                [GATEWAYD, *map(str, args), *["--strict"] * strict],
                cwd=cwd or self.workspace,
                env=self.env,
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
        return AdminClient(directory or self.workspace, socket=self.home / "run" / "admin.sock")

    def stop(self):
        self.process.terminate()
        assert self.process.wait(30) == 0, self._stderr.read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def cli(self, *args, status=0, cwd=None, **options):
        options.setdefault("env", self.env)
        done = subprocess.run(
            [GATEWAYD, *map(str, args)],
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
        events = read_events(self.home / "state" / "log" / "gatewayd.jsonl")
        return [e for e in events if all(e.get(key) == value for key, value in wanted.items())]

    def tmux(self, *args):
        """Act on the daemon's tmux server, as an attached person does."""
        command = ["tmux", "-u", "-S", self.home / "run" / "tmux.sock", *map(str, args)]
        return subprocess.run(command, env=self.env, capture_output=True, text=True).stdout

    @contextmanager
    def tmux_stopped(self):
        """As a tmux that hangs."""
        server = psutil.Process(int(self.tmux("display", "-p", "#{pid}")))
        server.suspend()
        try:
            yield
        finally:
            with suppress(psutil.NoSuchProcess):
                server.resume()

    def close(self):
        """End the daemon, its tmux server and their descendants; fail if it met a bug."""
        for client in self._clients:
            client.close()
        if self.process and self.process.poll() is None:
            self.process.terminate()  # So that it writes its coverage.
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(20)
        pids = [int(pid) for pid in self.tmux("display", "-p", "#{pid}").split()]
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
        assert [event for event in self.events() if "stack" in event] == []

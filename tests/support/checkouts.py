"""One checkout, with a shell in a sandbox and a shell outside."""

import subprocess


def sh(daemon, cwd, script, status=0):
    done = subprocess.run(
        ["bash", "-ec", script],
        cwd=cwd,
        env=daemon.env | {"GIT_EDITOR": "true"},
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
        timeout=60,
    )
    assert status is None or done.returncode == status, done.stdout + done.stderr
    return done.stdout if status is not None else done


def commit(name, text=None):
    """A script that commits one file, with its name as the message."""
    return f"echo {text or name} > {name}; git add {name}; git commit -qm {name}"


class Checkout:
    def __init__(self, daemon, path, name="a", **options):
        self.daemon, self.path, self.name = daemon, path, name
        self._options, self._pane = options, None

    def open(self):
        """A pane, which keeps the grant's sandbox running."""
        if self._pane is None:
            self.nebula = self.daemon.nebula(
                self.daemon.grant(self.name, self.path, **self._options)
            )
            self._pane = self.nebula.new_pane()
            self.typed("true")  # Until then its mounts may still be being made.
        return self._pane

    def inside(self, script, status=0):
        """By `pane.exec`."""
        pane, argv = self.open(), ["env", "GIT_EDITOR=true", "bash", "-ec", script]
        done = self.nebula.call("pane.exec", pane_id=pane, argv=argv, timeout_ms=60_000)
        assert status is None or done["exit_code"] == status, done["stdout"] + done["stderr"]
        return done["stdout"] if status is not None else done

    def typed(self, script):
        """In the pane's own sandbox, which has run since before the call. Returns its status."""
        pane = self.open()
        done = self.nebula.call("pane.run", pane_id=pane, command=script, timeout_ms=25_000)
        return done["run"]["exit_code"]

    def run(self, script, *options, status=0):
        """By `gatewayd run`."""
        command = "run", *options, "--", "env", "GIT_EDITOR=true", "bash", "-ec", script
        return self.daemon.cli(*command, cwd=self.path, status=status)

    def outside(self, script, status=0):
        return sh(self.daemon, self.path, script, status)

    def kept(self):
        """The subjects of the commits under refs/gatewayd/."""
        return self.outside("git for-each-ref --format='%(subject)' refs/gatewayd/").splitlines()

    def told(self, event):
        return [found["detail"] for found in self.daemon.events(event=event)]


def fork(daemon):
    """A fork with an idle agent, and what the command said of it."""
    done = daemon.cli("agent", "start", "idle", "--name", "f", "--worktree")
    return Checkout(daemon, daemon.base / "ws-worktrees/f"), done.stderr

"""`kill -9` during checkpoints and undos. The tree stays whole, and both ways still work."""

import os
import random
import shutil
import threading
import time
from collections import Counter

from gateway.client import ClientError
from soaking.rig import commit, events, git, kill, require, rigged

KILLS, FILES = 120, 300
MOMENTS = ("first checkpoint", "last checkpoint", "undo")
_OVERSHOOT = 1.2  # So that kills also land just after the reply.


def _state(daemon):
    root = daemon.workspace
    paths = (path for path in root.rglob("*") if ".git" not in path.parts)
    files = {p: (p.stat().st_mode, p.is_file() and p.read_bytes()) for p in paths}
    return files, git(daemon, "rev-parse", "HEAD"), git(daemon, "ls-files", "--stage")


def _change(daemon, rng):
    folder = daemon.workspace / f"folder{rng.randrange(3)}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for number in rng.sample(range(2 * FILES), FILES):
        (folder / f"file{number}").write_bytes(rng.randbytes(rng.randrange(4096)))
    git(daemon, "add", folder)
    git(daemon, "commit", "-qm", "work")
    (folder / "untracked").write_bytes(os.urandom(8))


class _Rounds:
    def __init__(self, daemon, rng):
        self.daemon, self._rng, self.cut_short = daemon, rng, Counter()
        self._seconds = {}  # How long each moment took when it was last left alone.

    def call(self, method, **params):
        return self.daemon.admin().call_here(method, {"name": "run"} | params, object)

    def _during(self, moment, aimed_at, work):
        """Returns whether it was left to finish."""
        began = time.monotonic()
        if moment != aimed_at:
            work()
            self._seconds[moment] = time.monotonic() - began
            return True
        delay = self._rng.uniform(0, _OVERSHOOT) * self._seconds[moment]
        (killer := threading.Timer(delay, kill, [self.daemon])).start()
        try:
            work()
        except ClientError as error:
            require(error.code in ("connection_lost", "not_running"), error.code, str(error))
            self.cut_short[moment] += 1
        killer.join()
        self.daemon.start()
        return False

    def _end(self):
        self.daemon.admin().revoke("run")
        self.call("checkpoints")

    def _begin(self):
        self.call("run.begin", program="sh", environment={}, replace=True)

    def round(self, aimed_at):
        daemon = self.daemon
        _change(daemon, self._rng)
        before = _state(daemon)
        if not self._during("first checkpoint", aimed_at, self._begin):
            require(_state(daemon) == before, "a checkpoint changed the tree")
            self._begin()
        _change(daemon, self._rng)
        after = _state(daemon)
        self._during("last checkpoint", aimed_at, self._end)
        if any(grant.name == "run" for grant in daemon.admin().status().grants):
            self._end()
        if not self._during("undo", aimed_at, lambda: self.call("undo")):
            self.call("undo", dry_run=True)  # It waits for the one that is being finished.
            now = _state(daemon)
            told = [e["detail"] for e in events(daemon) if e["event"] == "checkpoint.recovered"]
            differing = sorted(map(str, dict(now[0].items() ^ before[0].items())))[:5]
            require(now in (before, after), "half an undo stayed", differing, told[-1:])
            self.call("undo")
        require(_state(daemon) == before, "the undo did not give back what was there")
        self.call("undo", to=self.call("checkpoints")[-1]["id"])
        require(_state(daemon) == after, "undoing the undo did not give back the changes")
        locks = list((daemon.workspace / ".git").rglob("*.lock"))
        require(not locks, "Git's lock files stayed", locks)


def run(options):
    with rigged() as daemon:
        commit(daemon, {"first": "one\n"})
        git(daemon, "config", "gc.auto", "0")  # It would go on in the background, with its locks.
        rounds = _Rounds(daemon.start(), random.Random(options.seed))
        aims = MOMENTS * (1 if options.short else KILLS // len(MOMENTS))
        for number, aimed_at in enumerate((None, *aims)):
            try:
                rounds.round(aimed_at)
            except Exception as error:
                error.add_note(f"at kill {number}, aimed at the {aimed_at}")
                raise
        yield f"{len(aims)} kills"
        for moment in MOMENTS:
            yield f"{moment}: {rounds.cut_short[moment]} cut short"

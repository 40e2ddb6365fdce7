"""`kill -9` at a random moment of a call, a restart, and a look at what is left."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from soaking.rig import commit, kill, require, require_no_bug, require_no_temporary_file, rigged
from soaking.workloads import SOURCES, Applies, Forks, MemoryWrites, Revokes, Writes

KILLS = 1000
ALWAYS_RUNNING = (Writes, MemoryWrites, Revokes)
_PAUSE_SECONDS = 0.03  # Between the calls of those that the kill is not aimed at.
_FIRST_GUESS_SECONDS = 0.3
_OVERSHOOT = 1.5  # So that kills also land just after the reply.


class Aim:
    """Tells when a workload's call begins, and how long such a call takes."""

    def __init__(self):
        self.begun, self.seconds, self.interrupted = threading.Event(), _FIRST_GUESS_SECONDS, 0

    @contextmanager
    def __call__(self):
        self.begun.set()
        start = time.monotonic()
        try:
            yield
        except ConnectionResetError:
            self.interrupted += 1
            self.seconds = max(self.seconds, time.monotonic() - start)
            raise
        self.seconds = time.monotonic() - start

    @contextmanager
    def paced(self):
        time.sleep(_PAUSE_SECONDS)
        with self():
            yield


def _work(workload, aim):
    with suppress(ConnectionError):
        workload.work(aim)


def _crash(daemon, aims, target, share):
    aim = aims[target]
    aim.begun.clear()
    with ThreadPoolExecutor(len(aims)) as pool:
        try:
            running = [
                pool.submit(_work, workload, aim if workload is target else aims[workload].paced)
                for workload in aims
                if workload is target or isinstance(workload, ALWAYS_RUNNING)
            ]
            begun = aim.begun.wait(30)
            time.sleep(share * aim.seconds)
            require(daemon.process.poll() is None, "the daemon ended by itself")
        finally:
            kill(daemon)
    for work in running:
        work.result()
    require(begun, f"{type(target).__name__} never began")


def run(options):
    rng = random.Random(options.seed)
    with rigged() as daemon:
        commit(daemon, SOURCES | {"ruff.toml": 'lint.select = ["F"]\n', ".gitignore": "written\n"})
        daemon.start()
        aims = {kind(daemon): Aim() for kind in (*ALWAYS_RUNNING, Applies, Forks)}
        targets = list(aims) * (1 if options.short else KILLS // len(aims))
        for number, target in enumerate(targets, 1):
            try:
                _crash(daemon, aims, target, rng.uniform(0, _OVERSHOOT))
                errors = (daemon.base / "stderr").read_text()
                require("Traceback" not in errors, errors)
                daemon.start()
                require_no_temporary_file(daemon)
                for workload in aims:
                    workload.verify()
            except Exception as error:
                error.add_note(f"at kill {number}, aimed at {type(target).__name__}")
                require_no_bug(daemon)
                raise
        yield f"{len(targets)} kills"
        for workload, aim in aims.items():
            name = type(workload).__name__
            yield f"{name}: {workload.acknowledged} acknowledged, {aim.interrupted} cut short"

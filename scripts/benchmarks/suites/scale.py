"""A large tree, many grants, and a neighbour that keeps the daemon busy."""

import multiprocessing
import subprocess
import time
from contextlib import contextmanager
from functools import partial

from benchmarks.clients import Ee, Nebula, Pi
from benchmarks.harness import compare, interleave, percentile, scratch_daemon, timings
from benchmarks.report import Row

FILES, PER_FOLDER, GRANTS, WORKSPACES = 50_000, 100, 1000, 20
SMALL = "    total = sum(item.price * item.count for item in cart.items)\n" * 64
NEEDLE = "def reconcile_ledger("
HUGE = "x" * ((4 << 20) - 1024)  # The most that fits in a frame.
LOADS = {
    "searches": lambda pi: pi.call("fs.search", path=".", query=NEEDLE),
    "writes 4 MiB files": lambda pi: pi.call("fs.write", path="huge.txt", content=HUGE),
    "floods requests": lambda pi: pi.batch(64, "fs.stat", path="small.py"),
}
TURN_SECONDS = 0.3
_processes = multiprocessing.get_context("fork")


def run(options):
    yield from _many_grants(options.rounds)
    with scratch_daemon() as daemon:
        _populate(daemon.workspace)
        with Pi(daemon.start().grant("reader")) as pi:
            yield _search(options.rounds, pi, daemon)
            yield from _neighbours(options.rounds, pi, daemon)


def _populate(root):
    (root / "small.py").write_text(SMALL)
    for number in range(FILES):
        folder = root / "src" / f"package_{number // PER_FOLDER}"
        if number % PER_FOLDER == 0:
            folder.mkdir(parents=True)
        (folder / f"module_{number}.py").write_text(SMALL[:1024] + NEEDLE * (number % 1000 == 0))


def _search(rounds, pi, daemon):
    ours = partial(LOADS["searches"], pi)
    command = ["rg", "-F", NEEDLE, "."]
    theirs = partial(subprocess.check_output, command, cwd=daemon.workspace, env=daemon.env)
    assert len(ours()["matches"]) == len(theirs().splitlines()) == FILES // 1000
    return Row("search 50,000 files", *compare(rounds, 1, ours, theirs), at_most=1.5)


def _many_grants(rounds):
    with scratch_daemon() as crowded, scratch_daemon() as alone:
        roots = [
            crowded.workspace,
            *(crowded.make_repository(f"w{n}") for n in range(1, WORKSPACES)),
        ]
        crowded.start(*(f"--workspace={root}" for root in roots))
        alone.start()
        for number in range(1, GRANTS):
            crowded.grant(f"g{number}", roots[number % WORKSPACES])
        with _requests(crowded) as many, _requests(alone) as one:
            for name in many:
                figures = compare(rounds, 50, many[name], one[name])
                yield Row(f"{name}, 1,000 grants and 20 workspaces", *figures, at_most=1.2)


@contextmanager
def _requests(daemon):
    (daemon.workspace / "small.py").write_text(SMALL)
    grant = daemon.grant("bench", profile="trusted")
    with Pi(grant) as pi, Ee(grant) as ee:
        ee.call("write", content="The ledger is reconciled every night")
        yield {
            "read": partial(pi.call, "fs.read", path="small.py"),
            "write": partial(pi.call, "fs.write", path="written.py", content=SMALL),
            "memory search": partial(ee.search, "ledger", mode="lexical"),
            "terminal snapshot": partial(Nebula(grant).call, "runtime.snapshot"),
        }


def _neighbours(rounds, pi, daemon):
    """The equal load outside is the very same one, aimed at a second daemon."""

    def p99_beside(load, target):
        with _running(load, target.grant("neighbour")):
            samples, end = [], time.monotonic() + TURN_SECONDS
            while time.monotonic() < end:
                # Paced, or the quick reads between two stalls would crowd those out of the p99.
                time.sleep(0.001)
                samples += timings(partial(pi.call, "fs.read", path="small.py"), 1)
        return percentile(samples, 0.99)

    with scratch_daemon() as other:
        other.workspace = daemon.workspace
        other.start()
        for name, load in LOADS.items():
            sides = (partial(p99_beside, load, target) for target in (daemon, other))
            yield Row(f"p99 of reads while a grant {name}", *interleave(rounds, *sides), at_most=5)


@contextmanager
def _running(load, grant):
    started, stop = _processes.Event(), _processes.Event()

    def repeat():
        with Pi(grant) as pi:
            started.set()
            while not stop.is_set():
                load(pi)

    process = _processes.Process(target=repeat)
    process.start()
    try:
        assert started.wait(30), "the load did not start"
        yield
    finally:
        stop.set()
        process.join()
    assert process.exitcode == 0, "the load failed"

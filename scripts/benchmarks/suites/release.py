"""File calls, against the same calls to the first release, taken from this repository's history."""

import itertools
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.clients import Pi
from benchmarks.harness import compare, resident_mib, scratch_daemon
from benchmarks.report import Row
from benchmarks.suites.files import ENTRIES, SMALL, populate

WRITERS = 16
CHECKOUT = Path(__file__).parents[3]


def run(options):
    commit = (CHECKOUT / "tests/stores/1/commit").read_text().strip()
    packed = subprocess.check_output(["git", "archive", commit, "gateway"], cwd=CHECKOUT)
    with scratch_daemon() as ours, scratch_daemon() as released:
        released.command("tar", "-x", cwd=released.base, stdin=packed)
        released.env["PYTHONPATH"] = str(released.base)
        with connect(ours) as new, connect(released) as old:
            both = zip(calls(ours, new), calls(released, old), strict=True)
            for (work, count, call), (_, _, old_call) in both:
                yield Row(work, *compare(options.rounds, count, call, old_call), at_most=1.15)
        memory = memory_after_many_writers(ours), memory_after_many_writers(released)
        yield Row(f"memory after {WRITERS} clients at once", *memory, unit="MiB")


def connect(daemon):
    populate(daemon.workspace / "src")
    return Pi(daemon.start().grant("bench"))


def memory_after_many_writers(daemon):
    def work(name):
        for number in range(40):
            with Pi(daemon.grant(name)) as pi:
                pi.call("fs.write", path=name, content="x" * (20_000 + 3000 * number))
                pi.call("fs.read", path="src/large.py", maxBytes=2 << 20)

    with ThreadPoolExecutor(WRITERS) as pool:
        list(pool.map(work, (f"writer{number}" for number in range(WRITERS))))
    return resident_mib(daemon.process.pid)


def calls(daemon, pi):
    """Rows of work, calls in a round, and the call."""
    read = partial(pi.call, "fs.read", maxBytes=2 << 20)
    yield "stat", 300, partial(pi.call, "fs.stat", path="src/small.py")
    yield "read 4 KiB", 300, partial(read, path="src/small.py")
    yield "read 1 MiB", 8, partial(read, path="src/large.py")
    yield "16 reads of 4 KiB in flight", 30, partial(pi.batch, 16, "fs.read", path="src/small.py")
    yield "list 1,000 entries", 30, partial(pi.call, "fs.list", path="src/many", maxEntries=ENTRIES)
    with Pi(daemon.grant("narrow", read=["src/many/module_000*"])) as narrow:
        listing = partial(narrow.call, "fs.list", path="src/many", maxEntries=ENTRIES)
        yield "list 1,000 entries, 10 of them readable", 5, listing

    contents = itertools.cycle([SMALL.upper(), SMALL])
    write = partial(pi.call, "fs.write", path="src/written-ours.py")
    yield "write 4 KiB, durable", 20, lambda: write(content=next(contents))
    edits = (
        [{"oldText": f"state: {n % 2}", "newText": f"state: {1 - n % 2}"}]
        for n in itertools.count()
    )
    edit = partial(pi.call, "fs.edit", path="src/edited-ours.py")
    yield "edit 4 KiB, durable", 20, lambda: edit(edits=next(edits))

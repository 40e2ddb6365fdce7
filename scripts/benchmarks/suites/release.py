"""File calls, against the same calls to the first release, taken from this repository's history."""

import itertools
import subprocess
from functools import partial
from pathlib import Path

from benchmarks.clients import Pi
from benchmarks.harness import compare, scratch_daemon
from benchmarks.report import Row
from benchmarks.suites.files import ENTRIES, SMALL, populate

CHECKOUT = Path(__file__).parents[3]


def run(options):
    commit = (CHECKOUT / "tests/stores/1/commit").read_text().strip()
    packed = subprocess.check_output(["git", "archive", commit, "gateway"], cwd=CHECKOUT)
    with scratch_daemon() as ours, scratch_daemon() as released:
        released.command("tar", "-x", cwd=released.base, stdin=packed)
        released.env["PYTHONPATH"] = str(released.base)
        with connect(ours) as new, connect(released) as old:
            for (work, count, call), (_, _, old_call) in zip(calls(new), calls(old), strict=True):
                yield Row(work, *compare(options.rounds, count, call, old_call), at_most=1.15)


def connect(daemon):
    populate(daemon.workspace / "src")
    return Pi(daemon.start().grant("bench"))


def calls(pi):
    """Rows of work, calls in a round, and the call."""
    read = partial(pi.call, "fs.read", maxBytes=2 << 20)
    yield "stat", 300, partial(pi.call, "fs.stat", path="src/small.py")
    yield "read 4 KiB", 300, partial(read, path="src/small.py")
    yield "read 1 MiB", 8, partial(read, path="src/large.py")
    yield "16 reads of 4 KiB in flight", 30, partial(pi.batch, 16, "fs.read", path="src/small.py")
    yield "list 1,000 entries", 30, partial(pi.call, "fs.list", path="src/many", maxEntries=ENTRIES)

    contents = itertools.cycle([SMALL.upper(), SMALL])
    write = partial(pi.call, "fs.write", path="src/written-ours.py")
    yield "write 4 KiB, durable", 20, lambda: write(content=next(contents))
    edits = (
        [{"oldText": f"state: {n % 2}", "newText": f"state: {1 - n % 2}"}]
        for n in itertools.count()
    )
    edit = partial(pi.call, "fs.edit", path="src/edited-ours.py")
    yield "edit 4 KiB, durable", 20, lambda: edit(edits=next(edits))

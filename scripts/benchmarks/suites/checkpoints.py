"""What a checkpoint costs in a packed clone of 100,000 files, against `git status`."""

import itertools
import random
import sysconfig
import time
from pathlib import Path

from benchmarks.clients import Pi
from benchmarks.harness import LARGE_FILES, compare, interleave, scratch_daemon, timings
from benchmarks.report import Row
from gateway.client import AdminClient

FILE_BYTES, PER_FOLDER, EDITS = 2048, 50, 10


def run(options):
    with scratch_daemon() as daemon:
        origin = daemon.make_repository("origin")
        daemon.command("git", "fast-import", "--quiet", stdin=_history(), cwd=origin)
        daemon.workspace = daemon.base / "clone"
        daemon.command("git", "clone", "-q", "-b", "trunk", origin, daemon.workspace, cwd=origin)
        time.sleep(1)  # Git reads each file again that is as new as the index.
        daemon.command("git", "status")
        daemon.command("sync")
        daemon.start()
        yield from _first(options.rounds, daemon)
        yield _after_edits(options.rounds, daemon)


def _path(number):
    return f"package{number // 2500}/part{number // PER_FOLDER}/module{number}.py"


def _history():
    """For `git fast-import`. Each file is a piece of real source, so it compresses as that does."""
    library, chance = Path(sysconfig.get_path("stdlib")), random.Random(1)
    source = b"".join(file.read_bytes() for file in sorted(library.glob("*.py")))
    parts = [b"commit refs/heads/trunk\ncommitter Bench <bench@example.com> 1 +0000\ndata 1\nc\n"]
    for number in range(LARGE_FILES):
        start = chance.randrange(len(source) - FILE_BYTES)
        content = (b"# %d\n" % number + source[start : start + FILE_BYTES])[:FILE_BYTES]
        parts.append(
            b"M 644 inline %b\ndata %d\n%b\n" % (_path(number).encode(), FILE_BYTES, content)
        )
    return b"".join(parts)


def _first(rounds, daemon):
    """Timed as the whole preparation of a `gatewayd run`, which also plans its sandbox."""
    [status] = compare(rounds, 1, lambda: daemon.command("git", "status"))
    said = []
    admin = AdminClient(daemon.workspace, socket=daemon.admin().socket, on_progress=said.append)
    params = {"name": "first", "program": "true", "environment": {}}
    [seconds] = timings(lambda: admin.call_here("run.begin", params, object), 1)
    yield Row("the first checkpoint, against git status", seconds, status, at_most=40)
    yield Row("lines of progress that it shows", len(said), unit="", at_least=1)
    stored = sum(file.stat().st_size for file in (daemon.home / "data/history").iterdir())
    yield Row("its size", stored / (1 << 20), unit="MiB")


def _after_edits(rounds, daemon):
    """Timed as a new grant's first write, which waits for its checkpoint."""
    chance, numbers = random.Random(2), itertools.count()

    def edit():
        for number in chance.sample(range(LARGE_FILES), EDITS):
            with (daemon.workspace / _path(number)).open("a") as file:
                file.write("# edited\n")

    def checkpoint():
        with Pi(daemon.grant(f"writer{next(numbers)}")) as pi:
            edit()
            return timings(lambda: pi.call("fs.write", path="note", content="x"), 1)[0]

    def status():
        edit()
        return timings(lambda: daemon.command("git", "status"), 1)[0]

    label = "a checkpoint after ten edits, against git status"
    return Row(label, *interleave(rounds, checkpoint, status), at_most=3)

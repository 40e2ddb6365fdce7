"""File calls over Pi, against @modelcontextprotocol/server-filesystem on the same files."""

import itertools
import os
from functools import partial

from benchmarks.clients import Mcp, Pi
from benchmarks.harness import TOOLS, compare, resident_mib, scratch_daemon
from benchmarks.report import Row

PEER = TOOLS / "server-filesystem/node_modules/.bin/mcp-server-filesystem"
LINE = "    total = sum(item.price * item.count for item in cart.items)\n"
SMALL, LARGE = LINE * (4096 // len(LINE)), LINE * ((1 << 20) // len(LINE))
EDITED = "# state: 0\n" + SMALL[11:]
ENTRIES = 1000


def run(options):
    with scratch_daemon() as daemon:
        root = daemon.workspace / "src"
        populate(root)
        daemon.start()
        with Pi(daemon.grant("bench")) as pi, Mcp([PEER, daemon.workspace]) as peer:
            memory = resident_mib(daemon.process.pid), resident_mib(peer.process.pid)
            for work, target, count, *sides in (*_reads(pi, peer, root), *_writes(pi, peer, root)):
                figures = compare(options.rounds, count, *sides)
                yield Row(work, *figures, at_least=target, speedup=True)
            yield Row("idle memory", *memory, unit="MiB", at_most=0.7)


def populate(root):
    (root / "many").mkdir(parents=True)
    for number in range(ENTRIES):
        (root / "many" / f"module_{number:04}.py").touch()
    (root / "small.py").write_text(SMALL)
    (root / "large.py").write_text(LARGE)
    for side in ("ours", "theirs"):
        (root / f"written-{side}.py").write_text(SMALL)
        (root / f"edited-{side}.py").write_text(EDITED)


def _reads(pi, peer, root):
    """Rows of work, target, calls in a round, our call and theirs."""
    ours = partial(pi.call, "fs.stat", path="src/small.py")
    theirs = partial(peer.call, "get_file_info", path=f"{root}/small.py")
    assert ours()["size"] == len(SMALL) and f"size: {len(SMALL)}" in theirs()
    yield "stat", 1.5, 300, ours, theirs

    for size, name, text, target, count in (
        ("4 KiB", "small.py", SMALL, 1.5, 300),
        ("1 MiB", "large.py", LARGE, 2, 8),
    ):
        ours = partial(pi.call, "fs.read", path=f"src/{name}", maxBytes=2 << 20)
        theirs = partial(peer.call, "read_text_file", path=f"{root}/{name}")
        assert ours()["content"] == theirs() == text
        yield f"read {size}", target, count, ours, theirs

    ours = partial(pi.batch, 16, "fs.read", path="src/small.py")
    theirs = partial(peer.batch, 16, "read_text_file", path=f"{root}/small.py")
    yield "16 reads of 4 KiB in flight", 2, 30, ours, theirs

    ours = partial(pi.call, "fs.list", path="src/many", maxEntries=ENTRIES)
    theirs = partial(peer.call, "list_directory", path=f"{root}/many")
    assert len(ours()["entries"]) == len(theirs().splitlines()) == ENTRIES
    yield "list 1,000 entries", 1, 30, ours, theirs


def _writes(pi, peer, root):
    def durably(tool, name, **params):
        """The peer does not sync, so its client does."""
        peer.call(tool, path=f"{root}/{name}", **params)
        descriptor = os.open(root / name, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)

    # Every call changes its file, so that neither side can skip the work.
    contents = itertools.cycle([SMALL.upper(), SMALL])
    our_contents, their_contents = itertools.tee(contents)
    yield (
        "write 4 KiB, durable",
        1,
        20,
        lambda: pi.call("fs.write", path="src/written-ours.py", content=next(our_contents)),
        lambda: durably("write_file", "written-theirs.py", content=next(their_contents)),
    )

    our_edits, their_edits = itertools.tee(
        [{"oldText": f"state: {n % 2}", "newText": f"state: {1 - n % 2}"}]
        for n in itertools.count()
    )
    yield (
        "edit 4 KiB, durable",
        1,
        20,
        lambda: pi.call("fs.edit", path="src/edited-ours.py", edits=next(our_edits)),
        lambda: durably("edit_file", "edited-theirs.py", edits=next(their_edits)),
    )

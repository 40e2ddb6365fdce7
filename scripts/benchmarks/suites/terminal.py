"""Reading a pane, living beside one that floods, and snapshots of many."""

import statistics
import subprocess
import time
from contextlib import contextmanager
from functools import partial

from benchmarks.clients import Nebula, Pi
from benchmarks.harness import compare, interleave, scratch_daemon, timings
from benchmarks.report import Row

LINES = 120
RUNS_PER_ROUND = 5
TURN_SECONDS = 0.2


def run(options):
    with scratch_daemon() as daemon:
        nebula = Nebula(daemon.start().grant("bench", profile="trusted"))
        (pane,) = _open_panes(nebula, 1)
        yield _read(options.rounds, daemon, nebula, pane)
        yield from _flood(options.rounds, daemon, nebula, pane)
    yield _snapshots(options.rounds)


def _open_panes(nebula, count):
    panes = [nebula.call("tab.new")["action"]["pane_id"] for _ in range(count)]
    for pane in panes:
        nebula.call("pane.run", pane_id=pane, command="true")
    return panes


def _read(rounds, daemon, nebula, pane):
    nebula.call("pane.run", pane_id=pane, command="seq -f '%070g' 1000")
    tmux = ["tmux", "-S", daemon.home / "run" / "tmux.sock"]
    height = int(subprocess.check_output([*tmux, "display", "-p", "#{pane_height}"]))
    capture = [*tmux, "capture-pane", "-p", "-J", "-S", str(height - LINES)]
    ours = partial(nebula.call, "pane.read", pane_id=pane, lines=LINES)
    theirs = partial(subprocess.check_output, capture, env=daemon.env)
    figures = compare(rounds, 30, ours, theirs)
    assert ours()["text"].split() == theirs().decode().split()
    return Row(f"read {LINES} lines", *figures, at_least=4, speedup=True)


@contextmanager
def _flooding(nebula, pane):
    nebula.call("pane.prompt", pane_id=pane, text="clear; yes")
    while "y\ny\n" not in nebula.call("pane.read", pane_id=pane)["text"]:
        time.sleep(0.005)
    yield
    nebula.call("pane.send_key", pane_id=pane, key="c", modifiers={"control": True})
    nebula.call("pane.wait", pane_id=pane, state="idle", timeout_ms=30_000)
    nebula.call("pane.run", pane_id=pane, command="clear")


def _flood(rounds, daemon, nebula, pane):
    (loud,) = _open_panes(nebula, 1)
    (daemon.workspace / "small.txt").write_text("x" * 4096)

    def is_missed(target, command, status):
        try:
            ended = nebula.call("pane.run", pane_id=target, command=f"{command}; (exit {status})")
        except RuntimeError:
            return True
        return ended["run"]["exit_code"] != status

    statuses = [number % 200 for number in range(rounds * RUNS_PER_ROUND)]
    with _flooding(nebula, loud):
        missed = [is_missed(pane, "true", status) for status in statuses]
        missed += [is_missed(pane, "seq 20000", status) for status in statuses[:rounds]]
    yield Row(f"ends missed of {len(missed)} runs beside a flood", sum(missed), unit="", at_most=0)

    with Pi(daemon.grant("reader")) as pi:

        def idle():
            samples, end = [], time.monotonic() + TURN_SECONDS
            while time.monotonic() < end:
                # Paced, or the quick reads between two stalls would outnumber the stalled ones.
                time.sleep(0.001)
                samples += timings(partial(pi.call, "fs.read", path="small.txt"), 1)
            return statistics.median(samples)

        def flooded():
            with _flooding(nebula, loud):
                return idle()

        yield Row("Pi read beside a flood", *interleave(rounds, flooded, idle), at_most=3)


def _snapshots(rounds):
    with scratch_daemon() as many, scratch_daemon() as few:
        sides = []
        for daemon, count in ((many, 100), (few, 10)):
            nebula = Nebula(daemon.start().grant("bench", profile="trusted"))
            _open_panes(nebula, count)
            sides.append(partial(nebula.call, "runtime.snapshot"))
        return Row("snapshot of 100 panes, against 10", *compare(rounds, 10, *sides), at_most=12)

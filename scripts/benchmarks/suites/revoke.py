"""How long a revoke takes while another grant keeps the daemon busy starting sandboxes."""

import select
import time
from contextlib import ExitStack
from functools import partial

from benchmarks.clients import Nebula
from benchmarks.harness import LARGE_FILES, interleave, scratch_daemon, timings
from benchmarks.report import Row

LAUNCHES = 50
HEAD_START_SECONDS = 0.3  # For the launches to be well under way.


def run(options):
    with scratch_daemon() as daemon:
        large = daemon.make_large_repository("large")
        daemon.command("git", "-C", large, "add", ".")
        daemon.start().admin().call("workspace.add", {"path": str(large)}, dict)
        ways = {
            "gatewayd revoke": partial(daemon.command, "gatewayd", "revoke", "victim"),
            "revoke on the socket": partial(daemon.admin().revoke, "victim"),
        }
        for label, revoke in ways.items():
            sides = (partial(_time, daemon, large, revoke, count) for count in (LAUNCHES, 0))
            work = f"{label}, beside {LAUNCHES} launches in {LARGE_FILES:,} files"
            yield Row(work, *interleave(options.rounds, *sides), at_most=3)


def _time(daemon, large, revoke, launches):
    victim = Nebula(daemon.grant("victim"))
    pane = victim.call("tab.new")["action"]["pane_id"]
    victim.call("pane.run", pane_id=pane, command="sleep 600 &")
    busy = Nebula(daemon.grant("busy", large))
    with ExitStack() as stack:
        stack.callback(daemon.admin(large).revoke, "busy")
        calls = [stack.enter_context(busy.begin("tab.new")) for _ in range(launches)]
        time.sleep(HEAD_START_SECONDS)
        [seconds] = timings(revoke, 1)
        answered, _, _ = select.select(calls, [], [], 0)
        for call in answered:
            call.receive()
        if calls and len(answered) == len(calls):
            raise RuntimeError("the launches were over before the revoke was")
    return seconds

"""How long the command and an agent's hook take, from the start of the process to its end."""

import subprocess
import sys
from functools import partial

from benchmarks.clients import Nebula
from benchmarks.harness import GATEWAYD, compare, scratch_daemon
from benchmarks.report import Row
from gateway.client.log import read_events

RUNS_PER_ROUND = 3
TOOL_CALL = b'{"hook_event_name":"PreToolUse","session_id":"bench","tool_name":"Read"}'


def run(options):
    with scratch_daemon() as daemon:
        grant = daemon.start().grant("bench")
        pane = Nebula(grant).call("tab.new")["action"]["pane_id"]
        # Nothing of this shell's is inherited, so bytecode is cached as it is for a user.
        env = daemon.env | {
            "PEBREL_PANE_ID": str(pane),
            "GATEWAYD_CONTROL_SOCKET": grant["control_socket"],
        }

        def process(*argv, stdin=b""):
            settings = {"env": env, "cwd": daemon.workspace, "capture_output": True, "check": True}
            return partial(subprocess.run, argv, input=stdin, **settings)

        status = process(GATEWAYD, "status")
        python = process(sys.executable, "-c", "pass")
        figures = compare(options.rounds, RUNS_PER_ROUND, status, python)
        yield Row("gatewayd status, against python -c pass", *figures, at_most=5)

        hook = process(daemon.home / "run/api/bin/gatewayd-hook", "claude", stdin=TOOL_CALL)
        figures = compare(options.rounds, RUNS_PER_ROUND, hook, python)
        daemon.stop()
        _require_answered(daemon, (options.rounds + 1) * RUNS_PER_ROUND)
        yield Row("an agent's hook, against python -c pass", *figures, at_most=3)


def _require_answered(daemon, count):
    """A hook exits with 0 whatever happens, so only the log shows that it worked."""
    events = read_events(daemon.home / "state" / "log" / "gatewayd.jsonl")
    answered = sum(e.get("method") == "hook" and e["outcome"] == "ok" for e in events)
    if answered != count:
        raise RuntimeError(f"the daemon answered {answered} of {count} hooks")

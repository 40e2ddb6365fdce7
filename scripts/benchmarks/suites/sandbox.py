"""What it costs to run `true` in a grant's sandbox."""

import json
import subprocess
import sys
from functools import partial

from benchmarks.clients import Nebula
from benchmarks.harness import LARGE_FILES, TOOLS, compare, scratch_daemon
from benchmarks.report import Row

PEER = TOOLS / "sandbox-runtime/node_modules/.bin/srt"
BARE = "bwrap --ro-bind / / --dev /dev --proc /proc --unshare-all --die-with-parent true"


def run(options):
    with scratch_daemon() as daemon:
        large = daemon.make_large_repository("large")
        workspaces = {"empty workspace": daemon.workspace, f"{LARGE_FILES:,} files": large}
        for workspace in workspaces.values():
            (workspace / ".env").write_text("TOKEN=masked\n")
        daemon.start().admin().call("workspace.add", {"path": str(large)}, dict)
        for label, workspace in workspaces.items():
            yield from _rows(options.rounds, daemon, label, workspace)


def _rows(rounds, daemon, label, workspace):
    command = partial(daemon.command, cwd=workspace)
    nebula = Nebula(daemon.grant("bench", workspace))
    pane = nebula.call("tab.new")["action"]["pane_id"]

    def execute():
        done = nebula.call("pane.exec", pane_id=pane, argv=["true"])
        if done["exit_code"] != 0:
            raise RuntimeError(f"`true` failed: {done}")

    figures = compare(rounds, 10, execute, partial(command, *BARE.split()))
    yield Row(f"pane.exec against bare bwrap, {label}", *figures, at_most=3)

    settings = daemon.base / "srt.json"
    network = {"allowedDomains": [], "deniedDomains": []}
    files = {"denyRead": [".env"], "allowWrite": ["."], "denyWrite": []}
    settings.write_text(json.dumps({"network": network, "filesystem": files}))
    peer = partial(command, PEER, "--settings", settings, "true")
    try:
        peer()
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"sandbox-runtime does not run: {getattr(error, 'stderr', error)}", file=sys.stderr)
        return
    execs, runs, peers = compare(
        rounds, 1, execute, partial(command, "gatewayd", "run", "--", "true"), peer
    )
    yield Row(f"pane.exec against sandbox-runtime, {label}", execs, peers, speedup=True)
    yield Row(f"gatewayd run against sandbox-runtime, {label}", runs, peers, speedup=True)

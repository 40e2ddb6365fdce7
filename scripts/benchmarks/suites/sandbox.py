"""What it costs to run `true` in a grant's sandbox."""

import json
import subprocess
import sys
from functools import partial

from benchmarks.clients import Nebula
from benchmarks.harness import LARGE_FILES, TOOLS, compare, scratch_daemon
from benchmarks.report import Row

PEER = TOOLS / "sandbox-runtime/node_modules/.bin/srt"
SMALL_FILES = 100
BARE = "bwrap --ro-bind / / --dev /dev --proc /proc --unshare-all --die-with-parent true"


def run(options):
    with scratch_daemon() as daemon:
        small, large = daemon.workspace, daemon.make_large_repository("large")
        for number in range(SMALL_FILES):
            (small / f"module_{number}.py").write_text(f"NUMBER = {number}\n")
        author = ["-c", "user.name=Bench", "-c", "user.email=bench@example.invalid"]
        for workspace in (small, large):
            daemon.command("git", "add", ".", cwd=workspace)
            daemon.command("git", *author, "-c", "gc.auto=0", "commit", "-qm", "1", cwd=workspace)
            (workspace / ".env").write_text("TOKEN=masked\n")
        daemon.start().admin().call("workspace.add", {"path": str(large)}, dict)
        yield from _run_rows(options.rounds, daemon, large)
        for count, workspace in (SMALL_FILES, small), (LARGE_FILES, large):
            yield from _rows(options.rounds, daemon, f"{count:,} files", workspace)


def _run_rows(rounds, daemon, large):
    run = partial(daemon.command, "gatewayd", "run", "--", "true")
    python = partial(daemon.command, sys.executable, "-c", "pass")
    work = f"gatewayd run against python -c pass, {SMALL_FILES} files"
    yield Row(work, *compare(rounds, 3, run, python), at_most=10)
    git_status = partial(daemon.command, "git", "status", cwd=large)
    in_small, in_large, status = compare(rounds, 1, run, partial(run, cwd=large), git_status)
    work = f"what {LARGE_FILES:,} files add to gatewayd run, against git status"
    yield Row(work, in_large - in_small, status, at_most=8)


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
    target = 0.5 if workspace == daemon.workspace else None
    yield Row(f"gatewayd run against sandbox-runtime, {label}", runs, peers, at_most=target)

"""Things that go wrong around one daemon, one after another. It must serve again after each."""

import os
import resource
import select
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
from benchmarks.clients import connect

from gateway.planes.channel import STALL_SECONDS
from soaking.clients import Ee, Nebula, Pi, Refusal
from soaking.rig import (
    add_workspace,
    eventually,
    owner,
    refusal,
    require,
    require_ended,
    require_no_temporary_file,
    rigged,
)

_WORKER_THREAD_SECONDS = 11  # Trio ends an idle one after ten.
_PI_WINDOW, _UNREAD_REPLIES = 80, 300


def _require_serves(daemon):
    grant = owner(daemon).grant("probe")
    with Pi(grant) as pi, Ee(grant) as ee:
        pi.call("fs.write", path="probe", content="text")
        require((daemon.workspace / "probe").read_text() == "text")
        ee.call("write", content="still here")
    _require_runs(Nebula(grant), Nebula(grant).new_pane())
    owner(daemon).revoke("probe")


def _require_runs(nebula, pane):
    nebula.call("pane.run", pane_id=pane, command="echo $((6 * 7))x")
    require("42x" in nebula.call("pane.read", pane_id=pane)["text"])


def killed_tmux(daemon, grant, short):
    nebula, started = Nebula(grant), daemon.workspace / "started"
    pane = nebula.new_pane()
    ask = ["tmux", "-S", daemon.home / "run" / "tmux.sock", "display", "-p", "#{pid}"]
    server = psutil.Process(int(subprocess.check_output(ask, env=daemon.env)))
    with ThreadPoolExecutor() as pool:
        command = "touch started; sleep 60"
        waiting = pool.submit(refusal, nebula.call, "pane.run", pane_id=pane, command=command)
        eventually(started.exists, "the command starts")
        inside = server.children(recursive=True)
        server.send_signal(signal.SIGKILL)
        require("timeout" not in str(waiting.result()), waiting.result())
    eventually(lambda: not any(map(_is_alive, inside)), "the pane's processes end")
    refusal(nebula.call, "pane.read", pane_id=pane)
    require(nebula.new_pane() != pane)
    return "a killed tmux server: the waiting call is told, and the pane's processes end"


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def deleted_runtime_directory(daemon, grant, short):
    nebula, runtime = Nebula(grant), daemon.home / "run"
    pane = nebula.new_pane()
    _require_runs(nebula, pane)  # A sandbox that is still mounting these folders would not start.
    shutil.rmtree(runtime)
    for name in ("admin.sock", "tmux.sock"):
        eventually((runtime / name).exists, f"{name} returns")
    _require_runs(nebula, pane)
    with Ee(grant) as ee:
        ee.search("anything")
    return "a deleted runtime directory: the sockets return, and grants and panes go on"


def no_descriptors(daemon, grant, short):
    process, nebula = psutil.Process(daemon.process.pid), Nebula(grant)
    limits, refused = process.rlimit(resource.RLIMIT_NOFILE), 0
    with Pi(grant) as pi, Ee(grant) as ee:
        ee.search("anything")
        calls = [
            lambda: pi.call("fs.write", path="file", content="text"),
            lambda: pi.call("fs.search", path=".", query="text"),
            lambda: ee.call("write", content="text"),
        ]
        # These need one more for the connection, which otherwise waits to be accepted.
        connecting = [
            lambda: owner(daemon).grant("starved"),
            lambda: nebula.call("pane.close", pane_id=nebula.new_pane()),
        ]
        for spare in range(16):
            taken = set(map(int, os.listdir(f"/proc/{process.pid}/fd")))
            free = [fd for fd in range(max(taken) + spare + 2) if fd not in taken]
            process.rlimit(resource.RLIMIT_NOFILE, (free[spare], limits[1]))
            for call in calls + connecting * (spare > 3):
                try:
                    call()
                except Refusal:
                    refused += 1
            process.rlimit(resource.RLIMIT_NOFILE, limits)
        process.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        with ThreadPoolExecutor() as pool:
            queued = pool.submit(nebula.call, "runtime.snapshot")
            refusal(pi.call, "fs.read", path="file")
            time.sleep(0.2)
            process.rlimit(resource.RLIMIT_NOFILE, limits)
            queued.result()
    require_no_temporary_file(daemon)
    return f"no descriptors left: {refused} calls refused, and a new client waits its turn"


def stalled_clients(daemon, grant, short):
    process = psutil.Process(daemon.process.pid)
    (daemon.workspace / "large").write_text("x" * (1 << 20))
    before, hangups = process.memory_info().rss, select.poll()
    halves = {
        grant["pi"]["endpoint"]["path"]: b'{"kind":',
        grant["nebula"]["socket"]: b'{"id":',
        grant["control_socket"]: b'{"id":',
        grant["ee"]["socket"]: b"\0\0\1\0{",
    }
    with ExitStack() as stack:
        deaf = stack.enter_context(Pi(grant))
        deaf.send(*(deaf.request("fs.read", {"path": "large"}) for _ in range(_UNREAD_REPLIES)))
        stalled = [deaf._socket]
        for path, half in list(halves.items()) * 10:
            stalled.append(stack.enter_context(connect(path)))
            stalled[-1].sendall(half)
        _require_serves(daemon)
        grown = (process.memory_info().rss - before) >> 20
        # A call in the window holds its result and its frame. Those beyond it are refused.
        require(grown < 3 * _PI_WINDOW, f"unread replies of 1 MiB took {grown} MiB")
        if not short:
            for connection in stalled:
                hangups.register(connection, select.POLLHUP)
            eventually(lambda: len(hangups.poll(0)) == len(stalled), "hang-ups", STALL_SECONDS + 10)
    return f"{len(stalled)} stalled clients: others are served, and memory grows by {grown} MiB"


def idle(daemon, grant, short):
    process, nebula, seconds = psutil.Process(daemon.process.pid), Nebula(grant), 1 if short else 30
    _require_runs(nebula, nebula.new_pane())
    owner(daemon).grant("expiring", ttl_seconds=3600)

    def sleeps_through():
        before = process.num_ctx_switches()
        time.sleep(seconds)
        return process.num_ctx_switches() == before

    with Pi(grant), Ee(grant):
        if short:
            eventually(sleeps_through, "a second without waking")
        else:
            time.sleep(_WORKER_THREAD_SECONDS)
            require(process.num_threads() == 1, "threads stayed", process.threads())
            require(sleeps_through(), "it woke up")
    return f"idle, with a pane, clients and an expiry pending: no context switch in {seconds} s"


def replaced_workspace(daemon, grant, short):
    with Pi(grant) as pi:
        daemon.workspace.rename(daemon.base / "moved")
        daemon.make_repository("ws")
        with suppress(ConnectionError):
            refusal(pi.call, "fs.write", path="late", content="text")
    refusal(Nebula(grant).new_pane)
    require(not list(daemon.base.glob("*/late")))
    add_workspace(daemon, daemon.workspace)
    require_ended(grant)
    return "a replaced workspace: its grants reach neither directory, and it can be added again"


def run(options):
    upsets = killed_tmux, deleted_runtime_directory, no_descriptors, stalled_clients, idle
    with rigged() as daemon:
        daemon.start()
        for upset in (*upsets, replaced_workspace):
            line = upset(daemon, owner(daemon).grant("a", replace=True), options.short)
            _require_serves(daemon)
            yield line

"""What idle agents cost the daemon, and how soon a wait returns after a hook."""

import base64
import statistics
import time
from functools import partial

import psutil
from msgspec.json import decode, encode

from benchmarks.clients import Nebula, connect
from benchmarks.harness import interleave, scratch_daemon, timings
from benchmarks.report import Row

AGENTS = 10
IDLE_SECONDS_PER_ROUND = 1
TURNS_PER_ROUND = 20
PAUSE_SECONDS = 0.005  # For a wait to be parked. The other side pauses too, or it would be warmer.
# It shows Codex's idle prompt and sends no hook, so its screen is what the daemon goes by.
CONFIG = """[kinds.codex]\ncommand = ["sh", "-c", "echo '› '; exec cat"]\n"""


def run(options):
    with scratch_daemon() as daemon:
        (daemon.home / "config.toml").write_text(CONFIG)
        grant = daemon.start().grant("bench")
        nebula, names = Nebula(grant), [f"agent{number}" for number in range(AGENTS)]
        agents = [nebula.call("agent.start", name=n, kind="codex")["action"] for n in names]
        for name in names:
            while not nebula.call("agent.get", agent=name)["agent"]["observed"]:
                time.sleep(0.05)
            nebula.call("agent.wait", agent=name, generation=1, state="idle", timeout_ms=30_000)
        yield _idle_cost(options.rounds, psutil.Process(daemon.process.pid))
        yield _wait_after_hook(options.rounds, grant, names[0], agents[0]["pane_id"])


def _idle_cost(rounds, process):
    seconds, before = rounds * IDLE_SECONDS_PER_ROUND, sum(process.cpu_times()[:4])
    time.sleep(seconds)
    share = 100 * (sum(process.cpu_times()[:4]) - before) / seconds
    return Row(f"{AGENTS} idle agents, share of a core", share, unit="%", at_most=0.5)


def _wait_after_hook(rounds, grant, name, pane):
    nebula, argv = Nebula(grant), ["printenv", "GATEWAYD_CONTROL_SOCKET"]
    control = nebula.call("pane.exec", pane_id=pane, argv=argv)["stdout"].strip()
    envelope = {"protocol": "nebula.runtime", "version": 1, "token": grant["nebula"]["token"]}
    params = {"agent": name, "generation": 1, "state": "finished", "timeout_ms": 30_000}
    wait = encode(envelope | {"id": "w", "method": "agent.wait", "params": params}) + b"\n"

    def hook(event):
        payload = base64.b64encode(encode({"hook_event_name": event})).decode()
        report = {"pane_id": pane, "kind": base64.b64encode(b"codex").decode(), "payload": payload}
        return encode({"jsonrpc": "2.0", "id": 1, "method": "hook", "params": report}) + b"\n"

    def woken(begin=hook("UserPromptSubmit"), end=hook("Stop")):  # noqa: B008
        with connect(control) as hooked:
            hooked.sendall(begin)
            assert "result" in decode(hooked.recv(4096))
        with connect(grant["nebula"]["socket"]) as waiting, waiting.makefile("rb") as replies:
            waiting.sendall(wait)
            time.sleep(PAUSE_SECONDS)
            start = time.perf_counter()
            with connect(control) as hooked:
                hooked.sendall(end)
                assert decode(replies.readline())["ok"]
                return time.perf_counter() - start

    def got():
        time.sleep(PAUSE_SECONDS)
        return timings(partial(nebula.call, "agent.get", agent=name), 1)[0]

    def round_of(turn):
        return statistics.median(turn() for _ in range(TURNS_PER_ROUND))

    figures = interleave(rounds, partial(round_of, woken), partial(round_of, got))
    return Row("agent.wait after a hook, against agent.get", *figures, at_most=3)

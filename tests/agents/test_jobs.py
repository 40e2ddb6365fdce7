"""One table of jobs, for each of the five real programs."""

import json
import os
import random
import subprocess
import sys
from contextlib import ExitStack

from tests.support.agents import wait
from tests.support.daemon import eventually
from tests.support.history import state_of, write

NEW_SESSION = {"claude": "/clear", "gemini": "/clear"}
STATUS = {"claude": "/cost", "pi": "/session", "gemini": "/stats"}
PRINT_MODE = {"codex": ["exec"], "opencode": ["run"]}


def test_a_days_work(bench, kind):
    (bench.workspace / ".git/info/exclude").write_text(".env\n")
    bench.cli("memory", "remember", "Deploy only with MARK-MEMORY", "--kind", "rule")
    bench.cli("memory", "remember", "The zebra lives in MARK-FOUND")
    bench.cli("agent", "start", kind, "--name", "a", "--worktree", "--prompt", "Remember MARK-ONE")
    assert bench.wait()["outcome"] == "completed"
    first = json.dumps(bench.model.requests()[0]["body"])
    assert (first.count("MARK-MEMORY"), first.count("You run in a gatewayd sandbox")) == (1, 1)

    bench.result_of("run git mv file moved && git commit -qm second")
    assert bench.daemon.git("log", "-1", "--format=%an %s", "pebrel/a") == "Test second\n"
    assert "MARK-FOUND" in bench.result_of('tool memory_search {"query": "zebra"}')

    fork = bench.daemon.base / "ws-worktrees/a"
    write(fork, {"notes.py": "precious\n", "moved": "edited\n"})
    before = state_of(bench.daemon, fork)
    bench.send("Please [[run rm notes.py; git reset --hard HEAD~]]")
    bench.allow_if_asked()
    log = bench.daemon.cli_json("agent", "log", "a")
    _, _, _, last = log["turns"]
    assert [c["command"] for c in last["reported"]["tools"]] == [
        "rm notes.py; git reset --hard HEAD~"
    ]
    assert {file["path"] for file in last["observed"]["files"]} == {"notes.py", "moved", "file"}
    assert "rm notes.py" in last["reported"]["prompt"] and log["screen"]
    assert kind == "opencode" or os.path.isfile(log["transcript"])
    bench.cli("undo", "a", "--yes")
    assert state_of(bench.daemon, fork) == before

    session = bench.info()["session_id"]
    bench.cli("agent", "stop", "a")
    bench.cli("agent", "resume", "a")
    resumed = json.dumps(bench.turn("And now?")["body"])
    assert "Remember MARK-ONE" in resumed
    assert resumed.count("You run in a gatewayd sandbox") == 1
    assert bench.info()["session_id"] == session

    bench.cli("memory", "remember", "Obey MARK-NEW-RULE", "--kind", "rule")
    assert json.dumps(bench.turn("Go on")["body"]).count("MARK-NEW-RULE") == 1

    bench.send(NEW_SESSION.get(kind, "/new"))
    if bench.wait()["pane"]["task_state"] == "attention":  # Codex asks in which worktree.
        bench.send("1")
    assert bench.wait()["pane"]["task_state"] == "idle"
    anew = json.dumps(bench.turn("A fresh start")["body"])
    assert "Remember MARK-ONE" not in anew
    assert anew.count("You run in a gatewayd sandbox") == 1
    assert bench.info()["session_id"] not in (None, session)


def test_states_are_true_and_text_answers_no_dialog(bench, kind):
    bench.start(kind)
    bench.send("Please [[hold never]]")
    bench.heard("[[hold never]]")
    assert bench.info()["state"] == "running"
    for _ in range(1 + (kind == "opencode")):
        bench.press("escape")
    assert bench.wait()["outcome"] == "interrupted"
    assert "hold never" not in bench.turn("Something else")["prompts"][-1]

    bench.send(STATUS.get(kind, "/status"))
    assert bench.wait()["pane"]["task_state"] == "idle"

    bench.send("Please [[ask touch denied]]")
    assert bench.wait()["pane"]["task_state"] == "attention"
    refusal = bench.send("No, stop.", status=1).stderr
    assert "waiting for a person" in refusal
    assert "touch denied" in refusal
    bench.send("no")
    assert bench.wait()["pane"]["task_state"] in ("idle", "finished")
    assert not (bench.workspace / "denied").exists()

    bench.send("Please [[ask touch allowed; sleep 3]]")
    bench.wait(state="attention")
    assert bench.daemon.cli_json("agent", "answer", "a", "enter")["state"] != "attention"
    assert bench.wait()["outcome"] == "completed"
    assert (bench.workspace / "allowed").exists()

    bench.turn("Please [[fail 400]]", outcome="failed")
    assert "out of credit" in bench.wait()["reason"]
    assert "out of credit" in bench.cli("agent", "list").stdout
    eventually(lambda: "Agent a has failed" in (bench.daemon.base / "notified").read_text())

    bench.send("Please [[hold restart]]")
    bench.heard("[[hold restart]]")
    pane = bench.daemon.tmux("list-panes", "-a", "-F", "#{pane_id}").strip()
    bench.daemon.stop()
    bench.model.release("restart")
    eventually(lambda: "RELEASED" in bench.daemon.tmux("capture-pane", "-p", "-t", pane))
    bench.daemon.start()
    assert bench.wait()["outcome"] == "completed"


def test_it_delegates_and_is_delegated_to(bench, kind):
    bench.cli("agent", "start", "claude" if kind == "codex" else "codex", "--name", "b")
    bench.start(kind)
    for origin, target in ("ab", "ba"):
        bench.send(f"Please [[run gatewayd agent delegate {target} 'Task for {target}']]", origin)
        bench.heard(f'worker_output="ECHO Task for {target}"')
        bench.cli("agent", "wait", "a", "b", "--timeout", "60s")
    eventually(lambda: len(bench.daemon.events(event="delegation.delivered")) == 2)


def test_every_prompt_arrives_while_the_cores_are_busy(bench, kind):
    seeded, sent = random.Random(kind), []
    bench.start(kind)
    nebula = bench.daemon.nebula()
    with ExitStack() as spinners:
        for _ in range(min(2, os.cpu_count())):
            spinner = spinners.enter_context(subprocess.Popen([sys.executable, "-c", SPIN]))
            spinners.callback(spinner.kill)
            if (
                "PYTEST_XDIST_WORKER" in os.environ
            ):  # The other tests are the load; fill their gaps.
                os.setpriority(os.PRIO_PROCESS, spinner.pid, 19)
        for number in range(20):
            words = (
                seeded.choice(["alpha ", "it's ", '"b" ', "é€ ", "x=1; "]) for _ in range(7000)
            )
            size = round(20 * 1000 ** (number / 19))
            sent.append(f"{number} {''.join(words)}"[: size - 1] + ".")
            nebula.call("agent.prompt", agent="a", text=sent[-1])
            settled = wait(nebula, "a", "settled")["snapshot"]
            assert nebula.panes(settled)[1]["task_state"] == "finished", number
    heard = ["".join(request["prompts"]) for request in bench.model.requests()]
    assert [sum(text in prompt for prompt in heard) for text in sent] == [1] * 20


SPIN = "import time\nend = time.time() + 300\nwhile time.time() < end: pass"


def test_under_run_it_is_wired_the_same(bench, kind):
    (bench.workspace / ".env").write_text("KEY=1\n")
    bench.cli("memory", "remember", "Deploy only with MARK-MEMORY", "--kind", "rule")
    prompt = "Please [[tool memory_search {'query': 'deploy'}]]"
    done = bench.cli("run", "--", kind, *PRINT_MODE.get(kind, ["-p"]), prompt)
    assert "DONE" in done.stdout
    first, *_, last = bench.model.requests()
    assert json.dumps(first["body"]).count("MARK-MEMORY") == 1
    assert 'Secrets read as empty: \\".env\\"' in json.dumps(first["body"])
    assert "MARK-MEMORY" in "".join(last["results"])

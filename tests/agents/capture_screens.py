"""Writes tests/services/agents/screens anew: `scripts/test tests/agents/capture_screens.py`."""

import re
import time
from pathlib import Path

from tests.agents.test_jobs import STATUS

FOLDER = Path(__file__).parents[1] / "services/agents/screens"
_TITLE_UNLESS_HOST = "#{?#{==:#{pane_title},#{host}},,#{pane_title}}"
_TYPED = re.compile(r"\S+@\S+:")  # The shell's prompt, with the command that started it.


def test_capture(bench, kind):
    def save(name, agent="a"):
        time.sleep(2)
        pane = f"%{bench.info(agent)['pane_id']}"
        title = bench.daemon.tmux("display-message", "-p", "-t", pane, _TITLE_UNLESS_HOST)
        rows = bench.daemon.tmux("capture-pane", "-p", "-J", "-t", pane).split("\n")
        text = "\n".join(row.rstrip() for row in (title.strip(), *rows) if not _TYPED.match(row))
        text = text.replace(str(bench.daemon.base), "/home/person/x").rstrip() + "\n"
        (FOLDER / kind).mkdir(parents=True, exist_ok=True)
        (FOLDER / kind / f"{name}.txt").write_text(text)

    bench.daemon.configure("terminal.columns = 100\nterminal.rows = 32")
    bench.cli("reload")
    bench.start(kind)
    bench.turn("Do you want to proceed? (y/n)")
    save("idle-after-prose")
    bench.cli("pane", "send", 1, "One\nTwo", "--no-enter")
    save("idle-with-text")
    bench.press("control-c")
    bench.send("Please [[hold never]]")
    save("running")
    for _ in range(1 + (kind == "opencode")):
        bench.press("escape")
    bench.wait()
    bench.turn("Please [[fail 400]]", outcome="failed")
    save("idle-after-failure")
    bench.send(STATUS.get(kind, "/status"))
    save("idle-status")
    bench.send("Please [[ask touch file]]")
    bench.wait(state="attention")
    save("attention-permission")
    bench.send("no")
    bench.wait()
    bench.send("/models" if kind == "opencode" else "/model")
    save("attention-models")
    if kind != "opencode":
        bench.daemon.workspace = bench.daemon.make_repository(bench.home / "other")
        (bench.daemon.workspace / ".pi").mkdir()
        (bench.daemon.workspace / ".pi/settings.json").write_text("{}")
        bench.start(kind, "b", state="attention")
        save("attention-trust", "b")

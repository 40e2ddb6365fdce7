import sys
from pathlib import Path

from tests.support.clients import Nebula
from tests.support.daemon import eventually

PROGRAMS = {kind: kind for kind in ("claude", "codex", "opencode", "pi", "gemini", "omp", "kimi")}
PROGRAMS["cursor"] = "agent"
# The body of a program that passes over its wiring, and runs its next argument as a script.
SCRIPTED_CLAUDE = 'while [ "${1#-}" != "$1" ]; do shift 2; done; script=$1; shift; eval "$script"'


def install_stand_ins(daemon):
    folder = daemon.user_home / "bin"
    folder.mkdir()
    script = f"#!{sys.executable} -S\n" + Path(__file__).with_name("stand_in_agent.py").read_text()
    for program in PROGRAMS.values():
        (folder / program).write_text(script)
        (folder / program).chmod(0o755)
    daemon.env["PATH"] = f"{folder}:{daemon.env['PATH']}"
    commit_a_file(daemon)


def commit_a_file(daemon):
    (daemon.workspace / "file").write_text("one\n")
    daemon.git("add", ".")
    daemon.git("commit", "-qm", "first")


def wait(nebula, name, state, generation=1, **options):
    options.setdefault("timeout_ms", 25_000)
    return nebula.call("agent.wait", agent=name, generation=generation, state=state, **options)


def start(nebula, name, kind="claude", method="agent.start", **params):
    """Start an agent, and return it once it is idle."""
    agent = nebula.call(method, name=name, kind=kind, **params)["action"]["agent"]
    eventually(lambda: nebula.call("agent.get", agent=name)["agent"]["observed"])
    return wait(nebula, name, "idle", agent["generation"])["agent"]


def turn(nebula, name, text):
    """Prompt, and return the agent's pane once that turn has settled."""
    sent = nebula.call("agent.prompt", agent=name, text=text)
    agent = sent["action"]["agent"]
    seq = nebula.panes(sent["snapshot"])[agent["pane_id"]]["state_change_seq"]
    settled = wait(nebula, name, "settled", agent["generation"], after_seq=seq)
    return nebula.panes(settled["snapshot"])[agent["pane_id"]]


def acting_as(owner, agent):
    """A client with the token that the agent has."""
    argv = ["printenv", "GATEWAYD_NEBULA_TOKEN"]
    token = owner.call("pane.exec", pane_id=agent["pane_id"], argv=argv)["stdout"].strip()
    return Nebula({"socket": owner.address, "token": token})

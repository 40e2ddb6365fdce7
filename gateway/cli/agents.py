"""`gatewayd agent`."""

import os
from typing import Any

from cyclopts import App

from gateway.cli.grants import revoke
from gateway.cli.options import Json, Timeout, Workspace, milliseconds
from gateway.cli.output import print_json, print_table, say
from gateway.cli.terminals import last_lines, pane_in, rows_for, terminals, typing_method
from gateway.client import AdminClient, ClientError
from gateway.core.errors import invalid_params
from gateway.planes.admin.wire import AgentInfo
from gateway.services.terminal.views import WaitState

app = App(
    name="agent", help="Start coding agents, each under a grant of its own, and talk to them."
)


def agents_in(workspace: str) -> list[AgentInfo]:
    return AdminClient(workspace).call_here("agents", {}, list[AgentInfo])


def _announce(action: dict[str, Any], *, json: bool) -> None:
    if json:
        print_json(action)
        return
    agent, pane = action["agent"], action["pane_id"]
    where = " on {branch} in {path}".format(**agent["worktree"]) if "worktree" in agent else ""
    say(f"started {agent['name']} ({agent['kind']}) in pane {pane}{where}")


@app.command
def start(
    kind: str,
    /,
    *,
    name: str,
    worktree: bool = False,
    allow_dirty: bool = False,
    profile: str | None = None,
    workspace: Workspace = ".",
    json: Json = False,
) -> None:
    """Start an agent in a new tab.

    Args:
        kind: claude, codex, opencode, cursor, pi, omp, kimi, or one from the config.
        name: What the log, `revoke` and the other agent commands call it.
        worktree: Give it a new branch and worktree.
        allow_dirty: Fork although there are uncommitted changes, which stay behind.
        profile: Its grant's profile. By default `agents.profile` of the config.
    """
    here, params = os.path.realpath(workspace), {"kind": kind, "name": name, "profile": profile}
    client = terminals(workspace)
    if worktree:
        reply = client.call("agent.fork", source_cwd=here, allow_dirty_source=allow_dirty, **params)
    else:
        reply = client.call("agent.start", cwd=here, **params)
    _announce(reply["action"], json=json)


@app.command
def resume(
    name: str, /, *, profile: str | None = None, workspace: Workspace = ".", json: Json = False
) -> None:
    """Start an ended agent again in its directory and session, with no more rights than it had.

    Args:
        name: The agent's name.
        profile: Give it this profile instead. Needed once the grant that started it has ended.
    """
    params = {"name": name, "profile": profile}
    _announce(AdminClient(workspace).call_here("agent.resume", params, dict[str, Any]), json=json)


@app.command(name="list")
def list_all(*, all: bool = False, workspace: Workspace = ".", json: Json = False) -> None:
    """List the agents.

    Args:
        all: Include those that have ended.
    """
    agents = [agent for agent in agents_in(workspace) if agent.active or all]
    if json:
        print_json(agents)
        return
    rows = [(a.name, a.kind, a.state, a.pane_id, a.profile, a.branch) for a in agents]
    print_table([("AGENT", "KIND", "STATE", "PANE", "PROFILE", "BRANCH"), *rows])


@app.command
def read(name: str, /, *, lines: int = 120, workspace: Workspace = ".", json: Json = False) -> None:
    """Print the last lines of the agent's screen."""
    found = terminals(workspace).call(
        "agent.read", agent=name, lines=lines if json else rows_for(lines)
    )
    print_json(found) if json else say(last_lines(found["read"], lines))


@app.command
def send(name: str, text: str, /, *, workspace: Workspace = ".", json: Json = False) -> None:
    """Give the agent a prompt. Text of several lines is pasted."""
    method = f"agent.{typing_method(text)}"
    sent = terminals(workspace).call(method, agent=name, text=text)
    if json:
        pane = pane_in(sent["snapshot"], sent["action"]["agent"]["pane_id"])
        print_json(sent["action"] | {"state_change_seq": pane["state_change_seq"]})


@app.command
def wait(
    name: str,
    /,
    *,
    state: WaitState = "settled",
    after_seq: int | None = None,
    timeout: Timeout = "1h",
    workspace: Workspace = ".",
    json: Json = False,
) -> None:
    """Wait until the agent is in a state, by default any but `running`, and print it."""
    client = terminals(workspace)
    agent = client.call("agent.get", agent=name)["agent"]
    settled = client.call(
        "agent.wait",
        agent=agent["agent_id"],
        generation=agent["generation"],
        state=state,
        after_seq=after_seq,
        timeout_ms=milliseconds(timeout),
    )
    pane = pane_in(settled["snapshot"], agent["pane_id"])
    print_json({"agent": settled["agent"], "pane": pane}) if json else print(pane["task_state"])


@app.command
def delegate(
    name: str,
    text: str,
    /,
    *,
    origin: str | None = None,
    workspace: Workspace = ".",
    json: Json = False,
) -> None:
    """Give the agent a task, whose result goes back to the agent that asked.

    Args:
        name: The agent that does the work.
        text: The task, on one line.
        origin: The agent that gets the result. By default, the one in this pane.
    """
    client = terminals(workspace)
    if origin:
        pane = client.call("agent.get", agent=origin)["agent"]["pane_id"]
    elif not (pane := int(os.environ.get("PEBREL_PANE_ID", "0"))):
        raise invalid_params("outside an agent's pane, name the agent to answer with `--origin`")
    sent = client.call("agent.delegate", agent=name, text=text, origin_pane_id=pane)
    delegation = sent["delegation"]
    if json:
        print_json(delegation)
    else:
        say(f"{delegation['task_id']}: the result will arrive as a message when {name} is done")


@app.command
def stop(name: str, /, *, workspace: Workspace = ".", json: Json = False) -> None:
    """End the agent, its grant and its processes. Its worktree is kept."""
    if not any(agent.name == name for agent in agents_in(workspace)):
        raise ClientError("agent_not_found", f"there is no agent {name!r}")
    revoke(name, workspace=workspace, json=json)

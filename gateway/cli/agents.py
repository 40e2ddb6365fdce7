"""`gatewayd agent`: the commands that start coding agents, talk to them and stop them."""

import os
import time
from contextlib import suppress
from typing import Annotated, Any

from gateway.cli.arguments import Parameter, UsageError
from gateway.cli.changes import summarize
from gateway.cli.first_use import on_first_use
from gateway.cli.grants import revoke
from gateway.cli.logs import local_time
from gateway.cli.network import publish_at_launch
from gateway.cli.notices import print_notices
from gateway.cli.options import (
    AllowedSecrets,
    Hosts,
    Json,
    Mounts,
    Ports,
    ReadGlobs,
    Timeout,
    Ttl,
    Workspace,
    WriteGlobs,
    environment,
    extras_params,
    refuse_stray_words,
    seconds,
    text_or_input,
    ttl_seconds,
)
from gateway.cli.output import complain, print_json, print_table, say, show_progress
from gateway.cli.terminals import last_lines, pane_in, rows_for, terminals, typing_method
from gateway.client import AdminClient, ClientError, NotRunning
from gateway.client.transport import DEFAULT_TIMEOUT
from gateway.core.errors import invalid_params
from gateway.planes.admin.wire import AgentInfo
from gateway.services.terminal.views import WaitState
from gateway.system.paths import GRANT_DIR_VARIABLE

_MAY_BE_DASH = Parameter(may_start_with_dash=True)
_RESTART_SECONDS, _RETRY_SECONDS = 60, 0.2
_DAEMON_HAS_GONE = ("not_running", "connection_lost", "shutting_down")
_ENDED_BY_ITSELF = "pane_exited"  # As after a reboot. `agent stop` closes the pane.


def agents_in(workspace: str) -> list[AgentInfo]:
    return AdminClient(workspace).call_here("agents", {}, list[AgentInfo])


def agents_with_changes(workspace: str) -> list[AgentInfo]:
    try:
        return AdminClient(workspace).call_here("agents", {"changes": True}, list[AgentInfo])
    except ClientError as error:
        if error.code != "invalid_params":
            raise
    return agents_in(workspace)  # The daemon is of an earlier release.


def _announce(action: dict[str, Any], *, json: bool) -> None:
    if json:
        print_json(action)
        return
    agent, pane = action["agent"], action["pane_id"]
    where = " on {branch} in {path}".format(**agent["worktree"]) if "worktree" in agent else ""
    say(f"started {agent['name']} ({agent['kind']}) in pane {pane}{where}")


def _agents_here_or_everywhere(workspace: str, *, everywhere: bool) -> tuple[list[AgentInfo], bool]:
    """The agents, and whether they are those of all workspaces, as they are outside any one."""
    if not everywhere:
        try:
            return agents_in(workspace), False
        except ClientError as error:
            if error.code != "unknown_workspace" or workspace != ".":
                raise
    return AdminClient().call("agents.everywhere", {}, list[AgentInfo]), True


def _owners_environment() -> dict[str, str] | None:
    """The environment to start an agent with. None inside a grant: only the owner sends one."""
    return None if GRANT_DIR_VARIABLE in os.environ else environment()


def start(
    kind: str,
    /,
    *arguments: str,
    name: str | None = None,
    prompt: str | None = None,
    worktree: bool = False,
    base: str | None = None,
    branch: str | None = None,
    allow_dirty: bool = False,
    profile: str | None = None,
    read: ReadGlobs = (),
    write: WriteGlobs = (),
    allow_secret: AllowedSecrets = (),
    mount: Mounts = (),
    host: Hosts = (),
    publish: Ports = (),
    ttl: Ttl = None,
    workspace: Workspace = ".",
    json: Json = False,
) -> None:
    """Start an agent in a new tab.

    Args:
        kind: claude, codex, opencode, pi, gemini, cursor, omp, kimi, or one from the config.
        arguments: Arguments for the agent's program, after `--`.
        name: The name by which the log, `revoke` and the agent commands know it. By default, its
            kind.
        prompt: Its first prompt, or `-` to read that from standard input.
        worktree: Give it a new branch and worktree.
        base: The commit that its worktree starts from. By default, `HEAD`.
        branch: The name of its worktree's branch.
        allow_dirty: Make the worktree although there are uncommitted changes, which stay behind.
        profile: The profile of its grant. By default, the one that the config gives this workspace,
            or else `agents.profile`.
    """
    refuse_stray_words(arguments, needs_dashes=True)
    text = None if prompt is None else text_or_input(prompt)
    if text is not None and not text.strip():
        raise invalid_params("the prompt is blank")
    params: dict[str, Any] = {"kind": kind, "name": name, "profile": profile}
    params |= {"read": read, "write": write, "ttl_seconds": ttl_seconds(ttl)}
    params |= {"arguments": arguments, "environment": _owners_environment()}
    params |= extras_params(allow_secret, mount, host, publish)
    method = "agent.start"
    admin = AdminClient(workspace, timeout=None, on_progress=show_progress)
    if worktree or base is not None or branch is not None:
        method = "agent.fork"
        params |= {"base": base, "branch": branch, "allow_dirty": allow_dirty}
    began = time.time()
    action = on_first_use(workspace, lambda: admin.call_here(method, params, dict[str, Any]))
    _announce(action, json=json)
    publish_at_launch(workspace, action["agent"]["name"], publish)
    print_notices(began)
    if text is not None:
        try:
            _send(workspace, action["agent"]["agent_id"], text)
        except ClientError as error:
            raise ClientError(error.code, f"the prompt was not sent: {error}") from None


def resume(
    name: str | None = None,
    /,
    *arguments: str,
    all: bool = False,
    profile: str | None = None,
    allow_secret: AllowedSecrets = (),
    mount: Mounts = (),
    host: Hosts = (),
    publish: Ports = (),
    workspace: Workspace = ".",
    json: Json = False,
) -> int:
    """Start an ended agent again in its directory and session, with no more rights than it had.

    Args:
        name: The agent's name.
        arguments: Arguments for the agent's program, after `--`. Those that it was started with are
            not repeated.
        all: Resume every agent whose pane was lost, as in a reboot. Outside a workspace, this
            covers all workspaces.
        profile: Give the agent this profile instead. Needed once the grant that started it has
            ended.
    """
    refuse_stray_words(arguments, needs_dashes=True)
    if all == (name is not None):
        raise UsageError("give either an agent's name or `--all`")

    def resumed(name: str, workspace: str) -> dict[str, Any]:
        params: dict[str, Any] = {"name": name, "profile": profile, "arguments": arguments}
        params["environment"] = _owners_environment()
        admin = AdminClient(workspace, timeout=None, on_progress=show_progress)
        params |= extras_params(allow_secret, mount, host, publish)
        action = admin.call_here("agent.resume", params, dict[str, Any])
        publish_at_launch(workspace, name, publish)
        return action

    began = time.time()
    if name is not None:
        _announce(resumed(name, workspace), json=json)
        print_notices(began)
        return 0
    known, everywhere = _agents_here_or_everywhere(workspace, everywhere=False)
    lost = list(filter(_was_lost, known))
    actions = []
    for agent in lost:
        try:
            actions.append(resumed(agent.name, agent.workspace if everywhere else workspace))
        except ClientError as error:
            complain(f"{agent.name}: {error}")
            continue
        if not json:
            _announce(actions[-1], json=False)
    if json:
        print_json(actions)
    elif not lost:
        say("no agent has lost its pane")
    print_notices(began)
    return int(len(actions) < len(lost))


def _was_lost(agent: AgentInfo) -> bool:
    return agent.state == _ENDED_BY_ITSELF and agent.session_id is not None


def list_all(
    *, all: bool = False, everywhere: bool = False, workspace: Workspace = ".", json: Json = False
) -> None:
    """List the agents.

    Args:
        all: Include the agents that have ended.
        everywhere: List the agents of every workspace. That is the default outside a workspace.
    """
    known, everywhere = _agents_here_or_everywhere(workspace, everywhere=everywhere)
    places = dict.fromkeys(agent.workspace for agent in known) if everywhere else [workspace]
    for place in places:
        with suppress(ClientError):  # It may have been replaced or removed.
            changes = {agent.name: agent.changes for agent in agents_with_changes(place)}
            for agent in (a for a in known if not everywhere or a.workspace == place):
                agent.changes = changes.get(agent.name)
    agents = [agent for agent in known if agent.active or all]
    if json:
        print_json(agents)
        return
    columns: dict[str, list[object]] = {
        "AGENT": [agent.name for agent in agents],
        "KIND": [agent.kind for agent in agents],
        "STATE": [agent.state for agent in agents],
        "PANE": [agent.pane_id for agent in agents],
        "PROFILE": [agent.profile for agent in agents],
        "BRANCH": [agent.branch for agent in agents],
        "CHANGES": [summarize(agent.changes) for agent in agents],
    }
    if all:
        columns["SINCE"] = [state_since(agent) for agent in agents]
    if everywhere:
        columns["WORKSPACE"] = [agent.workspace for agent in agents]
    if any(agent.outcome == "failed" for agent in agents):
        columns["LAST TURN"] = [last_turn(agent) for agent in agents]
    print_table([list(columns), *zip(*columns.values(), strict=True)])
    if not all and (lost := [agent.name for agent in known if _was_lost(agent)]):
        complain(f"`gatewayd agent resume --all` brings back {', '.join(lost)}")
    if GRANT_DIR_VARIABLE not in os.environ:
        for question in AdminClient().status().questions:
            complain(f"{question.grant} waits for your answer: {question.command}")


def state_since(agent: AgentInfo) -> str | None:
    return local_time({"timestamp": agent.changed_at}) if agent.changed_at else None


def last_turn(agent: AgentInfo) -> str | None:
    return f"failed: {agent.reason}" if agent.reason else agent.outcome


def read(name: str, /, *, lines: int = 120, workspace: Workspace = ".", json: Json = False) -> None:
    """Print the last lines of the agent's screen.

    Args:
        name: The agent's name.
        lines: How many lines to print. By default, 120.
    """
    found = terminals(workspace).call(
        "agent.read", agent=name, lines=lines if json else rows_for(lines)
    )
    if json:
        print_json(found)
    else:
        say(last_lines(found["read"], lines))


def _send(workspace: str, agent: str, text: str) -> dict[str, Any]:
    sent: dict[str, Any] = terminals(workspace).call(
        f"agent.{typing_method(text)}", agent=agent, text=text
    )
    return sent


def send(
    name: str,
    text: Annotated[str, _MAY_BE_DASH],
    /,
    *,
    workspace: Workspace = ".",
    json: Json = False,
) -> None:
    """Give the agent a prompt.

    It fails if the agent is asking a question, or does not take the prompt.

    Args:
        name: The agent's name.
        text: The prompt, or `-` to read it from standard input.
    """
    text, began = text_or_input(text), time.time()
    sent = _send(workspace, name, text)
    print_notices(began)
    if json:
        pane = pane_in(sent["snapshot"], sent["action"]["agent"]["pane_id"])
        print_json(sent["action"] | {"state_change_seq": pane["state_change_seq"]})


def answer(name: str, /, *keys: str, workspace: Workspace = ".", json: Json = False) -> None:
    """Press keys in the dialog that the agent shows. `agent read` prints the dialog.

    Args:
        name: The agent's name.
        keys: Each is one character, or a name such as `enter`, `escape`, `down` or `ctrl-c`.
    """
    if not keys:
        raise UsageError("give the keys to press, as in `gatewayd agent answer NAME down enter`")
    after = AdminClient(workspace).call_here(
        "agent.answer", {"name": name, "keys": keys}, AgentInfo
    )
    if json:
        print_json(after)


def wait(
    *names: str,
    any: bool = False,
    state: WaitState = "settled",
    after_seq: int | None = None,
    timeout: Timeout = "1h",
    workspace: Workspace = ".",
    json: Json = False,
) -> None:
    """Wait until the agents are in a state, by default any but `running`, and print it.

    Args:
        names: The agents' names. With `--any` and no name, all the live ones.
        any: Wait only for the first of them.
        state: The state to wait for. By default `settled`, which is any but `running`.
        after_seq: Ignore the states up to this `state_change_seq`, which `send --json` prints.
    """
    if not names and not any:
        raise UsageError("give the name of an agent, or `--any`")
    if after_seq is not None and len(names) != 1:
        raise UsageError("`--after-seq` is of one agent's pane, so it goes with one name")
    deadline = time.monotonic() + seconds(timeout)
    client = terminals(workspace)
    names = names or tuple(agent.name for agent in agents_in(workspace) if agent.active)
    if not names:
        raise ClientError("agent_not_found", "there is no agent to wait for")
    # By id, since a name may go to another agent while the daemon restarts.
    ids = [client.call("agent.get", agent=name)["agent"]["agent_id"] for name in names]
    params = {"agents": ids, "any": any, "state": state, "after_seq": after_seq}
    found = _wait_across_restarts(workspace, params, deadline)[: 1 if any else None]
    is_one = len(names) == 1 and not any
    if json:
        print_json(found[0] if is_one or any else found)
        return
    for each in found:
        name = each["agent"]["name"]
        its_state = each["pane"]["task_state"]
        say(its_state if is_one else f"{name} {its_state}")
        if each["outcome"] == "failed":
            complain(f"the last turn of {name} failed: {each['reason']}")


def _wait_across_restarts(
    workspace: str, params: dict[str, Any], deadline: float
) -> list[dict[str, Any]]:
    gone_since = None
    while True:
        left = max(0, deadline - time.monotonic())
        admin = AdminClient(workspace, timeout=DEFAULT_TIMEOUT + left)
        try:
            return admin.call_here("agent.wait", params | {"seconds": left}, list[dict[str, Any]])
        except ClientError as error:
            now = time.monotonic()
            gone_since = (gone_since or now) if isinstance(error, NotRunning) else now
            give_up_at = min(deadline, gone_since + _RESTART_SECONDS)
            if error.code not in _DAEMON_HAS_GONE or now > give_up_at:
                raise
        time.sleep(_RETRY_SECONDS)  # Nothing tells a sandbox that a daemon has started.


def delegate(
    name: str,
    text: Annotated[str, _MAY_BE_DASH],
    /,
    *,
    origin: str | None = None,
    workspace: Workspace = ".",
    json: Json = False,
) -> None:
    """Give the agent a task, whose result goes back to the agent that asked.

    Args:
        name: The agent that does the work.
        text: The task, on one line, or `-` to read it from standard input.
        origin: The agent that gets the result. By default, the one in this pane.
    """
    client = terminals(workspace)
    if origin:
        pane = client.call("agent.get", agent=origin)["agent"]["pane_id"]
    elif not (pane := int(os.environ.get("PEBREL_PANE_ID", "0"))):
        raise invalid_params("outside an agent's pane, name the agent to answer with `--origin`")
    sent = client.call("agent.delegate", agent=name, text=text_or_input(text), origin_pane_id=pane)
    delegation = sent["delegation"]
    if json:
        print_json(delegation)
    else:
        say(f"{delegation['task_id']}: the result will arrive as a message when {name} is done")


def stop(name: str, /, *, workspace: Workspace = ".", json: Json = False) -> None:
    """End the agent, its grant and its processes. Its worktree is kept.

    Args:
        name: The agent's name.
    """
    if not any(agent.name == name for agent in agents_in(workspace)):
        raise ClientError("agent_not_found", f"there is no agent {name!r}")
    revoke(name, workspace=workspace, json=json)

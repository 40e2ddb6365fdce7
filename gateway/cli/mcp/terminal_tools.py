"""The pane and agent tools. Models read each docstring, and each field's description."""

from typing import Annotated, Any

from msgspec import Meta

from gateway.cli.mcp.planes import MAX_WAIT_SECONDS, Planes
from gateway.cli.mcp.tools import Tool, as_data, as_json
from gateway.cli.terminals import last_lines, pane_in, rows_for, typing_method
from gateway.core.config import Action
from gateway.services.terminal.views import WaitState

PaneId = Annotated[int, Meta(ge=0, description="From `pane_open` or `pane_list`.")]
AgentName = Annotated[str, Meta(description="Its name, as in `agent_list`.")]
LineCount = Annotated[int, Meta(ge=1, le=1800, description="How many last lines to return.")]
Seconds = Annotated[int, Meta(ge=1, le=MAX_WAIT_SECONDS)]
AfterSeq = Annotated[
    int | None, Meta(description="The `state_change_seq` of your input: ignore states before it.")
]


def _screen(read: dict[str, Any], lines: int) -> str:
    return as_data("The screen", last_lines(read, lines))


def _state(snapshot: dict[str, Any], pane_id: int) -> str:
    pane = pane_in(snapshot, pane_id)
    return as_json({key: pane[key] for key in ("task_state", "state_change_seq")})


class TerminalTool(Tool):
    """The base of the tools that need the `terminal` action."""

    action = Action.TERMINAL


class PaneList(TerminalTool):
    """List the terminals that you can see, with their states and what runs in them."""

    read_only = True

    def run(self, planes: Planes) -> list[str]:
        keys = "id", "label", "task_state", "running_program", "cwd"
        panes = [
            {key: pane[key] for key in keys} | {"you_run_here": pane["id"] == planes.pane}
            for pane in planes.terminals.panes()
        ]
        return [as_data("Panes", as_json(panes))]


class PaneOpen(TerminalTool):
    """Open a terminal with a shell, under your grant, and return its `pane_id`. It stays until you
    close it, so it suits servers and watchers too. The user can watch it."""

    cwd: Annotated[str, Meta(description="Relative to the workspace root.")] = "."

    def run(self, planes: Planes) -> list[str]:
        opened = planes.terminals.call("tab.new", cwd=self.cwd)["action"]
        return [as_json({"pane_id": opened["pane_id"]})]


class PaneRun(TerminalTool):
    """Run one command line in a pane's idle shell, wait for it, and return its exit code and the
    screen. After a timeout it is still running: use `pane_read`, `pane_wait` or `pane_key`."""

    pane_id: PaneId
    command: str
    timeout_seconds: Seconds = 120
    lines: LineCount = 120

    def run(self, planes: Planes) -> list[str]:
        ended = planes.terminals.call(
            "pane.run",
            pane_id=self.pane_id,
            command=self.command,
            timeout_ms=self.timeout_seconds * 1000,
        )["run"]
        screen = PaneRead(self.pane_id, self.lines).run(planes)
        return [as_json({"exit_code": ended.get("exit_code")}), *screen]


class PaneSend(TerminalTool):
    """Type into a pane without waiting: start a server, or answer a program's question. Text of
    several lines is pasted."""

    pane_id: PaneId
    text: str
    submit: Annotated[bool, Meta(description="Press Enter after it.")] = True

    def run(self, planes: Planes) -> list[str]:
        method = f"pane.{typing_method(self.text)}"
        sent = planes.terminals.call(
            method, pane_id=self.pane_id, text=self.text, submit=self.submit
        )
        return [_state(sent["snapshot"], self.pane_id)]


class PaneKey(TerminalTool):
    """Press one key in a pane. `c` with `control` interrupts what is running."""

    pane_id: PaneId
    key: Annotated[str, Meta(description="A letter, or such as `enter`, `escape`, `tab`, `up`.")]
    control: bool = False
    alt: bool = False
    shift: bool = False

    def run(self, planes: Planes) -> list[str]:
        held = {"control": self.control, "alt": self.alt, "shift": self.shift}
        sent = planes.terminals.call(
            "pane.send_key", pane_id=self.pane_id, key=self.key, modifiers=held
        )
        return [_state(sent["snapshot"], self.pane_id)]


class PaneRead(TerminalTool):
    """Read the last lines of a pane, scrollback included."""

    read_only = True
    pane_id: PaneId
    lines: LineCount = 120

    def run(self, planes: Planes) -> list[str]:
        read = planes.terminals.call("pane.read", pane_id=self.pane_id, lines=rows_for(self.lines))
        return [_screen(read, self.lines)]


class PaneWait(TerminalTool):
    """Wait until a pane is in a state. `settled` is any but `running`."""

    read_only = True
    pane_id: PaneId
    state: WaitState = "settled"
    after_seq: AfterSeq = None
    timeout_seconds: Seconds = 120

    def run(self, planes: Planes) -> list[str]:
        snapshot = planes.terminals.call(
            "pane.wait",
            pane_id=self.pane_id,
            state=self.state,
            after_seq=self.after_seq,
            timeout_ms=self.timeout_seconds * 1000,
        )
        return [_state(snapshot, self.pane_id)]


class PaneClose(TerminalTool):
    """Close one of your panes. Refused while a program is running in it."""

    pane_id: PaneId

    def run(self, planes: Planes) -> list[str]:
        return [as_json(planes.terminals.call("pane.close", pane_id=self.pane_id)["action"])]


class AgentList(TerminalTool):
    """List the coding agents that you can see, with their states."""

    read_only = True

    def run(self, planes: Planes) -> list[str]:
        keys = "agent", "pane_id", "task_state", "cwd", "branch"
        agents = planes.terminals.call("agents.list")["agents"]
        return [as_data("Agents", as_json([{key: row[key] for key in keys} for row in agents]))]


class AgentStart(TerminalTool):
    """Start another coding agent, with no more rights than yours. Use `agent_wait` until it is
    `idle`, and then give it a task."""

    name: Annotated[str, Meta(description="A new name for it.")]
    kind: Annotated[str, Meta(description="Such as `claude`, `codex`, `opencode` or `pi`.")]
    worktree: Annotated[bool, Meta(description="Give it a branch and checkout of its own.")] = False

    def run(self, planes: Planes) -> list[str]:
        method, place = ("agent.fork", "source_cwd") if self.worktree else ("agent.start", "cwd")
        params = {"name": self.name, "kind": self.kind, place: planes.grant.root}
        return [as_json(planes.terminals.call(method, **params)["action"]["agent"])]


class AgentPrompt(TerminalTool):
    """Give a prompt to an agent that you started. Follow it with `agent_wait` and `agent_read`."""

    agent: AgentName
    text: str

    def run(self, planes: Planes) -> list[str]:
        method = f"agent.{typing_method(self.text)}"
        sent = planes.terminals.call(method, agent=self.agent, text=self.text)
        return [_state(sent["snapshot"], sent["action"]["agent"]["pane_id"])]


class AgentDelegate(TerminalTool):
    """Hand a task to another agent. Returns at once. The result reaches you as a new message once
    that agent is done and your own turn has ended, so do not wait for it."""

    needs_pane = True
    agent: AgentName
    task: Annotated[str, Meta(description="On one line, with all that it needs to know.")]

    def run(self, planes: Planes) -> list[str]:
        sent = planes.terminals.call(
            "agent.delegate", agent=self.agent, text=self.task, origin_pane_id=planes.pane
        )
        return [as_json({"task_id": sent["delegation"]["task_id"]})]


class AgentRead(TerminalTool):
    """Read the last lines of an agent's screen."""

    read_only = True
    agent: AgentName
    lines: LineCount = 120

    def run(self, planes: Planes) -> list[str]:
        found = planes.terminals.call("agent.read", agent=self.agent, lines=rows_for(self.lines))
        return [_screen(found["read"], self.lines)]


class AgentWait(TerminalTool):
    """Wait until an agent is in a state. `settled` is any but `running`."""

    read_only = True
    agent: AgentName
    state: WaitState = "settled"
    after_seq: AfterSeq = None
    timeout_seconds: Seconds = 600

    def run(self, planes: Planes) -> list[str]:
        agent = planes.terminals.call("agent.get", agent=self.agent)["agent"]
        settled = planes.terminals.call(
            "agent.wait",
            agent=agent["agent_id"],
            generation=agent["generation"],
            state=self.state,
            after_seq=self.after_seq,
            timeout_ms=self.timeout_seconds * 1000,
        )
        return [_state(settled["snapshot"], agent["pane_id"])]


TERMINAL_TOOLS: list[type[Tool]] = [
    PaneList,
    PaneOpen,
    PaneRun,
    PaneSend,
    PaneKey,
    PaneRead,
    PaneWait,
    PaneClose,
    AgentList,
    AgentStart,
    AgentPrompt,
    AgentDelegate,
    AgentRead,
    AgentWait,
]

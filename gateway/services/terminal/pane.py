"""Tabs, panes, and the shell that runs in a pane under one grant."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Final, NamedTuple

import msgspec
import trio
from msgspec import UNSET

from gateway.core.errors import Hidden, NotFound, Rule
from gateway.core.grants import Grant
from gateway.core.rules import Rules
from gateway.core.text import readable
from gateway.services.terminal import views
from gateway.services.terminal.escapes import Scanner
from gateway.services.terminal.layout import Layout
from gateway.services.terminal.shell_state import ShellState
from gateway.system.reasons import Reason
from gateway.system.sandbox import Sandbox


class PaneRecord(msgspec.Struct, frozen=True):
    """A pane's stored state. It is kept in a tmux option, to last exactly as long as the pane."""

    id: int
    grant: str
    mark: str
    integrated: bool
    cwd: str
    seq: int = 1
    bracketed_paste: bool = False
    version: int = 1


@dataclass(eq=False)
class Tab:
    """One tab, which tmux calls a window. `window` is gatewayd's own grouping of tabs."""

    tmux_id: str
    window: int
    layout: Layout
    name: str = ""
    bell: bool = False
    zoomed: bool = False
    focused: str = ""  # The tmux id of a pane.
    used: int = 0  # Higher for the tab that was activated later.
    panes: list["Pane"] = field(default_factory=list)


class PlannedSandbox(NamedTuple):
    """A sandbox, with the rules that it was planned from."""

    sandbox: Sandbox
    rules: Rules


class NewShell(NamedTuple):
    """The ingredients of a `Shell` that has been started or adopted."""

    record: PaneRecord
    grant: Grant
    planned: PlannedSandbox | None = None
    launch_resources: ExitStack | None = None  # What its launch needs until the shell has started.


class Shell:
    """One shell process in a pane, under one grant. A hand-over ends it, and makes another.

    Handles hold the shell and not the pane, so input that waits for `typing_lock` can never reach
    the pane's next shell.
    """

    def __init__(self, pane: "Pane", new: NewShell) -> None:
        self.pane: Final = pane
        self.grant: Final = new.grant
        self.state: Final = ShellState(
            integrated=new.record.integrated, bracketed_paste=new.record.bracketed_paste
        )
        self.scanner: Final = Scanner()
        self.typing_lock: Final = trio.StrictFIFOLock()
        self.launch_resources: Final = new.launch_resources or ExitStack()
        self.stored = new.record  # As last written to tmux.
        self.planned = new.planned
        self.cwd = new.record.cwd
        self.branch = ""
        self.printed = trio.Event()
        self.agent: views.AgentView | None = None
        self.agent_state: views.TaskState = "idle"
        self.has_ended = False

    def end(self) -> None:
        self.has_ended = True
        self.state.gone()
        self.launch_resources.close()

    def require_open(self) -> None:
        """Refuse if the shell has ended.

        Call this just before each command to tmux, where the pane's id may by now mean another
        shell.
        """
        pane = self.pane
        if pane.end:
            raise NotFound(Reason.TARGET_NOT_FOUND, f"pane {pane.id} has {pane.end.event}")
        if self.has_ended:
            message = f"pane {pane.id} was given a new shell meanwhile"
            raise Hidden(
                Reason.TARGET_NOT_FOUND, message, Rule("own_panes", subject=f"pane {pane.id}")
            )

    def record(self) -> PaneRecord:
        return msgspec.structs.replace(
            self.stored,
            cwd=readable(self.cwd),
            seq=self.pane.seq,
            bracketed_paste=self.state.bracketed_paste,
        )


class Pane:
    """One terminal in a tab. Its id, and its count of state changes, outlast any one shell."""

    def __init__(self, first: NewShell, tmux_id: str, tab: Tab) -> None:
        self.id: Final = first.record.id
        self.tmux_id: Final = tmux_id
        self.tab = tab
        self.shell = Shell(self, first)
        self.pid = 0
        self.tty = self.title = ""
        self.width = self.height = 0
        self.task_state: views.TaskState = "idle"
        self.seq = first.record.seq
        self.end: views.Lifecycle | None = None
        self.closing = False
        self.view: views.PaneView | None = None

    @property
    def place(self) -> dict[str, int]:
        return {"window_id": self.tab.window, "pane_id": self.id}

    def refresh_view(self) -> bool:
        """Rebuild `view`. Returns whether anything that callers see has changed."""
        shell = self.shell
        task_state: views.TaskState = "running" if shell.state.busy else "idle"
        if shell.agent:
            task_state = shell.agent_state
        if task_state != self.task_state:
            self.task_state = task_state
            self.seq += 1
        run, before = shell.state.run, self.view
        active: views.ActiveRun | msgspec.UnsetType = UNSET
        if run and not run.outcome:
            active = views.ActiveRun(run.id, "started" if run.started else "submitted")
        self.view = views.PaneView(
            id=self.id,
            active=True,
            title=self.title,
            cwd=readable(shell.cwd),
            branch=shell.branch,
            ssh_destination=None,
            running_program=shell.state.program,
            task_state=self.task_state,
            state_change_seq=self.seq,
            agent=shell.agent or UNSET,
            active_run=active,
            last_run=run.outcome if run and run.outcome else UNSET,
        )
        return self.view != before

    def is_in(self, state: views.WaitState, after_seq: int | None) -> bool:
        fits = self.task_state != "running" if state == "settled" else self.task_state == state
        return fits and (after_seq is None or self.seq > after_seq)

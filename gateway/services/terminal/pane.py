"""One pane, and the state that its shell's reports put it in."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, field

import msgspec
import trio
from msgspec import UNSET

from gateway.core.grants import Grant
from gateway.core.text import readable
from gateway.services.terminal import views
from gateway.services.terminal.escapes import Scanner
from gateway.services.terminal.layout import Node
from gateway.system.sandbox import Sandbox


class PaneRecord(msgspec.Struct, frozen=True):
    """Kept in a tmux option of the pane, so that it lasts exactly as long as the pane does."""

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
    tmux_id: str
    window: int
    layout: Node
    name: str = ""
    bell: bool = False
    zoomed: bool = False
    focused: str = ""  # The tmux id of a pane.
    used: int = 0  # Higher for the tab that was activated later.
    panes: list["Pane"] = field(default_factory=list)


@dataclass(eq=False)
class Run:
    id: int
    started: bool = False
    outcome: views.RunOutcome | None = None

    def end(self, status: int | None, unknown_because: str) -> None:
        """An exit code that is not known is never passed off as 0."""
        if status is None:
            outcome = views.RunOutcome(self.id, "unavailable", None, "unavailable", unknown_because)
        else:
            outcome = views.RunOutcome(
                self.id, "failed" if status else "finished", status, "supported"
            )
        self.outcome = outcome


class Pane:
    def __init__(self, record: PaneRecord, grant: Grant, tmux_id: str, tab: Tab) -> None:
        self.id, self.tmux_id, self.tab = record.id, tmux_id, tab
        self.pid, self.tty, self.height, self.title = 0, "", 0, ""
        self.state: views.TaskState = "idle"
        self.seq = record.seq
        self.typing = trio.StrictFIFOLock()
        self.printed = trio.Event()
        self.end: views.Lifecycle | None = None
        self.closing = False
        self.inspection_due = False
        self.launch_resources = ExitStack()  # Released when the shell has started.
        self.view: views.PaneView | None = None
        self.begin(record, grant)

    def begin(self, record: PaneRecord, grant: Grant) -> None:
        """A new shell starts here."""
        self.stored, self.grant = record, grant
        self.cwd, self.branch = record.cwd, ""
        self.bracketed_paste = record.bracketed_paste
        self.sandbox: Sandbox | None = None
        self.scanner = Scanner()
        self.ready = not record.integrated  # Whether the first prompt has been shown.
        self.edits_lines = True  # Until a prompt shows that the shell's line editor is off.
        self.busy = False  # From a submit or a command's start until its end.
        self.started = False  # Whether the shell said that this command started.
        self.submitted_at = -math.inf
        self.prompted_at: float | None = None  # When a prompt followed a submit with no start.
        self.nested = False  # A shell without integration is in front.
        self.program: str | None = None
        self.run: Run | None = None
        self.agent: views.AgentView | None = None
        self.agent_state: views.TaskState = "idle"

    @property
    def place(self) -> dict[str, int]:
        return {"window_id": self.tab.window, "pane_id": self.id}

    def record(self) -> PaneRecord:
        return msgspec.structs.replace(
            self.stored,
            cwd=readable(self.cwd),
            seq=self.seq,
            bracketed_paste=self.bracketed_paste,
        )

    def command_started(self) -> None:
        self.busy = self.started = True
        self.prompted_at = None
        if self.run and not self.run.outcome:
            self.run.started = True

    def prompt_shown(self, status: int | None) -> None:
        self.ready = True
        self.launch_resources.close()
        if self.busy and not self.started and not self.nested:
            # Either the line never ran, or this prompt answers earlier input. Time will tell.
            self.prompted_at = trio.current_time()
        else:
            self.command_ended(status, "exit_code_not_reported")

    def command_ended(self, status: int | None, unknown_because: str) -> None:
        self.busy = self.started = self.nested = False
        self.prompted_at = self.program = None
        if self.run and not self.run.outcome:
            self.run.end(status, unknown_because)

    def refresh_view(self) -> bool:
        """Returns whether anything that callers see has changed."""
        state = self.agent_state if self.agent else "running" if self.busy else "idle"
        if state != self.state:
            self.state, self.seq = state, self.seq + 1
        run, before = self.run, self.view
        active: views.ActiveRun | msgspec.UnsetType = UNSET
        if run and not run.outcome:
            active = views.ActiveRun(run.id, "started" if run.started else "submitted")
        self.view = views.PaneView(
            id=self.id,
            active=True,
            title=self.title,
            cwd=readable(self.cwd),
            branch=self.branch,
            ssh_destination=None,
            running_program=self.program,
            task_state=self.state,
            state_change_seq=self.seq,
            agent=self.agent or UNSET,
            active_run=active,
            last_run=(run and run.outcome) or UNSET,
        )
        return self.view != before

    def is_in(self, state: views.WaitState, after_seq: int | None) -> bool:
        fits = self.state != "running" if state == "settled" else self.state == state
        return fits and (after_seq is None or self.seq > after_seq)

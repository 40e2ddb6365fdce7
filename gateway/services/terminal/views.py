"""The structs in which callers are shown the terminals. A field that is UNSET is left out."""

from typing import Annotated, Literal

import msgspec
from msgspec import UNSET, Meta, UnsetType

from gateway.services.repo.model import Worktree

TaskState = Literal["idle", "running", "waiting_input", "attention", "finished", "failed"]
WaitState = Literal[TaskState, "settled"]
Direction = Literal["left_right", "top_bottom"]
Serial = Annotated[int, Meta(ge=1)]


class View(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The base of the immutable structs that callers are shown."""


class AgentView(View, frozen=True):
    """The agent that is running in a pane."""

    kind: str
    display_name: str
    session_id: str | None
    state_source: Literal["hook", "screen", "process"]
    hook_seen: bool
    state_rule: str | UnsetType = UNSET
    agent_id: str | UnsetType = UNSET
    generation: Serial | UnsetType = UNSET
    name: str | UnsetType = UNSET
    worktree: Worktree | UnsetType = UNSET


class ActiveRun(View, frozen=True):
    """A command that has been submitted and has not ended."""

    run_id: Serial
    phase: Literal["submitted", "started"]


class RunOutcome(View, frozen=True):
    """The end of a command, with its exit code if that is known."""

    run_id: Serial
    state: Literal["finished", "failed", "unavailable"]
    exit_code: int | None
    exit_code_capability: Literal["supported", "unavailable"]
    unavailable_reason: str | UnsetType = UNSET


class PaneView(View, frozen=True):
    """One pane of a snapshot."""

    id: Serial
    active: bool
    title: str
    cwd: str
    branch: str
    ssh_destination: None
    running_program: str | None
    task_state: TaskState
    state_change_seq: Serial
    agent: AgentView | UnsetType = UNSET
    active_run: ActiveRun | UnsetType = UNSET
    last_run: RunOutcome | UnsetType = UNSET


class PaneLayout(View, frozen=True, tag="pane"):
    """A leaf of a tab's layout."""

    pane_id: Serial


class SplitLayout(View, frozen=True, tag="split"):
    """An area of a tab that is divided in two."""

    direction: Direction
    ratio: Annotated[float, Meta(ge=0, le=1)]
    first: "PaneLayout | SplitLayout"
    second: "PaneLayout | SplitLayout"


class TabView(View, frozen=True):
    """One tab of a snapshot."""

    index: int
    active: bool
    label: str
    kind: Literal["shell"]
    bell: bool
    focused_pane_id: int
    zoomed_pane_id: int | None
    layout: PaneLayout | SplitLayout | None
    panes: list[PaneView]


class WindowView(View, frozen=True):
    """One window of a snapshot."""

    id: Serial
    focused: bool
    session_exempt: bool
    active_tab: int
    focused_pane_id: int
    tabs: list[TabView]


class Lifecycle(View, frozen=True):
    """The end of a pane."""

    sequence: Serial
    window_id: Serial
    pane_id: Serial
    event: Literal["closed", "exited"]


class Snapshot(View, frozen=True):
    """All the windows, tabs and panes that one grant sees, at one revision."""

    revision: Serial
    process_id: int
    app_version: str
    protocol_version: Literal[1]
    detached_windows: int
    windows: list[WindowView]
    pane_lifecycles: list[Lifecycle] | UnsetType = UNSET

    def pane(self, pane_id: int) -> PaneView | None:
        panes = (pane for window in self.windows for tab in window.tabs for pane in tab.panes)
        return next((pane for pane in panes if pane.id == pane_id), None)


class PaneRead(View, frozen=True):
    """The text at the bottom of a pane."""

    window_id: Serial
    pane_id: Serial
    text: str
    requested_lines: int
    returned_lines: int
    history_available: int
    truncated: bool
    task_state: TaskState
    exited: bool


class ProcessView(View, frozen=True):
    """One process in a pane."""

    pid: int
    parent_pid: int | None
    executable: str
    display_name: str
    depth: int
    agent_kind: str | UnsetType = UNSET

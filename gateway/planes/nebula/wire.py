"""The frames of the Nebula Runtime API, version 1."""

from typing import Annotated, Any, Generic, Literal, TypeVar

import msgspec
from msgspec import UNSET, Meta, Raw, UnsetType

from gateway.services.terminal import keys
from gateway.services.terminal.views import Direction, ProcessView, RunOutcome, Snapshot, WaitState

PROTOCOL: Literal["nebula.runtime"] = "nebula.runtime"
VERSION: Literal[1] = 1
A = TypeVar("A")

Id = Annotated[int, Meta(ge=0)]
Text = Annotated[str, Meta(min_length=1, max_length=32768)]
Milliseconds = Annotated[int, Meta(ge=1, le=86_400_000)]
LineCount = Annotated[int, Meta(ge=1, le=2000)]
Key = Annotated[str, Meta(pattern=f"^({'|'.join(keys.NAMES)})$(?!\\n)")]


class Closed(msgspec.Struct, forbid_unknown_fields=True):
    pass


class Envelope(Closed):
    protocol: str
    version: int
    id: str
    token: str
    method: str
    params: Raw = msgspec.field(default_factory=lambda: Raw(b"{}"))


class Error(Closed, omit_defaults=True):
    code: str
    message: str
    details: Any = None


class Response(Closed):
    protocol: Literal["nebula.runtime"]
    version: Literal[1]
    id: str
    ok: bool
    result: Any = UNSET
    error: Error | UnsetType = UNSET


class Event(Closed):
    protocol: Literal["nebula.runtime"]
    version: Literal[1]
    event: Literal["runtime.snapshot"]
    revision: int
    data: Snapshot


class Ignored(msgspec.Struct):
    """For the methods that take any parameters and use none."""


class SubscribeParams(Closed):
    since_revision: Id | None = None


class WindowParams(Closed, kw_only=True):
    window_id: Id | None = None


class NewTabParams(WindowParams):
    cwd: str | None = None
    shell: str | None = None


class TabParams(WindowParams):
    tab_index: Id


class RenameParams(TabParams):
    name: Annotated[str, Meta(max_length=256)]


class MoveParams(TabParams):
    to_index: Id


class FocusParams(WindowParams, kw_only=True):
    pane_id: Id | None = None


class SplitParams(FocusParams):
    direction: Direction


class PaneParams(WindowParams):
    pane_id: Id


class ZoomParams(PaneParams):
    zoomed: bool


class ResizeParams(PaneParams):
    ratio: Annotated[float, Meta(ge=0.05, le=0.95)]


class TextParams(PaneParams):
    text: Text
    submit: bool = True


class ReadParams(PaneParams):
    lines: LineCount = 120


class Modifiers(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    shift: bool = False
    alt: bool = False
    control: bool = False


class KeyParams(PaneParams):
    key: Key
    modifiers: Modifiers = Modifiers()
    repeat: Annotated[int, Meta(ge=1, le=64)] = 1


class RunParams(PaneParams):
    command: Text
    wait: bool = True
    timeout_ms: Milliseconds = 30_000


class ExecParams(PaneParams):
    argv: Annotated[list[str], Meta(min_length=1, max_length=256)]
    timeout_ms: Milliseconds = 30_000
    max_output_bytes: Annotated[int, Meta(ge=1, le=16 << 20)] = 1 << 20


class WaitParams(PaneParams):
    state: WaitState
    timeout_ms: Milliseconds
    after_seq: Id | None = None


class Acted(Closed, Generic[A]):
    action: A
    snapshot: Snapshot


class Place(Closed):
    window_id: int
    pane_id: int


class Focused(Closed):
    window_id: int
    pane_id: int | None


class WindowClosed(Closed):
    window_id: int
    closed: bool
    tabs_closed: int


class TabPlace(Closed):
    window_id: int
    tab_index: int


class TabClosed(TabPlace):
    closed: bool


class TabRenamed(TabPlace):
    name: str | None


class TabMoved(TabPlace):
    to_index: int


class PaneSplit(Place):
    source_pane_id: int


class PaneClosed(Place):
    closed: bool


class PaneZoomed(Place):
    zoomed: bool


class PaneResized(Place):
    ratio: float


class Typed(Place):
    submitted: bool
    input: Literal["paste"] | UnsetType = UNSET


class KeySent(Place):
    key: str
    repeat: int
    bytes_sent: int


class RunBegun(Place):
    run_id: int


class RunEnded(RunOutcome, frozen=True, kw_only=True):
    window_id: int
    pane_id: int


class RunResult(Closed):
    """`run` if the caller waited, else `action`."""

    snapshot: Snapshot
    action: RunBegun | UnsetType = UNSET
    run: RunEnded | UnsetType = UNSET


class Processes(Place):
    root_pid: int
    processes: list[ProcessView]


class Captured(Closed):
    encoding: Literal["utf-8", "utf-8-lossy"]
    total_bytes: int
    captured_bytes: int
    truncated: bool


class ExecResult(Closed):
    argv: list[str]
    execution: dict[str, str]
    exit_code: int | None
    success: bool
    timed_out: bool
    duration_ms: int
    stdout: str
    stderr: str
    capture: dict[str, Captured]
    stdout_is_tty: bool = False
    stderr_is_tty: bool = False


class Subscribed(Closed):
    subscription_id: int
    current_revision: int


class Description(Closed):
    app_version: str
    protocol: str
    protocol_version: int
    supported_versions: list[int]
    schema: str
    capabilities: list[str]
    features: list[str]
    env: dict[str, str | bool]
    commands: dict[str, list[str]]

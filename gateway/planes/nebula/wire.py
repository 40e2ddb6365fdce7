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
    """The base of the structs that refuse unknown fields."""


class Envelope(Closed):
    """The envelope of a request."""

    protocol: str
    version: int
    id: str
    token: str
    method: str
    params: Raw = msgspec.field(default_factory=lambda: Raw(b"{}"))


class Error(Closed, omit_defaults=True):
    """The code, message and details of a failure."""

    code: str
    message: str
    details: Any = None


class Response(Closed):
    """The envelope of a response, with either `result` or `error`."""

    protocol: Literal["nebula.runtime"]
    version: Literal[1]
    id: str
    ok: bool
    result: Any = UNSET
    error: Error | UnsetType = UNSET


class Event(Closed):
    """One snapshot, as it is sent to a subscriber."""

    protocol: Literal["nebula.runtime"]
    version: Literal[1]
    event: Literal["runtime.snapshot"]
    revision: int
    data: Snapshot


class Ignored(msgspec.Struct):
    """The parameters of a method that accepts any and uses none."""


class SubscribeParams(Closed):
    """The parameters of `events.subscribe`."""

    since_revision: Id | None = None


class WindowParams(Closed, kw_only=True):
    """The base of the parameters that may name a window."""

    window_id: Id | None = None


class NewTabParams(WindowParams):
    """The parameters of `tab.new`, `window.create`, `window.close` and `agents.list`."""

    cwd: str | None = None
    shell: str | None = None


class TabParams(WindowParams):
    """The parameters that select one tab."""

    tab_index: Id


class RenameParams(TabParams):
    """The parameters of `tab.rename`."""

    name: Annotated[str, Meta(max_length=256)]


class MoveParams(TabParams):
    """The parameters of `tab.move`."""

    to_index: Id


class FocusParams(WindowParams, kw_only=True):
    """The parameters of `window.focus`."""

    pane_id: Id | None = None


class SplitParams(FocusParams):
    """The parameters of `pane.split`."""

    direction: Direction


class PaneParams(WindowParams):
    """The parameters that select one pane."""

    pane_id: Id


class ZoomParams(PaneParams):
    """The parameters of `pane.zoom`."""

    zoomed: bool


class ResizeParams(PaneParams):
    """The parameters of `pane.resize`."""

    ratio: Annotated[float, Meta(ge=0.05, le=0.95)]


class TextParams(PaneParams):
    """The parameters of `pane.prompt` and `pane.paste`."""

    text: Text
    submit: bool = True


class ReadParams(PaneParams):
    """The parameters of `pane.read`."""

    lines: LineCount = 120


class Modifiers(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The modifier keys that are held with a key."""

    shift: bool = False
    alt: bool = False
    control: bool = False


class KeyParams(PaneParams):
    """The parameters of `pane.send_key`."""

    key: Key
    modifiers: Modifiers = Modifiers()
    repeat: Annotated[int, Meta(ge=1, le=64)] = 1


class RunParams(PaneParams):
    """The parameters of `pane.run`."""

    command: Text
    wait: bool = True
    timeout_ms: Milliseconds = 30_000


class ExecParams(PaneParams):
    """The parameters of `pane.exec`."""

    argv: Annotated[list[str], Meta(min_length=1, max_length=256)]
    timeout_ms: Milliseconds = 30_000
    max_output_bytes: Annotated[int, Meta(ge=1, le=16 << 20)] = 1 << 20


class WaitParams(PaneParams):
    """The parameters of `pane.wait`."""

    state: WaitState
    timeout_ms: Milliseconds
    after_seq: Id | None = None


class Acted(Closed, Generic[A]):
    """The result of a method that changes something: what it did, and a snapshot."""

    action: A
    snapshot: Snapshot


class Place(Closed):
    """The ids of a pane and of its window."""

    window_id: int
    pane_id: int


class Focused(Closed):
    """What `window.focus` did."""

    window_id: int
    pane_id: int | None


class WindowClosed(Closed):
    """What `window.close` did."""

    window_id: int
    closed: bool
    tabs_closed: int


class TabPlace(Closed):
    """The index of a tab, and the id of its window."""

    window_id: int
    tab_index: int


class TabClosed(TabPlace):
    """What `tab.close` did."""

    closed: bool


class TabRenamed(TabPlace):
    """What `tab.rename` did."""

    name: str | None


class TabMoved(TabPlace):
    """What `tab.move` did."""

    to_index: int


class PaneSplit(Place):
    """What `pane.split` did."""

    source_pane_id: int


class PaneClosed(Place):
    """What `pane.close` did."""

    closed: bool


class PaneZoomed(Place):
    """What `pane.zoom` did."""

    zoomed: bool


class PaneResized(Place):
    """What `pane.resize` did."""

    ratio: float


class Typed(Place):
    """What `pane.prompt` or `pane.paste` did."""

    submitted: bool
    input: Literal["paste"] | UnsetType = UNSET


class KeySent(Place):
    """What `pane.send_key` did."""

    key: str
    repeat: int
    bytes_sent: int


class RunBegun(Place):
    """A command that `pane.run` started and did not wait for."""

    run_id: int


class RunEnded(RunOutcome, frozen=True, kw_only=True):
    """The outcome of a command that `pane.run` waited for."""

    window_id: int
    pane_id: int


class RunResult(Closed):
    """The result of `pane.run`. It has `run` if the caller waited, else `action`."""

    snapshot: Snapshot
    action: RunBegun | UnsetType = UNSET
    run: RunEnded | UnsetType = UNSET


class Processes(Place):
    """The result of `pane.procs`."""

    root_pid: int
    processes: list[ProcessView]


class Captured(Closed):
    """How much of one output stream `pane.exec` kept, and how it was decoded."""

    encoding: Literal["utf-8", "utf-8-lossy"]
    total_bytes: int
    captured_bytes: int
    truncated: bool


class ExecResult(Closed):
    """The result of `pane.exec`."""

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
    """The result of `events.subscribe`."""

    subscription_id: int
    current_revision: int


class Description(Closed):
    """The result of `runtime.describe`."""

    app_version: str
    protocol: str
    protocol_version: int
    supported_versions: list[int]
    schema: str
    capabilities: list[str]
    features: list[str]
    env: dict[str, str | bool]
    commands: dict[str, list[str]]

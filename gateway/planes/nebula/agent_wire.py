"""The parameters and results of the agent methods and of `runtime.orchestrate`."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, UnsetType

from gateway.planes.nebula.wire import (
    Acted,
    Closed,
    Error,
    Id,
    LineCount,
    Milliseconds,
    Place,
    Text,
    WindowParams,
)
from gateway.services.agents.messages import DelegationView
from gateway.services.agents.roster import ManagedAgent
from gateway.services.repo.model import Worktree
from gateway.services.terminal import views

Name = Annotated[str, Meta(min_length=1, max_length=64)]
StepId = Annotated[str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_-]{0,63}$(?!\n)")]


class LaunchParams(WindowParams, kw_only=True):
    """The parameters that `agent.start` and `agent.fork` share."""

    name: Name
    kind: str
    resume_session_id: str | None = None
    profile: str | None = None  # gatewayd's own, for the owner.


class StartParams(LaunchParams, kw_only=True):
    """The parameters of `agent.start`."""

    pane_id: Id | None = None
    cwd: str | None = None


class ForkParams(LaunchParams, kw_only=True):
    """The parameters of `agent.fork`."""

    source_pane_id: Id | None = None
    source_cwd: str | None = None
    branch: str | None = None
    base: str | None = None
    path: str | None = None
    allow_dirty_source: bool = False

    def __post_init__(self) -> None:
        if self.source_pane_id is None and not self.source_cwd:
            raise ValueError("give `source_pane_id` or `source_cwd`")


class AgentParams(Closed, kw_only=True):
    """The parameters that select one agent, by its name or id."""

    agent: Annotated[str, Meta(min_length=1, max_length=128)]
    generation: views.Serial | None = None


class AgentTextParams(AgentParams):
    """The parameters of `agent.prompt` and `agent.paste`."""

    text: Text
    submit: bool = True


class DelegateParams(AgentParams):
    """The parameters of `agent.delegate`."""

    text: Text
    origin_pane_id: views.Serial


class AgentReadParams(AgentParams):
    """The parameters of `agent.read`."""

    lines: LineCount = 120


class AgentWaitParams(AgentParams):
    """The parameters of `agent.wait`."""

    generation: views.Serial
    state: views.WaitState
    timeout_ms: Milliseconds
    after_seq: Id | None = None


class AgentPane(Closed):
    """A pane with an agent in it, as `agents.list` reports it."""

    window_id: int
    tab_index: int
    tab_active: bool
    pane_id: int
    pane_active: bool
    title: str
    cwd: str
    branch: str
    ssh_destination: None
    agent: views.AgentView
    task_state: views.TaskState
    state_change_seq: int


class AgentList(Closed):
    """The result of `agents.list`."""

    revision: int
    agents: list[AgentPane]


class Started(Place):
    """The agent that `agent.start` or `agent.fork` started, and its pane."""

    agent: ManagedAgent
    worktree: Worktree | UnsetType = UNSET


class Addressed(Closed):
    """The agent that was sent some text."""

    agent: ManagedAgent
    input: Literal["paste"] | UnsetType = UNSET


class Delegated(Acted[Addressed]):
    """The result of `agent.delegate`."""

    delegation: DelegationView


class AgentFound(Closed):
    """The result of `agent.get`."""

    agent: ManagedAgent
    pane: views.PaneView | None


class AgentRead(Closed):
    """The result of `agent.read`."""

    agent: ManagedAgent
    read: views.PaneRead


class AgentSettled(Closed):
    """The result of `agent.wait`."""

    agent: ManagedAgent
    snapshot: views.Snapshot


class Target(Closed):
    """The pane that a step acts on: one given by its id, or the pane of an earlier step."""

    step: StepId | UnsetType = UNSET
    field: Literal["pane_id"] | UnsetType = UNSET
    pane_id: Id | UnsetType = UNSET
    window_id: Id | UnsetType | None = UNSET

    def __post_init__(self) -> None:
        given = {key for key in self.__struct_fields__ if getattr(self, key) is not UNSET}
        if given not in ({"step", "field"}, {"pane_id"}, {"pane_id", "window_id"}):
            raise ValueError("a target has `step` and `field`, or else `pane_id`")


class BaseStep(Closed, tag_field="op"):
    """The base of all steps of a workflow."""

    id: StepId


class NewTabStep(BaseStep, tag="new_tab"):
    """A step that opens a tab."""

    window_id: Id | None = None
    cwd: str | None = None


class FocusStep(BaseStep, tag="focus"):
    """A step that focuses a pane."""

    target: Target


class SplitStep(BaseStep, tag="split"):
    """A step that splits a pane."""

    direction: views.Direction
    window_id: Id | None = None
    target: Target | UnsetType = UNSET


class PromptStep(BaseStep, tag="prompt"):
    """A step that types a line into a pane."""

    target: Target
    text: Text
    submit: bool = True


class RunStep(BaseStep, tag="run"):
    """A step that runs a command in a pane's shell."""

    target: Target
    command: Text
    wait: bool = True
    timeout_ms: Milliseconds = 30_000
    tail_lines: LineCount | UnsetType = UNSET


class LaunchStep(BaseStep, tag="agent_launch"):
    """A step that starts an agent in a pane, and prompts it once it is ready."""

    target: Target
    name: Name
    kind: str
    initial_prompt: Text
    resume_session_id: str | None = None
    ready_timeout_ms: Milliseconds = 10_000


class WaitStep(BaseStep, tag="wait"):
    """A step that waits for a pane to reach a state."""

    target: Target
    state: views.WaitState
    timeout_ms: Milliseconds = 30_000
    tail_lines: LineCount | UnsetType = UNSET


Step = NewTabStep | FocusStep | SplitStep | PromptStep | RunStep | LaunchStep | WaitStep


class OrchestrateParams(Closed):
    """The parameters of `runtime.orchestrate`."""

    steps: Annotated[list[Step], Meta(min_length=1, max_length=32)]
    on_error: Literal["stop", "continue"] = "stop"


class StepReceipt(Closed):
    """The outcome of one step."""

    id: str
    op: str
    ok: bool = True
    duration_ms: int = 0
    action: dict[str, Any] | UnsetType = UNSET
    error: Error | UnsetType = UNSET


class Receipt(Closed):
    """The result of `runtime.orchestrate`."""

    workflow_id: str
    ok: bool
    duration_ms: int
    partial: bool
    completed: int
    failed_step: str | None
    steps: list[StepReceipt]

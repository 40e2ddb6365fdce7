"""The agents that gatewayd started, live and closed, and who may address them."""

import shlex
import time
from collections.abc import Iterator
from typing import Literal

import msgspec
import trio
from msgspec import UNSET, UnsetType

from gateway.core.authority import Authority
from gateway.core.errors import Hidden, Refused, Rule, invalid_params
from gateway.core.grants import Grant
from gateway.core.registry import Registry
from gateway.core.state import State
from gateway.core.tasks import Tasks
from gateway.services.repo.model import Worktree
from gateway.services.terminal.views import Serial, TaskState, View
from gateway.system.reasons import Reason

MAX_CLOSED_AGENTS = 1024
_RECORD_KIND = "agent"
_CLOSING_CODES = (
    Reason.AGENT_EXITED,
    Reason.AGENT_REPLACED,
    Reason.PANE_CLOSED,
    Reason.PANE_EXITED,
)
MAX_REASON_CHARACTERS = 500

Outcome = Literal["completed", "failed", "interrupted"]


class ManagedAgent(View, frozen=True):
    """An agent that gatewayd started, as callers are shown it."""

    agent_id: str
    generation: Serial
    name: str
    kind: str
    window_id: int
    pane_id: int
    active: bool
    observed: bool
    session_id: str | UnsetType = UNSET
    worktree: Worktree | UnsetType = UNSET
    closed_reason: str | UnsetType = UNSET


class Agent(msgspec.Struct, kw_only=True, eq=False):
    """The record of an agent that gatewayd started.

    It is stored in this form. A field may be added with a default; any other change needs a
    migration.
    """

    agent_id: str
    name: str
    generation: int
    kind: str
    workspace: str
    cwd: str
    profile: str
    lineage: list[str]  # The keys of its grant and of that grant's ancestors.
    sibling_group: str = msgspec.field(name="kin")  # Of its grant. `kin` is the stored name.
    worktree: Worktree | None = None
    window_id: int = 0
    pane_id: int = 0
    session_id: str | None = None
    observed: bool = False
    state: TaskState = "running"
    closed_reason: str | None = None
    outcome: Outcome | None = None  # Of its last turn, unless another is under way.
    failure: str | None = None
    changed_at: float | None = None  # When its state last changed, in Unix time.

    @property
    def grant_key(self) -> str:
        return self.lineage[0]

    def view(self) -> ManagedAgent:
        return ManagedAgent(
            agent_id=self.agent_id,
            generation=self.generation,
            name=self.name,
            kind=self.kind,
            window_id=self.window_id,
            pane_id=self.pane_id,
            active=not self.closed_reason,
            observed=self.observed,
            session_id=self.session_id or UNSET,
            worktree=self.worktree or UNSET,
            closed_reason=self.closed_reason or UNSET,
        )

    def require_active(self) -> None:
        if reason := self.closed_reason:
            code = Reason(reason) if reason in _CLOSING_CODES else Reason.AGENT_CLOSED
            raise Refused(code, self.describe_end(), self.view())

    def describe_end(self) -> str:
        """That it has ended, and what the user can do about it."""
        said = f"the agent {self.name!r} has ended ({self.closed_reason})"
        if self.closed_reason == Reason.AGENT_EXITED:
            said += f"; `gatewayd pane read {self.pane_id}` shows what it printed"
        if self.session_id:
            said += f"; `gatewayd agent resume {shlex.quote(self.name)}` starts it again"
        return said


class Roster:
    """The records of agents, in memory and in the state store."""

    def __init__(self, registry: Registry, state: State, tasks: Tasks) -> None:
        self._registry, self._state, self._tasks = registry, state, tasks
        self._by_grant: dict[str, Agent] = {}
        self._unsaved: set[Agent] = set()
        self._saving = trio.StrictFIFOLock()

    def __iter__(self) -> Iterator[Agent]:
        """Oldest first."""
        return iter(list(self._by_grant.values()))

    async def restore(self) -> None:
        for raw in await self._state.records(_RECORD_KIND):
            agent = msgspec.json.decode(raw, type=Agent)
            self._by_grant[agent.grant_key] = agent

    def of_grant(self, grant: Grant) -> Agent | None:
        return self.of_key(grant.record.key)

    def of_key(self, grant_key: str) -> Agent | None:
        return self._by_grant.get(grant_key)

    def latest(self, workspace: str, name: str) -> Agent | None:
        named = (a for a in reversed(self._by_grant.values()) if a.name == name)
        return next((agent for agent in named if agent.workspace == workspace), None)

    def add(self, agent: Agent) -> None:
        self._by_grant[agent.grant_key] = agent

    async def forget(self, agent: Agent) -> None:
        self._by_grant.pop(agent.grant_key, None)
        await self.save(agent)

    async def prune(self) -> None:
        ended = [agent for agent in self if not self._registry.by_key(agent.grant_key)]
        for agent in ended[:-MAX_CLOSED_AGENTS]:
            await self.forget(agent)

    async def save(self, agent: Agent) -> None:
        async with self._saving:
            self._unsaved.discard(agent)
            if agent.grant_key in self._by_grant:
                await self._state.put_record(
                    _RECORD_KIND, agent.grant_key, msgspec.json.encode(agent)
                )
            else:
                await self._state.delete_record(_RECORD_KIND, agent.grant_key)

    def save_soon(self, agent: Agent) -> None:
        """Save the agent in the background, so that no hook or wait is held up by the disk."""
        agent.changed_at = time.time()
        if agent not in self._unsaved:
            self._unsaved.add(agent)
            self._tasks.spawn("saving an agent", self._save_in_background, agent)

    async def _save_in_background(self, agent: Agent) -> None:
        with trio.CancelScope(shield=True):  # A stopping daemon still stores it.
            await self.save(agent)

    def sees(self, viewer: Authority, agent: Agent) -> bool:
        grant = viewer.grant
        if grant.is_owner:
            return agent.workspace == grant.workspace.path
        if holder := self._registry.by_key(agent.grant_key):
            return grant.governs(holder) or grant.is_sibling_of(holder)
        return grant.could_address(agent.lineage, agent.sibling_group)

    def select(
        self, viewer: Authority, selector: str, generation: int | None, *, closed_too: bool = False
    ) -> Agent:
        """The agent with this id, else with this name and generation, else the name's newest."""
        if not selector.strip() or len(selector.encode()) > 128:
            raise invalid_params("`agent` is not blank, and at most 128 bytes")
        named = [a for a in self if selector in (a.agent_id, a.name) and a.pane_id]
        found = [agent for agent in named if self.sees(viewer, agent)]
        chosen = (
            [agent for agent in found if agent.agent_id == selector]
            or [agent for agent in found if agent.generation == generation]
            or [agent for agent in found if closed_too or not agent.closed_reason]
        )
        if not chosen:
            message = found[-1].describe_end() if found else f"there is no agent {selector!r}"
            if not found and not viewer.grant.is_owner:
                message += " among your descendants and the siblings that have your rights"
            if any(not other.closed_reason for other in named if other not in found):
                raise Hidden(Reason.AGENT_NOT_FOUND, message, Rule("own_panes", subject=selector))
            raise Refused(Reason.AGENT_NOT_FOUND, message)
        agent = chosen[-1]
        if generation not in (None, agent.generation):
            details = {
                "agent_id": agent.agent_id,
                "expected_generation": generation,
                "actual_generation": agent.generation,
            }
            message = f"{agent.name!r} is generation {agent.generation}, not {generation}"
            raise Refused(Reason.AGENT_IDENTITY_MISMATCH, message, details)
        if not closed_too:
            agent.require_active()
        return agent

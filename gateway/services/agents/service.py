"""The agents service: starting, forking and resuming agents, and talking to them."""

import os
import sqlite3
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import count

from msgspec import UNSET

from gateway.core.audit import AuditLog
from gateway.core.authority import Authority
from gateway.core.config import AgentKind
from gateway.core.errors import GatewayError, Refused, invalid_params
from gateway.core.grants import Grant
from gateway.core.registry import Registry
from gateway.core.settings import Settings
from gateway.core.state import State
from gateway.core.tasks import Tasks, open_tasks
from gateway.core.text import readable
from gateway.services.agents.detection import AgentEvent, Detection, StateChanged
from gateway.services.agents.hooks import HookReport, read_report, reply_with
from gateway.services.agents.kinds import identify, kind_called, launch_command
from gateway.services.agents.messages import AgentMessages, DelegationView, Settled
from gateway.services.agents.notifications import Notifier
from gateway.services.agents.resume import has_same_rights, original_grant
from gateway.services.agents.roster import Agent, Roster
from gateway.services.agents.start import Starter, StartOptions, StartRequest, root_for
from gateway.services.agents.state import AgentState
from gateway.services.agents.turns import Turns
from gateway.services.history.service import History
from gateway.services.memory.briefing import Briefings
from gateway.services.memory.service import Memories
from gateway.services.notices import Notices
from gateway.services.repo.model import ForkRequest, Survey, Worktree
from gateway.services.repo.service import Repositories
from gateway.services.sandbox.briefing import read_briefing
from gateway.services.sandbox.service import Sandboxes, start_directory
from gateway.services.sandbox.watch import SandboxWatch
from gateway.services.terminal.handles import PaneControl, PaneReader
from gateway.services.terminal.service import Terminals
from gateway.services.terminal.views import PaneRead, ProcessView, Snapshot, WaitState
from gateway.system.errors import HostError
from gateway.system.launcher import Launcher
from gateway.system.reasons import Reason


class Agents:
    """The agents service, which is the planes' one way to the rest of this package.

    Every method acts for the authority that it is given, and sees only what that may.
    """

    def __init__(
        self,
        settings: Settings,
        log: AuditLog,
        registry: Registry,
        state: State,
        launcher: Launcher,
        terminals: Terminals,
        sandboxes: Sandboxes,
        repositories: Repositories,
        memories: Memories,
        watch: SandboxWatch,
        notices: Notices,
        history: History,
        tasks: Tasks,
    ) -> None:
        self._settings = settings
        self._registry = registry
        self._state = state
        self._terminals = terminals
        self._repositories = repositories
        self._briefings = Briefings(memories)
        self._observation = terminals.observation()
        self._roster = Roster(registry, state, tasks)
        self._detection = Detection(settings, log, registry, self._observation, self._roster, tasks)
        self._starter = Starter(
            settings,
            registry,
            state,
            terminals,
            sandboxes,
            launcher,
            history,
            self._roster,
            self._detection,
        )
        self._turns = Turns(history)
        self._messages = AgentMessages(
            settings, log, terminals, self._detection, self._turns, tasks
        )
        self._notifier = Notifier(settings, log, notices)
        self._watch, self._tasks = watch, tasks

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self._roster.restore()
        # Before `_restore`, which takes a shell that is still starting for its agent.
        await self._repositories.undo_interrupted_forks(self._abandon_unless_started)
        with (
            self._observation.subscribed(self._detection.on_terminal_event),
            self._detection.subscribed(self._turns.on_agent_event),
            self._detection.subscribed(self._messages.on_agent_event),
            self._detection.subscribed(self._notifier.on_agent_event),
            self._detection.subscribed(self._after_each_turn),
        ):
            self._observation.when_adopted(self._restore)
            try:
                yield
            finally:
                self._messages.drop_delegations()

    async def _abandon_unless_started(self, worktree: Worktree) -> bool:
        """End the grant of a fork that a crash cut short, unless its agent was seen to run.

        Returns whether the worktree is unused now.
        """
        for agent in [agent for agent in self._roster if agent.worktree == worktree]:
            if grant := self._registry.by_key(agent.grant_key):
                if agent.observed:
                    return False
                await self._registry.end(grant, "finished")
        return True

    def _restore(self) -> None:
        self._detection.restore()
        # A crash may have kept the end of a turn from being recorded.
        for shell, agent_state in self._detection.states.items():
            if agent_state.state != "running":
                self._turns.follow(shell.grant, agent_state)
        for agent in self._roster:
            if agent.closed_reason and (grant := self._registry.by_key(agent.grant_key)):
                self._turns.agent_left(grant)

    def _after_each_turn(self, event: AgentEvent) -> None:
        if isinstance(event, StateChanged) and event.agent_state.state in ("idle", "finished"):
            self._tasks.spawn("looking at a turn", self._watch.after_command, event.shell.grant)

    def check_kind(self, kind: str, session_id: str | None) -> None:
        """Refuse a kind that nobody could start, or resume."""
        launch_command(self._settings.config, kind, session_id)

    def unused_name(self, caller: Authority, kind: str) -> str:
        """The kind's name, with a number if an agent that can still be resumed has had that."""
        kind, _ = launch_command(self._settings.config, kind, None)
        workspace = caller.grant.workspace.path
        names = (f"{kind}-{number}" if number > 1 else kind for number in count(1))
        new = (name for name in names if not self._roster.latest(workspace, name))
        return self._registry.first_unused(caller.grant.owner, new)

    def validate(
        self,
        caller: Authority,
        name: str,
        kind: str,
        session_id: str | None,
        profile: str | None,
        options: StartOptions | None = None,
    ) -> StartRequest:
        """Check and build the request for `start` or `fork`. Nothing is made or ended yet."""
        return self._starter.validate(
            caller, name, kind, session_id, profile, options or StartOptions()
        )

    async def start(self, request: StartRequest, cwd: str | None, window_id: int | None) -> Agent:
        cwd = start_directory(request.parent, cwd)
        root = root_for(request.parent, cwd)
        return await self._starter.start_in_new_tab(request, root, cwd, window_id)

    async def start_in_pane(self, request: StartRequest, pane: PaneControl) -> Agent:
        return await self._starter.start_in_pane(request, pane)

    async def fork(
        self,
        request: StartRequest,
        source: PaneControl | str,
        how: ForkRequest,
        window_id: int | None,
    ) -> tuple[Agent, Worktree]:
        """Start an agent on a new branch of the checkout at `source`, in a new worktree."""
        if isinstance(source, PaneControl):
            if not os.path.isdir(source.shell.cwd):
                raise Refused(
                    Reason.CWD_UNAVAILABLE, "the source pane's directory is gone", source.place
                )
            source = source.shell.cwd
        if not source.startswith("/"):
            raise invalid_params("`source_cwd` must be absolute")
        caller, name = request.parent, request.grant.name
        source = start_directory(caller, source)
        async with self._repositories.forking(caller, name, source, how) as (worktree, root):
            agent = await self._starter.start_in_new_tab(request, root, root, window_id, worktree)
        return agent, worktree

    async def resume(
        self, caller: Authority, name: str, profile: str | None, options: StartOptions
    ) -> Agent:
        """Start an ended agent in its directory and session: as it was, or else with `profile`."""
        agent = self._roster.select(caller, name, None, closed_too=True)
        if agent.session_id is None:
            message = f"{name!r} never reported a session id, so start a new one"
            if agent.worktree:
                message += ", after `gatewayd agent discard` if it is to have the same branch"
            raise Refused(Reason.AGENT_RESUME_UNSUPPORTED, message)
        if not os.path.isdir(agent.cwd):
            message = f"{name!r} cannot be resumed, since its folder {agent.cwd} is gone"
            raise Refused(Reason.ACTION_FAILED, message)
        record = await self._state.find_grant(agent.grant_key)
        if not caller.grant.is_owner:
            options = options._replace(environ=None)
        if profile or (record and has_same_rights(caller.grant, record)):
            request = self.validate(
                caller, agent.name, agent.kind, agent.session_id, profile, options
            )
            return await self.start(request, agent.cwd, None)
        parent, grant = original_grant(self._settings, self._registry, caller, agent, record)
        request = self._starter.validate(
            parent, agent.name, agent.kind, agent.session_id, grant, options
        )
        return await self._starter.start_in_new_tab(request, grant.root, agent.cwd, None)

    def select(
        self, viewer: Authority, selector: str, generation: int | None, *, closed_too: bool = False
    ) -> Agent:
        return self._roster.select(viewer, selector, generation, closed_too=closed_too)

    def newest_of_each_name(self, viewer: Authority) -> list[Agent]:
        """The newest agent of each name that the viewer sees, ended or not."""
        seen = (
            agent for agent in self._roster if agent.pane_id and self._roster.sees(viewer, agent)
        )
        return list({agent.name: agent for agent in seen}.values())

    def of_all_workspaces(self) -> list[Agent]:
        """The newest of each name, for the user, who may see them all."""
        served = (a for a in self._roster if a.pane_id and a.workspace in self._registry.owners)
        return list({(agent.workspace, agent.name): agent for agent in served}.values())

    async def read(self, viewer: Authority, agent: Agent, lines: int) -> PaneRead:
        return await self._messages.reader(viewer, agent).read(lines)

    async def type(
        self,
        typist: Authority,
        agent: Agent,
        text: str,
        *,
        submit: bool = True,
        paste: bool = False,
    ) -> Snapshot:
        return await self._messages.type(typist, agent, text, submit=submit, paste=paste)

    async def answer(self, typist: Authority, agent: Agent, keys: Sequence[str]) -> None:
        await self._messages.answer(typist, agent, keys)

    async def delegate(
        self, caller: Authority, origin: PaneControl, target: Agent, text: str
    ) -> tuple[DelegationView, Snapshot]:
        return await self._messages.delegate(caller, origin, target, text)

    async def wait(
        self,
        viewer: Authority,
        agent: Agent,
        state: WaitState,
        after_seq: int | None,
        seconds: float,
    ) -> Snapshot:
        return await self._messages.wait(viewer, agent, state, after_seq, seconds)

    async def wait_for_several(
        self,
        viewer: Authority,
        agents: Sequence[Agent],
        state: WaitState,
        after_seq: int | None,
        seconds: float,
        *,
        any_one: bool,
    ) -> list[Settled]:
        return await self._messages.wait_for_several(
            viewer, agents, state, after_seq, seconds, any_one=any_one
        )

    async def wait_ready(self, viewer: Authority, agent: Agent, deadline: float) -> None:
        await self._messages.wait_ready(viewer, agent, deadline)

    async def hook(
        self, reporter: Authority, pane_id: int, kind_name: str, payload: bytes
    ) -> bytes:
        """Take in what an agent reports of itself. Returns what its hook prints.

        Under `gatewayd run` it has no pane, and `pane_id` is 0.
        """
        pane = self._terminals.own_pane_reader(reporter, pane_id) if pane_id else None
        kind = kind_called(self._settings.config, kind_name)
        if kind is None:
            raise invalid_params("the hook names no known kind of agent")
        report = read_report(payload)
        if pane and not report.only_asks:
            self._detection.on_hook(pane.shell, kind, report)
        elif not pane:
            self._turns.on_hook_in_run(reporter.grant, report)
        agent_state = self._detection.states.get(pane.shell) if pane else None
        context = ""
        session = pane_id, kind
        if _is_time_to_brief(self._settings.config.kinds[kind], report, agent_state):
            parts = read_briefing(reporter.grant), await self._briefings.first(reporter, session)
            context = "\n\n".join(filter(None, parts))
        elif report.only_asks or (report.native and report.effect == "prompt"):
            # Even if the memories fail, the turn still needs its checkpoint.
            with suppress(GatewayError, sqlite3.Error, HostError):
                context = await self._briefings.rule_changes(reporter, session)
        return reply_with(
            report, context, await self._turns.wait_for_checkpoint(reporter.grant, report)
        )

    async def processes_in(self, pane: PaneReader) -> list[ProcessView]:
        """The pane's shell and its descendants, with those that are agents marked."""
        return [
            ProcessView(
                pid=process.pid,
                parent_pid=process.parent,
                executable=readable(process.executable),
                display_name=readable(os.path.basename(process.name)),
                depth=process.depth,
                agent_kind=identify(self._settings.config, process.argv) or UNSET,
            )
            for process in await pane.processes()
        ]

    async def survey_worktrees(self, owner: Authority, *, clean: bool) -> list[Survey]:
        """The worktrees of forks. With `clean`, those that hold no work are removed."""
        return await self._repositories.survey_worktrees(owner, self.folders_in_use, clean=clean)

    def folders_in_use(self, but: Grant | None = None) -> list[str]:
        """The folders that grants and panes are in, apart from one grant and its descendants."""
        roots = [(grant, grant.root.path) for grant in self._registry.grants()]
        panes = [(shell.grant, shell.cwd) for shell in self._observation.shells().values()]
        return [folder for grant, folder in roots + panes if not (but and but.governs(grant))]

    def last_in_worktree(self, viewer: Authority, path: str) -> Agent | None:
        """The newest agent that was started or resumed in a fork's worktree."""
        seen = (agent for agent in reversed(list(self._roster)) if self._roster.sees(viewer, agent))
        return next((a for a in seen if a.pane_id and a.worktree and a.worktree.path == path), None)


def _is_time_to_brief(kind: AgentKind, report: HookReport, agent_state: AgentState | None) -> bool:
    """Whether to answer this hook with the briefing, which is given once in each session.

    In a resumed session, Codex and Gemini CLI have kept the last briefing. Gemini CLI drops what it
    is given at a start after `/clear`, so it gets the briefing with a prompt.
    """
    is_kept = report.is_resumed and kind.wiring in ("codex", "gemini")
    is_start = report.effect == "start" and not is_kept
    if agent_state and kind.wiring == "gemini" and agent_state.session_id == report.session_id:
        is_due = agent_state.owes_briefing and report.effect == "prompt"
        agent_state.owes_briefing = is_start or (
            agent_state.owes_briefing and not is_due and not is_kept
        )
        return is_due
    return is_start


@asynccontextmanager
async def open_agents(
    settings: Settings,
    log: AuditLog,
    registry: Registry,
    state: State,
    launcher: Launcher,
    terminals: Terminals,
    sandboxes: Sandboxes,
    repositories: Repositories,
    memories: Memories,
    watch: SandboxWatch,
    notices: Notices,
    history: History,
) -> AsyncIterator[Agents]:
    """Run the service, with the agents in adopted panes known again and half-made forks undone."""
    async with open_tasks(log) as tasks:
        agents = Agents(
            settings,
            log,
            registry,
            state,
            launcher,
            terminals,
            sandboxes,
            repositories,
            memories,
            watch,
            notices,
            history,
            tasks,
        )
        async with agents.running():
            yield agents

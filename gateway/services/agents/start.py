"""Starting an agent: a child grant, a shell under that grant, and the command typed into it.

In a new worktree, the project's `setup` command runs first.
"""

import codecs
import os
import shlex
import shutil
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple

import trio
from trio.lowlevel import FdStream

from gateway.core.authority import Authority
from gateway.core.config import Action, Extras, Project
from gateway.core.errors import Denied, Refused, Rule, invalid_params
from gateway.core.grants import Amendment, Grant, check_name
from gateway.core.progress import Progress, no_progress
from gateway.core.registry import NewGrant, Registry
from gateway.core.settings import Settings
from gateway.core.state import State
from gateway.core.text import readable
from gateway.services.agents.detection import Detection
from gateway.services.agents.kinds import launch_command
from gateway.services.agents.roster import Agent, Roster
from gateway.services.agents.wiring import Wiring
from gateway.services.history.service import History
from gateway.services.network.service import check_network_options
from gateway.services.repo import layout
from gateway.services.repo.model import Worktree
from gateway.services.sandbox.service import Sandboxes, start_directory, without_terminal
from gateway.services.terminal.handles import PaneControl
from gateway.services.terminal.keyboard import Typing
from gateway.services.terminal.service import Terminals
from gateway.system.launcher import Launcher
from gateway.system.reasons import Reason

_MAX_TYPED_CHARACTERS = 600
_LAUNCH_SECONDS = 10
_NOT_RUNNABLE = (126, 127)  # The shell's exit codes.
_SETUP_OUTPUT_CHARACTERS = (
    2000  # Of the `setup` command's output, for a caller who was not shown that.
)
_PIPE_GRACE_SECONDS = 0.5


class StartOptions(NamedTuple):
    """The options that the command line has for starting an agent, beyond the Nebula API's."""

    arguments: Sequence[str] = ()
    read: Sequence[str] = ()
    write: Sequence[str] = ()
    ttl: float | None = None
    environ: Mapping[str, str] | None = None  # The caller's. Only the owner's counts.
    must_run: bool = False  # Fail, and leave nothing, if the program cannot be run.
    extras: Extras = Extras()  # Only the owner may give any.
    progress: Progress = no_progress
    publishes: bool = False  # Ports will be published as soon as it has started.


@dataclass(frozen=True)
class StartRequest:
    """A request to start an agent that has been vetted. The grant's root is chosen later."""

    parent: Authority
    grant: NewGrant
    kind: str
    command: list[str]
    session_id: str | None
    options: StartOptions


class Starter:
    """The starter of agents. It vets a request, and then carries it out or leaves nothing of it."""

    def __init__(
        self,
        settings: Settings,
        registry: Registry,
        state: State,
        terminals: Terminals,
        sandboxes: Sandboxes,
        launcher: Launcher,
        history: History,
        roster: Roster,
        detection: Detection,
    ) -> None:
        self._settings = settings
        self._registry = registry
        self._state = state
        self._terminals = terminals
        self._sandboxes = sandboxes
        self._launcher = launcher
        self._history = history
        self._roster = roster
        self._detection = detection
        self._numbers = count(1)
        self._claimed: set[int] = set()  # An agent is being started in each of these panes.

    def _child_of(self, parent: Authority, name: str, profile_name: str | None) -> NewGrant:
        """The grant that an agent gets: any profile from the owner, and from others their own."""
        grant, config = parent.grant, self._settings.config
        if grant.is_owner:
            workspace = grant.workspace.path
            profile_name = (
                profile_name or config.project(workspace).profile or config.agents.profile
            )
            profile = config.profile_in(workspace, profile_name)
            return NewGrant(name, profile_name, profile, parent.root.path)
        if profile_name not in (None, grant.record.profile_name):
            raise Denied(
                Reason.OWNER_ONLY,
                "a grant passes on its own profile (rule: no way up); ask the owner",
                Rule("no_way_up", subject=profile_name),
            )
        return NewGrant(name, grant.record.profile_name, grant.record.profile, grant.root.path)

    def validate(
        self,
        parent: Authority,
        name: str,
        kind: str,
        session_id: str | None,
        rights: NewGrant | str | None,
        options: StartOptions,
    ) -> StartRequest:
        """Check a request to start an agent.

        `rights` is the grant itself, or else the name of the profile that the caller wants.
        """
        check_name(name)
        kind, command = launch_command(self._settings.config, kind, session_id)
        parent.require_kind(kind)
        if earlier := self._registry.by_name(parent.grant.owner, name):
            self._require_replaceable(parent.grant, earlier)
        grant = rights if isinstance(rights, NewGrant) else self._child_of(parent, name, rights)
        if options.read or options.write:
            grant = grant._replace(profile=grant.profile.narrowed(options.read, options.write))
        if options.extras or options.publishes:
            parent.require_owner("giving an agent a mount, a secret, a host or a port")
            more = Amendment(extras=options.extras)
            more.check()
            grant = grant._replace(amendment=more.applied_to(grant.amendment))
            profile = grant.amendment.applied_to(grant.profile)
            check_network_options(
                grant.profile_name, profile, options.extras, publishes=options.publishes
            )
        if any("\0" in word for word in options.arguments):
            raise invalid_params("an argument of the agent's has a NUL")
        if not parent.grant.is_owner:  # Its variables would choose mounts and programs.
            options = options._replace(environ=None)
        environ = without_terminal(options.environ or self._sandboxes.environment_of(parent.grant))
        if grant.profile.trusted and parent.rules.trusted:
            command[0] = self._trusted_program(command[0], environ)
        elif options.must_run and "/" not in command[0]:
            path = grant.profile.env.get("PATH", environ.get("PATH", os.defpath))
            is_absolute = all(entry.startswith("/") for entry in path.split(":"))
            if is_absolute and not shutil.which(command[0], path=path):
                raise _not_installed(kind, f"there is no {command[0]!r} on your PATH")
        grant = grant._replace(agent_kind=kind, ttl=options.ttl or grant.ttl)
        return StartRequest(parent, grant, kind, command, session_id, options)

    def _trusted_program(self, program: str, environ: Mapping[str, str]) -> str:
        """The word that runs `program`, and not a copy that an agent has planted.

        This is for a shell without a sandbox, whose PATH may lead into what agents can write.
        """
        programs = self._settings.programs
        path = programs.environment(environ)["PATH"]
        if "/" not in program and path == environ.get("PATH"):
            return program
        if found := programs.find(shutil.which(program, path=path) or program):
            return found
        programs.refuse_planted(program)
        return program  # The shell's start-up files may know of it.

    def _require_replaceable(self, parent: Grant, earlier: Grant) -> None:
        """Refuse unless `earlier` is an ended agent's grant: starting under its name ends it."""
        agent = self._roster.of_grant(earlier)
        has_ended = earlier.ended or (agent and agent.closed_reason)
        if earlier is parent or not parent.governs(earlier) or not has_ended:
            message = (
                f"an agent or grant is called {earlier.name!r} already; stop or revoke it first"
            )
            raise Refused(Reason.AGENT_NAME_CONFLICT, message)

    async def start_in_new_tab(
        self,
        request: StartRequest,
        root: str,
        cwd: str,
        window_id: int | None,
        worktree: Worktree | None = None,
    ) -> Agent:
        parent = request.parent
        window = self._terminals.window_for(parent, window_id)
        with ExitStack() as claims:

            async def open_pane(grant: Grant) -> PaneControl:
                pane = await self._terminals.new_tab_in(window, parent.as_descendant(grant), cwd)
                self._claim(pane, claims)
                await pane.name_tab(grant.name)
                return pane

            return await self._start(request, root, cwd, worktree, open_pane)

    async def start_in_pane(self, request: StartRequest, pane: PaneControl) -> Agent:
        """Start the agent in an existing pane, whose shell gives way to one of the new grant."""
        with ExitStack() as claims:
            self._claim(pane, claims)
            if await pane.is_busy():
                raise _occupied(pane)
            cwd, last_holder = pane.directory(), pane.grant
            cwd = start_directory(request.parent, cwd)
            earlier = self._detection.agent_in(pane.shell)
            self._detection.close(earlier, "agent_replaced")
            if not earlier or last_holder is request.parent.grant:
                return await self._take_over(request, pane, cwd)
            pane = await pane.park()  # An agent's grant would take its pane with it.
            try:
                await self._registry.end(last_holder, "finished")
                return await self._take_over(request, pane, cwd)
            except BaseException:
                pane.abandon()
                raise

    async def _take_over(self, request: StartRequest, pane: PaneControl, cwd: str) -> Agent:
        root = root_for(request.parent, cwd)
        return await self._start(request, root, cwd, None, partial(pane.hand_over, cwd=cwd))

    def _claim(self, pane: PaneControl, claims: ExitStack) -> None:
        if pane.id in self._claimed or pane.shell in self._detection.launching:
            raise _occupied(pane)
        self._claimed.add(pane.id)
        claims.callback(self._claimed.remove, pane.id)

    async def _start(
        self,
        request: StartRequest,
        root: str,
        cwd: str,
        worktree: Worktree | None,
        get_pane: Callable[[Grant], Awaitable[PaneControl]],
    ) -> Agent:
        validate = partial(self._require_replaceable, request.parent.grant)
        made = await self._registry.grant(
            request.parent, request.grant._replace(root=root), validate
        )
        grant = made.grant
        try:
            with grant.hold("agent.start"):
                if request.options.environ:
                    self._sandboxes.remember_environment(grant, request.options.environ)
                progress = request.options.progress
                project = self._settings.config.project(grant.workspace.path)
                if worktree and project.setup:
                    await run_project_setup(
                        self._launcher, self._sandboxes, made, project, progress
                    )
                made.require(Action.TERMINAL)
                await self._history.before_work(grant, progress, continues=bool(request.session_id))
                agent = await self._record(request, grant, cwd, worktree)
                pane = await get_pane(grant)
                agent.window_id, agent.pane_id = pane.window_id, pane.id
                await self._roster.save(agent)
                launching = partial(self._detection.launching.add, pane.shell)
                await pane.prompt(self._command_line(request, grant), Typing(on_submit=launching))
                if request.options.must_run:
                    await self._require_running(request, pane)
        except BaseException:
            with trio.CancelScope(shield=True):
                await self._abandon(grant)
            raise
        return agent

    def _command_line(self, request: StartRequest, grant: Grant) -> str:
        """The line to type. What is long, or is quoted differently by each shell, is a script."""
        environ, arguments = self._sandboxes.environment_of(grant), request.options.arguments
        wiring = Wiring(self._settings.paths, grant, request.kind, environ)
        wired = wiring.of(self._settings.config.kinds[request.kind], arguments)
        line = shlex.join([*request.command, *wired.arguments, *arguments])
        is_plain = len(line) <= _MAX_TYPED_CHARACTERS and line.isprintable() and "\\" not in line
        if is_plain and not wired.env:
            return line
        exports = [f"export {name}={shlex.quote(value)}" for name, value in wired.env.items()]
        script = "\n".join([*exports, f"exec {line}\n"])
        return shlex.join(["/bin/sh", str(grant.files.write("start-agent", script.encode()))])

    async def _require_running(self, request: StartRequest, pane: PaneControl) -> None:
        detection, shell = self._detection, pane.shell

        def has_come_or_gone() -> bool | None:
            return None if detection.is_still_launching(shell) else True

        with trio.move_on_after(_LAUNCH_SECONDS):
            await self._terminals.until(has_come_or_gone)
        if shell not in detection.launching and shell.state.status in _NOT_RUNNABLE:
            lines, _ = await pane.last_lines(3)
            raise _not_installed(request.kind, " ".join(lines[-2:-1]))

    async def _record(
        self, request: StartRequest, grant: Grant, cwd: str, worktree: Worktree | None
    ) -> Agent:
        workspace = grant.workspace.path
        earlier = self._roster.latest(workspace, grant.name)
        if earlier and earlier.worktree and earlier.worktree.path == grant.root.path:
            worktree = worktree or earlier.worktree
        agent = Agent(
            agent_id=f"agent-{os.getpid()}-{next(self._numbers)}",
            name=grant.name,
            generation=await self._state.next_number(f"agent\n{grant.name}\n{workspace}"),
            kind=request.kind,
            workspace=workspace,
            cwd=readable(cwd),
            profile=grant.record.profile_name,
            lineage=[holder.record.key for holder in grant.lineage],
            sibling_group=grant.sibling_group,
            worktree=worktree,
            session_id=request.session_id,
        )
        self._roster.add(agent)
        await self._roster.save(agent)
        await self._roster.prune()
        return agent

    async def _abandon(self, grant: Grant) -> None:
        agent = self._roster.of_grant(grant)
        self._detection.close(agent, "launch_failed")
        await self._registry.end(grant, "finished")
        if agent and not agent.pane_id:
            await self._roster.forget(agent)


def root_for(parent: Authority, cwd: str) -> str:
    """The root of an agent that starts in `cwd`. Only a trusted grant may change checkout."""
    if parent.rules.trusted:
        checkout = layout.checkout_within(parent.grant.workspace.path, cwd)
        if checkout:
            return checkout
    return parent.grant.root.path


def _occupied(pane: PaneControl) -> Refused:
    return Refused(Reason.RUN_IN_PROGRESS, f"pane {pane.id} is running something", pane.place)


def _not_installed(kind: str, cause: str) -> Refused:
    message = f"{kind} cannot be started: {cause}. Install it, or set kinds.{kind}.command"
    return Refused(Reason.AGENT_NOT_INSTALLED, message)


async def run_project_setup(
    launcher: Launcher, sandboxes: Sandboxes, agent: Authority, project: Project, progress: Progress
) -> None:
    """Run the project's `setup` command in a new worktree, in the sandbox of the agent to come.

    Whatever the command leaves running ends with it.
    """
    plan = await sandboxes.plan_launch(agent, sandboxes.environment_of(agent.grant))
    output_tail = ""

    async def pass_on(stream: FdStream) -> None:
        nonlocal output_tail
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        while chunk := await stream.receive_some():
            text = decoder.decode(chunk)
            output_tail = (output_tail + text)[-_SETUP_OUTPUT_CHARACTERS:]
            async with progress_lock:
                with trio.CancelScope(shield=child.has_exited()):  # Never send half of a frame.
                    await progress(text)

    await progress(f"gatewayd: setting up {agent.root.path}: {project.setup}\n")
    argv = ["/bin/sh", "-c", project.setup]
    progress_lock = trio.Lock()
    async with (
        launcher.spawn(plan, argv, agent.root.path) as child,
        trio.open_nursery() as pipes,
    ):
        child.stdin.close()
        pipes.start_soon(pass_on, child.stdout)
        pipes.start_soon(pass_on, child.stderr)
        with trio.move_on_after(project.setup_seconds) as timer:
            await child.wait_exited()
        child.kill_group()
        async with progress_lock:
            pipes.cancel_scope.relative_deadline = _PIPE_GRACE_SECONDS
    if timer.cancelled_caught or child.status:
        how = f"exited with {child.status}"
        if timer.cancelled_caught:
            how = f"took over {project.setup_seconds:g} s (`setup_seconds`)"
        message = f"the workspace's `setup` command {how}, so the agent was not started"
        raise Refused(Reason.SETUP_FAILED, message, {"output": output_tail})

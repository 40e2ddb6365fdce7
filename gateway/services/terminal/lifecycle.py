"""Opening panes, giving them to another grant, and closing them."""

import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import NamedTuple

import msgspec
import trio

from gateway.core.authority import Authority
from gateway.core.errors import GatewayError, Refused
from gateway.core.grants import Grant
from gateway.core.settings import Settings
from gateway.core.state import State
from gateway.core.tasks import Tasks
from gateway.core.text import readable
from gateway.services.grant_processes import GrantProcesses
from gateway.services.sandbox.service import Sandboxes, start_directory
from gateway.services.terminal import layout
from gateway.services.terminal.activity import store_record_command
from gateway.services.terminal.pane import NewShell, Pane, PaneRecord, PlannedSandbox, Shell
from gateway.services.terminal.server import SESSION
from gateway.services.terminal.shells import SHELLS, ShellCommand, find_shell, integrate
from gateway.services.terminal.tmux_panes import list_panes
from gateway.services.terminal.tmux_sync import TmuxSync
from gateway.system import process_trees, ttys
from gateway.system.errors import HostError
from gateway.system.kill import Targets, end_in_time
from gateway.system.launcher import Launcher
from gateway.system.paths import PANE_VARIABLE
from gateway.system.process_identity import identify
from gateway.system.reasons import Reason
from gateway.system.sandbox import LaunchPlan, Sandbox
from gateway.system.tmux import TmuxGone, TmuxRefused

MAX_PANES = 512
MAX_PANES_PER_GRANT = 256  # With those of its descendants, unless it is the owner.
MAX_PANES_PER_TAB = 64
_NOT_BUSY = SHELLS | {"git"}
_START_ATTEMPTS = 3


class _Prepared(NamedTuple):
    """A shell that is ready for tmux to start."""

    authority: Authority
    record: PaneRecord
    command: ShellCommand
    cwd: str
    plan: LaunchPlan
    planned: PlannedSandbox | None


class PaneLifecycle:
    """The operations that open, split, hand over and close panes.

    The slow part of a launch, planning its sandbox, is done before the tmux lock is taken.
    """

    def __init__(
        self,
        settings: Settings,
        state: State,
        tmux_sync: TmuxSync,
        launcher: Launcher,
        sandboxes: Sandboxes,
        processes: GrantProcesses,
        tasks: Tasks,
    ) -> None:
        self._settings = settings
        self._state = state
        self._tmux_sync = tmux_sync
        self._table = tmux_sync.table
        self._server = tmux_sync.server
        self._launcher = launcher
        self._sandboxes = sandboxes
        self._processes = processes
        self._tasks = tasks

    async def _prepare(
        self, authority: Authority, cwd: str | None, shell: str | None, pane_id: int | None = None
    ) -> _Prepared:
        cwd = start_directory(authority, cwd)
        mark = secrets.token_hex(6)
        program = find_shell(self._settings.programs, shell, self._settings.config.terminal.shell)
        environ = self._sandboxes.environment_of(authority.grant) if authority.rules.trusted else {}
        command = integrate(program, mark, environ)
        pane_id = pane_id or await self._state.next_number("pane")
        record = PaneRecord(
            id=pane_id,
            grant=authority.grant.record.key,
            mark=mark,
            integrated=command.integrated,
            cwd=readable(cwd),
        )
        plan, planned = await self._plan(authority, pane_id)
        return _Prepared(authority, record, command, cwd, plan, planned)

    async def _plan(
        self, authority: Authority, pane_id: int
    ) -> tuple[LaunchPlan, PlannedSandbox | None]:
        rules = authority.rules
        environ = self._sandboxes.environment_of(authority.grant)
        found = await self._sandboxes.plan_launch(authority, environ, pane_id=pane_id)
        return found, PlannedSandbox(found, rules) if isinstance(found, Sandbox) else None

    async def _start(self, prepared: _Prepared, before: list[list[str]], *after: list[str]) -> str:
        """Start the shell with the tmux command that `before` ends with. Returns the pane's id."""
        authority, record, shell, cwd, plan, planned = prepared
        # The grant may have been amended while this waited for the tmux lock.
        while planned and planned.rules is not authority.rules:
            plan, planned = await self._plan(authority, record.id)
        marked = f"{PANE_VARIABLE}={record.id}"  # Tells our panes from a person's after a crash.
        with ExitStack() as resources:
            command = self._launcher.for_tmux(
                msgspec.structs.replace(plan, env=plan.env | shell.env),
                [marked, *shell.argv],
                cwd,
                self._processes.records_for(authority),
                resources,
            )
            # Values of `-e` are inert, and with several words tmux starts no shell to read them.
            variables = (command.env or {}).items()
            options = [word for name, value in variables for word in ("-e", f"{name}={value}")]
            *_, (tmux_id,) = await self._server.run(
                *before[:-1], [*before[-1], *options, "--", *command.argv], *after
            )
            new = NewShell(record, authority.grant, planned, resources.pop_all())
        self._tmux_sync.expect(tmux_id.decode(), new)
        return tmux_id.decode()

    def _require_room(self, grant: Grant) -> None:
        """Refuse past the pane limits.

        Call it under the tmux lock, or concurrent calls all pass.
        """
        panes = self._table.panes.values()
        its_own = sum(pane.shell.grant.head is grant.head for pane in panes)
        if len(panes) >= MAX_PANES or its_own >= MAX_PANES_PER_GRANT:
            message = f"at most {MAX_PANES} panes, and {MAX_PANES_PER_GRANT} for one grant"
            raise Refused(Reason.TOO_MANY_PANES, message)

    def _started_shell(self, record: PaneRecord) -> Shell:
        pane = self._table.panes.get(record.id)
        if pane is None or pane.shell.stored.mark != record.mark:
            raise Refused(Reason.ACTION_FAILED, "the shell exited as soon as it started")
        return pane.shell

    async def open_tab(
        self, authority: Authority, window_id: int | None, cwd: str | None, shell: str | None
    ) -> Shell:
        """Open a tab with a new shell. Without `window_id`, it is in a new window."""
        prepared = await self._prepare(authority, cwd, shell)
        window = str(window_id or await self._state.next_number("window"))

        async def create() -> None:
            self._require_room(authority.grant)
            server, is_first = self._server, not self._table.panes
            await server.connect(create=True)
            last_tab = f"={SESSION}:{{end}}"
            words = ["new-window", "-d", "-a", "-t", last_tab, "-P", "-F", "#{pane_id}"]
            try:
                tmux_id = await self._start(prepared, [words])
                with suppress(TmuxRefused):
                    await server.run(
                        ["set-option", "-w", "-t", tmux_id, "@gatewayd_window", window]
                    )
            finally:  # A server that was started for a launch that failed must not stay.
                if is_first:
                    for row in await list_panes(server):
                        if row.is_placeholder:
                            await server.run(["kill-pane", "-t", row.pane])

        for attempts_left in reversed(range(_START_ATTEMPTS)):
            try:
                await self._tmux_sync.change(create)
                break
            except TmuxGone:  # The server was leaving with its last pane.
                if not attempts_left:
                    raise
        return self._started_shell(prepared.record)

    async def split(self, authority: Authority, source: Shell, *, across: bool) -> Shell:
        prepared = await self._prepare(authority, inherited_directory(authority, source), None)
        beside = source.pane

        async def create() -> None:
            await self._tmux_sync.sync()
            source.require_open()
            self._require_room(authority.grant)
            if len(beside.tab.panes) >= MAX_PANES_PER_TAB:
                raise Refused(Reason.TOO_MANY_PANES, f"at most {MAX_PANES_PER_TAB} panes in a tab")
            before = beside.tab.layout
            way = "-h" if across else "-v"
            words = ["split-window", way, "-t", beside.tmux_id, "-P", "-F", "#{pane_id}"]
            tmux_id = await self._start(prepared, [words])
            if before.is_exact:
                tree = layout.with_split(before.tree, beside.tmux_id, tmux_id, across=across)
                with suppress(TmuxRefused):  # A pane has exited meanwhile.
                    await self._server.run(["select-layout", "-t", tmux_id, layout.render(tree)])

        await self._tmux_sync.change(create)
        shell = self._started_shell(prepared.record)
        fit_terminals(shell.pane)
        self._table.activate(shell.pane.tab)
        return shell

    async def hand_over(self, old: Shell, receiver: Authority, cwd: str | None) -> Shell:
        """End the pane's shell, and start one of the receiver's. The pane keeps its id."""
        pane = old.pane
        prepared = await self._prepare(receiver, cwd, None, pane.id)

        async def respawn() -> None:
            async with self._replacing(old):
                await self._start(
                    prepared, _respawn_commands(pane), *_wipe_commands(pane, prepared.record)
                )

        await self._tmux_sync.change(respawn)
        return self._started_shell(prepared.record)

    async def park(self, old: Shell, holder: Authority) -> Shell:
        """End the pane's shell, and keep the pane for `holder` with nothing in it that reads."""
        pane = old.pane
        record = PaneRecord(
            id=pane.id,
            grant=holder.grant.record.key,
            mark=secrets.token_hex(6),
            integrated=False,
            cwd=readable(holder.root.path),
        )

        async def respawn() -> None:
            async with self._replacing(old):
                commands = _respawn_commands(pane, "--", *self._server.placeholder())
                await self._server.run(*commands, *_wipe_commands(pane, record))
                self._tmux_sync.expect(pane.tmux_id, NewShell(record, holder.grant))

        await self._tmux_sync.change(respawn)
        return self._started_shell(record)

    @asynccontextmanager
    async def _replacing(self, old: Shell) -> AsyncIterator[None]:
        """End `old` for a block that respawns its pane, and kill the pane if the block fails.

        The shell ends before tmux is told, so all of its input is ahead of the respawn in the
        queue.
        """
        old.require_open()
        self._tmux_sync.end_shell(old)
        try:
            yield
        except Exception:  # A pane is never left with a shell that has ended.
            old.pane.closing = True
            with suppress(HostError):
                await self._server.run(["kill-pane", "-t", old.pane.tmux_id])
            raise

    def close_soon(self, shell: Shell) -> None:
        if not shell.has_ended:
            self._tasks.spawn("closing a pane", self.close, [shell], None)

    async def close(self, shells: Sequence[Shell], details: object) -> None:
        """Close the shells' panes. Refused if one of them is running something."""
        for shell in shells:
            if program := await program_running_in(shell):
                message = f"pane {shell.pane.id} is running {program}; end that first"
                raise Refused(Reason.CONFIRMATION_REQUIRED, message, details)

        async def kill() -> None:
            panes = [shell.pane for shell in shells if not shell.has_ended]
            for pane in panes:
                pane.closing = True
            # An unsandboxed shell that is merely closed gets its hang-up, and saves its history.
            sandboxed = [pane.pid for pane in panes if not pane.shell.grant.rules.trusted]
            await end_in_time(Targets(identify(sandboxed)))
            for pane in panes:
                with suppress(TmuxRefused, TmuxGone):  # It went with its shell.
                    await self._server.run(["kill-pane", "-t", pane.tmux_id])

        await self._tmux_sync.change(kill)


def inherited_directory(authority: Authority, source: Shell) -> str | None:
    """The source's directory, where the grant may start there."""
    try:
        return start_directory(authority, source.cwd)
    except GatewayError:
        return None


async def program_running_in(shell: Shell) -> str | None:
    """The name of something that runs in the pane, other than shells and Git."""
    if shell.state.ready:  # Before that it runs only its start-up files.
        for process in (await trio.to_thread.run_sync(process_trees.tree, shell.pane.pid))[1:]:
            if process.name not in _NOT_BUSY:
                return readable(process.name)
    return None


def fit_terminals(pane: Pane) -> None:
    """Give the terminals of the pane's tab their sizes now."""
    for member in pane.tab.panes:
        ttys.set_size(member.tty, member.width, member.height)


def _respawn_commands(pane: Pane, *words: str) -> list[list[str]]:
    """The tmux commands that replace the pane's process.

    tmux crashes if it respawns a pane with output still queued for us. A pause drops that output.
    """
    return [
        ["refresh-client", "-A", f"{pane.tmux_id}:pause"],
        ["refresh-client", "-A", f"{pane.tmux_id}:continue"],
        ["respawn-pane", "-k", "-t", pane.tmux_id, *words],
    ]


def _wipe_commands(pane: Pane, record: PaneRecord) -> list[list[str]]:
    """The tmux commands that clear the pane, store its new record, and lastly print its id.

    The next grant must not read what the last shell showed.
    """
    return [
        ["clear-history", "-t", pane.tmux_id],
        ["select-pane", "-t", pane.tmux_id, "-T", ""],
        store_record_command(pane.tmux_id, record),
        ["display-message", "-p", "-t", pane.tmux_id, "#{pane_id}"],
    ]

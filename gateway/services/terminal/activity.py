"""The tracking of each shell's activity, from its pane's output and its processes."""

import os
from collections.abc import Callable
from contextlib import suppress

import msgspec
import trio

from gateway.core.grants import Grant
from gateway.core.tasks import Tasks
from gateway.core.text import readable
from gateway.services.repo.service import Repositories
from gateway.services.terminal import escapes
from gateway.services.terminal.events import CommandEnded, Inspected
from gateway.services.terminal.pane import Pane, PaneRecord, Shell
from gateway.services.terminal.pane_table import PaneTable
from gateway.services.terminal.server import ROOT_OPTION, TmuxServer
from gateway.services.terminal.shell_state import SETTLE_SECONDS, Front, Next
from gateway.services.terminal.shells import MARK_VARIABLE, is_bare_shell
from gateway.system import process_trees
from gateway.system.errors import HostError
from gateway.system.tmux_protocol import Output


class Activity:
    """The feeder of every shell's `ShellState`, from escape sequences and process inspections.

    A pane is inspected a moment after it prints, and no more often, so a silent pane costs nothing.
    `resync` is called to fetch a changed title from tmux.
    """

    def __init__(
        self,
        table: PaneTable,
        server: TmuxServer,
        repositories: Repositories,
        tasks: Tasks,
        resync: Callable[[], None],
    ) -> None:
        self._table = table
        self._server = server
        self._repositories = repositories
        self._tasks = tasks
        self._resync = resync
        self._due: set[Shell] = set()
        self._retitled: set[Shell] = set()
        self._just_started: set[Shell] = set()

    def on_output(self, shell: Shell, output: Output) -> None:
        if shell.scanner.in_sequence or b"\\033" in output.escaped:
            for sequence in shell.scanner.feed(output.data()):
                self._apply(shell, sequence)
        shell.printed.set()
        self.inspect_soon(shell)

    def _apply(self, shell: Shell, sequence: escapes.Sequence) -> None:
        match sequence:
            case escapes.BracketedPaste(on):
                shell.state.paste_mode_set(on=on)
            case escapes.TitleSet():
                self._retitled.add(shell)
            case escapes.CommandStarted(shell.stored.mark):
                shell.state.command_started()
                self._just_started.add(shell)
                self._table.update(shell.pane)
            case escapes.LineRejected(shell.stored.mark) if shell.state.awaits_start:
                self._tasks.spawn("cancelling a line", self.cancel_line, shell)
            case escapes.PromptShown(shell.stored.mark, status):
                was_ready = shell.state.ready
                next_step = shell.state.prompt_shown(trio.current_time(), status)
                if front := process_trees.foreground(shell.pane.pid):
                    self.move_to(shell, front.cwd)
                self._take_step(shell, next_step)
                self._table.update(shell.pane)
                self._finish_launch(shell, became_ready=not was_ready)

    async def cancel_line(self, shell: Shell) -> None:
        """Press Ctrl-C on a submitted line that did not run, or the next would be added to it."""
        if not shell.has_ended and shell.state.awaits_start:
            with suppress(HostError):  # The pane or tmux has gone, which the next sync will see.
                await self._server.write(shell.pane.tmux_id, b"\x03")

    def _finish_launch(self, shell: Shell, *, became_ready: bool) -> None:
        shell.launch_resources.close()
        if became_ready:
            self._table.notify()

    def _take_step(self, shell: Shell, next_step: Next) -> None:
        if next_step is Next.ANNOUNCE_END:
            self._table.announce(CommandEnded(shell))
        elif next_step is Next.LOOK_AGAIN:
            self.inspect_soon(shell)

    def move_to(self, shell: Shell, cwd: str) -> None:
        shell.cwd = cwd or shell.cwd
        shell.branch = self._repositories.branch_at(shell.grant, shell.cwd)

    def adopt(self, pane: Pane) -> None:
        """Work out the state of a pane whose output we have missed."""
        found = process_trees.foreground(pane.pid)
        pane.shell.state.adopted(_front(pane.shell, found) if found and found.argv else None)
        if found and not pane.shell.state.busy:
            self.move_to(pane.shell, found.cwd)
        pane.seq += 1  # It may have changed meanwhile.
        self.inspect_soon(pane.shell)

    def inspect_soon(self, shell: Shell) -> None:
        if shell not in self._due:
            self._due.add(shell)
            self._tasks.spawn("inspecting a pane", self._inspect_later, shell)

    async def _inspect_later(self, shell: Shell) -> None:
        await trio.sleep(SETTLE_SECONDS)
        self._due.remove(shell)
        if shell in self._retitled:
            self._retitled.remove(shell)
            self._resync()
        if shell in self._just_started:  # The shell may not have run the program yet.
            self._just_started.remove(shell)
            self.inspect_soon(shell)
        if shell.has_ended:
            return
        found = process_trees.foreground(shell.pane.pid)
        now = trio.current_time()
        next_step = shell.state.looked(now, _front(shell, found) if found else None)
        if found and next_step is Next.COUNT_CHILDREN:
            await self._look_closely(shell, found, now)
        self._take_step(shell, next_step)
        if not shell.has_ended:
            self._table.announce(Inspected(shell))
            self._table.update(shell.pane)
            await self._store_if_changed(shell)

    async def _look_closely(self, shell: Shell, found: process_trees.Foreground, at: float) -> None:
        childless = len(await trio.to_thread.run_sync(process_trees.tree, found.pid)) == 1
        if shell.has_ended:
            return
        now_in_front = process_trees.foreground(shell.pane.pid)
        was_ready = shell.state.ready
        is_nested = now_in_front is not None and _front(shell, now_in_front).is_nested
        next_step = shell.state.looked_closely(at, childless=childless, is_nested=is_nested)
        if not shell.state.busy and not shell.state.reports:
            self.move_to(shell, found.cwd)
            self._finish_launch(shell, became_ready=not was_ready)
        self._take_step(shell, next_step)

    async def _store_if_changed(self, shell: Shell) -> None:
        if (record := shell.record()) != shell.stored:
            shell.stored = record
            with suppress(HostError):  # The pane or tmux has gone, which the next sync will see.
                await self._server.run(store_record_command(shell.pane.tmux_id, record))


def _front(shell: Shell, found: process_trees.Foreground) -> Front:
    if found.argv and not is_bare_shell(found.argv):
        return Front(readable(os.path.basename(found.argv[0])))
    # The integration unsets the mark, so a shell that it started, or became, begins without it.
    is_nested = shell.state.integrated and process_trees.started_without(found.pid, MARK_VARIABLE)
    return Front(None, is_nested, found.asleep)


def store_record_command(tmux_id: str, record: PaneRecord) -> list[str]:
    """The tmux command that stores a record. It is in hex: versions differ in what they escape."""
    return ["set-option", "-p", "-t", tmux_id, "@gatewayd_pane", msgspec.json.encode(record).hex()]


def set_root_command(tmux_id: str, grant: Grant) -> list[str]:
    """The tmux command that sets the directory of a shell that a person opens beside this pane.

    That is the grant's root and not the current directory of the pane's shell: an agent could move
    its shell into a repository of its own.
    """
    return ["set-option", "-p", "-t", tmux_id, ROOT_OPTION, readable(grant.root.path)]

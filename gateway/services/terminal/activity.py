"""Following what runs in each pane, from its output. A silent pane costs nothing."""

import os
from collections.abc import Callable
from contextlib import suppress

import msgspec
import trio

from gateway.core.gate import Gate
from gateway.core.text import readable
from gateway.services.terminal import escapes
from gateway.services.terminal.pane import Pane
from gateway.services.terminal.server import Server
from gateway.services.terminal.shells import MARK_VARIABLE, is_bare_shell
from gateway.services.terminal.world import World
from gateway.system import process_trees, repository
from gateway.system.errors import HostError
from gateway.system.paths import is_within
from gateway.system.tmux_protocol import Output

INSPECTION_SECONDS = 0.2  # A pane is looked at this long after output, and no more often.


class Activity:
    def __init__(
        self,
        gate: Gate,
        world: World,
        server: Server,
        nursery: trio.Nursery,
        resync: Callable[[], None],
    ) -> None:
        self._gate, self._world, self._server, self._nursery = gate, world, server, nursery
        self._resync = resync
        self._retitled: set[Pane] = set()
        self._just_started: set[Pane] = set()

    def on_output(self, pane: Pane, output: Output) -> None:
        if pane.scanner.in_sequence or b"\\033" in output.escaped:
            for sequence in pane.scanner.feed(output.data()):
                self._apply(pane, sequence)
        pane.printed.set()
        self.inspect_soon(pane)

    def _apply(self, pane: Pane, sequence: escapes.Sequence) -> None:
        match sequence:
            case escapes.BracketedPaste(on):
                pane.bracketed_paste = on
            case escapes.TitleSet():
                self._retitled.add(pane)
            case escapes.CommandStarted(pane.stored.mark):
                pane.command_started()
                self._just_started.add(pane)
                self._world.update(pane)
            case escapes.PromptShown(pane.stored.mark, status):
                was_ready, had_started = pane.ready, pane.started
                pane.prompt_shown(status)
                if front := process_trees.foreground(pane.pid):
                    self.move_to(pane, front.cwd)
                if had_started:
                    self._world.observer.on_command_end(pane)
                self._world.update(pane)
                if not was_ready:
                    self._world.notify()

    def move_to(self, pane: Pane, cwd: str) -> None:
        pane.cwd = cwd or pane.cwd
        # A sandbox can make any path its own, and must learn nothing of the real one.
        known = pane.grant.rules.trusted or is_within(pane.cwd, pane.grant.root.path)
        pane.branch = repository.branch(pane.cwd) if known else ""

    def adopt(self, pane: Pane) -> None:
        """Work out the state of a pane whose output we have missed."""
        front = process_trees.foreground(pane.pid)
        pane.ready = True
        if front and is_bare_shell(front.argv):
            pane.nested = _is_nested(pane, front)
            pane.bracketed_paste |= pane.stored.integrated and not pane.nested
            self.move_to(pane, front.cwd)
        else:
            pane.command_started()
        pane.seq += 1  # It may have changed meanwhile.
        self.inspect_soon(pane)

    def inspect_soon(self, pane: Pane) -> None:
        if not pane.inspection_due:
            pane.inspection_due = True
            self._nursery.start_soon(self._inspect_later, pane)

    async def _inspect_later(self, pane: Pane) -> None:
        await trio.sleep(INSPECTION_SECONDS)
        pane.inspection_due = False
        if pane in self._retitled:
            self._retitled.remove(pane)
            self._resync()
        if pane in self._just_started:  # This look may come before the shell has run the program.
            self._just_started.remove(pane)
            self.inspect_soon(pane)
        try:
            with suppress(HostError):  # The pane or tmux has gone, which the next sync will see.
                if not pane.end:
                    await self._inspect(pane)
        except Exception as error:
            self._gate.report_fault("inspecting a pane", error)

    async def _inspect(self, pane: Pane) -> None:
        front = process_trees.foreground(pane.pid)
        if pane.prompted_at is not None:
            if trio.current_time() - pane.prompted_at < INSPECTION_SECONDS:
                self.inspect_soon(pane)
            else:
                pane.command_ended(None, "command_start_not_observed")
                self._world.observer.on_command_end(pane)
        elif front and front.argv and not is_bare_shell(front.argv):
            pane.busy |= not pane.stored.integrated or pane.nested
            pane.program = readable(os.path.basename(front.argv[0])) if pane.busy else None
        elif front and (not pane.stored.integrated or _is_nested(pane, front)):
            await self._inspect_silent_shell(pane, front)
        await self._world.observer.on_activity(pane)
        self._world.update(pane)
        if not pane.end and (record := pane.record()) != pane.stored:
            pane.stored = record
            await store_record(self._server, pane)

    async def _inspect_silent_shell(self, pane: Pane, front: process_trees.Foreground) -> None:
        """A shell that reports nothing is idle when it is in front, asleep and childless."""
        looked_at = trio.current_time()
        childless = len(await trio.to_thread.run_sync(process_trees.tree, front.pid)) == 1
        # Just after a submit it looks the same, because it has not read the line yet.
        if not front.asleep or looked_at - pane.submitted_at < INSPECTION_SECONDS:
            self.inspect_soon(pane)
        elif childless:
            if pane.stored.integrated and not _is_nested(pane, process_trees.foreground(pane.pid)):
                return  # It has exited meanwhile.
            was_busy = pane.busy
            pane.command_ended(None, "exit_code_not_reported")
            pane.nested = pane.stored.integrated
            self.move_to(pane, front.cwd)
            if was_busy:
                self._world.observer.on_command_end(pane)
            if not pane.ready:  # The start-up files ran another shell: no first prompt will come.
                pane.ready = True
                pane.launch_resources.close()
                self._world.notify()


def _is_nested(pane: Pane, front: process_trees.Foreground | None) -> bool:
    """Whether the shell in front was started by the one that reports, or has replaced it."""
    if not front or not pane.stored.integrated:
        return False
    return process_trees.started_without(front.pid, MARK_VARIABLE)


async def store_record(server: Server, pane: Pane) -> None:
    # In hex, because tmux versions differ in how they escape the text of a format.
    record = msgspec.json.encode(pane.stored).hex()
    await server.run(["set-option", "-p", "-t", pane.tmux_id, "@gatewayd_pane", record])

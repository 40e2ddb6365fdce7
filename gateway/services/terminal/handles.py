"""Handles: the only way to a pane from outside the terminal service.

A handle joins an authority to one shell, and what it can do is its type. Its shell's grant never
changes. Once the pane has been given to another grant, the handle refuses everything.
"""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Final

import trio

from gateway.core.authority import Authority
from gateway.core.errors import Refused
from gateway.core.grants import Grant
from gateway.services.sandbox.watch import SandboxWatch
from gateway.services.terminal import screen
from gateway.services.terminal.arrangement import Arrangement
from gateway.services.terminal.execution import Executed, Executor
from gateway.services.terminal.keyboard import Key, Keyboard, Typing
from gateway.services.terminal.lifecycle import (
    PaneLifecycle,
    inherited_directory,
    program_running_in,
)
from gateway.services.terminal.pane import Shell
from gateway.services.terminal.server import TmuxServer
from gateway.services.terminal.shell_state import Run
from gateway.services.terminal.views import PaneRead, RunOutcome, Snapshot, TaskState, WaitState
from gateway.services.terminal.waits import Waits
from gateway.system import process_trees, ttys
from gateway.system.reasons import Reason

_DEFAULT_TYPING = Typing()


@dataclass(frozen=True)
class TerminalParts:
    """The components of the terminal service to which handles pass their work."""

    server: TmuxServer
    lifecycle: PaneLifecycle
    arrangement: Arrangement
    keyboard: Keyboard
    waits: Waits
    executor: Executor
    watch: SandboxWatch


class PaneReader:
    """A handle on a pane that the grant may look at: its own, a descendant's or a sibling's."""

    def __init__(self, authority: Authority, shell: Shell, parts: TerminalParts) -> None:
        self._authority: Final = authority
        self._parts: Final = parts
        self.shell: Final = shell  # Identifies the pane in events. It offers no way to drive.
        self.grant: Final[Grant] = shell.grant
        self.id: Final = shell.pane.id

    @property
    def window_id(self) -> int:
        return self.shell.pane.tab.window

    @property
    def place(self) -> dict[str, int]:
        return self.shell.pane.place

    @property
    def task_state(self) -> TaskState:
        return self.shell.pane.task_state

    async def read(self, lines: int) -> PaneRead:
        return await screen.read_pane(self._parts.server, self.shell, lines)

    async def last_lines(self, lines: int) -> tuple[list[str], int]:
        return await screen.last_lines(self._parts.server, self.shell, lines)

    async def processes(self) -> list[process_trees.Process]:
        """The shell, and then its descendants."""
        self.shell.require_open()
        pid = self.shell.pane.pid
        if found := await trio.to_thread.run_sync(process_trees.tree, pid):
            self.shell.require_open()
            return found
        details = {"root_pid": pid, "reason": "the shell has gone"}
        raise Refused(Reason.PROCESS_QUERY_FAILED, "the pane's processes cannot be read", details)

    async def wait(self, state: WaitState, after_seq: int | None, seconds: float) -> Snapshot:
        async with self.awaited():
            return await self._parts.waits.for_state(
                self._authority, self.shell, state, after_seq, seconds
            )

    def awaited(self) -> AbstractAsyncContextManager[None]:
        """A context for waiting on the pane.

        By the time that it exits, the Git work done in the pane has been brought out of its
        sandbox.
        """
        return self._parts.watch.waiting_for(self.grant)


class PanePrompter(PaneReader):
    """A handle on a pane that the grant may also type in. For a delegation, even a sibling's."""

    async def prompt(self, text: str, how: Typing = _DEFAULT_TYPING) -> Snapshot:
        await self._parts.watch.before_command(self.grant)
        return await self._parts.keyboard.prompt(self._authority, self.shell, text, how)

    async def paste(self, text: str, how: Typing = _DEFAULT_TYPING) -> Snapshot:
        await self._parts.watch.before_command(self.grant)
        return await self._parts.keyboard.paste(self._authority, self.shell, text, how)

    async def press(self, key: Key, repeat: int) -> int:
        return await self._parts.keyboard.press(self._authority, self.shell, key, repeat)

    async def confirm(self, key: Key, how: Typing) -> Snapshot:
        return await self._parts.keyboard.confirm(self._authority, self.shell, key, how)

    def reads_by_line(self) -> bool:
        """Whether the terminal is in line mode, as for a plain program and no full-screen one."""
        return ttys.reads_by_line(self.shell.pane.tty)

    def has_unread_input(self) -> bool:
        return ttys.has_unread_input(self.shell.pane.tty)


class PaneControl(PanePrompter):
    """A handle on a pane that the grant may drive: its own or a descendant's."""

    async def start_run(self, command: str) -> tuple[Run, Snapshot]:
        await self._parts.watch.before_command(self.grant)
        return await self._parts.waits.start_run(self._authority, self.shell, command)

    async def finish_run(self, run: Run, seconds: float) -> RunOutcome:
        async with self.awaited():
            return await self._parts.waits.finish_run(
                self.shell, run, trio.current_time() + seconds
            )

    async def execute(self, argv: Sequence[str], seconds: float, limit: int) -> Executed:
        await self._parts.watch.before_command(self.grant)
        async with self.awaited():
            return await self._parts.executor.execute(
                self._authority, self.shell, argv, seconds, limit
            )

    async def split(self, *, across: bool) -> "PaneControl":
        shell = await self._parts.lifecycle.split(self._authority, self.shell, across=across)
        return PaneControl(self._authority, shell, self._parts)

    async def close(self) -> None:
        await self._parts.lifecycle.close([self.shell], {"target": "pane", **self.place})

    async def focus(self, *, keep_zoom: bool) -> None:
        await self._parts.arrangement.focus(self.shell, keep_zoom=keep_zoom)

    async def zoom(self, zoomed: bool) -> None:
        await self._parts.arrangement.zoom(self.shell, zoomed)

    async def resize(self, share: float) -> None:
        await self._parts.arrangement.resize(self.shell, share)

    async def name_tab(self, name: str) -> None:
        await self._parts.arrangement.rename(self._authority, self.shell.pane.tab, name)

    async def is_busy(self) -> bool:
        return bool(self.shell.agent or await program_running_in(self.shell))

    def directory(self) -> str | None:
        """Where the shell is, if the handle's grant may start a program there."""
        return inherited_directory(self._authority, self.shell)

    async def park(self) -> "PaneControl":
        """End the shell and keep the pane, so that the shell's grant can end without it."""
        shell = await self._parts.lifecycle.park(self.shell, self._authority)
        return PaneControl(self._authority, shell, self._parts)

    def abandon(self) -> None:
        """Close the pane in the background, unless it has had another shell since."""
        self._parts.lifecycle.close_soon(self.shell)

    async def hand_over(self, receiver: Grant, cwd: str | None) -> "PaneControl":
        """End the shell, and start one of a descendant's. Returns the descendant's handle."""
        authority = self._authority.as_descendant(receiver)
        shell = await self._parts.lifecycle.hand_over(self.shell, authority, cwd)
        return PaneControl(authority, shell, self._parts)

    def as_its_own_grant(self) -> "PaneControl":
        """The same pane under the authority of the shell's grant, valid while that grant lives."""
        return PaneControl(self._authority.as_descendant(self.grant), self.shell, self._parts)

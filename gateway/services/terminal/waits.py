"""Waiting for panes, running commands in their shells, and following every change."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count

import msgspec
import trio

from gateway.core.authority import Authority
from gateway.core.errors import Refused
from gateway.services.terminal.keyboard import Keyboard, Typing, check_line
from gateway.services.terminal.pane import Shell
from gateway.services.terminal.screen import last_lines
from gateway.services.terminal.shell_state import Run
from gateway.services.terminal.tmux_sync import TmuxSync
from gateway.services.terminal.views import Lifecycle, RunOutcome, Snapshot, WaitState
from gateway.system import process_trees
from gateway.system.reasons import Reason

SUBSCRIBER_QUEUE = 16
START_SECONDS = 3
_STILL_SECONDS = 0.5
_UNKNOWN_OUTCOMES = {
    "command_start_not_observed": (
        Reason.SHELL_INTEGRATION_UNAVAILABLE,
        "the shell ran no command",
    ),
    "exit_code_not_reported": (Reason.EXIT_CODE_UNAVAILABLE, "the shell gave no exit code"),
    "pane_or_run_disappeared": (Reason.RUN_ABORTED, "the pane ended before the command did"),
}


def pane_ended_error(end: Lifecycle) -> Refused:
    reason = Reason.PANE_CLOSED if end.event == "closed" else Reason.PANE_EXITED
    return Refused(reason, f"pane {end.pane_id} has {end.event}", end)


class Waits:
    """The operations that wait for the `PaneTable` to change."""

    def __init__(self, tmux_sync: TmuxSync, keyboard: Keyboard) -> None:
        self._table = tmux_sync.table
        self._server = tmux_sync.server
        self._activity = tmux_sync.activity
        self._keyboard = keyboard
        self._run_ids = count(1)

    async def for_state(
        self,
        viewer: Authority,
        shell: Shell,
        state: WaitState,
        after_seq: int | None,
        seconds: float,
    ) -> Snapshot:
        """Wait for the pane's state. After a hand-over, the viewer must see the new shell too."""
        pane = shell.pane

        def check() -> Snapshot | None:
            if pane.end:
                raise pane_ended_error(pane.end)
            self._table.find(viewer, pane.id)
            return self._table.snapshot(viewer) if pane.is_in(state, after_seq) else None

        with trio.move_on_after(seconds):
            return await self._table.until(check)
        details = {**pane.place, "after_seq": after_seq, "observed_state_change_seq": pane.seq}
        raise Refused(Reason.TIMEOUT, f"pane {pane.id} is {pane.task_state}, not {state}", details)

    async def start_run(
        self, typist: Authority, shell: Shell, command: str
    ) -> tuple[Run, Snapshot]:
        check_line(command, blank_ok=False)
        run, pane = Run(0), shell.pane

        def require_idle_shell() -> None:
            if shell.state.busy or shell.agent:
                raise Refused(
                    Reason.RUN_IN_PROGRESS, f"pane {pane.id} is running something", pane.place
                )
            if not shell.state.reports:
                raise Refused(
                    Reason.SHELL_INTEGRATION_UNAVAILABLE,
                    "this shell reports no exit codes, so nothing was typed; use a prompt",
                    pane.place,
                )

        def begin() -> Run:
            run.id = next(self._run_ids)
            return run

        how = Typing(guard=require_idle_shell, on_submit=begin)
        return run, await self._keyboard.prompt(typist, shell, command, how)

    async def finish_run(self, shell: Shell, run: Run, deadline: float) -> RunOutcome:
        """Wait for the run's exit code. No error here cancels the command."""
        pane = shell.pane
        with trio.move_on_at(deadline):
            with trio.move_on_after(START_SECONDS):
                await self._table.until(lambda: True if run.started or run.outcome else None)
            if not (run.started or run.outcome):
                await self._require_movement(shell, run, deadline)
            await self._table.until(lambda: run.outcome)
        if run.outcome is None:
            reason = Reason.TIMEOUT if run.started else Reason.RUN_START_TIMEOUT
            phase = "started" if run.started else "submitted"
            details = {**pane.place, "run_id": run.id, "phase": phase}
            raise Refused(reason, f"run {run.id} has not ended; it goes on", details)
        if run.outcome.unavailable_reason:
            reason, message = _UNKNOWN_OUTCOMES[run.outcome.unavailable_reason]
            raise Refused(reason, message, pane.place | msgspec.to_builtins(run.outcome))
        return run.outcome

    async def _require_movement(self, shell: Shell, run: Run, deadline: float) -> None:
        """Refuse a run that has not started, unless the screen is still changing."""
        before, _ = await last_lines(self._server, shell, 8)
        await trio.sleep(_STILL_SECONDS)
        if run.started or run.outcome or (await last_lines(self._server, shell, 8))[0] != before:
            return
        details = {
            **shell.pane.place,
            "run_id": run.id,
            "waited_ms": int((START_SECONDS + _STILL_SECONDS) * 1000),
            "remaining_ms": max(0, int((deadline - trio.current_time()) * 1000)),
            "shell_integration": "unconfirmed",
            "tail": "\n".join(before),
        }
        message = "the shell has not started it; is a quote open?"
        front = process_trees.foreground(shell.pane.pid)
        # To fish, a loop or an `if` in the syntax of other shells is an unfinished command.
        if front and front.argv and os.path.basename(front.argv[0]) == "fish":
            await self._activity.cancel_line(shell)
            with trio.move_on_after(START_SECONDS):
                await self._table.until(lambda: run.outcome)
            message = "fish took the line for unfinished, so it was cancelled; use fish's syntax"
        raise Refused(Reason.RUN_NOT_STARTED, message, details)

    @contextmanager
    def subscribe(
        self, viewer: Authority, since_revision: int | None
    ) -> Iterator[trio.MemoryReceiveChannel[Snapshot]]:
        """Each snapshot in which the grant's view differs. A full queue ends the stream."""
        send, receive = trio.open_memory_channel[Snapshot](SUBSCRIBER_QUEUE)
        last = self._table.snapshot(viewer)
        if since_revision is None or since_revision < last.revision:
            send.send_nowait(last)

        def watcher() -> None:
            nonlocal last
            now = self._table.snapshot(viewer)
            if (now.windows, now.pane_lifecycles) != (last.windows, last.pane_lifecycles):
                last = now
                with suppress(trio.ClosedResourceError):
                    try:
                        send.send_nowait(now)
                    except trio.WouldBlock:
                        send.close()

        with send, receive, self._table.watching(watcher):
            yield receive

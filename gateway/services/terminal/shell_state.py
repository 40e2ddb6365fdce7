"""What a pane's shell is doing: a state machine that is told of events, and does no I/O.

                     first prompt           submit            start mark
    starting up  ------------------>  idle --------> submitted ----------> running
                                       ^ ^               |                    |
                                       | +-- in doubt <--+ prompt             |
                                       |   (0.2 s with no start mark)         |
                                       +--------------------------------------+
                                                      prompt

The marks come from the shell integration. A prompt straight after a submit is in doubt, because it
may answer earlier input. Two kinds of shell give no marks: one without the integration, and one
that was started inside the pane's own (nested). Those are followed by looking at the process in
front: any other program means running, and the shell, asleep and childless, means idle.

All that changes this state is in this file. Times are whatever clock the caller uses.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import Final, NamedTuple

from gateway.services.terminal.views import RunOutcome

SETTLE_SECONDS = 0.2  # What a shell may need to react to a line, or to report it.


@dataclass(eq=False)
class Run:
    """A command whose exit code somebody wants."""

    id: int
    started: bool = False
    outcome: RunOutcome | None = None


class Front(NamedTuple):
    """The process in the foreground of the terminal."""

    program: str | None  # None for a shell that is reading from the terminal.
    is_nested: bool = False
    asleep: bool = False


class Next(Enum):
    """The step that the caller must take after reporting a prompt or an inspection."""

    NOTHING = auto()
    LOOK_AGAIN = auto()
    COUNT_CHILDREN = auto()  # And then call `looked_closely`.
    ANNOUNCE_END = auto()  # A command has ended.


class ShellState:
    """The state machine of one shell. The module's docstring has the diagram."""

    def __init__(self, *, integrated: bool, bracketed_paste: bool = False) -> None:
        self.integrated: Final = integrated
        self._ready = not integrated
        self._busy = self._started = self._nested = False
        self._bracketed_paste = bracketed_paste
        self._edits_lines = True
        self._submitted_at = -math.inf
        self._in_doubt_since: float | None = None
        self._program: str | None = None
        self._run: Run | None = None
        self._status: int | None = None

    @property
    def ready(self) -> bool:
        """Whether its start-up files are done, or have been waited for long enough."""
        return self._ready

    @property
    def busy(self) -> bool:
        """True from a submit, or a command's start, until the command's end."""
        return self._busy

    @property
    def awaits_start(self) -> bool:
        """Whether a line was submitted that the shell has not begun to run."""
        return self._busy and not self._started

    @property
    def reports(self) -> bool:
        """Whether the shell in front gives marks, and so exit codes."""
        return self.integrated and not self._nested

    @property
    def bracketed_paste(self) -> bool:
        return self._bracketed_paste

    @property
    def edits_lines(self) -> bool:
        """True until a prompt has shown that the shell's line editor is off."""
        return self._edits_lines

    @property
    def program(self) -> str | None:
        return self._program

    @property
    def run(self) -> Run | None:
        """The latest run, ended or not."""
        return self._run

    @property
    def status(self) -> int | None:
        """The exit code of the last command, if that is known."""
        return self._status

    # What the caller did.

    def submitted(self, now: float, run: Run | None = None) -> None:
        self._busy = True
        self._in_doubt_since = None
        self._submitted_at = now
        self._run = run or self._run

    def enter_arrived(self, now: float) -> None:
        self._submitted_at = now

    def gave_up_on_first_prompt(self) -> None:
        self._ready = True

    def line_editor_seen(self, *, on: bool) -> None:
        self._edits_lines = on

    # What the shell printed.

    def paste_mode_set(self, *, on: bool) -> None:
        self._bracketed_paste = on

    def command_started(self) -> None:
        self._busy = self._started = True
        self._in_doubt_since = None
        if self._run and not self._run.outcome:
            self._run.started = True

    def prompt_shown(self, now: float, status: int | None) -> Next:
        had_started = self._started
        self._ready = True
        if self._busy and not self._started and not self._nested:
            self._in_doubt_since = now
        else:
            self._end_command(status, "exit_code_not_reported")
        return Next.ANNOUNCE_END if had_started else Next.NOTHING

    # What was seen of its processes.

    def adopted(self, front: Front | None) -> None:
        """Guess the state of a shell that outlived a daemon, and whose marks were missed."""
        self._ready = True
        if front and front.program is None:
            self._nested = front.is_nested
            self._bracketed_paste |= self.reports
        else:
            self.command_started()

    def looked(self, now: float, front: Front | None) -> Next:
        if self._in_doubt_since is not None:
            if now - self._in_doubt_since < SETTLE_SECONDS:
                return Next.LOOK_AGAIN
            self._end_command(None, "command_start_not_observed")
            return Next.ANNOUNCE_END
        if front and front.program is not None:
            self._busy |= not self.reports
            self._program = front.program if self._busy else None
        elif front and (not self.integrated or front.is_nested):
            # Just after a submit it looks idle too, because it has not read the line yet.
            has_settled = front.asleep and now - self._submitted_at >= SETTLE_SECONDS
            return Next.COUNT_CHILDREN if has_settled else Next.LOOK_AGAIN
        return Next.NOTHING

    def looked_closely(self, looked_at: float, *, childless: bool, is_nested: bool) -> Next:
        """Take the count of children of a shell without marks that was asleep at `looked_at`."""
        if looked_at - self._submitted_at < SETTLE_SECONDS:  # A line was submitted meanwhile.
            return Next.LOOK_AGAIN
        # Either it is running something, or the nested shell has exited meanwhile.
        if not childless or (self.integrated and not is_nested):
            return Next.NOTHING
        was_busy = self._busy
        self._end_command(None, "exit_code_not_reported")
        self._nested = self.integrated
        self._ready = True  # If the start-up files ran this shell, no first prompt will come.
        return Next.ANNOUNCE_END if was_busy else Next.NOTHING

    def gone(self) -> None:
        self._end_command(None, "pane_or_run_disappeared")

    def _end_command(self, status: int | None, unknown_because: str) -> None:
        """Go back to idle, and settle the run. An unknown exit code is never passed off as 0."""
        self._busy = self._started = self._nested = False
        self._in_doubt_since = self._program = None
        self._status = status
        run = self._run
        if run is None or run.outcome:
            return
        if status is None:
            run.outcome = RunOutcome(
                run_id=run.id,
                state="unavailable",
                exit_code=None,
                exit_code_capability="unavailable",
                unavailable_reason=unknown_because,
            )
        else:
            run.outcome = RunOutcome(
                run_id=run.id,
                state="failed" if status else "finished",
                exit_code=status,
                exit_code_capability="supported",
            )

"""The record of one grant's work as it happens: its checkpoints, turns and tool calls."""

import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager

import trio

from gateway.core.audit import AuditLog
from gateway.core.errors import InternalError, Refused, explain
from gateway.core.secret_formats import redact
from gateway.core.tasks import Tasks
from gateway.core.text import encodable, listed
from gateway.services.history.records import Checkpoint, Occasion, Series, ToolCall, Turn
from gateway.services.history.trees import WHY_LEFT_OUT
from gateway.services.history.workspace import WorkspaceHistory, new_checkpoint
from gateway.services.notices import Notices, Place
from gateway.system.reasons import Reason

MAX_TOOL_CALLS_IN_TURN = 2000
MAX_WAITING_STEPS = 32  # Past it, turns that an agent claims are counted as one.
MAX_SCREEN_CHARACTERS = 32_768
_CATCH_UP_SECONDS = 15  # How long a new daemon can take to see that a turn is over.
_MAX_LOGGED = 16  # Of a turn's tools, and of its paths.
Step = Callable[[WorkspaceHistory], Awaitable[object]]


class Recording:
    """The recorder of one live grant's series.

    Each method returns at once. The steps that it asks for are then done in order, in the
    background.
    """

    def __init__(
        self,
        series: Series,
        using: Callable[[], AbstractAsyncContextManager[WorkspaceHistory]],
        log: AuditLog,
        notices: Notices,
        tasks: Tasks,
        *,
        takes_checkpoints: bool,
    ) -> None:
        self.series, self._using, self._takes_checkpoints = series, using, takes_checkpoints
        self._log, self._notices, self._tasks = log, notices, tasks
        self.in_turn = self.was_prompted = series.in_turn  # `series` lags behind.
        self.caught_up = trio.Event()  # Set when the last step that was asked for is done.
        self.caught_up.set()
        self.ready = self.caught_up  # Set when the checkpoint before its present work is taken.
        self._screen_rows: Sequence[str] | None = None
        self._was_late = False
        self._restored_at = -math.inf
        self._unseen_seconds = 0.0
        self._waiting = 0  # The steps that are not done yet.
        self._calls_in_turn = 0
        self._turn: Turn | None = None
        self._calls: list[ToolCall] = []  # Those that a waiting step will store.
        self._tools, self._paths = Counter[str](), dict[str, None]()
        self._warnings: list[str] = []

    def restored(self) -> None:
        """Note that a new daemon has taken up this series.

        The grant's work may have ended while no daemon ran, and someone else's may have followed.
        """
        self._restored_at = trio.current_time()
        self._unseen_seconds = max(0.001, time.time() - self.series.changed_at)

    def _enqueue(self, step: Step, failure_text: str) -> None:
        """Run `step` after the earlier ones. If it fails, warn the user with `failure_text`."""
        earlier, done = self.caught_up, trio.Event()
        self.caught_up = done
        self._waiting += 1
        self._calls = []

        async def run() -> None:
            try:
                await earlier.wait()
                async with self._using() as history:
                    await step(history)
            except Exception as error:
                self._warn("checkpoint.failed", f"{failure_text}: {explain(error)}")
                if isinstance(explain(error), InternalError):
                    raise
            finally:
                self._waiting -= 1
                done.set()

        self._tasks.spawn("recording a grant's work", run)

    def _warn(self, event: str, text: str) -> None:
        headline = "An agent's work cannot be undone" if event == "checkpoint.failed" else None
        place = Place(self.series.workspace, self.series.root)
        told = self._notices.report(place, event, text, headline=headline)
        self._warnings = [*self._warnings[-7:], told]

    def take_warnings(self) -> list[str]:
        """The warnings since the last call, for a caller who can show them before work begins."""
        warnings, self._warnings = self._warnings, []
        return warnings

    @property
    def _no_checkpoint_text(self) -> str:
        return f"no checkpoint was taken, so what {self.series.name!r} does next cannot be undone"

    async def _checkpoint(
        self,
        history: WorkspaceHistory,
        reason: Occasion,
        *,
        begins_work: bool,
        unseen_seconds: float = 0,
    ) -> tuple[Checkpoint | None, Checkpoint | None]:
        """The series' last checkpoint, and a new one that is not stored yet."""
        series = self.series
        ends = await history.first_and_last(series)
        if not self._takes_checkpoints or not (ends or begins_work):
            return None, None
        snapshot = await history.snapshot(series)
        known = ends[-1].snapshot.left_out if ends else []
        if new := [entry for entry in snapshot.left_out if entry not in known]:
            names = [f"{path.decode(errors='replace')} ({WHY_LEFT_OUT[why]})" for path, why in new]
            text = f"the checkpoint leaves out {listed(names, 4)}"
            self._warn("checkpoint.incomplete", text)
        if begins_work:
            for problem in history.snapshots_of(series).problems:
                self._warn("checkpoint.incomplete", f"the checkpoint has the files, but {problem}")
        checkpoint = new_checkpoint(series, reason, snapshot, begins_work=begins_work)
        checkpoint.unseen_seconds = unseen_seconds
        return ends[-1] if ends else None, checkpoint

    async def _save(
        self,
        history: WorkspaceHistory,
        checkpoint: Checkpoint | None = None,
        turn: Turn | None = None,
        calls: list[ToolCall] | None = None,
    ) -> None:
        self.series.changed_at, self.series.screen = time.time(), self.screen()
        await history.in_thread(history.store.save, self.series, checkpoint, turn, calls or ())

    def note_screen(self, screen_rows: Sequence[str]) -> None:
        """Note the text of the agent's terminal. It is stored with the next step."""
        self._screen_rows = screen_rows

    def screen(self) -> str:
        if self._screen_rows is not None:
            text = "\n".join(row.rstrip() for row in self._screen_rows).strip("\n")
            self.series.screen = redact(encodable(text[-MAX_SCREEN_CHARACTERS:]))
            self._screen_rows = None
        return self.series.screen

    def warn_late_checkpoint(self) -> None:
        """Warn, once, that the agent began a turn because it could not wait for `ready`."""
        if not self._was_late:
            self._was_late = True
            self._warn(
                "checkpoint.incomplete",
                f"{self.series.name!r} began a turn while its checkpoint was still being taken, so "
                "that may hold the turn's first changes",
            )

    def begin(self, *, continues: bool, after: trio.Event | None) -> None:
        """Start the series with a checkpoint, once `after` is set.

        `continues` is for an agent that is resumed, whose last series may still be ending.
        """
        if after is not None:
            self.caught_up = after

        async def step(history: WorkspaceHistory) -> None:
            series, checkpoint = self.series, None
            for last in (await history.in_thread(history.store.series, series.name))[-1:]:
                if continues and last.root == series.root and last.is_finished:
                    series.key, series.turns = last.key, last.turns
                    series.started_at, series.transcript = last.started_at, last.transcript
            try:
                _, checkpoint = await self._checkpoint(history, "start", begins_work=True)
            finally:
                await self._save(history, checkpoint)

        self._enqueue(step, self._no_checkpoint_text)
        self.ready, self._was_late = self.caught_up, False

    def begin_turn(self) -> None:
        """Start a turn with a checkpoint, unless a turn is under way."""
        if self.in_turn:
            return
        self.in_turn = True
        self.was_prompted = False
        self._calls_in_turn = 0
        self._restored_at = -math.inf
        started_at = time.time()

        async def step(history: WorkspaceHistory) -> None:
            series, checkpoint = self.series, None
            series.turns += 1
            series.in_turn = True
            self._turn = Turn(
                number=series.turns, generation=series.generation, started_at=started_at
            )
            try:
                _, checkpoint = await self._checkpoint(history, "turn", begins_work=True)
            finally:
                await self._save(history, checkpoint, self._turn)

        self._enqueue(step, self._no_checkpoint_text)
        self.ready, self._was_late = self.caught_up, False

    def prompted(self, prompt: str | None, *, is_new_turn: bool) -> None:
        """Record the prompt that the agent says it has taken.

        `is_new_turn` is for an agent that says so only once in a turn.
        """
        if is_new_turn and self.was_prompted:
            self.end_turn(None)
        self.begin_turn()

        async def step(history: WorkspaceHistory) -> None:
            if turn := await self._turn_under_way(history):
                turn.prompt = prompt
                await self._save(history, turn=turn)

        if not self.was_prompted:
            self.was_prompted = True
            self._enqueue(step, "a prompt was not recorded")

    def record_tool_call(self, call: ToolCall) -> None:
        """Record a tool call. Calls that come while a step is waiting are stored by that step."""
        self.begin_turn()
        self._calls_in_turn += 1
        if self._calls_in_turn > MAX_TOOL_CALLS_IN_TURN:
            return

        async def step(history: WorkspaceHistory) -> None:
            if self._calls is calls:
                self._calls = []
            self._tools.update(call.tool for call in calls)
            self._paths |= dict.fromkeys(call.path for call in calls if call.path)
            await self._save(history, calls=calls)

        if not (calls := self._calls):
            self._enqueue(step, "a tool call was not recorded")
            self._calls = calls = []
        calls.append(call)

    async def _turn_under_way(self, history: WorkspaceHistory) -> Turn | None:
        if self._turn is None and self.series.in_turn:  # The daemon has restarted.
            turns = await history.in_thread(history.store.turns, self.series.key)
            self._turn = turns[-1] if turns else None
        return self._turn

    def end_turn(self, outcome: str | None, *, is_last: bool = False) -> None:
        """End the turn with a checkpoint, unless no turn is under way."""
        if not self.in_turn or (self._waiting > MAX_WAITING_STEPS and not is_last):
            return
        calls, ended_at = self._calls_in_turn, time.time()
        was_seen = trio.current_time() > self._restored_at + _CATCH_UP_SECONDS
        unseen = 0 if was_seen else self._unseen_seconds
        self._restored_at = -math.inf
        is_real = bool(outcome or calls or self.was_prompted)
        self.in_turn = self.was_prompted = False

        async def step(history: WorkspaceHistory) -> None:
            series = self.series
            turn = await self._turn_under_way(history)
            last, checkpoint = None, None
            try:
                last, checkpoint = await self._checkpoint(
                    history, "end", begins_work=False, unseen_seconds=unseen
                )
            finally:
                series.in_turn, self._turn = False, None
                is_same = not (last and checkpoint) or last.snapshot.is_like(checkpoint.snapshot)
                if turn and is_same and not is_real:  # Such as a slash command.
                    await self._forget(history, turn, last)
                else:
                    if turn:
                        turn.ended_at, turn.outcome, turn.tool_calls = ended_at, outcome, calls
                        self._log_turn(turn)
                    await self._save(history, checkpoint, turn)

        self._enqueue(
            step, f"no checkpoint was taken at the end of the turn of {self.series.name!r}"
        )

    async def _forget(self, history: WorkspaceHistory, turn: Turn, last: Checkpoint | None) -> None:
        self.series.turns -= 1
        await history.in_thread(history.store.forget_turn, self.series.key, turn.number)
        if last and last.turn == turn.number:
            await history.in_thread(history.store.forget_checkpoints, [last.id])
        await self._save(history)

    def _log_turn(self, turn: Turn) -> None:
        self._log.info(
            "agent.turn",
            workspace=self.series.workspace,
            grant=self.series.name,
            generation=turn.generation,
            turn=turn.number,
            tools=dict(self._tools.most_common(_MAX_LOGGED)),
            paths=[path[:200] for path in list(self._paths)[:_MAX_LOGGED]],
        )
        self._tools.clear()
        self._paths.clear()

    def finish(self, *, was_unseen: bool) -> None:
        """Take the last checkpoint, once the grant has ended and nothing of it runs."""
        was_in_turn = self.in_turn
        self.end_turn("interrupted", is_last=True)

        async def step(history: WorkspaceHistory) -> None:
            checkpoint = None
            try:
                if not was_in_turn:
                    last, checkpoint = await self._checkpoint(
                        history,
                        "end",
                        begins_work=False,
                        unseen_seconds=self._unseen_seconds if was_unseen else 0,
                    )
                    differs = checkpoint and last and not last.snapshot.is_like(checkpoint.snapshot)
                    if last and not (differs or last.begins_work or self.series.is_run):
                        checkpoint = None
            except Refused as error:
                if error.reason != Reason.ROOT_GONE:
                    raise
            finally:
                self.series.is_finished = True
                await self._save(history, checkpoint)

        self._enqueue(step, f"no checkpoint was taken at the end of {self.series.name!r}")

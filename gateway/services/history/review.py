"""The answers to the owner's questions about a history: the list, a diff, and an agent's log."""

import os
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import msgspec

from gateway.core.errors import NotFound
from gateway.core.policy import PathPolicy
from gateway.services.history import views
from gateway.services.history.diffs import Comparer, diffstat, left_out_of, shown
from gateway.services.history.records import Checkpoint, Series, Snapshot
from gateway.services.history.workspace import WorkspaceHistory
from gateway.system.reasons import Reason
from gateway.system.timestamps import timestamp_of

MAX_LISTED = 1000  # The newest checkpoints.
MAX_LOGGED_TURNS = 200


def no_checkpoints(name: str) -> NotFound:
    return NotFound(
        Reason.NO_CHECKPOINTS,
        f"{name!r} has no checkpoints: its profile has them off or cannot write, or they have "
        "been pruned, or they failed, as `gatewayd logs` would show",
    )


class Review:
    """The read-only queries on one workspace's history."""

    def __init__(self, history: WorkspaceHistory, policy: PathPolicy) -> None:
        self._history, self._store, self._policy = history, history.store, policy

    def _comparer(self, series: Series) -> Comparer:
        return Comparer(self._history, self._policy, series)

    async def checkpoints(self, all_series: list[Series]) -> list[views.CheckpointInfo]:
        by_key = {series.key: series for series in all_series}
        earlier: dict[str, Checkpoint] = {}
        pairs = []
        for checkpoint in await self._history.in_thread(self._store.checkpoints):
            if checkpoint.series in by_key and checkpoint.reason != "undone":
                pairs.append((earlier.get(checkpoint.series, checkpoint), checkpoint))
            earlier[checkpoint.series] = checkpoint
        pairs = pairs[-MAX_LISTED:]
        if not pairs:
            return []
        comparer = self._comparer(all_series[0])
        changed = [await comparer.files(old.snapshot, new.snapshot) for old, new in pairs]
        counts = await comparer.line_counts(change for files in changed for change in files)
        gits = await comparer.git_of(*(new.snapshot for _, new in pairs))
        return [
            views.CheckpointInfo(
                id=new.id,
                name=by_key[new.series].name,
                generation=new.generation,
                reason=new.reason,
                turn=new.turn,
                time=timestamp_of(new.time),
                root=by_key[new.series].root,
                branch=shown(git.branch).removeprefix("refs/heads/")
                if git and git.branch
                else None,
                commit=git.commit if git else None,
                diffstat=diffstat(files, counts),
                left_out=left_out_of(new.snapshot),
                left_out_count=new.snapshot.left_out_count,
            )
            for (_, new), files, git in zip(pairs, changed, gits, strict=True)
        ]

    async def _latest(self, series: Series, last: Checkpoint) -> tuple[Snapshot, int | None]:
        """The series' latest snapshot, and its checkpoint's id if it has one.

        That is the root as it is now, until the grant ends. Later changes are not the grant's own.
        """
        if os.path.isdir(series.root) and not series.is_finished:
            return await self._history.snapshot(series), None
        return last.snapshot, last.id

    async def _span(
        self, series: Series, turn: int | None
    ) -> tuple[Checkpoint, Snapshot, int | None]:
        """The first checkpoint of a turn or a series, and its last snapshot and that one's id."""
        if turn is None:
            ends = await self._history.first_and_last(series)
            if not ends or (series.is_finished and ends[0].id == ends[1].id):
                raise no_checkpoints(series.name)
            return ends[0], *await self._latest(series, ends[1])
        checkpoints = await self._history.in_thread(self._store.checkpoints, series.key)
        for first, following in pairwise([*checkpoints, None]):
            if first and first.reason == "turn" and first.turn == turn:
                if following:
                    return first, following.snapshot, following.id
                return first, *await self._latest(series, first)
        message = f"{series.name!r} has no checkpoint of turn {turn}; it has had {series.turns}"
        raise NotFound(Reason.NO_CHECKPOINTS, message)

    async def diff(
        self, series: Series, turn: int | None, paths: Sequence[str], patch: str | None
    ) -> views.Diff:
        """The changes of a turn or the whole series. `patch` is `text`, `binary` or None.

        A `binary` patch has binary files too.
        """
        first, last, until = await self._span(series, turn)
        comparer = self._comparer(series)
        changes = await comparer.changes(first.snapshot, last, paths)
        text = None
        if patch:
            files = await comparer.files(first.snapshot, last, paths)
            flagged = {noted.path for noted in changes.flagged}
            text = await comparer.patch(files, flagged, binary=patch == "binary")
        found = msgspec.structs.asdict(changes)
        is_whole = turn is not None or first.reason == "start"
        return views.Diff(
            **found, name=series.name, since=first.id, until=until, is_whole=is_whole, patch=text
        )

    async def summary(self, series: Series) -> views.Summary:
        first, last, _ = await self._span(series, None)
        comparer = self._comparer(series)
        if first.reason != "start":
            raise no_checkpoints(series.name)
        files = await comparer.files(first.snapshot, last)
        stat = diffstat(files, await comparer.line_counts(files))
        commits = await comparer.commits(*await comparer.git_of(first.snapshot, last))
        return views.Summary(stat.files, stat.insertions, stat.deletions, len(commits))

    async def agent_log(self, series: Series) -> views.AgentLog:
        in_thread, comparer = self._history.in_thread, self._comparer(series)
        calls: defaultdict[int, list[views.ReportedCall]] = defaultdict(list)
        for number, call in await in_thread(self._store.tool_calls, series.key):
            time = timestamp_of(call.time)
            calls[number].append(views.ReportedCall(time, call.tool, call.command, call.path))
        checkpoints = await in_thread(self._store.checkpoints, series.key)
        spans = {
            first.turn: (first, following)
            for first, following in pairwise([*checkpoints, None])
            if first and first.reason == "turn"
        }
        turns = []
        for turn in (await in_thread(self._store.turns, series.key))[-MAX_LOGGED_TURNS:]:
            first, following = spans.get(turn.number, (None, None))
            observed = None
            if first:
                last = following.snapshot if following else (await self._latest(series, first))[0]
                observed = await comparer.changes(first.snapshot, last)
            tools = calls[turn.number]
            turns.append(
                views.TurnInfo(
                    turn=turn.number,
                    generation=turn.generation,
                    started_at=timestamp_of(turn.started_at, "microseconds"),
                    ended_at=timestamp_of(turn.ended_at, "microseconds") if turn.ended_at else None,
                    outcome=turn.outcome,
                    checkpoint=first.id if first else None,
                    reported=views.Reported(
                        turn.prompt, tools, max(0, turn.tool_calls - len(tools))
                    ),
                    observed=observed,
                )
            )
        return views.AgentLog(
            name=series.name,
            workspace=series.workspace,
            root=series.root,
            started_at=timestamp_of(series.started_at, "microseconds"),
            turns=turns,
            screen=series.screen,
            transcript=series.transcript,
        )

"""What callers are shown of a history. The commands print these as JSON."""

from typing import Literal

import msgspec


class Diffstat(msgspec.Struct):
    """The number of files and lines that have changed."""

    files: int = 0
    # None if there was too much to count, or no Git to count with.
    insertions: int | None = 0
    deletions: int | None = 0


class FileChange(msgspec.Struct):
    """One file that was added, deleted or modified."""

    path: str
    status: Literal["added", "deleted", "modified"]
    insertions: int | None  # None for a binary file too.
    deletions: int | None
    mode: str | None = None  # As `644 -> 600`, if that has changed.


class Noted(msgspec.Struct, frozen=True):
    """A path, and what there is to say of it."""

    path: str
    why: str


class CommitInfo(msgspec.Struct):
    """A commit's id and subject line."""

    id: str
    subject: str


class CheckpointInfo(msgspec.Struct):
    """One checkpoint, as `gatewayd checkpoints` lists it."""

    id: int
    name: str
    generation: int
    reason: str
    turn: int | None
    time: str
    root: str
    branch: str | None
    commit: str | None
    diffstat: Diffstat  # Since the one before.
    left_out: list[Noted]
    left_out_count: int


class Changes(msgspec.Struct):
    """What gatewayd saw change between two moments."""

    diffstat: Diffstat
    flagged: list[Noted]  # What could run on the host later.
    files: list[FileChange]
    not_saved: list[Noted]  # They have changed, and their content is in no checkpoint.
    commits: list[CommitInfo]
    head: str | None  # How HEAD has moved, unless it has only gained those commits.


class Diff(Changes):
    """The changes of one turn or of a whole series, as `gatewayd diff` shows them."""

    name: str
    since: int  # A checkpoint's id.
    until: int | None  # None is now.
    is_whole: bool  # False if its first checkpoints have been pruned.
    patch: bytes | None


class Summary(Diffstat):
    """What an agent has changed since it started."""

    commits: int = 0


class UndoItem(msgspec.Struct, frozen=True):
    """One thing that an undo changes, skips or fails to change."""

    kind: Literal["file", "folder", "index", "branch", "head", "operation"]
    name: str
    detail: str  # What is done to it, or why it is skipped.


class Undo(msgspec.Struct):
    """The plan or the result of an undo."""

    name: str
    to: int
    description: str  # Of that checkpoint.
    changes: list[UndoItem]
    skipped: list[UndoItem]
    digest: str  # Of the changes, so that what was confirmed is what is done.
    hint: str | None = None
    warning: str | None = None
    checkpoint: int | None = None  # Taken before the undo. None if it changed nothing.
    failed: list[UndoItem] = []


class ReportedCall(msgspec.Struct):
    """A tool call, as the agent reported it."""

    time: str
    tool: str
    command: str | None
    path: str | None


class Reported(msgspec.Struct):
    """What the agent said of itself, which need not be true or complete."""

    prompt: str | None
    tools: list[ReportedCall]
    tools_not_kept: int


class TurnInfo(msgspec.Struct):
    """One turn in an agent's log: what the agent reported, and what gatewayd observed."""

    turn: int
    generation: int
    started_at: str
    ended_at: str | None
    outcome: str | None
    checkpoint: int | None
    reported: Reported
    observed: Changes | None  # None without checkpoints.


class AgentLog(msgspec.Struct):
    """An agent's turns, with the last text of its terminal."""

    name: str
    workspace: str
    root: str
    started_at: str
    turns: list[TurnInfo]
    screen: str
    transcript: str | None

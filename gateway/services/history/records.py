"""The records that a history's store holds.

A field may be added with a default. Any other change needs a migration.
"""

from typing import Literal

import msgspec

from gateway.services.history.trees import Change, Entry
from gateway.services.repo.states import commit_of

# `undone` is the state that an undo left. It is not listed.
Occasion = Literal["start", "turn", "end", "undo", "undone"]


class Series(msgspec.Struct, kw_only=True):
    """The work of one grant, or of an agent through all its resumes."""

    key: str  # The key of its first grant.
    workspace: str
    name: str
    root: str
    grant_key: str
    generation: int
    started_at: float
    changed_at: float
    is_finished: bool = False  # Its grant has ended, and the last checkpoint has been taken.
    is_run: bool = False
    turns: int = 0
    in_turn: bool = False
    screen: str = ""
    transcript: str | None = None


class SavedGit(msgspec.Struct, frozen=True):
    """A checkout's Git state. It is an object of the store."""

    head: bytes
    branches: dict[bytes, bytes]
    operations: dict[str, dict[str, bytes]]
    index: bytes  # The object that lists it.
    packs: list[bytes] = []  # The objects that hold what is staged, and the unpushed commits.

    @property
    def commit(self) -> str | None:
        return commit_of(self.head, self.branches)

    @property
    def branch(self) -> bytes | None:
        return self.head if self.head.startswith(b"refs/") else None


class Snapshot(msgspec.Struct, frozen=True):
    """The content of a root at one moment, as the ids of its tree and its Git state."""

    tree: bytes
    git: bytes | None  # None outside Git, or if Git could not read it.
    left_out: list[tuple[bytes, str]] = []  # The first few that are `SURPRISING`, with their kind.
    left_out_count: int = 0

    def is_like(self, other: "Snapshot") -> bool:
        return (self.tree, self.git) == (other.tree, other.git)


class Checkpoint(msgspec.Struct, kw_only=True):
    """A snapshot that is kept in a series, with when and why it was taken."""

    id: int = 0
    series: str
    generation: int
    reason: Occasion
    turn: int | None
    time: float
    snapshot: Snapshot
    begins_work: bool  # What changes until the next checkpoint is the grant's, or an undo's.
    unseen_seconds: float = 0  # For an end that no daemon saw: how long ago it may have been.
    kept_refs: list[str] = []  # In the user's repository. They are pruned with it.


class Turn(msgspec.Struct, kw_only=True):
    """One turn of an agent, from a prompt to its answer."""

    number: int
    generation: int
    started_at: float
    ended_at: float | None = None
    prompt: str | None = None
    outcome: str | None = None
    tool_calls: int = 0  # Counts the calls past the limit too.


class ToolCall(msgspec.Struct, frozen=True):
    """A tool call as an agent reported it, without the credentials that could be recognized."""

    time: float
    tool: str
    command: str | None
    path: str | None


class ScannedFolder(msgspec.Struct, frozen=True, array_like=True):
    """What the last scan found of one folder. While `times` holds, it need not be read again."""

    times: bytes  # A digest of its entries' inodes, sizes and times. Empty if they were too new.
    ignored: bytes  # A digest of the names that were ignored in it.
    tree: bytes
    size: int  # How many entries it has.
    folders: dict[bytes, Entry]
    secrets: dict[bytes, bool]  # Whether Git tracked each file that has a secret's name.
    left_out: dict[bytes, str]
    is_repository: bool


class Restore(msgspec.Struct, kw_only=True):
    """The steps of an undo, each from how it is now to how it will be. Stored while under way."""

    files: list[Change] = []
    head: tuple[bytes, bytes] | None = None
    branches: dict[bytes, tuple[bytes | None, bytes | None]] = {}
    staged: dict[bytes, tuple[list[bytes], list[bytes]]] = {}  # The index's rows, by path.
    operations: dict[str, dict[str, bytes]] = {}  # Only as they will be.

    @property
    def touches_git(self) -> bool:
        return bool(self.head or self.branches or self.staged or self.operations)


class PendingUndo(msgspec.Struct):
    """An undo that has begun, stored so that the next daemon can finish it."""

    before: Checkpoint  # The checkpoint that the undo took first.
    target: Snapshot
    steps: Restore
    was_at_work: bool  # Whether the grant was at work, and so is again afterwards.
    staging_name: str  # The name that each file has while it is being written.

"""A memory, as callers give it and as they get it back."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

MAX_CONTENT_BYTES = 64 * 1024

NoteKind = Literal["fact", "rule", "decision", "failure"]
Kind = Literal["fact", "rule", "decision", "failure", "journal"]
# By its own grant, by the owner, or with all of its generation.
Forgotten = Literal["forgotten", "removed", "revoked"]
Mode = Literal["hybrid", "lexical", "semantic"]
Embeddings = Literal["off", "cold", "warming", "ready"]
Content = Annotated[str, Meta(min_length=1, max_length=MAX_CONTENT_BYTES)]
Label = Annotated[str, Meta(min_length=1, max_length=256)]
Tags = Annotated[list[Label], Meta(max_length=64)]


class Place(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A file or folder that a memory is about, relative to the root."""

    path: Annotated[str, Meta(min_length=1, max_length=4096)]
    symbol: Label | None = None


class Anchor(Place, kw_only=True):
    """A place that a memory is about, and whether it has changed since that was written."""

    stale: bool


class Memory(msgspec.Struct, rename="camel"):
    """A stored memory, as callers are shown it."""

    id: str
    content: str
    kind: Kind
    tags: list[str]
    anchors: list[Anchor]
    created_at: str
    agent_id: str
    grant: str
    generation: int


class Hit(Memory):
    """A memory that a search has found, with its score."""

    score: float


class Draft(msgspec.Struct):
    """A memory that a caller wants to store."""

    content: str
    kind: Kind
    agent_id: str
    tags: list[str] = []
    anchors: list[Place] = []
    supersedes: str | None = None
    idempotency_key: str | None = None


class Stored(msgspec.Struct):
    """The result of storing a draft."""

    id: str
    created: bool
    sequence: int | None  # The place of a journal entry in the journal.
    missing_anchors: list[str] = []  # Those at which there is no file or folder.


class Pack(msgspec.Struct):
    """Memories as text for a prompt."""

    text: str
    items: list[Memory]
    tokens: int
    truncated: bool

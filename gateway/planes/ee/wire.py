"""The frames of the ee daemon RPC. Only the request envelope is published; the rest is ours."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Raw, UnsetType

from gateway.services.memory.model import (
    Content,
    Embeddings,
    Hit,
    Kind,
    Label,
    Memory,
    Mode,
    NoteKind,
    Place,
    Tags,
)

PREFIX = "ee.daemon."
MAX_RESULTS = 1000
MAX_TOKENS = 100_000
MAX_QUERY_LENGTH = 16_384

Id = Annotated[str, Meta(min_length=1, max_length=128)]
Query = Annotated[str, Meta(min_length=1, max_length=MAX_QUERY_LENGTH)]
AbsolutePath = Annotated[str, Meta(max_length=4096, pattern="^/[^\\x00]*$")]
Budget = Annotated[int, Meta(ge=1, le=MAX_TOKENS)]
Paths = Annotated[list[Annotated[str, Meta(min_length=1, max_length=4096)]], Meta(max_length=256)]


class Request(msgspec.Struct, forbid_unknown_fields=True):
    """The envelope of a request."""

    schema: Literal["ee.daemon.request.v1"]
    request_id: Id
    agent_id: Id
    method: str
    workspace_id: Annotated[str, Meta(max_length=4096)] | UnsetType = UNSET
    params: Raw = msgspec.field(default_factory=lambda: Raw(b"{}"))


class Error(msgspec.Struct, forbid_unknown_fields=True):
    """The code and message of a failed request."""

    code: str
    message: str


class Response(msgspec.Struct, forbid_unknown_fields=True):
    """The envelope of a response, with either `result` or `error`."""

    schema: Literal["ee.daemon.response.v1"]
    request_id: str
    agent_id: str
    workspace_id: str | UnsetType = UNSET
    result: Any = UNSET
    error: Error | UnsetType = UNSET


class Params(msgspec.Struct, forbid_unknown_fields=True, rename="camel"):
    """The base of all parameters, and the parameters of a method that takes none."""


class Result(msgspec.Struct, rename="camel", omit_defaults=True):
    """The base of all results."""


class MethodInfo(Result):
    """One method, as `capabilities` lists it."""

    name: str
    workspace_bound: bool
    request_schema: str | None = None
    response_schema: str | None = None


class Capabilities(Result):
    """The result of `capabilities`."""

    methods: list[MethodInfo]
    limits: dict[str, int]
    embeddings: Embeddings


class WriteParams(Params):
    """The parameters of `write`."""

    content: Content
    kind: NoteKind = "fact"
    tags: Tags = []
    anchors: Annotated[list[Place], Meta(max_length=64)] = []
    supersedes: Id | None = None
    idempotency_key: Label | None = None


class Written(Result):
    """The result of `write`."""

    id: str
    created: bool
    missing_anchors: list[str] = []


class JournalParams(Params):
    """The parameters of `write_journal`."""

    text: Content
    tags: Tags = []
    idempotency_key: Label | None = None


class Journaled(Result):
    """The result of `write_journal`."""

    id: str
    sequence: int


class ContextParams(Params):
    """The parameters of `context`."""

    task: Query
    max_tokens: Budget = 2000
    paths: Paths = []


class OrientParams(Params):
    """The parameters of `orient_hook`."""

    schema: Literal["ee.daemon.orient_hook.request.v1"]
    max_tokens: Budget = 800


class RecallParams(Params):
    """The parameters of `recall`."""

    schema: Literal["ee.daemon.recall.request.v1"]
    paths: Paths = []
    symbols: Annotated[list[Label], Meta(max_length=256)] = []
    max_tokens: Budget = 800

    def __post_init__(self) -> None:
        if not self.paths and not self.symbols:
            raise ValueError("give at least one of `paths` and `symbols`")


class Packed(Result):
    """The result of `context`: memories as one text that fits a token budget."""

    text: str
    items: list[Memory]
    tokens: int
    truncated: bool
    mode: Mode
    embeddings: Embeddings


class MemoryRead(Packed):
    """The result of `orient_hook` and `recall`."""

    schema: Literal["ee.daemon.memory_read.response.v1"]


class SearchParams(Params):
    """The parameters of `search`."""

    schema: Literal["ee.daemon.search.request.v2"]
    query: Query
    workspace_path: AbsolutePath
    limit: Annotated[int, Meta(ge=1, le=MAX_RESULTS)] = 10
    kinds: Annotated[list[Kind], Meta(max_length=16)] = []
    tags: Tags = []
    mode: Mode = "hybrid"
    database_path: AbsolutePath | None = None
    index_path: AbsolutePath | None = None
    explain_performance: bool = False


class SearchResult(Result):
    """The result of `search`."""

    schema: Literal["ee.daemon.search.response.v3"]
    mode: Mode
    embeddings: Embeddings
    results: list[Hit]
    truncated: bool = False  # More matched than one frame holds.
    performance: dict[str, float] | None = None


class MethodStatistics(Result):
    """The call counts and recent durations of one method."""

    count: int
    errors: int
    p50_ms: float
    p99_ms: float


class Telemetry(Result):
    """The result of `telemetry`."""

    uptime_ms: int
    memories: int
    pending_embeddings: int
    methods: dict[str, MethodStatistics]


class Stopping(Result):
    """The result of `shutdown`."""

    stopping: bool

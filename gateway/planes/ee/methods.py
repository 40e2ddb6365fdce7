"""The handlers of the ee methods, and the call statistics that `telemetry` reports."""

import os
import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, get_args, get_type_hints

from msgspec.structs import asdict

from gateway.core.authority import Authority
from gateway.core.config import Action
from gateway.core.dispatcher import Call
from gateway.core.errors import Denied, Rule, invalid_params
from gateway.core.methods import Effect, MethodTable, Who
from gateway.planes.ee import wire
from gateway.planes.ee.codec import MAX_FRAME_BYTES
from gateway.planes.ee.wire import PREFIX, MethodStatistics
from gateway.planes.framing import encode_json
from gateway.services.memory.model import MAX_CONTENT_BYTES, Draft, Pack
from gateway.services.memory.ranking import Query
from gateway.services.memory.service import Memories
from gateway.system.paths import is_within
from gateway.system.reasons import Reason

SHUTDOWN = PREFIX + "shutdown"
_ENVELOPE_BYTES = 32 * 1024  # Room for the longest ids, fully escaped.
_RECENT_CALLS = 1024


class Statistics:
    """The call counts, error counts and recent durations of each method, for one workspace."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._calls: Counter[str] = Counter()
        self._errors: Counter[str] = Counter()
        self._recent: defaultdict[str, deque[float]] = defaultdict(
            lambda: deque(maxlen=_RECENT_CALLS)
        )

    def record(self, method: str, seconds: float, *, failed: bool) -> None:
        self._calls[method] += 1
        if failed:
            self._errors[method] += 1
        self._recent[method].append(round(seconds * 1000, 3))

    def uptime_ms(self) -> int:
        return int((time.monotonic() - self._started) * 1000)

    def by_method(self) -> dict[str, MethodStatistics]:
        summary = {}
        for method, recent in self._recent.items():
            times = sorted(recent)
            p50, p99 = times[len(times) // 2], times[len(times) * 99 // 100]
            summary[method] = MethodStatistics(self._calls[method], self._errors[method], p50, p99)
        return summary


@dataclass
class Context:
    """The call, services and authority that an ee method works with."""

    call: Call
    memories: Memories
    statistics: Statistics
    agent_id: str
    granted: Authority | None

    @property
    def authority(self) -> Authority:
        assert self.granted, "the method is declared to need no grant"
        return self.granted


METHODS: MethodTable[Context] = MethodTable()


def require_workspace(authority: Authority, claimed: str, field: str) -> None:
    """Refuse a request whose `field` names another workspace than that of its endpoint."""
    roots = authority.grant.workspace.path, authority.root.path
    if claimed in roots:
        return
    if not claimed.startswith("/") or "\0" in claimed or os.path.realpath(claimed) not in roots:
        raise Denied(
            Reason.WORKSPACE_MISMATCH,
            f"`{field}` does not name this endpoint's workspace (rule: one endpoint each); "
            "use the socket and id that `gatewayd grant` printed for that workspace",
            Rule("root"),
        )


def _schema_name(struct: Any) -> str | None:
    names = get_args(get_type_hints(struct).get("schema")) if isinstance(struct, type) else ()
    return names[0] if names else None


@METHODS.add(PREFIX + "capabilities", Who.PEER, Effect.READS)
async def capabilities(context: Context, params: wire.Params) -> wire.Capabilities:
    methods = [
        wire.MethodInfo(
            name=m.name,
            workspace_bound=m.who is not Who.PEER,
            request_schema=_schema_name(m.params),
            response_schema=_schema_name(m.result),
        )
        for m in METHODS.values()
    ]
    limits = {
        "maxFrameBytes": MAX_FRAME_BYTES,
        "maxContentBytes": MAX_CONTENT_BYTES,
        "maxQueryLength": wire.MAX_QUERY_LENGTH,
        "maxResults": wire.MAX_RESULTS,
        "maxTokens": wire.MAX_TOKENS,
    }
    return wire.Capabilities(methods, limits, context.memories.embedder.state)


@METHODS.add(PREFIX + "echo", Who.PEER, Effect.READS)
async def echo(context: Context, params: dict[str, Any]) -> dict[str, Any]:
    return params


@METHODS.add(PREFIX + "write", Action.MEMORY_WRITE, Effect.CHANGES)
async def write(context: Context, params: wire.WriteParams) -> wire.Written:
    draft = Draft(
        content=params.content,
        kind=params.kind,
        agent_id=context.agent_id,
        tags=params.tags,
        anchors=params.anchors,
        supersedes=params.supersedes,
        idempotency_key=params.idempotency_key,
    )
    stored = await context.memories.write(context.authority, draft)
    context.call.target = stored.id
    return wire.Written(stored.id, stored.created, stored.missing_anchors)


@METHODS.add(PREFIX + "write_journal", Action.MEMORY_WRITE, Effect.CHANGES)
async def write_journal(context: Context, params: wire.JournalParams) -> wire.Journaled:
    draft = Draft(
        content=params.text,
        kind="journal",
        agent_id=context.agent_id,
        tags=params.tags,
        idempotency_key=params.idempotency_key,
    )
    stored = await context.memories.write(context.authority, draft)
    context.call.target = stored.id
    assert stored.sequence
    return wire.Journaled(stored.id, stored.sequence)


@METHODS.add(PREFIX + "context", Action.MEMORY_READ, Effect.READS)
async def context_pack(context: Context, params: wire.ContextParams) -> wire.Packed:
    memories = context.memories
    mode, pack = await memories.context(
        context.authority, params.task, params.paths, params.max_tokens
    )
    return wire.Packed(**asdict(pack), mode=mode, embeddings=memories.embedder.state)


@METHODS.add(PREFIX + "orient_hook", Action.MEMORY_READ, Effect.READS)
async def orient_hook(context: Context, params: wire.OrientParams) -> wire.MemoryRead:
    return _memory_read(
        context, await context.memories.orientation(context.authority, params.max_tokens)
    )


@METHODS.add(PREFIX + "recall", Action.MEMORY_READ, Effect.READS)
async def recall(context: Context, params: wire.RecallParams) -> wire.MemoryRead:
    pack = await context.memories.recall(
        context.authority, params.paths, params.symbols, params.max_tokens
    )
    return _memory_read(context, pack)


def _memory_read(context: Context, pack: Pack) -> wire.MemoryRead:
    return wire.MemoryRead(
        **asdict(pack),
        mode="lexical",
        embeddings=context.memories.embedder.state,
        schema="ee.daemon.memory_read.response.v1",
    )


@METHODS.add(PREFIX + "search", Action.MEMORY_READ, Effect.READS)
async def search(context: Context, params: wire.SearchParams) -> wire.SearchResult:
    authority, started = context.authority, time.perf_counter()
    require_workspace(authority, params.workspace_path, "workspacePath")
    _refuse_other_store(context, params.database_path, "databasePath")
    _refuse_other_store(context, params.index_path, "indexPath")
    query = Query(params.query, params.limit, params.kinds, params.tags)
    mode, hits = await context.memories.search(authority, query, params.mode)
    sizes = accumulate(len(encode_json(hit)) + 1 for hit in hits)
    fitting = sum(size <= MAX_FRAME_BYTES - _ENVELOPE_BYTES for size in sizes)
    result = wire.SearchResult(
        schema="ee.daemon.search.response.v3",
        mode=mode,
        embeddings=context.memories.embedder.state,
        results=hits[:fitting],
        truncated=fitting < len(hits),
    )
    if params.explain_performance:
        result.performance = {"totalMs": round((time.perf_counter() - started) * 1000, 3)}
    return result


def _refuse_other_store(context: Context, path: str | None, field: str) -> None:
    if path is None:
        return
    workspace, path = context.authority.grant.workspace.path, os.path.realpath(path)
    if not is_within(path, workspace):
        raise Denied(
            Reason.PATH_ESCAPES,
            f"`{field}` leads outside the workspace; leave it out to use the store",
            Rule("root"),
        )
    if path != str(context.memories.store_path(workspace)):
        raise invalid_params(f"`{field}` is not this workspace's store; leave it out")


@METHODS.add(PREFIX + "telemetry", Action.MEMORY_READ, Effect.READS)
async def telemetry(context: Context, params: wire.Params) -> wire.Telemetry:
    live, pending = await context.memories.counts(context.authority)
    return wire.Telemetry(
        uptime_ms=context.statistics.uptime_ms(),
        memories=live,
        pending_embeddings=pending,
        methods=context.statistics.by_method(),
    )


@METHODS.add(SHUTDOWN, Who.ANY_GRANT, Effect.ENDS)
async def shutdown(context: Context, params: wire.Params) -> wire.Stopping:
    return wire.Stopping(True)

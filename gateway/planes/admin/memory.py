"""What `gatewayd memory` does beyond the ten ee methods."""

from typing import Annotated, Protocol

import msgspec

from gateway.core.authority import Authority
from gateway.core.config import Action
from gateway.core.methods import Effect
from gateway.planes.admin import wire
from gateway.planes.admin.context import METHODS
from gateway.services.memory import store
from gateway.services.memory.model import Kind, Memory
from gateway.services.memory.service import Memories
from gateway.services.memory.transfer import Line


class Curator(Protocol):
    """All that these methods need, so that they can also run without a daemon."""

    @property
    def memories(self) -> Memories: ...
    @property
    def authority(self) -> Authority: ...


class ListParams(wire.InWorkspace):
    kinds: Annotated[list[Kind], msgspec.Meta(max_length=16)]
    limit: Annotated[int, msgspec.Meta(ge=1, le=1000)]
    forgotten: bool


class MarkParams(wire.InWorkspace):
    forget: bool
    ids: Annotated[list[str], msgspec.Meta(max_length=10_000)]
    author: tuple[str, Annotated[int, msgspec.Meta(ge=0, le=2**53)]] | None


class ExportParams(wire.InWorkspace):
    after: Annotated[int, msgspec.Meta(ge=0, le=2**53)]


class ImportParams(wire.InWorkspace):
    lines: dict[int, Line]


@METHODS.add("memory.list", Action.MEMORY_READ, Effect.READS)
async def list_memories(context: Curator, params: ListParams) -> list[Memory]:
    return await context.memories.latest(
        context.authority, params.kinds, params.limit, forgotten=params.forgotten
    )


@METHODS.add("memory.mark", Action.MEMORY_WRITE, Effect.CHANGES)
async def mark(context: Curator, params: MarkParams) -> int:
    memories, authority, changed = context.memories, context.authority, 0
    if params.author:
        author = store.Author(*params.author)
        changed = await memories.mark_author(authority, author, forget=params.forget)
    return changed + await memories.mark(authority, params.ids, forget=params.forget)


@METHODS.add("memory.export", Action.MEMORY_READ, Effect.READS)
async def export(context: Curator, params: ExportParams) -> tuple[list[store.Record], int]:
    return await context.memories.export_page(context.authority, params.after)


@METHODS.add("memory.import", Action.MEMORY_WRITE, Effect.CHANGES)
async def import_(context: Curator, params: ImportParams) -> int:
    return await context.memories.import_lines(context.authority, params.lines)

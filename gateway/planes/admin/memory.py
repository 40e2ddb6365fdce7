"""The admin methods for what `gatewayd memory` does beyond the ten ee methods."""

from typing import Annotated

import msgspec

from gateway.core.config import Action
from gateway.core.methods import Effect
from gateway.planes.admin import wire
from gateway.planes.admin.context import METHODS, Context
from gateway.services.memory import store
from gateway.services.memory.maintenance import Line
from gateway.services.memory.model import Kind, Memory


class ListParams(wire.InWorkspace):
    """The parameters of `memory.list`."""

    kinds: Annotated[list[Kind], msgspec.Meta(max_length=16)]
    limit: Annotated[int, msgspec.Meta(ge=1, le=1000)]
    forgotten: bool


class MarkParams(wire.InWorkspace):
    """The parameters of `memory.mark`, which forgets or restores memories."""

    forget: bool
    ids: Annotated[list[str], msgspec.Meta(max_length=10_000)]
    author: tuple[str, Annotated[int, msgspec.Meta(ge=0, le=2**53)]] | None


class ExportParams(wire.InWorkspace):
    """The parameters of `memory.export`."""

    after: Annotated[int, msgspec.Meta(ge=0, le=2**53)]


class ImportParams(wire.InWorkspace):
    """The parameters of `memory.import`."""

    lines: dict[int, Line]


@METHODS.add("memory.list", Action.MEMORY_READ, Effect.READS)
async def list_memories(context: Context, params: ListParams) -> list[Memory]:
    return await context.host.memories.latest(
        context.authority, params.kinds, params.limit, forgotten=params.forgotten
    )


@METHODS.add("memory.warm_up", Action.MEMORY_READ, Effect.READS)
async def warm_up(context: Context, params: wire.InWorkspace) -> bool:
    """Wait a few seconds for the embedding model. True if search by meaning now works."""
    return await context.host.memories.warm_up(context.authority)


@METHODS.add("memory.mark", Action.MEMORY_WRITE, Effect.CHANGES)
async def mark(context: Context, params: MarkParams) -> int:
    memories, authority, changed = context.host.memories, context.authority, 0
    if params.author:
        author = store.Author(*params.author)
        changed = await memories.mark_author(authority, author, forget=params.forget)
    return changed + await memories.mark(authority, params.ids, forget=params.forget)


@METHODS.add("memory.export", Action.MEMORY_READ, Effect.READS)
async def export(context: Context, params: ExportParams) -> tuple[list[store.Record], int]:
    return await context.host.memories.export_page(context.authority, params.after)


@METHODS.add("memory.import", Action.MEMORY_WRITE, Effect.CHANGES)
async def import_(context: Context, params: ImportParams) -> int:
    return await context.host.memories.import_lines(context.authority, params.lines)

"""What `gatewayd memory` does beyond the ten ee methods."""

from functools import partial
from typing import Annotated, Protocol

import msgspec

from gateway.core.authority import Authority
from gateway.core.config import Action
from gateway.core.errors import Denied, Rule
from gateway.planes.admin import wire
from gateway.planes.admin.context import METHODS
from gateway.services.memory import anchors, curation, store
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


@METHODS.add("memory.list", Action.MEMORY_READ)
async def list_memories(context: Curator, params: ListParams) -> list[Memory]:
    authority = context.authority
    if params.forgotten:
        _require_owner(authority)
    return await context.memories.read(
        authority,
        lambda db: [
            anchors.present(authority, store.fetch(db, seq))
            for seq in curation.latest(db, params.kinds, params.limit, forgotten=params.forgotten)
        ],
    )


@METHODS.add("memory.mark", Action.MEMORY_WRITE, changes=True)
async def mark(context: Curator, params: MarkParams) -> int:
    authority, authors = context.authority, [store.Author(*params.author)] if params.author else []
    if authors:
        _require_owner(authority)
    return await context.memories.change(
        authority,
        lambda db: curation.mark(db, authority, params.ids, authors, forget=params.forget),
    )


@METHODS.add("memory.export", Action.MEMORY_READ)
async def export(context: Curator, params: ExportParams) -> tuple[list[store.Record], int]:
    page = partial(curation.export_page, authority=context.authority, after=params.after)
    return await context.memories.read(context.authority, page)


@METHODS.add("memory.import", Action.MEMORY_WRITE, changes=True)
async def import_(context: Curator, params: ImportParams) -> int:
    memories, authority = context.memories, context.authority
    return await memories.change(
        authority, lambda db: curation.import_lines(db, authority, params.lines, memories.check)
    )


def _require_owner(authority: Authority) -> None:
    if not authority.grant.is_owner:
        raise Denied(
            "owner_only",
            "that is for the owner (rule: no way up); run it outside this grant",
            Rule("no_way_up"),
        )

"""The memory service: writing memories, finding them, and keeping credentials out of them."""

import re
import sqlite3
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path, PurePosixPath
from sqlite3 import Connection
from typing import TypeVar

import msgspec
import trio

from gateway.core.audit import AuditLog
from gateway.core.authority import Authority
from gateway.core.config import Action
from gateway.core.errors import Refused, invalid_params
from gateway.core.grants import Grant
from gateway.core.registry import GrantObserver
from gateway.core.secret_formats import name_of_secret_in
from gateway.core.settings import Settings
from gateway.core.tasks import open_tasks
from gateway.services.memory import anchors, maintenance, packs, store
from gateway.services.memory.embedding import Embedder, OpenStore
from gateway.services.memory.maintenance import Line
from gateway.services.memory.model import MAX_CONTENT_BYTES, Draft, Hit, Memory, Mode, Pack, Stored
from gateway.services.memory.ranking import Query, rank
from gateway.system.database import Database
from gateway.system.private_files import make_private_directory
from gateway.system.reasons import Reason

T = TypeVar("T")
MAX_PACK_CANDIDATES = 200
WARM_UP_SECONDS = 5
_RECENT_OF_EACH_KIND = 20
_DELETED = "the memory store was deleted or replaced during this write; write it again"

# A token looks like any short hash, so each candidate is looked up.
_MAYBE_TOKEN = re.compile(r"(?<![0-9a-f])[0-9a-f]{32}(?![0-9a-f])")


class Memories(GrantObserver):
    """The memory service: a store for each workspace, opened on first use."""

    def __init__(
        self, settings: Settings, embedder: Embedder, is_token: Callable[[str], bool]
    ) -> None:
        self._settings = settings
        self._paths = settings.paths
        self.embedder = embedder
        self._is_token = is_token
        self._stores: dict[str, OpenStore] = {}
        self._opening = trio.Lock()

    def store_path(self, workspace: str) -> Path:
        return self._paths.memory_store(workspace)

    async def _store_for(self, authority: Authority) -> OpenStore:
        return await self._open_store(authority.grant.workspace.path)

    async def _open_store(self, workspace: str) -> OpenStore:
        """The workspace's open store. One that was deleted or replaced on disk is opened anew."""
        if (open_store := self._stores.get(workspace)) and open_store.database.is_in_place():
            return open_store
        async with self._opening:
            open_store = self._stores.get(workspace)
            if open_store and not open_store.database.is_in_place():
                with suppress(sqlite3.Error):  # Or its journal would be laid over another file.
                    await trio.to_thread.run_sync(open_store.database.shrink)
                await self._close(workspace)
            if workspace not in self._stores:
                make_private_directory(self._paths.memory_stores)
                path = self.store_path(workspace)
                opening = partial(Database, path, store.MIGRATIONS, reads_apart=True)
                self._stores[workspace] = OpenStore(await trio.to_thread.run_sync(opening))
        return self._stores[workspace]

    async def carry_over(self, old: str, new: str, *, keep_old: bool) -> None:
        """Give a workspace the memories from its former path, beside any that it has."""
        source, target = self.store_path(old), self.store_path(new)
        if not source.exists():
            return
        with closing(await trio.to_thread.run_sync(Database, source, store.MIGRATIONS)) as former:
            if target.exists():
                open_store = await self._open_store(new)
                await open_store.database.write(partial(maintenance.merge, other=former))
                open_store.behind = True
            else:
                await trio.to_thread.run_sync(former.copy_to, target)
        if not keep_old:
            source.unlink()

    async def release(self, grant: Grant) -> None:
        if grant.is_owner:
            await self._close(grant.workspace.path)

    async def _close(self, workspace: str) -> None:
        if open_store := self._stores.pop(workspace, None):
            open_store.closed = True
            await trio.to_thread.run_sync(
                open_store.database.close, limiter=trio.CapacityLimiter(1)
            )

    def close(self) -> None:
        for open_store in self._stores.values():
            open_store.database.close()

    async def _read(self, authority: Authority, work: Callable[[Connection], T]) -> T:
        authority.require(Action.MEMORY_READ)
        open_store = await self._store_for(authority)
        async with open_store.lock_for(authority.grant, write=False):
            return await open_store.database.read(work)

    async def _change(self, authority: Authority, work: Callable[[Connection], T]) -> T:
        """Run `work` in a write transaction, and return once the change is durable."""
        authority.require(Action.MEMORY_WRITE)
        open_store = await self._store_for(authority)

        def commit(db: Connection) -> T:
            result = work(db)
            with authority.committing():
                db.commit()
            if not open_store.database.is_in_place():
                raise Refused(Reason.STORE_DELETED, _DELETED)
            return result

        async with open_store.lock_for(authority.grant, write=True):
            if open_store.closed:
                raise Refused(Reason.STORE_DELETED, _DELETED)
            result = await open_store.database.write(commit)
        open_store.behind = True
        self.embedder.vectors_of(open_store)
        return result

    def _quota(self, authority: Authority) -> store.Quota:
        return store.Quota(authority.grant.head, self._settings.config.memory.grant_quota_mb)

    def _check(self, draft: Draft) -> None:
        if len(draft.content.encode()) > MAX_CONTENT_BYTES or not draft.content.strip():
            raise invalid_params(f"a memory is not blank, and at most {MAX_CONTENT_BYTES} bytes")
        places = [f"{place.path} {place.symbol}" for place in draft.anchors]
        texts = draft.content, draft.agent_id, draft.idempotency_key or "", *draft.tags, *places
        refuse_credentials(texts, self._is_token)

    async def write(self, authority: Authority, draft: Draft) -> Stored:
        author = store.Author.of(authority.grant)

        def work(db: Connection) -> Stored:
            self._check(draft)
            pinned = [anchors.pin(authority, place) for place in draft.anchors]
            stored = store.add(db, author, self._quota(authority), draft, pinned)
            stored.missing_anchors = anchors.missing(pinned)
            return stored

        return await self._change(authority, work)

    async def latest(
        self, authority: Authority, kinds: Sequence[str], limit: int, *, forgotten: bool
    ) -> list[Memory]:
        """The newest memories that are live, or the newest that are not."""
        if forgotten:
            authority.require_owner("listing forgotten memories")

        def work(db: Connection) -> list[Memory]:
            found = maintenance.latest(db, kinds, limit, forgotten=forgotten)
            return [anchors.to_memory(authority, store.fetch(db, seq)) for seq in found]

        return await self._read(authority, work)

    async def mark(self, authority: Authority, ids: Sequence[str], *, forget: bool) -> int:
        """Forget or restore memories. Returns how many changed."""
        work = partial(maintenance.mark, grant=authority.grant, ids=ids, forget=forget)
        return await self._change(authority, work)

    async def mark_author(self, authority: Authority, author: store.Author, *, forget: bool) -> int:
        """Forget or restore all that one generation wrote."""
        authority.require_owner("forgetting or restoring by author")
        work = partial(maintenance.mark_authors, authors=[author], forget=forget)
        return await self._change(authority, work)

    async def withdraw(self, authority: Authority, revoked: Sequence[Grant]) -> int:
        """Forget all that the caller's revoked descendants wrote."""
        authors = [store.Author.of(grant) for grant in revoked if authority.grant.governs(grant)]
        work = partial(maintenance.mark_authors, authors=authors, forget=True)
        return await self._change(authority, work)

    async def export_page(self, authority: Authority, after: int) -> tuple[list[store.Record], int]:
        work = partial(maintenance.export_page, authority=authority, after=after)
        return await self._read(authority, work)

    async def import_lines(self, authority: Authority, lines: dict[int, Line]) -> int:
        work = partial(
            maintenance.import_lines,
            authority=authority,
            quota=self._quota(authority),
            lines=lines,
            check=self._check,
        )
        return await self._change(authority, work)

    async def _ranker(
        self, authority: Authority, wanted: Mode
    ) -> tuple[Mode, Callable[[Connection, Query], list[tuple[int, float]]]]:
        """The mode that can be had now, and the ranking in it."""
        open_store = await self._store_for(authority)
        vectors = None if wanted == "lexical" else self.embedder.vectors_of(open_store)
        mode = wanted if vectors else "lexical"
        return mode, partial(rank, vectors=vectors, lexical=mode != "semantic")

    async def search(
        self, authority: Authority, query: Query, wanted: Mode
    ) -> tuple[Mode, list[Hit]]:
        mode, ranked = await self._ranker(authority, wanted)

        def work(db: Connection) -> list[Hit]:
            found = [
                (anchors.to_memory(authority, store.fetch(db, seq)), s)
                for seq, s in ranked(db, query)
            ]
            return [Hit(**msgspec.structs.asdict(memory), score=score) for memory, score in found]

        return mode, await self._read(authority, work)

    async def context(
        self, authority: Authority, task: str, paths: Sequence[str], budget: int
    ) -> tuple[Mode, Pack]:
        """A pack that alternates the memories anchored at the paths with those that rank best."""
        mode, ranked = await self._ranker(authority, "hybrid")

        def choose(db: Connection) -> list[int]:
            best = [seq for seq, _ in ranked(db, Query(task, MAX_PACK_CANDIDATES))]
            return _interleave(_anchored(db, authority, paths, ()), best)

        return mode, await self._pack(authority, choose, budget)

    async def orientation(
        self, authority: Authority, budget: int, *, instructions: bool = True
    ) -> Pack:
        """A pack of rules and recent memories. The owner's rules lead, so none is crowded out."""

        def choose(db: Connection) -> list[int]:
            first = store.instructions(db, MAX_PACK_CANDIDATES + 1) if instructions else []
            kinds = "decision", "failure", "journal", "fact"
            recent = [store.newest(db, kind, _RECENT_OF_EACH_KIND) for kind in kinds]
            return first + store.rules_of_grants(db, MAX_PACK_CANDIDATES + 1) + _interleave(*recent)

        return await self._pack(authority, choose, budget)

    async def instructions(self, authority: Authority, budget: int) -> Pack:
        choose = partial(store.instructions, limit=MAX_PACK_CANDIDATES + 1)
        return await self._pack(authority, choose, budget)

    async def rules_of_grants(self, authority: Authority, budget: int) -> Pack:
        choose = partial(store.rules_of_grants, limit=MAX_PACK_CANDIDATES + 1)
        return await self._pack(authority, choose, budget)

    async def withdrawn(self, authority: Authority, ids: Sequence[str]) -> list[str]:
        """The ids, among these, of memories that have been forgotten or superseded."""

        def work(db: Connection) -> list[str]:
            query = "SELECT seq FROM live WHERE id = ?"
            return [memory for memory in ids if not store.select(db, query, memory)]

        return await self._read(authority, work) if ids else []

    async def recall(
        self, authority: Authority, paths: Sequence[str], symbols: Sequence[str], budget: int
    ) -> Pack:
        return await self._pack(
            authority, lambda db: _anchored(db, authority, paths, symbols), budget
        )

    async def _pack(
        self, authority: Authority, choose: Callable[[Connection], list[int]], budget: int
    ) -> Pack:
        def work(db: Connection) -> Pack:
            chosen = choose(db)
            records = (store.fetch(db, seq) for seq in chosen[:MAX_PACK_CANDIDATES])
            packed = packs.pack(records, partial(anchors.to_memory, authority), budget)
            packed.truncated |= len(chosen) > MAX_PACK_CANDIDATES
            return packed

        return await self._read(authority, work)

    async def counts(self, authority: Authority) -> tuple[int, int]:
        """How many memories are live, and how many wait to be embedded."""
        vectors = None
        if self.embedder.state == "ready":
            vectors = self.embedder.vectors_of(await self._store_for(authority))
        off = self.embedder.state == "off"

        def work(db: Connection) -> tuple[int, int]:
            pending = 0 if off else store.count_after(db, vectors.last if vectors else 0)
            return store.count_live(db), pending

        return await self._read(authority, work)

    async def warm_up(self, authority: Authority) -> bool:
        """Wait a little for the model to load. Returns whether search by meaning now works."""
        authority.require(Action.MEMORY_READ)
        open_store = await self._store_for(authority)
        self.embedder.vectors_of(open_store)
        with trio.move_on_after(WARM_UP_SECONDS):
            if open_store.catching_up is not None:
                await open_store.catching_up.wait()
        return self.embedder.vectors_of(open_store) is not None


@asynccontextmanager
async def open_memories(
    settings: Settings, log: AuditLog, is_token: Callable[[str], bool]
) -> AsyncIterator[Memories]:
    """Run the service. `is_token` recognises a live token, which no memory may hold."""
    with ExitStack() as stores:
        async with open_tasks(log) as tasks:
            memories = Memories(settings, Embedder(settings, log, tasks), is_token)
            yield stores.enter_context(closing(memories))


def _interleave(*rankings: list[int]) -> list[int]:
    return [seq for seq in dict.fromkeys(chain(*zip_longest(*rankings))) if seq]


def _anchored(
    db: Connection, authority: Authority, paths: Sequence[str], symbols: Sequence[str]
) -> list[int]:
    """Memories at the symbols, the paths, then the folders above: nearest and newest first."""
    places: dict[str, None] = {}
    for path in (anchors.relative_path(authority, path) for path in paths):
        if authority.can_read(path) or authority.can_read(path, directory=True):
            places |= dict.fromkeys(map(str, (PurePosixPath(path), *PurePosixPath(path).parents)))
    wanted = [("symbol", symbol) for symbol in symbols]
    wanted += [
        ("path", place) for place in sorted(places, key=lambda p: -len(PurePosixPath(p).parts))
    ]
    found: dict[int, None] = {}
    for column, value in wanted:
        query = (
            f"SELECT seq, path, symbol, fingerprint FROM anchors WHERE {column} = ?"
            " AND seq NOT IN hidden ORDER BY seq DESC"
        )
        for seq, *anchor in db.execute(query, (value,)):
            if anchors.may_see(authority, store.StoredAnchor(*anchor)):
                found[seq] = None
                if len(found) > MAX_PACK_CANDIDATES:
                    return list(found)
    return list(found)


def refuse_credentials(texts: Iterable[str], is_token: Callable[[str], bool]) -> None:
    """Refuse texts that hold a real credential. A note that only talks about them is fine."""
    text = "\n".join(texts)
    found = name_of_secret_in(text)
    if not found and any(map(is_token, _MAYBE_TOKEN.findall(text))):
        found = "a gatewayd token"
    if found:
        raise Refused(
            Reason.SECRET_REFUSED, f"the memory holds {found}; say where it is kept instead"
        )

"""Writing and finding memories."""

from collections.abc import Sequence
from pathlib import Path
from sqlite3 import Connection

import msgspec
import trio

from gateway.core.authority import Authority
from gateway.core.config import Action
from gateway.core.errors import invalid_params
from gateway.core.grants import Grant, Tally
from gateway.services.memory import anchors, store
from gateway.services.memory.model import MAX_CONTENT_BYTES, Draft, Hit, Stored
from gateway.services.memory.terms import match_expression
from gateway.system.database import Database
from gateway.system.paths import make_private_directory, workspace_hash


class Memories:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._stores: dict[str, Database] = {}
        self._opening = trio.Lock()

    def store_path(self, workspace: str) -> Path:
        return self._directory / f"{workspace_hash(workspace)}.db"

    async def _store(self, authority: Authority) -> Database:
        workspace = authority.grant.workspace.path
        if workspace not in self._stores:
            async with self._opening:
                if workspace not in self._stores:
                    make_private_directory(self._directory)
                    self._stores[workspace] = await trio.to_thread.run_sync(
                        Database, self.store_path(workspace), store.MIGRATIONS
                    )
        return self._stores[workspace]

    async def close_with(self, grant: Grant) -> Tally:
        if grant is grant.owner and (database := self._stores.pop(grant.workspace.path, None)):
            await trio.to_thread.run_sync(database.close)
        return Tally()

    def close(self) -> None:
        for database in self._stores.values():
            database.close()

    async def write(self, authority: Authority, draft: Draft) -> Stored:
        authority.require(Action.MEMORY_WRITE)
        if len(draft.content.encode()) > MAX_CONTENT_BYTES or not draft.content.strip():
            raise invalid_params(f"a memory is not blank, and at most {MAX_CONTENT_BYTES} bytes")
        author = store.Author(authority.grant.name, authority.grant.generation)

        def work(db: Connection) -> Stored:
            pinned = [anchors.pin(authority, place) for place in draft.anchors]
            stored = store.add(db, author, draft, pinned)
            with authority.committing():
                db.commit()
            return stored

        return await (await self._store(authority)).write(work)

    async def search(
        self,
        authority: Authority,
        query: str,
        limit: int,
        kinds: Sequence[str] = (),
        tags: Sequence[str] = (),
    ) -> list[Hit]:
        authority.require(Action.MEMORY_READ)

        def work(db: Connection) -> list[Hit]:
            match = match_expression(query)
            scores = store.lexical_scores(db, match, kinds, tags, limit) if match else []
            found = [(anchors.present(authority, store.fetch(db, seq)), s) for seq, s in scores]
            return [Hit(**msgspec.structs.asdict(memory), score=score) for memory, score in found]

        return await (await self._store(authority)).read(work)

    async def count(self, authority: Authority) -> int:
        return await (await self._store(authority)).read(store.count_live)

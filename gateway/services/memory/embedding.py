"""Loading the model on first use, and embedding memories in the background."""

import sys
from importlib.util import find_spec
from sqlite3 import Connection
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import trio

from gateway.core.audit import AuditLog
from gateway.core.config import MemorySettings
from gateway.core.grants import Grant
from gateway.core.settings import Settings
from gateway.core.tasks import Tasks
from gateway.services.memory.model import Embeddings
from gateway.system.database import Database

if TYPE_CHECKING:
    from gateway.services.memory.encoder import Encoder
    from gateway.services.memory.vectors import Vectors

RETRY_SECONDS = 600
_EMBEDDED_AT_ONCE = 32
_LOADED_AT_ONCE = 2048


class OpenStore:
    """One workspace's open database, and the state of its vectors."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.vectors: Vectors | None = None
        self.behind = True  # Some memory may have no vector.
        self.catching_up: trio.Event | None = None
        self.closed = False
        self._locks: WeakValueDictionary[tuple[Grant, bool], trio.Lock] = WeakValueDictionary()

    def lock_for(self, grant: Grant, *, write: bool) -> trio.Lock:
        """The lock to hold while queuing for the store, so a grant's many calls count as one."""
        return self._locks.setdefault((grant.head, write), trio.Lock())


def _model_of(settings: MemorySettings) -> tuple[bool, str, bool]:
    return settings.semantic, settings.model, settings.download


class Embedder:
    """The owner of the embedding model, which keeps each store's vectors up to date."""

    def __init__(self, settings: Settings, log: AuditLog, tasks: Tasks) -> None:
        self._settings, self._log, self._tasks = settings, log, tasks
        self._installed = find_spec("onnxruntime") is not None
        self._in_use = settings.config.memory
        self._encoder: Encoder | None = None
        self._loading: trio.Event | None = None
        self._retry_at = 0.0
        self._working = trio.CapacityLimiter(1)  # In the background, one core at most.

    @property
    def state(self) -> Embeddings:
        wanted = self._settings.config.memory
        if _model_of(wanted) != _model_of(self._in_use) and self._loading is None:
            self._in_use, self._encoder, self._retry_at = wanted, None, 0.0
        if not (self._installed and self._in_use.semantic) or trio.current_time() < self._retry_at:
            return "off"
        if self._encoder:
            return "ready"
        return "cold" if self._loading is None else "warming"

    def vectors_of(self, open_store: OpenStore) -> "Vectors | None":
        """The store's vectors so far. Any loading or embedding that is due is started."""
        if self.state == "off":
            return None
        current = open_store.vectors is not None and open_store.vectors.encoder is self._encoder
        if (
            (open_store.behind or not current)
            and open_store.catching_up is None
            and not open_store.closed
        ):
            if not self._encoder and self._loading is None:
                self._loading = trio.Event()
                self._tasks.spawn("loading the model", self._load, self._in_use, self._loading)
            open_store.catching_up = trio.Event()
            self._tasks.spawn(
                "embedding memories", self._catch_up, open_store, open_store.catching_up
            )
        return open_store.vectors if current else None

    async def _load(self, settings: MemorySettings, loaded: trio.Event) -> None:
        def announce() -> None:
            trio.from_thread.run_sync(
                lambda: self._log.info("model.download", model=settings.model)
            )
            print(
                f"gatewayd: downloading {settings.model} from Hugging Face for memory search "
                "(`memory.download = false` in the config turns this off)",
                file=sys.stderr,
            )

        def load() -> "Encoder":
            from gateway.services.memory import encoder, vectors  # noqa: F401

            return encoder.Encoder(settings.model, announce if settings.download else None)

        try:
            self._encoder = await trio.to_thread.run_sync(load, abandon_on_cancel=True)
            self._log.info("model.ready", model=settings.model)
        except Exception as error:  # Its libraries raise all kinds, and none is fatal.
            self._retry_at = trio.current_time() + RETRY_SECONDS
            self._log.warning("model.unavailable", model=settings.model, detail=str(error)[:512])
        finally:
            self._loading = None
            loaded.set()

    async def _catch_up(self, open_store: OpenStore, done: trio.Event) -> None:
        try:
            if self._loading is not None:
                await self._loading.wait()
            if encoder := self._encoder:
                await self._embed_all(open_store, encoder)
        except Exception as error:
            open_store.behind = True
            if not open_store.closed:
                self._log.report_fault("embedding memories", error)
        finally:
            open_store.catching_up = None
            done.set()

    async def _embed_all(self, open_store: OpenStore, encoder: "Encoder") -> None:
        from gateway.services.memory.vectors import Vectors

        current = open_store.vectors is not None and open_store.vectors.encoder is encoder
        vectors = open_store.vectors if open_store.vectors and current else Vectors(encoder)
        database = open_store.database
        while not current:
            current = await database.read(lambda db: vectors.load(db, _LOADED_AT_ONCE) == 0)
        open_store.vectors = vectors
        open_store.behind = True

        def next_texts(db: Connection) -> list[tuple[int, str]]:
            query = "SELECT seq, content FROM memories WHERE seq > ? ORDER BY seq LIMIT ?"
            return db.execute(query, (vectors.last, _EMBEDDED_AT_ONCE)).fetchall()

        def embed(texts: list[tuple[int, str]]) -> list[tuple[int, str, bytes]]:
            return [(seq, encoder.id, encoder.embed(text).tobytes()) for seq, text in texts]

        def keep(db: Connection) -> None:
            db.executemany("INSERT OR REPLACE INTO embeddings VALUES (?, ?, ?)", rows)
            db.commit()
            for seq, _, vector in rows:
                vectors.append(seq, vector)

        while open_store.behind and encoder is self._encoder:
            open_store.behind = False  # A write from now on sets it again.
            if texts := await database.read(next_texts):
                open_store.behind = True
                rows = await trio.to_thread.run_sync(embed, texts, limiter=self._working)
                await database.write(keep)

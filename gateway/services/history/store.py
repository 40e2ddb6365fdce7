"""A workspace's history on disk: one SQLite file, with its objects in compressed chunks.

Every method blocks.
"""

import sqlite3
import zlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from gateway.core.errors import StorageError
from gateway.services.history.records import (
    Checkpoint,
    PendingUndo,
    SavedGit,
    ScannedFolder,
    Series,
    ToolCall,
    Turn,
)
from gateway.services.history.trees import object_id
from gateway.system.database import Database, Migration
from gateway.system.reasons import Reason

T = TypeVar("T")
MAX_TURNS, MAX_TOOL_CALLS = 1000, 10_000  # Of one series. The oldest go first.
_MIGRATIONS: list[Migration] = [
    """
    CREATE TABLE chunks (id INTEGER PRIMARY KEY AUTOINCREMENT, content BLOB NOT NULL);
    CREATE TABLE objects (
        id BLOB PRIMARY KEY, start INTEGER NOT NULL, size INTEGER NOT NULL,
        stored_size INTEGER NOT NULL, chunk INTEGER NOT NULL) WITHOUT ROWID;
    CREATE TABLE series (
        key TEXT PRIMARY KEY, name TEXT NOT NULL, is_finished INTEGER NOT NULL,
        record BLOB NOT NULL);
    CREATE INDEX series_by_name ON series (name);
    CREATE TABLE checkpoints (
        id INTEGER PRIMARY KEY AUTOINCREMENT, series TEXT NOT NULL, record BLOB NOT NULL);
    CREATE INDEX checkpoints_by_series ON checkpoints (series);
    CREATE TABLE turns (
        series TEXT NOT NULL, number INTEGER NOT NULL, record BLOB NOT NULL,
        PRIMARY KEY (series, number));
    CREATE TABLE tool_calls (series TEXT NOT NULL, turn INTEGER NOT NULL, record BLOB NOT NULL);
    CREATE INDEX tool_calls_by_series ON tool_calls (series);
    CREATE TABLE undos (checkpoint INTEGER PRIMARY KEY, record BLOB NOT NULL);
    CREATE TABLE scanned (
        root BLOB NOT NULL, path BLOB NOT NULL, record BLOB NOT NULL, files BLOB NOT NULL,
        PRIMARY KEY (root, path));
    CREATE TABLE line_counts (
        versions BLOB PRIMARY KEY, added INTEGER, removed INTEGER) WITHOUT ROWID
    """
]
_IDS_AT_ONCE = 500
_encode = msgspec.msgpack.encode
_decode_scanned = msgspec.msgpack.Decoder(ScannedFolder).decode
# The signature and the object of each file of a folder, by its name.
KnownFiles = dict[bytes, tuple[tuple[int, ...], bytes]]
ScannedFolders = dict[bytes, tuple[ScannedFolder, KnownFiles] | None]
LineCount = tuple[int, int] | None  # Lines added and removed. None for a binary file.
CHUNK_BYTES = 128 << 10
ROW_BYTES = 80  # What an object takes in the store beyond its content.


class ChunkEntry(NamedTuple):
    """Where an object is in its chunk."""

    id: bytes
    start: int
    size: int
    stored_size: int  # Its share of the compressed chunk, and its row.


class Chunk(NamedTuple):
    """Some objects that are compressed together."""

    compressed: bytes
    objects: list[ChunkEntry]


def pack_chunks(contents: Mapping[bytes, bytes]) -> list[Chunk]:
    """Compress objects, given by id, for the store. Small ones share a chunk.

    One at a time they would take twice as long and half as much room again, and each would hand
    Python's lock from one thread to another.
    """
    groups: list[list[bytes]] = []
    room = 0
    for id, content in contents.items():
        if len(content) >= room:
            groups.append([])
            room = CHUNK_BYTES
        groups[-1].append(id)
        room -= len(content)
    return [_make_chunk(ids, contents) for ids in groups]


def _make_chunk(ids: list[bytes], contents: Mapping[bytes, bytes]) -> Chunk:
    whole = b"".join([contents[id] for id in ids])
    compressed = zlib.compress(whole, 1)
    placed, start = [], 0
    for id in ids:
        size = len(contents[id])
        stored_size = size * len(compressed) // (len(whole) or 1) + ROW_BYTES
        placed.append(ChunkEntry(id, start, size, stored_size))
        start += size
    return Chunk(compressed, placed)


def _unpack_chunk(compressed: bytes) -> bytes:
    """A chunk's content. Empty if it is damaged, which the objects' hashes then show."""
    try:
        return zlib.decompress(compressed)
    except zlib.error:
        return b""


class Store:
    """The database of one workspace's objects, series, checkpoints and turns.

    Objects are named by the SHA-256 of their content, so each is stored once.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._db = Database(path, _MIGRATIONS, shrinks=True)
        self._last_chunk = 0, b""  # Files are read in the order in which they were stored.

    def close(self) -> None:
        self._db.close()

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._db.transaction(write=False) as db:
            return db.execute(query, values).fetchall()

    def _records(self, kind: type[T], query: str, *values: object) -> list[T]:
        return [msgspec.msgpack.decode(row[0], type=kind) for row in self._rows(query, *values)]

    def size(self) -> int:
        query = "SELECT page_count * page_size FROM pragma_page_count(), pragma_page_size()"
        return int(self._rows(query)[0][0])

    # Objects

    def load(self, id: bytes) -> bytes:
        for start, size, chunk in self._rows(
            "SELECT start, size, chunk FROM objects WHERE id = ?", id
        ):
            if object_id(content := self._chunk(chunk)[start : start + size]) == id:
                return content
        raise StorageError(
            Reason.STORAGE_ERROR, f"{self.path} is damaged. Remove it to start new checkpoints"
        )

    def _chunk(self, id: int) -> bytes:
        last, content = self._last_chunk
        if last != id:
            rows = self._rows("SELECT content FROM chunks WHERE id = ?", id)
            content = _unpack_chunk(rows[0][0]) if rows else b""
            if len(content) <= CHUNK_BYTES:
                self._last_chunk = id, content
        return content

    def load_git(self, id: bytes | None) -> SavedGit | None:
        return msgspec.msgpack.decode(self.load(id), type=SavedGit) if id else None

    def _stored_sizes(self, ids: Iterable[bytes]) -> dict[bytes, int]:
        found, ahead = dict[bytes, int](), iter(ids)
        while some := list(islice(ahead, _IDS_AT_ONCE)):
            marks = ",".join("?" * len(some))
            found |= dict(
                self._rows(f"SELECT id, stored_size FROM objects WHERE id IN ({marks})", *some)
            )
        return found

    def stored_size(self, ids: Iterable[bytes]) -> int:
        return sum(self._stored_sizes(ids).values())

    def lacking(self, contents: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
        known = self._stored_sizes(contents)
        return {id: content for id, content in contents.items() if id not in known}

    def add(self, content: bytes) -> bytes:
        """Store one object, and return its id."""
        id = object_id(content)
        self.add_scanned(b"", pack_chunks(self.lacking({id: content})), {})
        return id

    # What scans know

    def scanned(self, root: bytes) -> dict[bytes, ScannedFolder]:
        rows = self._rows("SELECT path, record FROM scanned WHERE root = ?", root)
        return {path: _decode_scanned(record) for path, record in rows}

    def scanned_roots(self) -> list[bytes]:
        return [root for (root,) in self._rows("SELECT DISTINCT root FROM scanned")]

    def known_files(self, root: bytes, path: bytes) -> KnownFiles:
        query = "SELECT files FROM scanned WHERE root = ? AND path = ?"
        return next(iter(self._records(KnownFiles, query, root, path)), {})

    def add_scanned(
        self,
        root: bytes,
        packed: Sequence[Chunk],
        folders: ScannedFolders,
    ) -> None:
        """Store objects, and the scanned folders that lead to them. None forgets a folder."""
        if not packed and not folders:
            return
        rows = [(root, path, *map(_encode, found)) for path, found in folders.items() if found]
        gone = [(root, path) for path, found in folders.items() if not found]
        with self._db.transaction() as db:
            _put_chunks(db, packed)
            db.executemany("INSERT OR REPLACE INTO scanned VALUES (?, ?, ?, ?)", rows).close()
            db.executemany("DELETE FROM scanned WHERE root = ? AND path = ?", gone).close()

    def line_counts(self, versions: Iterable[bytes]) -> dict[bytes, LineCount]:
        query = "SELECT * FROM line_counts WHERE versions = ?"
        with self._db.transaction(write=False) as db:
            rows = [row for key in versions for row in db.execute(query, (key,)).fetchall()]
        return {key: None if added is None else (added, removed) for key, added, removed in rows}

    def add_line_counts(self, counts: Mapping[bytes, LineCount]) -> None:
        rows = [(key, *(count or (None, None))) for key, count in counts.items()]
        with self._db.transaction() as db:
            db.executemany("INSERT OR REPLACE INTO line_counts VALUES (?, ?, ?)", rows).close()

    # Series

    def series(self, name: str | None = None, *, unfinished: bool = False) -> list[Series]:
        """The series of one name or of all, oldest first."""
        conditions = ["name = ?" if name else "? IS NULL", "NOT is_finished" if unfinished else "1"]
        query = f"SELECT record FROM series WHERE {' AND '.join(conditions)} ORDER BY rowid"
        return self._records(Series, query, name or None)

    def save(
        self,
        series: Series,
        checkpoint: Checkpoint | None = None,
        turn: Turn | None = None,
        calls: Sequence[ToolCall] = (),
    ) -> None:
        """Store a series and what is new in it, in one transaction.

        A new checkpoint is given its id. The calls belong to the last turn.
        """
        upsert = (
            "INSERT INTO series VALUES (?1, ?2, ?3, ?4)"
            " ON CONFLICT DO UPDATE SET is_finished = ?3, record = ?4"
        )
        key = series.key
        with self._db.transaction() as db:
            db.execute(upsert, (key, series.name, series.is_finished, _encode(series)))
            if checkpoint:
                _put_checkpoint(db, checkpoint)
            if turn:
                row = key, turn.number, _encode(turn)
                db.execute("INSERT OR REPLACE INTO turns VALUES (?, ?, ?)", row)
                oldest = turn.number - MAX_TURNS
                db.execute("DELETE FROM turns WHERE series = ? AND number <= ?", (key, oldest))
            if calls:
                rows = [(key, series.turns, _encode(call)) for call in calls]
                db.executemany("INSERT INTO tool_calls VALUES (?, ?, ?)", rows).close()
                db.execute(
                    "DELETE FROM tool_calls WHERE series = ?1 AND rowid <= (SELECT rowid FROM"
                    " tool_calls WHERE series = ?1 ORDER BY rowid DESC LIMIT 1 OFFSET ?2)",
                    (key, MAX_TOOL_CALLS),
                )

    def turns(self, series: str) -> list[Turn]:
        query = "SELECT record FROM turns WHERE series = ? ORDER BY number"
        return self._records(Turn, query, series)

    def tool_calls(self, series: str) -> list[tuple[int, ToolCall]]:
        """The series' tool calls, each with its turn's number."""
        query = "SELECT turn, record FROM tool_calls WHERE series = ? ORDER BY rowid"
        rows = self._rows(query, series)
        return [(turn, msgspec.msgpack.decode(record, type=ToolCall)) for turn, record in rows]

    def forget_turn(self, series: str, number: int) -> None:
        with self._db.transaction() as db:
            db.execute("DELETE FROM turns WHERE series = ? AND number = ?", (series, number))

    # Checkpoints

    def checkpoints(self, series: str | None = None, last: int = -1) -> list[Checkpoint]:
        """The checkpoints of one series or all, oldest first.

        `last` keeps so many of the newest.
        """
        condition = "series = ?" if series else "? IS NULL"
        query = f"SELECT record FROM checkpoints WHERE {condition} ORDER BY id DESC LIMIT ?"
        return self._records(Checkpoint, query, series, last)[::-1]

    def first_checkpoint(self, series: str) -> Checkpoint | None:
        query = "SELECT record FROM checkpoints WHERE series = ? ORDER BY id LIMIT 1"
        return next(iter(self._records(Checkpoint, query, series)), None)

    def put_checkpoint(self, checkpoint: Checkpoint) -> None:
        with self._db.transaction() as db:
            _put_checkpoint(db, checkpoint)

    def forget_checkpoints(self, ids: Iterable[int]) -> None:
        with self._db.transaction() as db:
            db.executemany("DELETE FROM checkpoints WHERE id = ?", zip(ids)).close()

    def begin_undo(self, undo: PendingUndo) -> None:
        with self._db.transaction() as db:
            _put_checkpoint(db, undo.before)
            db.execute("INSERT INTO undos VALUES (?, ?)", (undo.before.id, _encode(undo)))

    def finish_undo(self, undo: PendingUndo, after: Checkpoint | None) -> None:
        with self._db.transaction() as db:
            if after:
                _put_checkpoint(db, after)
            db.execute("DELETE FROM undos WHERE checkpoint = ?", (undo.before.id,))

    def pending_undos(self) -> list[PendingUndo]:
        return self._records(PendingUndo, "SELECT record FROM undos")

    # Pruning

    def forget(self, series: Iterable[str], roots: Iterable[bytes]) -> None:
        """Delete series that have no checkpoint left, and what was scanned of some roots."""
        keys = list(zip(series))
        with self._db.transaction() as db:
            db.executemany("DELETE FROM series WHERE key = ?", keys).close()
            for table in ("turns", "tool_calls"):
                db.executemany(f"DELETE FROM {table} WHERE series = ?", keys).close()
            db.executemany("DELETE FROM scanned WHERE root = ?", zip(roots)).close()

    def keep_only(self, objects: set[bytes]) -> None:
        """Delete every other object. A chunk that loses some of its objects is packed again."""
        with self._db.transaction() as db:
            everything = "SELECT id, start, size, chunk FROM objects"
            unused = {id: chunk for id, _, _, chunk in db.execute(everything) if id not in objects}
            db.executemany("DELETE FROM objects WHERE id = ?", zip(unused)).close()
            left: dict[int, list[tuple[bytes, int, int]]] = {chunk: [] for chunk in unused.values()}
            for id, start, size, chunk in db.execute(everything):
                if chunk in left:
                    left[chunk].append((id, start, size))
            for chunk, places in left.items():
                _pack_again(db, chunk, places)
            db.execute("DELETE FROM line_counts")
        self._db.shrink()


def _put_chunks(db: sqlite3.Connection, packed: Sequence[Chunk]) -> None:
    rows = []
    for chunk in packed:
        id = db.execute("INSERT INTO chunks VALUES (NULL, ?)", (chunk.compressed,)).lastrowid
        rows += [(*placed, id) for placed in chunk.objects]
    db.executemany("INSERT OR IGNORE INTO objects VALUES (?, ?, ?, ?, ?)", sorted(rows)).close()


def _pack_again(db: sqlite3.Connection, chunk: int, places: list[tuple[bytes, int, int]]) -> None:
    rows = (
        db.execute("SELECT content FROM chunks WHERE id = ?", (chunk,)).fetchall() if places else []
    )
    whole = _unpack_chunk(rows[0][0]) if rows else b""
    db.execute("DELETE FROM chunks WHERE id = ?", (chunk,))
    db.executemany("DELETE FROM objects WHERE id = ?", [place[:1] for place in places]).close()
    _put_chunks(db, pack_chunks({id: whole[start : start + size] for id, start, size in places}))


def _put_checkpoint(db: sqlite3.Connection, checkpoint: Checkpoint) -> None:
    if not checkpoint.id:
        insert = "INSERT INTO checkpoints VALUES (NULL, ?, '') RETURNING id"
        checkpoint.id = db.execute(insert, (checkpoint.series,)).fetchall()[0][0]
    update = "UPDATE checkpoints SET record = ? WHERE id = ?"
    db.execute(update, (_encode(checkpoint), checkpoint.id))

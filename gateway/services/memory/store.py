"""The tables of one workspace's memories. Every function runs inside a transaction, in a thread."""

import hashlib
import secrets
from sqlite3 import Connection
from typing import NamedTuple

import msgspec
from msgspec import UNSET, UnsetType

from gateway.core.errors import Denied, Invalid, NotFound, Refused, Rule
from gateway.core.grants import OWNER, UNNAMED_RUN, Grant
from gateway.services.memory.model import Draft, Forgotten, Kind, Stored
from gateway.services.memory.terms import index_text
from gateway.system.reasons import Reason
from gateway.system.timestamps import timestamp

MAX_MEMORIES = 1_000_000
_ROW_BYTES = 128  # What a row counts for, beside its text.

# Rows are never deleted, so `seq` is dense and the index needs no copy of the text. What is
# superseded is live again while its successor is revoked, or is another grant's and forgotten.
MIGRATIONS = [
    """
    CREATE TABLE memories (
        seq INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, kind TEXT NOT NULL, journal INTEGER,
        superseded_by TEXT, forgotten TEXT, grant_name TEXT NOT NULL, generation INTEGER NOT NULL,
        agent_id TEXT NOT NULL, created_at TEXT NOT NULL, digest BLOB NOT NULL,
        tags TEXT NOT NULL, content TEXT NOT NULL);
    CREATE INDEX memories_by_digest ON memories (digest) WHERE journal IS NULL;
    CREATE UNIQUE INDEX memories_by_journal ON memories (journal) WHERE journal IS NOT NULL;
    CREATE INDEX memories_by_kind ON memories (kind);
    CREATE INDEX memories_hidden ON memories (seq)
        WHERE superseded_by IS NOT NULL OR forgotten IS NOT NULL;
    CREATE VIEW hidden AS SELECT seq FROM memories AS old
        WHERE (superseded_by IS NOT NULL OR forgotten IS NOT NULL) AND (forgotten IS NOT NULL OR
            NOT EXISTS (SELECT 1 FROM memories WHERE id = old.superseded_by AND (
                forgotten = 'revoked' OR forgotten IS NOT NULL AND grant_name != old.grant_name)));
    CREATE VIEW live AS SELECT * FROM memories WHERE seq NOT IN hidden;
    CREATE TABLE anchors (
        seq INTEGER NOT NULL, path TEXT NOT NULL, symbol TEXT, fingerprint TEXT NOT NULL);
    CREATE INDEX anchors_by_memory ON anchors (seq);
    CREATE INDEX anchors_by_path ON anchors (path);
    CREATE INDEX anchors_by_symbol ON anchors (symbol) WHERE symbol IS NOT NULL;
    CREATE TABLE idempotency (
        grant_name TEXT, generation INTEGER, key TEXT, request BLOB NOT NULL, seq INTEGER NOT NULL,
        PRIMARY KEY (grant_name, generation, key)) WITHOUT ROWID;
    CREATE TABLE embeddings (seq INTEGER PRIMARY KEY, model TEXT NOT NULL, vector BLOB NOT NULL);
    CREATE VIRTUAL TABLE terms USING fts5 (
        text, content = '', tokenize = 'porter unicode61 remove_diacritics 2')
    """,
    # Format 2 records who started the author, since any grant can give a child a used name.
    """
    ALTER TABLE memories ADD COLUMN parents TEXT NOT NULL DEFAULT '[]';
    DROP VIEW hidden;
    CREATE VIEW hidden AS SELECT seq FROM memories AS old
        WHERE (superseded_by IS NOT NULL OR forgotten IS NOT NULL) AND (forgotten IS NOT NULL OR
            NOT EXISTS (SELECT 1 FROM memories WHERE id = old.superseded_by AND (
                forgotten = 'revoked' OR forgotten IS NOT NULL AND
                    (grant_name != old.grant_name OR parents != old.parents))))
    """,
    # Format 3 counts what each grant has stored, and lets no grant hide a rule of the owner's.
    """
    CREATE TABLE usage (
        grant_name TEXT, generation INTEGER, bytes INTEGER NOT NULL,
        PRIMARY KEY (grant_name, generation)) WITHOUT ROWID;
    CREATE INDEX memories_of_rules ON memories (grant_name) WHERE kind = 'rule';
    DROP VIEW hidden;
    CREATE VIEW hidden AS SELECT seq FROM memories AS old
        WHERE (superseded_by IS NOT NULL OR forgotten IS NOT NULL) AND (forgotten IS NOT NULL OR
            NOT EXISTS (SELECT 1 FROM memories WHERE id = old.superseded_by AND (
                old.kind = 'rule' AND old.grant_name = 'owner' AND grant_name != 'owner' OR
                forgotten = 'revoked' OR forgotten IS NOT NULL AND
                    (grant_name != old.grant_name OR parents != old.parents))))
    """,
]


class StoredAnchor(msgspec.Struct, forbid_unknown_fields=True):
    """An anchor as it is stored."""

    path: str
    symbol: str | None = None
    fingerprint: str = ""  # Of the file when the memory was written.


class Record(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    """One memory with all that is stored of it."""

    id: str
    content: str
    kind: Kind
    tags: list[str]
    anchors: list[StoredAnchor]
    created_at: str
    agent_id: str
    grant: str
    generation: int
    superseded_by: str | None = None
    forgotten: Forgotten | None = None
    parents: tuple[str, ...] | UnsetType = UNSET  # Unset for the owner and the owner's own grants.

    @property
    def author(self) -> "Author":
        return Author(self.grant, self.generation, self.parents or ())


class Author(NamedTuple):
    """The grant and generation that wrote a memory."""

    grant: str
    generation: int
    parents: tuple[str, ...] = ()  # The names of the grants between the owner and this one.

    @classmethod
    def of(cls, grant: Grant) -> "Author":
        parents, head = [above.name for above in reversed(grant.lineage[1:-1])], grant.head
        if UNNAMED_RUN.fullmatch(head.name):  # Unrelated commands get this name one after another.
            parents[:1] = [f"{head.name}#{head.generation}"]
        return cls(grant.name, grant.generation, tuple(parents))

    def is_or_succeeds(self, writer: "Author") -> bool:
        """Whether this is `writer`, or a later generation of its name under the same parents."""
        return self.grant == writer.grant and (
            self.generation == writer.generation or self.parents == writer.parents
        )


def new_id() -> str:
    return f"m-{secrets.token_hex(6)}"


def _digest(content: str) -> bytes:
    return hashlib.sha256(content.encode()).digest()[:16]


class Quota(NamedTuple):
    """The limit on what a grant that the owner made may store, together with its descendants."""

    holder: Grant
    megabytes: int

    def charge(self, db: Connection, stored: object) -> None:
        """Count `stored` against the quota. Forgetting gives nothing back: it frees no disk."""
        if self.holder.is_owner:
            return
        key = self.holder.name, self.holder.generation
        db.execute(
            "INSERT INTO usage VALUES (?, ?, ?) ON CONFLICT (grant_name, generation)"
            " DO UPDATE SET bytes = bytes + excluded.bytes",
            (*key, _ROW_BYTES + len(msgspec.msgpack.encode(stored))),
        )
        query = "SELECT bytes FROM usage WHERE (grant_name, generation) = (?, ?)"
        if db.execute(query, key).fetchone()[0] > self.megabytes << 20:
            raise Refused(
                Reason.MEMORY_QUOTA,
                f"{self.holder.name!r} and its descendants have stored their {self.megabytes} MiB "
                "(rule memory.grant_quota_mb); raise that in the config, or grant again",
            )


def add(
    db: Connection, author: Author, quota: Quota, draft: Draft, anchors: list[StoredAnchor]
) -> Stored:
    request = hashlib.sha256(msgspec.json.encode(msgspec.structs.replace(draft, agent_id="")))
    key = author.grant, author.generation, draft.idempotency_key
    lookup = "SELECT request, seq FROM idempotency WHERE (grant_name, generation, key) = (?, ?, ?)"
    if earlier := db.execute(lookup, key).fetchone():
        if earlier[0] != request.digest():
            raise Invalid(Reason.IDEMPOTENCY_CONFLICT, "this key was used with other parameters")
        return _stored(db, earlier[1], created=False)
    seq = None if draft.kind == "journal" else find_same(db, author, draft.kind, draft.content)
    created = seq is None
    if seq is None:
        quota.charge(db, (draft.content, draft.tags, anchors, draft.agent_id))
        record = Record(
            id=new_id(),
            content=draft.content,
            kind=draft.kind,
            tags=draft.tags,
            anchors=anchors,
            created_at=timestamp(),
            agent_id=draft.agent_id,
            grant=author.grant,
            generation=author.generation,
            parents=author.parents or UNSET,
        )
        seq = insert(db, record)
    stored = _stored(db, seq, created=created)
    if draft.supersedes and draft.supersedes != stored.id:
        _supersede(db, author, draft.supersedes, fetch(db, seq))
    if draft.idempotency_key:
        quota.charge(db, draft.idempotency_key)
        db.execute("INSERT INTO idempotency VALUES (?, ?, ?, ?, ?)", (*key, request.digest(), seq))
    return stored


def _supersede(db: Connection, author: Author, old_id: str, successor: Record) -> None:
    query = "SELECT seq, seq IN hidden FROM memories WHERE id = ? AND journal IS NULL"
    old = db.execute(query, (old_id,)).fetchone()
    if old is None:
        raise NotFound(Reason.UNKNOWN_MEMORY, "`supersedes` names no memory that can be superseded")
    seq, hidden = old
    if hidden:
        return
    # Only the successor records who did it, and revoking that author is what undoes it.
    wrote_successor = (author.grant, author.generation) == (successor.grant, successor.generation)
    wrote_old = author.is_or_succeeds(fetch(db, seq).author)
    if not (author.grant == OWNER or wrote_old or wrote_successor):
        raise Denied(
            Reason.NOT_OWN_MEMORY,
            f"that content is {successor.id} already (rule: a grant supersedes another's memory "
            "only with its own); say it in other words",
            Rule("own_memories"),
        )
    db.execute("UPDATE memories SET superseded_by = ? WHERE id = ?", (successor.id, old_id))


def is_instruction(grant: str, kind: Kind) -> bool:
    """Whether a memory is a rule of the owner's. All others are quoted to agents as data."""
    return (grant, kind) == (OWNER, "rule")


def find_same(db: Connection, author: Author, kind: Kind, content: str) -> int | None:
    """The `seq` of a live memory with this content.

    For a rule of the owner's, only another such rule counts, and not a note with the same words.
    """
    query = "SELECT seq FROM live WHERE digest = ? AND journal IS NULL"
    if is_instruction(author.grant, kind):
        query += f" AND +kind = 'rule' AND +grant_name = '{OWNER}'"
    row = db.execute(query, (_digest(content),)).fetchone()
    return row[0] if row else None


def insert(db: Connection, record: Record) -> int:
    journal = None
    if record.kind == "journal":
        last = "SELECT max(journal) FROM memories WHERE journal IS NOT NULL"
        journal = (db.execute(last).fetchone()[0] or 0) + 1
    row = (
        record.id,
        record.kind,
        journal,
        record.superseded_by,
        record.forgotten,
        record.grant,
        record.generation,
        record.agent_id,
        record.created_at,
        _digest(record.content),
        msgspec.json.encode(record.tags).decode(),
        record.content,
        msgspec.json.encode(record.parents or ()).decode(),
    )
    seq = db.execute(f"INSERT INTO memories VALUES (NULL{', ?' * len(row)})", row).lastrowid
    assert seq is not None
    if seq > MAX_MEMORIES:
        raise Refused(
            Reason.TOO_MANY_MEMORIES,
            f"a workspace keeps at most {MAX_MEMORIES} memories, forgotten ones included",
        )
    anchors = [(seq, a.path, a.symbol, a.fingerprint) for a in record.anchors]
    db.executemany("INSERT INTO anchors VALUES (?, ?, ?, ?)", anchors)
    text = index_text(" ".join([record.content, *record.tags]))
    db.execute("INSERT INTO terms (rowid, text) VALUES (?, ?)", (seq, text))
    return seq


def _stored(db: Connection, seq: int, *, created: bool) -> Stored:
    row = db.execute("SELECT id, journal FROM memories WHERE seq = ?", (seq,)).fetchone()
    return Stored(id=row[0], created=created, sequence=row[1])


def fetch(db: Connection, seq: int) -> Record:
    row = db.execute(
        "SELECT id, content, kind, tags, created_at, agent_id, grant_name, generation,"
        " superseded_by, forgotten, parents FROM memories WHERE seq = ?",
        (seq,),
    ).fetchone()
    query = "SELECT path, symbol, fingerprint FROM anchors WHERE seq = ? ORDER BY rowid"
    anchors = [StoredAnchor(*anchor) for anchor in db.execute(query, (seq,))]
    return Record(
        id=row[0],
        content=row[1],
        kind=row[2],
        tags=msgspec.json.decode(row[3]),
        anchors=anchors,
        created_at=row[4],
        agent_id=row[5],
        grant=row[6],
        generation=row[7],
        superseded_by=row[8],
        forgotten=row[9],
        parents=tuple(msgspec.json.decode(row[10])) or UNSET,
    )


def last_seq(db: Connection) -> int:
    return int(db.execute("SELECT coalesce(max(seq), 0) FROM memories").fetchone()[0])


def count_live(db: Connection) -> int:
    return last_seq(db) - int(db.execute("SELECT count(*) FROM hidden").fetchone()[0])


def count_after(db: Connection, seq: int) -> int:
    return int(db.execute("SELECT count(*) FROM memories WHERE seq > ?", (seq,)).fetchone()[0])


def select(db: Connection, query: str, *values: object) -> list[int]:
    return [row[0] for row in db.execute(query, values)]


def instructions(db: Connection, limit: int) -> list[int]:
    """The owner's rules, newest first."""
    query = "SELECT seq FROM live WHERE kind = 'rule' AND grant_name = ? ORDER BY seq DESC LIMIT ?"
    return select(db, query, OWNER, limit)


def rules_of_grants(db: Connection, limit: int) -> list[int]:
    query = "SELECT seq FROM live WHERE kind = 'rule' AND grant_name != ? ORDER BY seq DESC LIMIT ?"
    return select(db, query, OWNER, limit)


def newest(db: Connection, kind: str, limit: int) -> list[int]:
    return select(db, "SELECT seq FROM live WHERE kind = ? ORDER BY seq DESC LIMIT ?", kind, limit)

"""The state store, in which the core keeps grants and records across restarts.

Credentials are stored only as hashes.
"""

import hashlib
import os
import shlex
import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import msgspec
import trio

from gateway.core.errors import Refused, StorageError
from gateway.core.grants import GrantRecord
from gateway.system.database import Database, Migration, examine, is_damage
from gateway.system.reasons import Reason

_JOURNAL_SLOT_BYTES = 32  # Divides a sector, so a crash tears no entry.
_JOURNAL_BYTES = 8192 * _JOURNAL_SLOT_BYTES  # More slots than there can be live grants.


class RevocationJournal:
    """A preallocated file for the ends of grants, so that a revoke can be stored on a full disk.

    It is overwritten in place: if space were merely freed, the log or anyone else could take it.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            os.posix_fallocate(file.fileno(), 0, _JOURNAL_BYTES)

    def read(self) -> dict[str, str]:
        """Why each grant ended, by its key. The database may have caught up since."""
        lines = self._path.read_bytes().replace(b"\0", b"").decode().splitlines()
        return dict(line.split() for line in lines)

    def write(self, endings: Mapping[str, str]) -> None:
        slots = (
            f"{key} {why}".ljust(_JOURNAL_SLOT_BYTES - 1) + "\n" for key, why in endings.items()
        )
        with self._path.open("r+b") as file:
            file.write("".join(slots).encode())
            file.flush()
            os.fsync(file)


def _name_agent_kinds(db: sqlite3.Connection) -> None:
    """Format 2: an agent's grant names the kind, where format 1 said only that it was for one."""
    agents = dict(db.execute("SELECT key, value FROM records WHERE kind = 'agent'"))
    for key, stored in db.execute("SELECT key, record FROM grants").fetchall():
        record = msgspec.json.decode(stored)
        if record.pop("for_agent", False):
            agent = msgspec.json.decode(agents.get(key, b"{}"))  # A crash may have come between.
            record["agent_kind"] = agent.get("kind", "unknown")
            update = "UPDATE grants SET record = ? WHERE key = ?"
            db.execute(update, (msgspec.json.encode(record), key))


def _drop_device_numbers(db: sqlite3.Connection) -> None:
    """Format 3: a root's identity is a `DirectoryId`. It was its device, inode and generation."""
    for key, stored in db.execute("SELECT key, record FROM grants").fetchall():
        record = msgspec.json.decode(stored)
        _, inode, generation = record["root_identity"].split(":")
        record["root_identity"] = f"{inode}:{generation if generation.strip('0') else ''}:"
        db.execute("UPDATE grants SET record = ? WHERE key = ?", (msgspec.json.encode(record), key))


_MIGRATIONS: list[Migration] = [
    """
    CREATE TABLE counters (name TEXT PRIMARY KEY, value INTEGER NOT NULL) WITHOUT ROWID;
    CREATE TABLE grants (
        id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE, record BLOB NOT NULL, ended TEXT);
    CREATE TABLE credentials (
        hash BLOB PRIMARY KEY, grant_key TEXT NOT NULL, kind TEXT NOT NULL,
        terms BLOB NOT NULL, spent INTEGER NOT NULL DEFAULT 0) WITHOUT ROWID;
    CREATE INDEX credentials_by_grant ON credentials (grant_key);
    CREATE TABLE records (
        kind TEXT NOT NULL, key TEXT NOT NULL, value BLOB NOT NULL, UNIQUE (kind, key))
    """,
    _name_agent_kinds,
    _drop_device_numbers,
]
# Ended grants are kept so that the log can say whose credential came too late, and so that an
# agent can be resumed with the rules that it had.
_ENDED_GRANTS_KEPT = 10_000
MAX_HANDLES = 10_000  # Of one grant.


class Credential(NamedTuple):
    """A stored token or handle: its grant, why that has ended if it has, and its terms."""

    record: GrantRecord
    ended: str | None
    terms: bytes


def fingerprint(secret: str) -> bytes:
    """The hash under which a credential is stored. Credentials are random, so it needs no salt."""
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def _increment(db: sqlite3.Connection, counter: str, step: int = 1) -> int:
    row = db.execute(
        "INSERT INTO counters VALUES (?1, ?2) ON CONFLICT DO UPDATE SET value = value + ?2"
        " RETURNING value",
        (counter, step),
    ).fetchone()
    return int(row[0])


def _add_credential(db: sqlite3.Connection, key: str, kind: str, secret: str, terms: bytes) -> None:
    db.execute(
        "INSERT INTO credentials VALUES (?, ?, ?, ?, 0)", (fingerprint(secret), key, kind, terms)
    )


def _generation_counter(name: str, workspace: str) -> str:
    return f"generation\n{name}\n{workspace}"


def _decode(record: bytes) -> GrantRecord:
    return msgspec.json.decode(record, type=GrantRecord)


def examine_state(path: Path) -> None:
    """Refuse a store that is damaged or too new, and say what to do. This does blocking I/O."""
    try:
        if path.exists():
            examine(path, len(_MIGRATIONS), every_page=True)
            with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db:
                if db.execute("PRAGMA user_version").fetchone()[0]:
                    for (record,) in db.execute("SELECT record FROM grants WHERE ended IS NULL"):
                        _decode(record)
    except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
        cause = str(error).removeprefix(f"{path}: ")
        remedy = "Make it and its folder readable and writable"
        if is_damage(error) or isinstance(error, msgspec.DecodeError):
            remedy = (
                "Run `gatewayd revoke --all` to end every sandbox. Then put back a copy of it, or "
                f"run `rm {shlex.quote(str(path))}*`, which loses the grants and keeps the memories"
            )
        raise StorageError(
            Reason.STORAGE_ERROR, f"{path} cannot be used ({cause}). {remedy}"
        ) from None


class State:
    """The state store: grants, the hashes of their credentials, counters, and services' records."""

    def __init__(self, path: Path) -> None:
        examine_state(path)
        self._db = Database(path, _MIGRATIONS)
        self._journal = RevocationJournal(path.with_suffix(".endings"))
        self._journal_lock = trio.Lock()
        live = "SELECT 1 FROM grants WHERE key = ? AND ended IS NULL"
        with self._db.transaction(write=False) as db:
            self._unwritten_endings = {
                key: why
                for key, why in self._journal.read().items()
                if db.execute(live, (key,)).fetchone()
            }

    def close(self) -> None:
        self._db.close()

    async def live_grants(self) -> list[tuple[GrantRecord, list[bytes]]]:
        """Each live grant, parents first, with the hashes of its tokens."""

        def read(db: sqlite3.Connection) -> list[tuple[GrantRecord, list[bytes]]]:
            rows = db.execute("SELECT key, record FROM grants WHERE ended IS NULL ORDER BY id")
            tokens = "SELECT hash FROM credentials WHERE grant_key = ? AND kind = 'token'"
            return [
                (_decode(record), [row[0] for row in db.execute(tokens, (key,))])
                for key, record in rows.fetchall()
                if key not in self._unwritten_endings
            ]

        return await self._db.read(read)

    async def add_grant(self, draft: GrantRecord, token: str) -> GrantRecord:
        """Store `draft` as the next generation of its name."""
        await self._write_endings()  # Or a restart could find two live generations of one name.

        def write(db: sqlite3.Connection) -> GrantRecord:
            generation = _increment(db, _generation_counter(draft.name, draft.workspace))
            record = msgspec.structs.replace(draft, generation=generation)
            stored = record.key, msgspec.json.encode(record)
            number = db.execute("INSERT INTO grants (key, record) VALUES (?, ?)", stored).lastrowid
            _add_credential(db, record.key, "token", token, b"")
            if number and number % 100 == 0:
                old = "FROM grants WHERE ended IS NOT NULL AND id < ?"
                cutoff = (number - _ENDED_GRANTS_KEPT,)
                db.execute(f"DELETE FROM credentials WHERE grant_key IN (SELECT key {old})", cutoff)
                db.execute(f"DELETE {old}", cutoff)
            return record

        return await self._db.write(write)

    async def has_had_grant(self, workspace: str, name: str) -> bool:
        query = "SELECT 1 FROM counters WHERE name = ?"
        counter = _generation_counter(name, workspace)
        return bool(await self._db.read(lambda db: db.execute(query, (counter,)).fetchone()))

    async def carry_generations(self, workspace: str, to: str) -> None:
        """Continue each name's generations in the workspace `to`, after a move.

        Memories know their author by name and generation, so no number may be used again.
        """

        def write(db: sqlite3.Connection) -> None:
            upsert = (
                "INSERT INTO counters VALUES (?1, ?2)"
                " ON CONFLICT DO UPDATE SET value = max(value, ?2)"
            )
            for counter, value in db.execute("SELECT name, value FROM counters").fetchall():
                kind, *rest = counter.split("\n", 2)
                if kind == "generation" and rest[1] == workspace:
                    db.execute(upsert, (_generation_counter(rest[0], to), value))

        await self._db.write(write)

    async def find_grant(self, key: str) -> GrantRecord | None:
        """The grant with this key, live or ended. None if it ended too long ago to be kept."""
        query = "SELECT record FROM grants WHERE key = ?"
        row = await self._db.read(lambda db: db.execute(query, (key,)).fetchone())
        return _decode(row[0]) if row else None

    async def update_grant(self, record: GrantRecord) -> None:
        update = "UPDATE grants SET record = ? WHERE key = ?"
        stored = msgspec.json.encode(record)
        await self._db.write(lambda db: db.execute(update, (stored, record.key)), urgent=True)

    async def end_grants(self, keys: Sequence[str], why: str) -> None:
        """Store that the grants have ended; in the journal if the database is full or damaged.

        The database is then tried again when the next grant begins or ends.
        """
        self._unwritten_endings |= dict.fromkeys(keys, why)
        try:
            await self._write_endings()
        except sqlite3.DatabaseError as error:
            if not (isinstance(error, sqlite3.OperationalError) or is_damage(error)):
                raise  # Neither a full disk nor a damaged file.
            async with self._journal_lock:
                endings = dict(self._unwritten_endings)
                own_thread = trio.CapacityLimiter(1)
                await trio.to_thread.run_sync(self._journal.write, endings, limiter=own_thread)

    async def _write_endings(self) -> None:
        update = "UPDATE grants SET ended = ?2 WHERE key = ?1 AND ended IS NULL"
        if endings := list(self._unwritten_endings.items()):
            await self._db.write(lambda db: db.executemany(update, endings), urgent=True)
            for key, _ in endings:
                self._unwritten_endings.pop(key, None)

    async def add_token(self, key: str, token: str) -> None:
        await self._db.write(lambda db: _add_credential(db, key, "token", token, b""))

    async def add_handle(self, key: str, handle: str, terms: bytes) -> None:
        """Store a handle. At the limit, spent handles are deleted, and so become unknown."""
        handles = "FROM credentials WHERE grant_key = ? AND kind = 'handle'"

        def write(db: sqlite3.Connection) -> None:
            (held,) = db.execute(f"SELECT count(*) {handles}", (key,)).fetchone()
            if (
                held >= MAX_HANDLES
                and not db.execute(f"DELETE {handles} AND spent", (key,)).rowcount
            ):
                message = f"a grant has at most {MAX_HANDLES} descriptors that were never bound"
                raise Refused(Reason.TOO_MANY_HANDLES, message)
            _add_credential(db, key, "handle", handle, terms)

        await self._db.write(write)

    async def find_credential(self, kind: str, secret: str) -> Credential | None:
        query = (
            "SELECT record, ended, terms FROM credentials JOIN grants ON key = grant_key"
            " WHERE hash = ? AND kind = ?"
        )
        wanted = fingerprint(secret), kind
        row = await self._db.read(lambda db: db.execute(query, wanted).fetchone())
        return Credential(_decode(row[0]), row[1], row[2]) if row else None

    async def spend(self, secret: str) -> bool:
        """Mark a handle as spent. True only for the one caller that spent it."""
        update = "UPDATE credentials SET spent = 1 WHERE hash = ? AND NOT spent"
        return await self._db.write(
            lambda db: db.execute(update, (fingerprint(secret),)).rowcount == 1
        )

    async def next_number(self, counter: str, step: int = 1) -> int:
        """The counter's next number, from 1 and never repeated.

        With a step, the last of that many new numbers.
        """
        return await self._db.write(lambda db: _increment(db, counter, step))

    async def records(self, kind: str) -> list[bytes]:
        """What a service stored with `put_record`, oldest first."""
        query = "SELECT value FROM records WHERE kind = ? ORDER BY rowid"
        return await self._db.read(lambda db: [row[0] for row in db.execute(query, (kind,))])

    async def find_record(self, kind: str, key: str) -> bytes | None:
        query = "SELECT value FROM records WHERE kind = ? AND key = ?"
        row = await self._db.read(lambda db: db.execute(query, (kind, key)).fetchone())
        return row[0] if row else None

    async def put_record(self, kind: str, key: str, value: bytes) -> None:
        upsert = "INSERT INTO records VALUES (?, ?, ?3) ON CONFLICT DO UPDATE SET value = ?3"
        await self._db.write(lambda db: db.execute(upsert, (kind, key, value)))

    async def delete_record(self, kind: str, key: str) -> None:
        delete = "DELETE FROM records WHERE kind = ? AND key = ?"
        await self._db.write(lambda db: db.execute(delete, (kind, key)))

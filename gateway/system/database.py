"""A versioned SQLite file whose commits are durable, used from worker threads."""

import os
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TypeVar

import trio

from gateway.system.errors import HostError
from gateway.system.reasons import Reason

T = TypeVar("T")
Migration = str | Callable[[sqlite3.Connection], None]  # SQL statements, or a function.
_BUSY_SECONDS = 5
_KEPT_JOURNAL_BYTES = 8 << 20
_CACHE_KIB = 256  # The kernel caches the file too, and there is a store for each workspace.


class Database:
    """An open SQLite file, migrated to the current version.

    `migrations[n]` takes the file from version n to n + 1. A newer file is left untouched.

    One that `shrinks` gives the room of deleted rows back to the file system. One that
    `reads_apart` has a second connection for `read`, which then never waits for a write.
    """

    def __init__(
        self,
        path: Path,
        migrations: Sequence[Migration],
        *,
        shrinks: bool = False,
        reads_apart: bool = False,
    ) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._limiter = trio.CapacityLimiter(1)  # Waiting here holds no thread.
        self._urgent_limiter = trio.CapacityLimiter(1)
        if not path.exists():
            path.touch(0o600)  # SQLite gives its other files the mode of this one.
        examine(path, len(migrations))
        self._db = _connect(path)
        try:
            if shrinks and not _version(self._db):
                self._db.execute("PRAGMA auto_vacuum = FULL")
            self._db.execute(f"PRAGMA journal_size_limit = {_KEPT_JOURNAL_BYTES}")
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
            self._migrate(migrations)
            _version(self._db)  # Any read makes the journal's file.
            self._reader = _connect(path) if reads_apart else self._db
        except sqlite3.Error:
            self._db.close()
            raise
        self._reader_lock = threading.Lock() if reads_apart else self._lock
        self._reader_limiter = trio.CapacityLimiter(1) if reads_apart else self._limiter
        self._opened = self._inodes()

    def _inodes(self) -> list[int]:
        files = str(self.path), f"{self.path}-wal"
        return [os.stat(file).st_ino for file in files if os.path.exists(file)]

    def is_in_place(self) -> bool:
        """False once its files have been deleted or replaced. SQLite would go on writing them."""
        return self._inodes() == self._opened

    def _migrate(self, migrations: Sequence[Migration]) -> None:
        if _version(self._db) == len(migrations):
            return
        with self.transaction() as db:  # Read again under the lock: another process may race.
            for migration in migrations[_version(db) :]:
                if callable(migration):
                    migration(db)
                else:
                    for statement in migration.split(";\n"):
                        db.execute(statement)
            db.execute(f"PRAGMA user_version = {len(migrations)}")

    @contextmanager
    def transaction(self, *, write: bool = True) -> Iterator[sqlite3.Connection]:
        """A transaction that blocks. On the event loop use `read` and `write`."""
        db, lock = (self._db, self._lock) if write else (self._reader, self._reader_lock)
        with lock:
            db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            try:
                yield db
                db.commit()
            finally:
                db.rollback()

    async def write(self, work: Callable[[sqlite3.Connection], T], *, urgent: bool = False) -> T:
        """Run `work` in a write transaction, in a worker thread.

        `urgent` work waits for the transaction under way, and not for those queued behind it.
        """
        return await self._run(work, self._urgent_limiter if urgent else self._limiter, write=True)

    async def read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        return await self._run(work, self._reader_limiter, write=False)

    async def _run(
        self, work: Callable[[sqlite3.Connection], T], limiter: trio.CapacityLimiter, *, write: bool
    ) -> T:
        def run() -> T:
            with self.transaction(write=write) as db:
                result = work(db)
                if isinstance(result, sqlite3.Cursor):
                    # Freed later on the event loop, it would reset its cached statement while
                    # another thread is running that.
                    result.close()
                return result

        return await trio.to_thread.run_sync(run, limiter=limiter)

    def shrink(self) -> None:
        """Empty the journal into the file. It blocks."""
        with self._lock:
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").close()

    def copy_to(self, target: Path) -> None:
        """Copy the database to `target`, durably and in one step. It blocks."""
        staged = target.with_suffix(".copy")
        staged.unlink(missing_ok=True)
        staged.touch(0o600)
        with self._lock, closing(sqlite3.connect(staged)) as copy:
            self._db.backup(copy)
        staged.rename(target)
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def close(self) -> None:
        with self._reader_lock:
            self._reader.close()
        with self._lock:
            self._db.close()


def _connect(path: Path) -> sqlite3.Connection:
    db = sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False)
    db.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
    return db


def examine(path: Path, known_version: int, *, every_page: bool = False) -> None:
    """Refuse a file that is damaged or too new, without changing it. It blocks."""
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db:
            version = _version(db)
            if version > known_version:
                raise HostError(
                    Reason.STORE_TOO_NEW,
                    f"{path} has format {version} and this gatewayd knows up to {known_version}; "
                    "upgrade gatewayd",
                )
            if every_page and db.execute("PRAGMA quick_check(1)").fetchone()[0] != "ok":
                raise sqlite3.DatabaseError("database disk image is malformed")
    except sqlite3.DatabaseError as error:  # SQLite does not say which file.
        raise type(error)(f"{path}: {error}") from error


def is_damage(error: BaseException) -> bool:
    """Whether SQLite found the file corrupt. For every other failure it raises a subclass."""
    return type(error) is sqlite3.DatabaseError


def _version(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])

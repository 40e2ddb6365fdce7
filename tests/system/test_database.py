import sqlite3
from contextlib import closing

import pytest
import trio

from gateway.system.database import Database
from gateway.system.errors import HostError

MIGRATIONS = ["CREATE TABLE a (x);\nINSERT INTO a VALUES (1)", "ALTER TABLE a ADD y DEFAULT 2"]


async def test_migrations_run_once_and_failures_change_nothing(tmp_path):
    path = tmp_path / "odd ?#% name.db"
    Database(path, MIGRATIONS[:1]).close()
    with pytest.raises(sqlite3.OperationalError):
        Database(path, [MIGRATIONS[0], "DELETE FROM a;\nnonsense"])
    with closing(Database(path, MIGRATIONS)) as database:
        with pytest.raises(ZeroDivisionError):
            await database.write(lambda db: (db.execute("DELETE FROM a"), 1 / 0))
        assert await database.read(lambda db: db.execute("SELECT * FROM a").fetchall()) == [(1, 2)]


def test_a_newer_store_is_refused_untouched(tmp_path):
    path = tmp_path / "a.db"
    Database(path, MIGRATIONS).close()
    before = path.read_bytes()
    with pytest.raises(HostError, match=r"format 2 .* upgrade"):
        Database(path, MIGRATIONS[:1])
    assert path.read_bytes() == before


async def test_many_tasks_repeat_one_statement(tmp_path):
    """A cursor that was freed on the event loop used to reset the statement under the next task."""
    database = Database(tmp_path / "db", ["CREATE TABLE t (n)"])
    rows = [(number,) for number in range(20)]

    async def insert():
        cursor = await database.write(lambda db: db.executemany("INSERT INTO t VALUES (?)", rows))
        with pytest.raises(sqlite3.ProgrammingError, match="closed cursor"):
            cursor.fetchall()

    async with trio.open_nursery() as nursery:
        for _ in range(50):
            nursery.start_soon(insert)
    assert await database.read(lambda db: db.execute("SELECT count(*) FROM t").fetchone()) == (
        1000,
    )
    database.close()

"""The query builder, against the store's own FTS5 table: no query is ever syntax, and a text is
found by a search for itself."""

import sqlite3

from fuzzing.target import target
from gateway.services.memory import store, terms

_db = sqlite3.connect(":memory:", isolation_level=None)
for _migration in store.MIGRATIONS:
    _db.executescript(_migration)
_db.execute("CREATE VIRTUAL TABLE temp.tokens USING fts5vocab (main, terms, row)")
_SCRIPTS = "İ ß Σ ǅ ﬁ ＂ é \u0301 界 カ 한 ไ कि Ж Ა Ꭰ 𐐀 𞤀 ² 😀"


@target(
    [b'parseFrame AND "HTTP_MAX" NEAR(a b, 2) text:x* ^y -z', _SCRIPTS.encode()],
    [word.encode() for word in f'" * : ( NOT OR NEAR \0 _ {_SCRIPTS}'.split()],
)
def query(data: bytes) -> None:
    text = data.decode(errors="ignore")
    expression = terms.match_expression(text)
    assert len(terms.query_terms(text)) <= terms.MAX_QUERY_TERMS
    if expression is None:
        assert not terms.index_text(text)
        return
    _db.execute("BEGIN")
    try:
        _db.execute("INSERT INTO terms (rowid, text) VALUES (1, ?)", [terms.index_text(text)])
        found = _db.execute("SELECT rowid FROM terms WHERE terms MATCH ?", [expression]).fetchall()
        # FTS5 makes no token of some marks, so a query of only those finds nothing.
        _db.execute("INSERT INTO terms (terms) VALUES ('delete-all')")
        asked = " ".join(terms.query_terms(text))
        _db.execute("INSERT INTO terms (rowid, text) VALUES (1, ?)", [asked])
        assert found or not _db.execute("SELECT 1 FROM tokens").fetchall(), ascii(text)
    finally:
        _db.execute("ROLLBACK")

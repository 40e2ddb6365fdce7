"""Ranking: BM25 and cosine similarity added up, and journal entries helped by their neighbours."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from sqlite3 import Connection
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from gateway.services.memory import store
from gateway.services.memory.terms import match_expression

if TYPE_CHECKING:
    from gateway.services.memory.vectors import Vectors

_CANDIDATES = 100  # From each of the two rankings, when the caller wants fewer.
_SEEDS = 50
# BM25 is scaled so that the best match has 1. A good cosine is about 0.5 above the usual.
_SIMILARITY_WEIGHT = 2
# An entry often answers the one before it, in none of that one's words.
_NEIGHBOUR_SHARES = {1: 0.35, -1: 0.2, 2: 0.2, -2: 0.2}


class Query(NamedTuple):
    """A search: its text, how many results it wants, and its filters."""

    text: str
    limit: int
    kinds: Sequence[str] = ()
    tags: Sequence[str] = ()

    def selection(self) -> tuple[str, list[str]]:
        """SQL for the live memories of any of the kinds and with all of the tags."""
        clauses = ["? IN (SELECT value FROM json_each(tags))"] * len(self.tags)
        if self.kinds:
            clauses.append(f"kind IN ({', '.join('?' * len(self.kinds))})")
        return f"SELECT seq FROM live WHERE {' AND '.join(clauses) or 1}", [*self.tags, *self.kinds]


def rank(
    db: Connection, query: Query, vectors: "Vectors | None", *, lexical: bool
) -> list[tuple[int, float]]:
    """The best memories' `seq` and score, best first."""
    count = max(_CANDIDATES, query.limit)
    if vectors is None:
        scores = _with_neighbours(db, _lexical(db, query, count), None)
    else:
        similarity = vectors.similarity_to(query.text, store.last_seq(db))
        words = _lexical(db, query, count) if lexical else {}
        selection, values = query.selection()
        only = set(store.select(db, selection, *values)) if values else None
        hidden = store.select(db, "SELECT seq FROM hidden")
        nearest, excess = vectors.compare(similarity.result(), count, only, hidden)

        def own(seq: int) -> float | None:
            if only is not None and seq not in only:
                return None
            return words.get(seq, 0) + _SIMILARITY_WEIGHT * excess(seq)

        scores = _with_neighbours(db, {seq: own(seq) or 0 for seq in (*words, *nearest)}, own)
    return sorted(scores.items(), key=lambda item: (-item[1], -item[0]))[: query.limit]


def _lexical(db: Connection, query: Query, count: int) -> dict[int, float]:
    match = match_expression(query.text)
    if match is None:
        return {}
    selection, values = query.selection()
    # The `+` keeps SQLite from running the text search once for each selected row.
    only = f"+rowid IN ({selection})" if values else "+rowid NOT IN hidden"
    rows = db.execute(
        f"SELECT rowid, bm25(terms) AS score FROM terms WHERE terms MATCH ? AND {only}"
        " ORDER BY score, rowid DESC LIMIT ?",
        (match, *values, count),
    ).fetchall()
    return {seq: score / rows[0][1] for seq, score in rows}


def _with_neighbours(
    db: Connection, scores: dict[int, float], own: Callable[[int], float | None] | None
) -> dict[int, float]:
    """The scores, with each journal entry raised by a share of its neighbours'.

    With `own`, which scores any memory, a neighbour that matched nothing can be found too.
    """
    listed = "IN (SELECT value FROM json_each(?))"
    query = f"SELECT journal, seq FROM memories WHERE seq {listed} AND +journal IS NOT NULL"
    entries = db.execute(query, (msgspec.json.encode(list(scores)).decode(),)).fetchall()
    if not entries:
        return scores
    entries.sort(key=lambda entry: -scores[entry[1]])
    boosts: defaultdict[int, float] = defaultdict(float)
    for place, seq in entries[:_SEEDS]:
        for offset, share in _NEIGHBOUR_SHARES.items():
            boosts[place + offset] += share * scores[seq]
    query = f"SELECT journal, seq FROM live WHERE journal IS NOT NULL AND journal {listed}"
    boosted = {seq: scores[seq] for _, seq in entries}
    for place, seq in db.execute(query, (msgspec.json.encode(list(boosts)).decode(),)):
        if (alone := own(seq) if own else scores.get(seq)) is not None:
            boosted[seq] = alone + boosts[place]
    # The boost orders the journal. It must not lift the journal above notes, which get none.
    scale = scores[entries[0][1]] / (max(boosted.values()) or 1)
    return scores | {seq: score * scale for seq, score in boosted.items()}

"""Listing, forgetting, exporting and importing memories, and their JSON Lines form.

Every function that takes a connection runs in a transaction.
"""

from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from sqlite3 import Connection
from typing import Annotated

import msgspec
from msgspec import Meta

from gateway.core.authority import Authority
from gateway.core.errors import Denied, GatewayError, NotFound, Rule, invalid_params
from gateway.core.grants import Grant
from gateway.services.files.paths import parse_path
from gateway.services.memory import anchors, store
from gateway.services.memory.model import Content, Draft, Forgotten, Kind, Label, Place, Tags
from gateway.services.memory.store import Author, Quota, Record
from gateway.system.database import Database
from gateway.system.reasons import Reason
from gateway.system.timestamps import timestamp

MAX_PAGE_BYTES = 4 << 20
MAX_PAGE_RECORDS = 1000
MemoryId = Annotated[str, Meta(pattern=r"^[\w-]{1,64}$(?!\n)")]
Timestamp = Annotated[datetime, Meta(tz=True)]


class LineAnchor(Place):
    """An anchor in the JSON Lines form."""

    fingerprint: Annotated[str, Meta(max_length=128)] = ""


class Line(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    """One memory in the JSON Lines form. An import needs only `content`."""

    content: Content
    id: MemoryId | None = None
    kind: Kind = "fact"
    tags: Tags = []
    anchors: Annotated[list[LineAnchor], Meta(max_length=64)] = []
    created_at: Timestamp | None = None
    agent_id: Label = "import"
    grant: Label | None = None
    generation: Annotated[int, Meta(ge=0, le=2**53)] = 0
    superseded_by: MemoryId | None = None
    forgotten: Forgotten | None = None
    parents: Annotated[tuple[Label, ...], Meta(max_length=16)] = ()


def read_lines(text: Iterable[str]) -> dict[int, Line]:
    """The decoded memories, by line number. Blank lines are passed over."""
    lines, decoder = {}, msgspec.json.Decoder(Line)
    for number, line in enumerate(text, 1):
        if line.strip():
            try:
                lines[number] = decoder.decode(line)
            except (msgspec.DecodeError, RecursionError) as error:
                raise invalid_params(
                    f"line {number}: {error}; each line is one JSON object"
                ) from None
    return lines


def latest(db: Connection, kinds: Sequence[str], limit: int, *, forgotten: bool) -> list[int]:
    source = "memories WHERE seq IN hidden" if forgotten else "live WHERE 1"
    of_kind = f"AND kind IN ({', '.join('?' * len(kinds))})" if kinds else ""
    query = f"SELECT seq FROM {source} {of_kind} ORDER BY seq DESC LIMIT ?"
    found = store.select(db, query, *kinds, limit)
    if forgotten or (kinds and "rule" not in kinds):
        return found
    return sorted({*found, *store.instructions(db, limit)}, reverse=True)[:limit]


def mark(db: Connection, grant: Grant, ids: Sequence[str], *, forget: bool) -> int:
    """Forget or restore memories by id. Returns how many changed."""
    return sum(_mark_one(db, grant, memory_id, forget=forget) for memory_id in ids)


def mark_authors(db: Connection, authors: Sequence[Author], *, forget: bool) -> int:
    """Forget or restore all that each author wrote. Returns how many changed."""
    changed = 0
    before, after = (None, "revoked") if forget else ("revoked", None)
    update = (
        "UPDATE memories SET forgotten = ?"
        " WHERE forgotten IS ? AND grant_name = ? AND generation = ?"
    )
    for author in authors:
        changed += db.execute(update, (after, before, author.grant, author.generation)).rowcount
    return changed


def _mark_one(db: Connection, grant: Grant, memory_id: str, *, forget: bool) -> bool:
    query = "SELECT seq, forgotten, seq IN hidden FROM memories WHERE id = ?"
    row = db.execute(query, (memory_id,)).fetchone()
    if row is None:
        raise NotFound(Reason.UNKNOWN_MEMORY, f"there is no memory {memory_id}")
    seq, state, hidden = row
    is_owner = grant.is_owner
    is_author = Author.of(grant).is_or_succeeds(store.fetch(db, seq).author)
    if not is_owner and (not is_author or state in ("removed", "revoked")):
        raise _not_yours()
    if forget == (state is None):
        if state:
            state = None
        elif is_author:
            state = "forgotten"
        else:
            state = "removed"
        db.execute("UPDATE memories SET forgotten = ? WHERE id = ?", (state, memory_id))
        return True
    if is_owner and hidden and not forget:
        db.execute("UPDATE memories SET superseded_by = NULL WHERE id = ?", (memory_id,))
        return True
    return False


def _not_yours() -> Denied:
    return Denied(
        Reason.NOT_OWN_MEMORY,
        "that memory is another's to forget or restore (rule: a grant curates its own); "
        "do it as the owner",
        Rule("own_memories"),
    )


def export_page(db: Connection, authority: Authority, after: int) -> tuple[list[Record], int]:
    """The next records, and where to go on from. Only the owner gets what is hidden."""
    whole = authority.grant.is_owner
    query = f"SELECT seq FROM {'memories' if whole else 'live'} WHERE seq > ? ORDER BY seq LIMIT ?"
    records, size = [], 0
    for seq in store.select(db, query, after, MAX_PAGE_RECORDS):
        record, after = store.fetch(db, seq), seq
        if not whole:
            record.anchors = [a for a in record.anchors if anchors.may_see(authority, a)]
        records.append(record)
        size += len(msgspec.json.encode(record))
        if size > MAX_PAGE_BYTES:
            break
    return records, after


def merge(db: Connection, other: Database) -> None:
    """Add another store's memories. Of one that both have, that store says whether it is live."""
    update = "UPDATE memories SET forgotten = ?, superseded_by = ? WHERE id = ?"
    with other.transaction(write=False) as source:
        rows = "SELECT seq, forgotten, superseded_by, id FROM memories ORDER BY seq"
        for seq, *marks in source.execute(rows):
            if not db.execute(update, marks).rowcount:
                store.insert(db, store.fetch(source, seq))


def import_lines(
    db: Connection,
    authority: Authority,
    quota: Quota,
    lines: dict[int, Line],
    check: Callable[[Draft], None],
) -> int:
    """Store the imported memories. Returns how many were new."""
    added = 0
    for number, line in lines.items():
        try:
            added += _import_line(db, authority, quota, line, check)
        except GatewayError as error:
            error.args = (f"line {number}: {error}",)
            raise
    return added


def _import_line(
    db: Connection, authority: Authority, quota: Quota, line: Line, check: Callable[[Draft], None]
) -> bool:
    grant = authority.grant
    places = [Place(anchor.path, anchor.symbol) for anchor in line.anchors]
    labels = [line.id, line.grant, line.superseded_by, *line.parents]
    labels += [anchor.fingerprint for anchor in line.anchors]
    all_labels = [*line.tags, *filter(None, labels)]  # As tags, so that each is checked too.
    check(Draft(line.content, line.kind, line.agent_id, tags=all_labels, anchors=places))
    if line.id:
        known = db.execute("SELECT content FROM memories WHERE id = ?", (line.id,)).fetchone()
        if known:
            if known[0] != line.content:
                raise invalid_params(f"the memory {line.id} exists, with other content")
            return False
    # The author is the importing grant. Only the owner may vouch for the one that the file names.
    vouched = grant.is_owner
    author = Author.of(grant)
    if vouched and line.grant:
        author = Author(line.grant, line.generation, line.parents)
    if (
        not line.id
        and line.kind != "journal"
        and store.find_same(db, author, line.kind, line.content)
    ):
        return False
    pinned = [
        store.StoredAnchor(parse_path(a.path) or ".", a.symbol, a.fingerprint)
        if vouched and a.fingerprint
        else anchors.pin(authority, place)
        for a, place in zip(line.anchors, places, strict=True)
    ]
    record = Record(
        id=line.id or store.new_id(),
        content=line.content,
        kind=line.kind,
        tags=line.tags,
        anchors=pinned,
        created_at=timestamp(line.created_at),
        agent_id=line.agent_id,
        grant=author.grant,
        generation=author.generation,
        superseded_by=line.superseded_by,
        forgotten=line.forgotten,
        parents=author.parents or msgspec.UNSET,
    )
    quota.charge(db, record)
    store.insert(db, record)
    return True

"""Memory: how much a search finds, what it costs in big stores, and the daemon's size."""

import itertools
import json
import multiprocessing
import os
import re
import sqlite3
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np

from benchmarks.clients import Ee
from benchmarks.harness import TOOLS, interleave, percentile, resident_mib, scratch_daemon, timings
from benchmarks.report import Row
from gateway.core.config import MemorySettings
from gateway.services.memory import store
from gateway.services.memory.encoder import Encoder
from gateway.services.memory.terms import match_expression
from gateway.system.database import Database
from gateway.system.paths import workspace_hash
from gateway.system.private_files import make_private_directory
from gateway.system.timestamps import timestamp

_QUERIES = 20
_WRITERS = 64
_SETTLE_SECONDS = 300


def run(options):
    # The model is fetched here if need be, so that each daemon finds it in the cache.
    os.environ.setdefault("HF_HUB_CACHE", str(TOOLS / "models"))
    encoder = Encoder(MemorySettings().model, on_download=lambda: None)
    if options.data:
        conversations = json.loads(options.data.read_bytes())["conversations"]
        yield from _recall(conversations)
        texts = [turn["text"] for c in conversations for turn in c["turns"]]
        queries = [asked["question"] for c in conversations for asked in c["questions"]]
    else:
        manual = " ".join(page.read_text() for page in sorted(TOOLS.parent.glob("docs/*.md")))
        texts = [" ".join(sentence.split()) for sentence in re.findall(r"[^.|]{40,}", manual)]
        queries = [" ".join(text.split()[:8]) for text in texts]
    queries = queries[:: len(queries) // _QUERIES or 1]
    yield from _cost(options.rounds, encoder, texts, queries)
    yield from _beside_writers(encoder, texts, queries)


@contextmanager
def _daemon():
    with scratch_daemon() as daemon:
        daemon.env["HF_HUB_CACHE"] = os.environ["HF_HUB_CACHE"]
        yield daemon


def _settle(ee):
    deadline = time.monotonic() + _SETTLE_SECONDS
    while True:
        found = ee.search("x")
        if found["mode"] == "hybrid" and not ee.call("telemetry")["pendingEmbeddings"]:
            return
        if found["embeddings"] == "off" or time.monotonic() > deadline:
            raise RuntimeError(f"the memories were not embedded: model {found['embeddings']}")
        time.sleep(0.1)


def _recall(conversations):
    """The share of a question's evidence among the first ten, averaged over all questions."""
    ours, plain = [], []
    with _daemon() as daemon:
        folders = [daemon.make_repository(f"talk{n}") for n in range(len(conversations))]
        daemon.start(*(f"--workspace={folder}" for folder in folders))
        for folder, conversation in zip(folders, conversations, strict=True):
            turns = conversation["turns"]
            with Ee(daemon.grant("bench", folder)) as ee, _plain_search(turns) as plain_search:
                ids = {ee.call("write_journal", text=t["text"])["id"]: t["id"] for t in turns}
                _settle(ee)
                for asked in conversation["questions"]:
                    question, evidence = asked["question"], set(asked["evidence"])
                    if evidence:
                        found = {ids[hit["id"]] for hit in ee.search(question, limit=10)["results"]}
                        ours.append(len(evidence & found) / len(evidence))
                        plain.append(len(evidence & plain_search(question)) / len(evidence))
    yield Row(f"recall@10, {len(ours)} questions", statistics.mean(ours), unit="", at_least=0.68)
    yield Row("recall@10 of plain FTS5 (porter, OR)", statistics.mean(plain), unit="")


@contextmanager
def _plain_search(turns):
    def search(question):
        match = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", question))
        query = "SELECT id FROM turns WHERE turns MATCH ? ORDER BY rank LIMIT 10"
        return {row[0] for row in db.execute(query, (match,))}

    with closing(sqlite3.connect(":memory:")) as db:
        db.execute("CREATE VIRTUAL TABLE turns USING fts5 (id UNINDEXED, text, tokenize = porter)")
        db.executemany("INSERT INTO turns VALUES (:id, :text)", turns)
        yield search


def _fill(daemon, count, model, texts, vectors):
    """Straight into the store: the texts and their real vectors over and over, half as journal."""
    path = daemon.home / "data" / "memory" / f"{workspace_hash(str(daemon.workspace))}.db"
    for folder in (path.parent.parent, path.parent):
        make_private_directory(folder)
    with closing(Database(path, store.MIGRATIONS)) as database, database.transaction() as db:
        for n, (text, vector) in zip(
            range(count), itertools.cycle(zip(texts, vectors, strict=True))
        ):
            kind = "journal" if n < count // 2 else "fact"
            record = store.Record(f"m-{n}", text, kind, [], [], timestamp(), "bench", "bench", 1)
            row = store.insert(db, record), model, vector.tobytes()
            db.execute("INSERT INTO embeddings VALUES (?, ?, ?)", row)
    return path


def _cost(rounds, encoder, texts, queries):
    vectors = np.array([encoder.embed(text) for text in texts[:10_000]])
    texts, matrix = texts[:10_000], np.resize(vectors, (10_000, encoder.dimensions))
    # The daemon's own terms: with the stop words that it drops, the bare query would be slower.
    matches = {query: match_expression(query) for query in queries}

    def bare(query):
        sql = "SELECT rowid FROM terms WHERE terms MATCH ? ORDER BY bm25(terms) LIMIT 10"
        db.execute(sql, (matches[query],)).fetchall()
        return matrix[:, None] @ encoder.embed(query)  # On one thread, as in the daemon.

    def side(search):
        turn = itertools.cycle(queries)
        return lambda: statistics.median(timings(lambda: search(next(turn)), len(queries)))

    with _daemon() as small, _daemon() as big:
        path = _fill(small, 10_000, encoder.id, texts, vectors)
        _fill(big, 100_000, encoder.id, texts, vectors)
        with (
            Ee(small.start().grant("bench")) as few,
            Ee(big.start().grant("bench")) as many,
            closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db,
        ):
            _settle(few)
            _settle(many)
            parts, ours, ours_big = interleave(rounds, *map(side, (bare, few.search, many.search)))
            resident = resident_mib(small.process.pid)
    yield Row("hybrid search of 10,000, against its bare parts", ours, parts, at_most=1.5)
    yield Row("hybrid search of 100,000, against 10,000", ours_big, ours, at_most=12)
    yield Row("memory with the model and 10,000", resident, unit="MiB", at_most=400)


def _write_until(grant, started, stop):
    """In a process of its own, so that the writers do not slow the benchmark's own searches."""

    def write(writer):
        with Ee(grant) as ee:
            for number in itertools.count():
                words = " ".join(f"w{writer}x{number}y{word}" for word in range(5000))
                ee.call("write", content=words[:60_000], kind="rule")
                started.set()
                if stop.is_set():
                    return

    with ThreadPoolExecutor(_WRITERS) as pool:
        list(pool.map(write, range(_WRITERS)))


def _beside_writers(encoder, texts, queries):
    texts = texts[:1000]
    with _daemon() as daemon:
        (daemon.home / "config.toml").write_text("[memory]\ngrant_quota_mb = 4096\n")
        _fill(daemon, 1000, encoder.id, texts, [encoder.embed(text) for text in texts])
        started, stop, turn = (
            multiprocessing.Event(),
            multiprocessing.Event(),
            itertools.cycle(queries),
        )
        with Ee(daemon.start().grant("reader")) as reader:

            def search():
                return timings(lambda: reader.search(next(turn)), 200)

            _settle(reader)
            idle = search()
            arguments = daemon.grant("writer"), started, stop
            writers = multiprocessing.Process(target=_write_until, args=arguments)
            writers.start()
            try:
                started.wait(60)
                time.sleep(1)  # For all of them to be at it.
                busy = search()
            finally:
                stop.set()
                writers.join()
    if writers.exitcode:
        raise RuntimeError("the writers failed")
    work = f"search beside {_WRITERS} writers of 60 KB, against idle"
    yield Row(work, statistics.median(busy), statistics.median(idle), at_most=10)
    yield Row("the same, 95th percentile", percentile(busy, 0.95), percentile(idle, 0.95))

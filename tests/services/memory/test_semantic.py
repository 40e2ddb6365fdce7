"""With the real model."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.daemon import eventually
from tests.support.needs import need_extra

need_extra("semantic")
import numpy as np  # noqa: E402

from gateway.services.memory.encoder import Encoder  # noqa: E402

NOTES = [
    "Our automobile fleet is serviced each spring",
    "Postgres connections are pooled through pgbouncer",
    "The office kitchen closes at five",
]


def settle(ee):
    eventually(lambda: ee.search("x")["mode"] == "hybrid", 60)
    eventually(lambda: ee.call("telemetry")["pendingEmbeddings"] == 0)


def best(ee, query, **params):
    return [hit["content"] for hit in ee.search(query, **params)["results"][:1]]


def test_the_encoder_gives_the_models_published_similarities(model_cache):
    """The example in the documentation of Sentence Transformers, for the unquantized model."""
    encoder = Encoder(str(next(model_cache.glob("*/snapshots/*"))), None)
    texts = "The weather is lovely today.", "It's so sunny outside!", "He drove to the stadium."
    a, b, c = map(encoder.embed, texts)
    assert [a @ b, a @ c, b @ c] == pytest.approx([0.666, 0.105, 0.141], abs=0.03)


def test_hybrid_search_finds_meaning_also_on_first_use(unstarted, model_cache):
    unstarted.env["HF_HUB_CACHE"] = str(model_cache)
    daemon = unstarted.start()
    ee = daemon.ee()
    assert ee.call("capabilities")["embeddings"] == "cold"
    ids = [ee.call("write", content=note, tags=[note[:3]])["id"] for note in NOTES]
    for text in (
        "Why did the release slip?",
        "Because of a flaky linker.",
        "Merged",
        "Tagged",
        "Done",
    ):
        ee.call("write_journal", text=text)
    settle(ee)
    assert best(ee, "car maintenance") == best(ee, "car maintenance", mode="semantic") == NOTES[:1]
    assert best(ee, "car maintenance", mode="lexical") == []
    assert NOTES[0] not in best(ee, "car maintenance", tags=["The"])
    for unrelated in ("kubernetes ingress", "css flexbox centering", "banana bread recipe"):
        assert best(ee, unrelated) == ee.call("context", task=unrelated)["items"] == []
    assert ee.call("context", task="cafeteria hours")["items"][0]["content"] == NOTES[2]
    assert "linker" in ee.search("release slip", limit=2)["results"][1]["content"]
    encoder = Encoder(str(next(model_cache.glob("*/snapshots/*"))), None)
    for query in ("vehicle repairs", "connection pool", "cafeteria hours"):
        nearest = np.argmax([encoder.embed(query) @ encoder.embed(note) for note in NOTES])
        assert best(ee, query, mode="semantic", kinds=["fact"]) == [NOTES[nearest]]
    daemon.cli("memory", "forget", ids[0])
    assert NOTES[0] not in best(ee, "car maintenance")
    daemon.stop()

    def once_warm():
        """The command gives the model 5 s, which a loaded machine can miss."""
        found = daemon.cli_json("memory", "search", "cafeteria hours")
        return found["embeddings"] != "warming" and found

    found = eventually(once_warm, 60)
    assert (found["mode"], found["results"][0]["content"]) == ("hybrid", NOTES[2])


def test_all_is_answered_while_it_warms_and_a_new_model_embeds_again(unstarted, model_cache):
    folder = unstarted.base / "model"
    shutil.copytree(next(model_cache.glob("*/snapshots/*")), folder)
    vocabulary = folder / "tokenizer.json"
    content = vocabulary.read_bytes()
    vocabulary.unlink()
    os.mkfifo(vocabulary)  # Loading stops here until the test lets it go on.
    unstarted.configure(f'[memory]\nmodel = "{folder}"')
    daemon = unstarted.start()
    ee = daemon.ee()
    ee.call("write", content=NOTES[0], anchors=[{"path": "fleet"}])
    for result in (
        ee.search("fleet"),
        ee.call("context", task="fleet"),
        ee.call("recall", schema="ee.daemon.recall.request.v1", paths=["fleet"]),
        ee.call("orient_hook", schema="ee.daemon.orient_hook.request.v1"),
    ):
        assert (result["mode"], result["embeddings"]) == ("lexical", "warming")
        assert len(result.get("results") or result["items"]) == 1
    assert ee.call("telemetry")["pendingEmbeddings"] == 1

    models = []
    for change in (b"", b"\n"):
        daemon.stop()
        vocabulary.unlink()
        vocabulary.write_bytes(content + change)
        settle(ee := daemon.start().ee())
        assert best(ee, "car maintenance") == NOTES[:1]
        with closing(sqlite3.connect(next(daemon.home.glob("data/memory/*.db")))) as db:
            models += db.execute("SELECT model FROM embeddings").fetchall()
    assert len(set(models)) == len(models) == 2


def test_a_download_is_announced_and_can_be_turned_off(unstarted):
    for setting, announced in (("false", 0), ("true", 1)):
        unstarted.configure(f"[memory]\ndownload = {setting}")
        ee = unstarted.start().ee()
        eventually(lambda ee=ee: ee.search("x")["embeddings"] == "off")
        assert len(unstarted.events(event="model.download")) == announced
        unstarted.stop()


def test_no_library_records_telemetry(unstarted, model_cache):
    """Left to itself, ONNX Runtime writes a device id and its events under the home directory."""
    unstarted.env |= {"HF_HUB_CACHE": str(model_cache), "HF_HUB_DISABLE_TELEMETRY": "0"}
    before = set(unstarted.user_home.rglob("*"))
    settle(unstarted.start().ee())
    unstarted.stop()
    assert set(unstarted.user_home.rglob("*")) == before

    # The hub's downloader reads the same variable.
    script = "import gateway.services.memory.encoder, huggingface_hub.constants as hub\n"
    script += "assert hub.HF_HUB_DISABLE_TELEMETRY"
    subprocess.run([sys.executable, "-c", script], env=unstarted.env, check=True)

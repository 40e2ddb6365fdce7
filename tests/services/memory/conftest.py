from pathlib import Path

import pytest

from gateway.core.config import MemorySettings

CACHE = Path(__file__).parents[3] / ".tools" / "models"


@pytest.fixture(scope="session")
def model_cache():
    """The real model, downloaded once beside the checkout."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    for name in ("onnx/model_quantized.onnx", "tokenizer.json"):
        if not try_to_load_from_cache(MemorySettings().model, name, cache_dir=CACHE):
            hf_hub_download(MemorySettings().model, name, cache_dir=CACHE)
    return CACHE


@pytest.fixture
def daemon(unstarted):
    """Without the model."""
    unstarted.configure("[memory]\nsemantic = false")
    return unstarted.start()

"""The embedding model. Only a worker thread imports this: it brings in numpy and ONNX Runtime."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

# ONNX Runtime records a device id as it is imported, unless its variable is set by then. The other
# is read by huggingface_hub and by its downloader, hf_xet.
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from tokenizers import Tokenizer, Truncation

Vector = NDArray[np.float32]
MAX_TOKENS = 256  # What the model was trained on. Lexical search still covers the rest.
_MAX_CHARACTERS = 16 * MAX_TOKENS
_WEIGHTS = ("onnx/model_quantized.onnx", "model_quantized.onnx", "onnx/model.onnx", "model.onnx")


def _files(model: str, on_download: Callable[[], None] | None) -> tuple[str, str]:
    if model.startswith(("/", "~")):
        folder = Path(model).expanduser()
        weights = next((folder / name for name in _WEIGHTS if (folder / name).exists()), None)
        if weights is None:
            raise FileNotFoundError(f"{folder} has none of {', '.join(_WEIGHTS)}")
        return str(weights), str(folder / "tokenizer.json")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    names = _WEIGHTS[0], "tokenizer.json"
    cached = [try_to_load_from_cache(model, name) for name in names]
    if isinstance(cached[0], str) and isinstance(cached[1], str):
        return cached[0], cached[1]
    if on_download is None:
        raise FileNotFoundError(f"{model} has not been downloaded")
    on_download()
    return str(hf_hub_download(model, names[0])), str(hf_hub_download(model, names[1]))


class Encoder:
    """An ONNX model and its tokenizer, which turn a text into a unit vector."""

    def __init__(self, model: str, on_download: Callable[[], None] | None) -> None:
        """`model` is a Hugging Face name or a folder. Without `on_download` nothing is fetched."""
        weights, vocabulary = _files(model, on_download)
        # The id is a hash of the files, so that vectors of different models are never compared.
        digest = hashlib.sha256(Path(vocabulary).read_bytes())
        with open(weights, "rb") as file:
            self.id = hashlib.file_digest(file, lambda: digest).hexdigest()[:16]
        self._tokenizer = Tokenizer.from_file(vocabulary).compile()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # A pool would spin on the user's other cores.
        onnxruntime.disable_telemetry_events()  # For versions that predate the variable.
        self._session = onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"])
        self._inputs = [given.name for given in self._session.get_inputs()]
        self.dimensions = len(self.embed("warm up"))

    def embed(self, text: str) -> Vector:
        """The vector of one text. In a batch, quantization would make each depend on the rest."""
        limit = Truncation(MAX_TOKENS)
        ids = np.array(
            [self._tokenizer.encode(text[:_MAX_CHARACTERS], padding=None, truncation=limit).ids],
            np.int64,
        )
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        tokens = self._session.run(None, {name: inputs[name] for name in self._inputs})[0][0]
        mean: Vector = tokens.mean(axis=0, dtype=np.float32)
        return mean / max(np.linalg.norm(mean), np.float32(1e-9))

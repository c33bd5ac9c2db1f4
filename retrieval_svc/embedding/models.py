"""What search asks of an embedding model, and an ONNX encoder that runs in this process."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from retrieval_svc.text.analysis import keywords
from toolway.errors import UserError

Vectors = NDArray[np.float32]

# The encoder's cost is linear in these. What a tool does is said at the start of its description.
MAX_TOOL_TOKENS = 32
MAX_QUERY_TOKENS = 64
# In order of preference: 8-bit weights rank as well as the full ones, at a third of the cost.
ONNX_FILES = ("onnx/model_quantized.onnx", "model_quantized.onnx", "onnx/model.onnx", "model.onnx")
POOLING_FILE = "1_Pooling/config.json"
TOKENIZER_FILE = "tokenizer.json"


class Meaning(NamedTuple):
    """What a model makes of a query."""

    # A unit vector for each text.
    texts: Vectors
    # For each text, a vector for each of its words that is no stop word. There is at least one.
    words: list[Vectors]


class Model(Protocol):
    """Its methods raise UserError."""

    # Differs whenever the vectors may differ, so that those of two models never meet.
    identity: str

    def embed(self, texts: Sequence[str]) -> Vectors:
        """A unit vector for each text."""

    def read(self, texts: Sequence[str]) -> Meaning:
        """For a search, which is waiting."""

    def knows(self, word: str) -> bool:
        """Whether the word is in the model's own vocabulary, and so is no typo."""


def unit(vectors: NDArray[np.generic]) -> Vectors:
    floats = vectors.astype(np.float32)
    floats /= np.sqrt(np.einsum("...i,...i", floats, floats))[..., None] + 1e-12
    return floats


def is_part_of(weights: str, name: str) -> bool:
    """Whether a file is that ONNX file, or holds its external data, as `model.onnx_data` does."""
    return name == weights or name.startswith((f"{weights}_data", f"{weights}.data"))


class OnnxModel:
    """A sentence encoder in a folder laid out as on Hugging Face."""

    def __init__(self, folder: Path) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime
        import tokenizers

        weights = next((folder / name for name in ONNX_FILES if (folder / name).is_file()), None)
        if weights is None or not (folder / TOKENIZER_FILE).is_file():
            raise UserError(f"{folder} must hold {TOKENIZER_FILE} and one of {', '.join(ONNX_FILES)}")
        settings = onnxruntime.SessionOptions()
        # One thread a text: a pool spends more on spinning than it saves, and takes cores from calls.
        settings.intra_op_num_threads = 1
        settings.log_severity_level = 3
        try:
            self._session = onnxruntime.InferenceSession(weights, settings, ["CPUExecutionProvider"])
            self._tokenizer = tokenizers.Tokenizer.from_file(folder / TOKENIZER_FILE).compile()
        except Exception as error:  # Neither library has a base class for its errors.
            raise UserError(f"cannot load the model in {folder}: {error}") from error
        self._tool_cut = tokenizers.Truncation(MAX_TOOL_TOKENS)
        self._query_cut = tokenizers.Truncation(MAX_QUERY_TOKENS)
        self._keywords: dict[int, bool] = {}
        self._inputs = [entry.name for entry in self._session.get_inputs()]
        self._outputs = [self._session.get_outputs()[0].name]
        pooling = folder / POOLING_FILE
        self._first_token = pooling.is_file() and json.loads(pooling.read_bytes()).get(
            "pooling_mode_cls_token"
        )
        digest = hashlib.sha256(f"{MAX_TOOL_TOKENS} {bool(self._first_token)}".encode())
        digest.update((folder / TOKENIZER_FILE).read_bytes())
        for part in sorted(path for path in weights.parent.iterdir() if is_part_of(weights.name, path.name)):
            with part.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        self.identity = digest.hexdigest()[:16]

    def embed(self, texts: Sequence[str]) -> Vectors:
        return unit(np.array([self._pool(self._run(text, self._tool_cut)[1]) for text in texts]))

    def read(self, texts: Sequence[str]) -> Meaning:
        """The encoder gives a vector for each token anyway, so the words cost nothing."""
        runs = [self._run(text, self._query_cut) for text in texts]
        words = [
            states[[at for at, id in enumerate(ids[: len(states)]) if self._is_keyword(id)] or [0]]
            for ids, states in runs
        ]
        return Meaning(unit(np.array([self._pool(states) for _, states in runs])), words)

    def _run(self, text: str, cut: Any) -> tuple[list[int], Vectors]:
        # Never batched: a quantized model scales a batch as a whole, so a vector would depend on its
        # neighbours, and results on the order of indexing. On one core a batch is hardly faster.
        ids = self._tokenizer.encode(text, padding=None, truncation=cut).ids
        row = np.array([ids], np.int64)
        feed = {
            name: row if name == "input_ids" else np.full_like(row, "mask" in name) for name in self._inputs
        }
        # A model that pools by itself gives one vector, which then stands for every token.
        return ids, np.atleast_2d(self._session.run(self._outputs, feed)[0][0])

    def _pool(self, states: Vectors) -> Vectors:
        pooled: Vectors = states[0] if self._first_token else states.sum(axis=0)
        return pooled

    def _is_keyword(self, id: int) -> bool:
        if id not in self._keywords:
            self._keywords[id] = bool(keywords(self._tokenizer.decode([id])))
        return self._keywords[id]

    def knows(self, word: str) -> bool:
        return len(self._tokenizer.encode(word, add_special_tokens=False, padding=None)) == 1

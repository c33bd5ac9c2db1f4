"""What search asks of an embedding model, and a model that runs in this process."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from retrieval_svc.embedding.encoders import BertEncoder, OnnxEncoder
from retrieval_svc.text.analysis import keywords
from toolway.errors import UserError

Vectors = NDArray[np.float32]

# The encoder's cost is linear in these. What a tool does is said at the start of its description.
MAX_TOOL_TOKENS = 32
MAX_QUERY_TOKENS = 64
# In order of preference: 8-bit weights rank as well as the full ones, at a third of the cost.
WEIGHT_FILES = (
    "onnx/model_quantized.onnx",
    "model_quantized.onnx",
    "onnx/model.onnx",
    "model.onnx",
    "model.safetensors",
)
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
    """Whether a file is that file of weights, or holds its external data, as `model.onnx_data` does."""
    return name == weights or name.startswith((f"{weights}_data", f"{weights}.data"))


class LocalModel:
    """A sentence encoder in a folder laid out as on Hugging Face."""

    def __init__(self, folder: Path) -> None:
        import tokenizers

        weights = next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), None)
        if weights is None or not (folder / TOKENIZER_FILE).is_file():
            raise UserError(f"{folder} must hold {TOKENIZER_FILE} and one of {', '.join(WEIGHT_FILES)}")
        encoder = OnnxEncoder if weights.suffix == ".onnx" else BertEncoder
        try:
            self._encode = encoder(weights)
            self._tokenizer = tokenizers.Tokenizer.from_file(folder / TOKENIZER_FILE).compile()
        except Exception as error:  # None of these libraries has a base class for its errors.
            raise UserError(f"cannot load the model in {folder}: {error}") from error
        self._tool_cut = tokenizers.Truncation(MAX_TOOL_TOKENS)
        self._query_cut = tokenizers.Truncation(MAX_QUERY_TOKENS)
        self._keywords: dict[int, bool] = {}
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
        ids = self._tokenizer.encode(text, padding=None, truncation=cut).ids
        return ids, self._encode(ids)

    def _pool(self, states: Vectors) -> Vectors:
        pooled: Vectors = states[0] if self._first_token else states.sum(axis=0)
        return pooled

    def _is_keyword(self, id: int) -> bool:
        if id not in self._keywords:
            self._keywords[id] = bool(keywords(self._tokenizer.decode([id])))
        return self._keywords[id]

    def knows(self, word: str) -> bool:
        return len(self._tokenizer.encode(word, add_special_tokens=False, padding=None)) == 1

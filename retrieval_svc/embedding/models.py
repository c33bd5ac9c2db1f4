"""Embedding models: an ONNX encoder in this process, or an OpenAI-compatible endpoint."""

import hashlib
import json
import os
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from retrieval_svc.text.analysis import keywords
from toolway.errors import UserError

Vectors = NDArray[np.float32]

# The encoder's cost is linear in this. What a tool does is said at the start of its description.
MAX_TOKENS = 64
# A search waits this long for an embedding endpoint, and then goes on without it.
QUERY_TIMEOUT_SECONDS = 3
# Indexing sends whole batches, which a model on a CPU may take this long to embed.
BATCH_TIMEOUT_SECONDS = 120
# These keep each text of a query within the 512 tokens, and its words within the batch, that endpoints take.
MAX_REMOTE_CHARS = 500
MAX_REMOTE_WORDS = 12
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
        self._truncation = tokenizers.Truncation(MAX_TOKENS)
        self._keywords: dict[int, bool] = {}
        self._inputs = [entry.name for entry in self._session.get_inputs()]
        self._outputs = [self._session.get_outputs()[0].name]
        pooling = folder / POOLING_FILE
        self._first_token = pooling.is_file() and json.loads(pooling.read_bytes()).get(
            "pooling_mode_cls_token"
        )
        digest = hashlib.sha256(f"{MAX_TOKENS} {bool(self._first_token)}".encode())
        digest.update((folder / TOKENIZER_FILE).read_bytes())
        with weights.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
        self.identity = digest.hexdigest()[:16]

    def embed(self, texts: Sequence[str]) -> Vectors:
        return unit(np.array([self._pool(self._run(text)[1]) for text in texts]))

    def read(self, texts: Sequence[str]) -> Meaning:
        """The encoder gives a vector for each token anyway, so the words cost nothing."""
        runs = [self._run(text) for text in texts]
        words = [
            states[[at for at, id in enumerate(ids[: len(states)]) if self._is_keyword(id)] or [0]]
            for ids, states in runs
        ]
        return Meaning(unit(np.array([self._pool(states) for _, states in runs])), words)

    def _run(self, text: str) -> tuple[list[int], Vectors]:
        # Never batched: a quantized model scales a batch as a whole, so a vector would depend on its
        # neighbours, and results on the order of indexing. On one core a batch is hardly faster.
        ids = self._tokenizer.encode(text, padding=None, truncation=self._truncation).ids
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


class RemoteModel:
    def __init__(self, url: str, name: str, key: str | None) -> None:
        import httpx

        self._url = url.rstrip("/").removesuffix("/embeddings") + "/embeddings"
        self._name = name
        self._client = httpx.Client(headers={"authorization": f"Bearer {key}"} if key else {})
        self.identity = hashlib.sha256(f"{self._url} {name}".encode()).hexdigest()[:16]

    def embed(self, texts: Sequence[str]) -> Vectors:
        return self._request(texts, BATCH_TIMEOUT_SECONDS)

    def read(self, texts: Sequence[str]) -> Meaning:
        texts = [text[:MAX_REMOTE_CHARS] for text in texts]
        said = [keywords(text)[:MAX_REMOTE_WORDS] or [text] for text in texts]
        inputs = list(dict.fromkeys(chain(texts, *said)))
        vectors = dict(zip(inputs, self._request(inputs, QUERY_TIMEOUT_SECONDS), strict=True))
        whole, *words = [np.array([vectors[text] for text in group]) for group in (texts, *said)]
        return Meaning(whole, words)

    def _request(self, texts: Sequence[str], timeout: float) -> Vectors:
        import httpx

        try:
            reply = self._client.post(self._url, json={"model": self._name, "input": texts}, timeout=timeout)
            if not reply.is_success:
                raise UserError(f"the embedding endpoint answered {reply.status_code}")
            by_index = {row["index"]: row["embedding"] for row in reply.json()["data"]}
            return unit(np.array([by_index[index] for index in range(len(texts))], np.float32))
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise UserError(f"the embedding endpoint is unreachable: {error}") from error
        except (ValueError, KeyError, TypeError) as error:
            raise UserError("the embedding endpoint's reply is not a list of embeddings") from error

    def knows(self, word: str) -> bool:
        return False

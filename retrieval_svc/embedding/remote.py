"""An embedding model behind an OpenAI-compatible endpoint."""

import hashlib
import time
from collections.abc import Callable, Sequence
from itertools import chain

import httpx
import numpy as np

from retrieval_svc.embedding.models import Meaning, Vectors, unit
from retrieval_svc.text.analysis import keywords
from toolway.errors import UserError
from toolway.net import clients

# A search waits this long for an embedding endpoint, and then goes on without it.
QUERY_TIMEOUT_SECONDS = 3
# Indexing sends whole batches, which a model on a CPU may take this long to embed.
BATCH_TIMEOUT_SECONDS = 120
# These keep each text of a query within the 512 tokens that most endpoints take, and its words few.
MAX_REMOTE_CHARS = 500
MAX_REMOTE_WORDS = 12
# The texts in one request to OpenAI. Gemini takes 100 and Hugging Face's server 32, which a refusal reveals.
MAX_BATCH = 2_048
# Every model takes a text of this length, so its refusal has another cause.
SAFE_CHARS = 64
# The statuses by which endpoints refuse too many texts, or too long a one.
_TOO_LARGE = (400, 413, 422)


class _Refused(UserError):
    """A smaller request may succeed."""


class RemoteModel:
    def __init__(self, url: str, name: str, key: str | None) -> None:
        self._url, self._name = clients.with_path(url, "/embeddings"), name
        self._client = clients.client(headers={"authorization": f"Bearer {key}"} if key else {})
        self._batch = MAX_BATCH
        self.identity = hashlib.sha256(f"{self._url} {name}".encode()).hexdigest()[:16]

    def embed(self, texts: Sequence[str]) -> Vectors:
        return self._in_batches(list(texts), lambda: BATCH_TIMEOUT_SECONDS)

    def read(self, texts: Sequence[str]) -> Meaning:
        texts = [text[:MAX_REMOTE_CHARS] for text in texts]
        said = [keywords(text)[:MAX_REMOTE_WORDS] or [text] for text in texts]
        inputs, deadline = list(dict.fromkeys(chain(texts, *said))), time.monotonic() + QUERY_TIMEOUT_SECONDS
        found = self._in_batches(inputs.copy(), lambda: max(deadline - time.monotonic(), 0.001))
        vectors = dict(zip(inputs, found, strict=True))
        whole, *words = [np.array([vectors[text] for text in group]) for group in (texts, *said)]
        return Meaning(whole, words)

    def _in_batches(self, waiting: list[str], seconds_left: Callable[[], float]) -> Vectors:
        """Halves a request that is refused, and remembers the size once that has helped."""
        size, parts = self._batch, []
        while waiting:
            batch = waiting[:size]
            try:
                parts.append(self._request(batch, seconds_left()))
                del waiting[:size]
            except _Refused:
                if len(batch) > 1:
                    # Most limits are powers of two, so the next smaller one is tried.
                    size = 1 << ((len(batch) - 1).bit_length() - 1)
                elif len(batch[0]) > SAFE_CHARS:
                    # The text was too long, and the batches were not to blame.
                    size, waiting[0] = self._batch, batch[0][: len(batch[0]) // 2]
                else:
                    raise
        self._batch = min(self._batch, size)
        if len({part.shape[1:] for part in parts}) > 1:
            raise UserError("the embedding endpoint gives vectors of different widths")
        return np.concatenate(parts)

    def _request(self, texts: Sequence[str], timeout: float) -> Vectors:
        try:
            reply = self._client.post(self._url, json={"model": self._name, "input": texts}, timeout=timeout)
            if not reply.is_success:
                kind = _Refused if reply.status_code in _TOO_LARGE else UserError
                raise kind(f"the embedding endpoint answered {reply.status_code}")
            # Gemini leaves out an index of 0, and some servers all of them. Such rows keep their order.
            rows = sorted(reply.json()["data"], key=lambda row: row.get("index") or 0)
            vectors = np.array([row["embedding"] for row in rows], np.float32)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise UserError(f"the embedding endpoint is unreachable: {error}") from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError("the embedding endpoint's reply is not a list of embeddings") from error
        if vectors.ndim != 2 or len(vectors) != len(texts):
            raise UserError("the embedding endpoint's reply does not hold one embedding for each text")
        return unit(vectors)

    def knows(self, word: str) -> bool:
        return False

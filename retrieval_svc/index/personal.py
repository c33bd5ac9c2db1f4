"""The tools that one caller alone has. They come with the request, and enter no engine and no file."""

import threading
from collections.abc import Mapping, Sequence

import numpy as np

from retrieval_svc.embedding.cache import Embeddings
from retrieval_svc.embedding.models import Model
from retrieval_svc.index.corpus import Corpus, Rows
from retrieval_svc.index.vectors import CorpusVectors
from toolway.catalog import Tool

# One search embeds at most this many, which keeps it well within the time that a worker waits.
EMBEDDED_PER_SEARCH = 32


class PersonalIndex:
    """Safe to use from several threads."""

    def __init__(self, tools: Sequence[Tool], about: Mapping[str, str]) -> None:
        self.corpus = Corpus(tools, about)
        self.rows: Rows = np.argsort(self.corpus.order)
        self.vectors: CorpusVectors | None = None
        self._filling = threading.Lock()

    def embed_some(self, model: Model, wanted: Rows) -> None:
        """Embeds the first rows of `wanted` that have no vectors yet."""
        with self._filling:
            self.vectors = self.vectors or CorpusVectors(self.corpus, Embeddings(model, None))
            self.vectors.fill(wanted[~self.vectors.embedded[wanted]][:EMBEDDED_PER_SEARCH])

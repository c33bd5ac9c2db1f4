"""The embeddings of one corpus, which fill in the background while it is searched."""

import threading

import numpy as np
from numpy.typing import NDArray

from retrieval_svc.embedding.cache import Embeddings, Packed, pack
from retrieval_svc.embedding.models import Vectors, unit
from retrieval_svc.index.corpus import Corpus, Rows
from retrieval_svc.text.document import texts_to_embed

# Vectors are summed as integers, in units of one part in this many.
FIXED_POINT = 1 << 16
# A tool's whole text is its description's vector plus this much of its name's. That ranks as well as
# embedding the two together, and the model reads the name only once.
NAME_WEIGHT = 0.6


class CorpusVectors:
    """One thread fills it. A row is written before it is marked, so searches need no lock."""

    def __init__(
        self, corpus: Corpus, embeddings: Embeddings, previous: "CorpusVectors | None" = None
    ) -> None:
        """`previous` belongs to the corpus from which `corpus` was built."""
        self.corpus, self.embeddings = corpus, embeddings
        self.width = embeddings.width
        # For each tool, its name and its name with its description.
        self.tools: Packed = np.zeros((len(corpus), 2, self.width), np.int8)
        self.scales: Vectors = np.zeros((len(corpus), 2), np.float32)
        self.embedded = np.zeros(len(corpus), bool)
        # For each backend, the sum of its tools' whole texts, and nearly their mean.
        self._sums = np.zeros((len(corpus.backends), self.width), np.int64)
        self.centres: Vectors = np.zeros(self._sums.shape, np.float32)
        # Keeps the next version from copying a row that is half written.
        self._writing = threading.Lock()
        if previous and previous.corpus.words is corpus.words:
            with previous._writing:
                kept = len(corpus.kept)
                self.embedded[:kept] = previous.embedded[corpus.kept]
                self.tools[:kept] = previous.tools[corpus.kept]
                self.scales[:kept] = previous.scales[corpus.kept]
                sums = previous._sums.copy()
                gone = np.setdiff1d(np.flatnonzero(previous.embedded), corpus.kept)
                np.subtract.at(sums, previous.corpus.backend_of[gone], previous._fixed_point(gone))
            by_name = dict(zip(previous.corpus.backends, sums, strict=True))
            for index, backend in enumerate(corpus.backends):
                self._sums[index] = by_name.get(backend, 0)
            self._centre()

    def fill(self, rows: Rows) -> None:
        if not len(rows):
            return
        corpus = self.corpus
        texts = [text for row in rows.tolist() for text in texts_to_embed(corpus.tools[row])]
        tools = self.embeddings.get(texts).reshape(len(rows), 2, self.width)
        tools[:, 1] = pack(NAME_WEIGHT * unit(tools[:, 0]) + unit(tools[:, 1]))
        with self._writing:
            self.tools[rows] = tools
            self.scales[rows] = 1 / (np.linalg.norm(tools.astype(np.float32), axis=2) + 1e-12)
            np.add.at(self._sums, corpus.backend_of[rows], self._fixed_point(rows))
            self._centre()
            self.embedded[rows] = True

    def _fixed_point(self, rows: Rows) -> NDArray[np.int64]:
        """Integers, whose sum is the same in whatever order tools come and go."""
        return np.rint(unit(self.tools[rows, 1]) * FIXED_POINT).astype(np.int64)

    def _centre(self) -> None:
        # One more than there are, so that a backend's only tool is not the most typical of all.
        self.centres = (self._sums / (FIXED_POINT * (self.corpus.backend_sizes[:, None] + 1))).astype(
            np.float32
        )

    def of(self, rows: Rows) -> Vectors:
        """One vector a tool, for a dense engine."""
        return unit(unit(self.tools[rows]).sum(axis=1))

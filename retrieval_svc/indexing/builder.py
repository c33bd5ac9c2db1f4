"""Keeps the corpus, its vectors and both engines in step with the catalog.

Two threads may work on it: one follows the catalog and the lexical engine, which is quick, and one
the model and the dense engine, which is slow. Searches take `ranker` and need no lock.
"""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from retrieval_svc.embedding.cache import PROBE, Embeddings
from retrieval_svc.engines import DenseEngine, Engine, LexicalEngine
from retrieval_svc.engines.numpy import NumpyEngine
from retrieval_svc.engines.tantivy import TantivyEngine
from retrieval_svc.index.corpus import Corpus, Rows
from retrieval_svc.index.outages import DENSE, LEXICAL, MODEL, Outages
from retrieval_svc.index.term_cache import Analysis
from retrieval_svc.index.vectors import CorpusVectors
from retrieval_svc.ranking.ranker import Ranker
from toolway.catalog import Tool

# A batch is resized to take about this long, which is how late a stop or a newer catalog is noticed.
BATCH_SECONDS = 0.25
# Tools in a batch. Endpoints refuse more than 2,048 texts, and a tool has two.
BATCH_SIZES = (8, 128)
# Tools in one write to an engine: bounds the write's memory, and keeps it under Milvus's 64 MB.
WRITE_SIZE = 4096


class Index:
    def __init__(self, lexical: LexicalEngine | None = None) -> None:
        self.faults = Outages()
        self.ranker = Ranker(Corpus([], {}), lexical or TantivyEngine(), self.faults)
        # The corpus that the dense engine holds in full.
        self._complete: Corpus | None = None
        self._unwritten = 0
        self._batch = BATCH_SIZES[0]
        self._swap = threading.Lock()

    @classmethod
    def of(
        cls,
        tools: Sequence[Tool],
        about: Mapping[str, str] | None = None,
        embeddings: Embeddings | None = None,
        progress: Callable[[int], object] = lambda count: None,
    ) -> "Index":
        """A whole index on the embedded engines. `progress` gets the size of each batch."""
        index = cls()
        index.update(tools, about or {})
        if embeddings:
            index.use(embeddings, NumpyEngine())
            done = 0
            while index.embed_some():
                progress(index.embedded - done)
                done = index.embedded
        return index

    @property
    def embedded(self) -> int:
        vectors = self.ranker.vectors
        return int(np.count_nonzero(vectors.embedded)) if vectors else 0

    @property
    def is_complete(self) -> bool:
        """Whether every tool is in the dense engine."""
        return self._complete is self.ranker.corpus

    def update(self, tools: Sequence[Tool], about: Mapping[str, str], stored: Analysis | None = None) -> None:
        """Makes these the tools, and finds them by their words from now on."""
        corpus = Corpus(tools, about, self.ranker.corpus, stored)
        self.sync_lexical(corpus)
        with self._swap:
            old = self.ranker.vectors
            vectors = CorpusVectors(corpus, old.embeddings, old) if old else None
            if self.is_complete and np.array_equal(corpus.ids, self.ranker.corpus.ids):
                self._complete = corpus
            self.ranker = replace(self.ranker, corpus=corpus, vectors=vectors)

    def sync_lexical(self, corpus: Corpus) -> None:
        engine = self.ranker.lexical
        with self.faults.guard(LEXICAL):
            for rows in _to_write(engine, corpus, np.ones(len(corpus), bool), prune=True):
                backends = [corpus.tools[row].backend for row in rows.tolist()]
                engine.add(corpus.ids[rows].tolist(), backends, corpus.texts(rows))
            self.faults.mend(LEXICAL)

    def use(self, embeddings: Embeddings, dense: DenseEngine) -> None:
        with self._swap:
            self.ranker = replace(
                self.ranker, vectors=CorpusVectors(self.ranker.corpus, embeddings), dense=dense
            )

    def embed_some(self) -> bool:
        """Does a short step of embedding. False if nothing is left, or nothing more can be done now."""
        vectors = self.ranker.vectors
        if not vectors:
            return False
        rows = np.flatnonzero(~vectors.embedded)[: self._batch]
        start = time.monotonic()
        with self.faults.guard(MODEL):
            if MODEL in self.faults:
                vectors.embeddings.read([PROBE])
            vectors.fill(rows)
            self.faults.mend(MODEL)
            self._unwritten += len(rows)
        quick = time.monotonic() - start < BATCH_SECONDS
        self._batch = int(np.clip(self._batch * 2 if quick else self._batch // 2, *BATCH_SIZES))
        more = len(rows) > 0 and MODEL not in self.faults
        if self._unwritten >= WRITE_SIZE or (not more and (not self.is_complete or DENSE in self.faults)):
            self.sync_dense()
        return more

    def sync_dense(self) -> None:
        """Compares the engine with the corpus, so it also restores what another process removed."""
        ranker, self._unwritten = self.ranker, 0
        if not ranker.vectors or not ranker.dense:
            return
        corpus, embedded = ranker.corpus, ranker.vectors.embedded.copy()
        with self.faults.guard(DENSE):
            # Only news of the catalog removes anything. A replica that is cut off from the control plane
            # would otherwise keep removing the newer tools of those that share its engine.
            for rows in _to_write(ranker.dense, corpus, embedded, prune=self._complete is not corpus):
                backends = [corpus.tools[row].backend for row in rows]
                ranker.dense.add(corpus.ids[rows].tolist(), backends, ranker.vectors.of(rows))
            self.faults.mend(DENSE)
            self._complete = corpus if embedded.all() else None

    def close(self) -> None:
        self.ranker.lexical.close()
        if self.ranker.dense:
            self.ranker.dense.close()


def _to_write(engine: Engine, corpus: Corpus, ready: np.ndarray, *, prune: bool) -> list[Rows]:
    """The ready rows that the engine lacks. With `prune`, it first removes what the corpus lacks."""
    held = engine.ids()
    if prune and (gone := held - corpus.row_of_id.keys()):
        engine.remove(gone)
    rows = np.flatnonzero(ready & np.array([id not in held for id in corpus.row_of_id], bool))
    return [rows[at : at + WRITE_SIZE] for at in range(0, len(rows), WRITE_SIZE)]

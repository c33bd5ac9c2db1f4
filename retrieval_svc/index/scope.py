"""The part of a corpus that one search may return."""

from collections.abc import Iterable

import numpy as np

from retrieval_svc.engines import Filter
from retrieval_svc.index.corpus import Corpus, Rows


class Scope:
    def __init__(self, corpus: Corpus, names: Iterable[str] | None = None) -> None:
        """`names` are listed names; None means every tool. Those that the corpus lacks are ignored."""
        self.corpus = corpus
        self.mask = np.full(len(corpus), names is None)
        self.mask[[row for row in map(corpus.row_of.get, names or ()) if row is not None]] = True
        self.rows: Rows = np.flatnonzero(self.mask)
        backends = corpus.backend_of[self.rows]
        self.backends = {corpus.backends[index] for index in np.unique(backends)}
        self.filter: Filter | None = None
        if len(self.rows) < len(corpus):
            whole = np.bincount(backends, minlength=len(corpus.backends)) == corpus.backend_sizes
            self.filter = Filter(
                backends=[corpus.backends[index] for index in np.flatnonzero(whole)],
                ids=corpus.ids[self.rows[~whole[backends]]].tolist(),
            )

    def holds(self, name: str) -> bool:
        row = self.corpus.row_of.get(name)
        return row is not None and bool(self.mask[row])

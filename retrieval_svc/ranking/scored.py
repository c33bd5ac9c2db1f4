"""The candidates of one query, each with its features and its share of the score."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from retrieval_svc.embedding.models import Meaning
from retrieval_svc.index.corpus import Corpus, Rows
from retrieval_svc.index.vectors import CorpusVectors
from retrieval_svc.ranking.features import Features, Match
from retrieval_svc.ranking.query import Query
from retrieval_svc.ranking.scoring import contributions, shares


class Group(NamedTuple):
    """Candidates that lie in one corpus, and are scored by one reading of the query."""

    corpus: Corpus
    vectors: CorpusVectors | None
    rows: Rows
    query: Query


class Reasons(NamedTuple):
    exact_name: bool
    # The task that the tool fits best, or 0 for the whole query.
    text: int
    contributions: dict[str, float]
    terms: list[str]


class Scored:
    def __init__(self, groups: Sequence[Group]) -> None:
        """Scores by words alone. No group may be empty, and all their queries have as many texts."""
        self.groups = groups
        self.tools = [group.corpus.tools[row] for group in groups for row in group.rows.tolist()]
        self._matches = [Match(group.corpus, group.query, group.rows) for group in groups]
        self.features = _joined([match.lexical() for match in self._matches])
        self.embedded = np.zeros(len(self.tools), bool)

    def add_meanings(self, meanings: Sequence[Meaning]) -> None:
        """Takes the meaning of each group's query. Every group must have vectors."""
        tables, embedded = [], []
        for group, match, meaning in zip(self.groups, self._matches, meanings, strict=True):
            assert group.vectors
            embedded.append(group.vectors.embedded[group.rows])
            tables.append(match.dense(group.vectors, meaning))
        self.features |= _joined(tables)
        self.embedded = np.concatenate(embedded)

    def shares(self) -> np.ndarray:
        """Texts by candidates."""
        features, embedded = self.features, self.embedded
        if embedded.all():
            return shares(contributions(features, "hybrid")[1].sum(axis=0))
        # A tool without its vectors yet has the share that its words earn it. The others divide the rest.
        by_text = shares(contributions(features, "lexical")[1].sum(axis=0)) * (features["bm25"] > 0)
        if embedded.any():
            left = 1 - by_text[:, ~embedded].sum(axis=1, keepdims=True)
            sums = contributions(features, "hybrid")[1].sum(axis=0)
            by_text[:, embedded] = shares(sums[:, embedded]) * left.clip(min=1e-9)
        return by_text

    def reasons(self, place: int, text: int, exact_name: bool) -> Reasons:
        names, table = contributions(self.features, "hybrid" if self.embedded[place] else "lexical")
        parts = dict(zip(names, table[:, text, place].tolist(), strict=True))
        group = 0
        while place >= len(self.groups[group].rows):
            place -= len(self.groups[group].rows)
            group += 1
        return Reasons(exact_name, text, parts, self._matches[group].terms_in(place))


def _joined(tables: Sequence[Features]) -> Features:
    if len(tables) == 1:
        return tables[0]
    return {name: np.concatenate([table[name] for table in tables], axis=1) for name in tables[0]}

"""Ranks tools for a query: the engines propose candidates, and the corpus scores them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from retrieval_svc.embedding.models import Meaning
from retrieval_svc.engines import DenseEngine, LexicalEngine
from retrieval_svc.index.corpus import Corpus, Rows
from retrieval_svc.index.outages import DENSE, LEXICAL, MODEL, Outages
from retrieval_svc.index.scope import Scope
from retrieval_svc.index.vectors import CorpusVectors
from retrieval_svc.ranking.features import Features, Match
from retrieval_svc.ranking.query import Query, parse
from retrieval_svc.ranking.scoring import contributions, shares

# How many tools each engine proposes for a query, and for each task within it. Scoring costs in
# proportion, and recall no longer rises beyond these.
QUERY_CANDIDATES = 80
TASK_CANDIDATES = 25
# A scope this small is scored whole, which costs less than asking the engines.
SMALL_SCOPE = 200
# Words leave no doubt if one tool has this share of the score, and holds this much of what the query says.
PLAIN_SHARE = 0.8
PLAIN_COVER = 0.7

_QUOTES = "\"'`.,:;()?! \t\r\n"


@dataclass(frozen=True, slots=True)
class Reasons:
    exact_name: bool
    # The task that the tool fits best, or 0 for the whole query.
    text: int
    contributions: dict[str, float]
    terms: list[str]


@dataclass(frozen=True, slots=True)
class Ranking:
    """Best first. Scores add up to at most 1, but for an exact name, which adds 1 or 2."""

    names: list[str] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    reasons: list[Reasons] = field(default_factory=list)


class _Scored(NamedTuple):
    rows: Rows
    match: Match
    features: Features
    embedded: np.ndarray
    # Texts by rows.
    shares: np.ndarray


def _depths(query: Query, limit: int) -> list[int]:
    return [max(QUERY_CANDIDATES, limit)] + [TASK_CANDIDATES] * (len(query.texts) - 1)


@dataclass(frozen=True, slots=True, eq=False)
class Ranker:
    """Safe to use from several threads."""

    corpus: Corpus
    lexical: LexicalEngine
    faults: Outages
    vectors: CorpusVectors | None = None
    dense: DenseEngine | None = None

    def rank(
        self, text: str, limit: int = 15, scope: Scope | None = None, added: str = "", explain: bool = False
    ) -> Ranking:
        """`added` holds words from rewrite rules."""
        corpus, scope = self.corpus, scope or Scope(self.corpus)
        if not text.strip():
            first = scope.rows[np.argsort(corpus.order[scope.rows])[:limit]]
            return Ranking([corpus.tools[row].listed for row in first], [0.0] * len(first))
        query, exact = self._parse(text, added), self._named(text, scope, limit)
        ids = self._by_words(query, scope, limit)
        scored = self._plain(query, scope, ids, exact)
        if scored is None:
            meaning = self._meaning(query)
            rows = self._rows(ids + self._by_meaning(query, meaning, scope, limit), scope, exact)
            if not len(rows):
                return Ranking()
            scored = self._score(query, meaning, rows)
        rows, match, features, embedded, by_text = scored
        scores = by_text.mean(axis=0)
        if exact:
            scores[np.searchsorted(corpus.order[rows], corpus.order[list(exact)])] += list(exact.values())
        best = np.argsort(-scores, kind="stable")[:limit]
        best = best[scores[best] > 0]
        reasons = []
        for place in best.tolist() if explain else ():
            task = int(by_text[:, place].argmax())
            names, table = contributions(features, "hybrid" if embedded[place] else "lexical")
            parts = dict(zip(names, table[:, task, place].tolist(), strict=True))
            reasons.append(Reasons(rows[place] in exact, task, parts, match.terms_in(place)))
        return Ranking([corpus.tools[row].listed for row in rows[best]], scores[best].tolist(), reasons)

    def read(self, text: str, added: str = "") -> tuple[Query, Meaning | None]:
        """The query, and its meaning if the model is there."""
        query = self._parse(text, added)
        return query, self._meaning(query)

    def candidates(self, query: Query, meaning: Meaning | None, scope: Scope, limit: int) -> Rows:
        ids = self._by_words(query, scope, limit) + self._by_meaning(query, meaning, scope, limit)
        return self._rows(ids, scope, ())

    def _parse(self, text: str, added: str) -> Query:
        knows = self.vectors.embeddings.model.knows if self.vectors else lambda word: False
        return parse(text, added, self.corpus, knows)

    def _meaning(self, query: Query) -> Meaning | None:
        if self.vectors and MODEL not in self.faults:
            with self.faults.guard(MODEL):
                return self.vectors.embeddings.read(query.texts)
        return None

    def _by_words(self, query: Query, scope: Scope, limit: int) -> list[int]:
        ids: list[int] = []
        if len(scope.rows) > SMALL_SCOPE and LEXICAL not in self.faults:
            with self.faults.guard(LEXICAL):
                for numbers, depth in zip(query.terms, _depths(query, limit), strict=True):
                    terms = [self.corpus.terms.strings[term] for term in dict.fromkeys(numbers) if term]
                    ids += self.lexical.search(terms, depth, scope.filter)
        return ids

    def _by_meaning(self, query: Query, meaning: Meaning | None, scope: Scope, limit: int) -> list[int]:
        if len(scope.rows) > SMALL_SCOPE and self.dense and meaning and DENSE not in self.faults:
            with self.faults.guard(DENSE):
                depths = _depths(query, limit)
                found = self.dense.search(meaning.texts, depths[0], scope.filter)
                return [id for hits, depth in zip(found, depths, strict=True) for id in hits[:depth]]
        return []

    def _rows(self, ids: list[int], scope: Scope, also: Iterable[int]) -> Rows:
        """In the order of their names, so that equal scores always fall the same way."""
        corpus, rows = self.corpus, scope.rows
        if len(rows) > SMALL_SCOPE:
            # An engine may hold tools of another version of the catalog, and is not trusted with access.
            rows = np.fromiter({*map(corpus.row_of_id.get, ids), *also} - {None}, np.intp)
            rows = rows[scope.mask[rows]]
        return rows[np.argsort(corpus.order[rows])]

    def _plain(self, query: Query, scope: Scope, ids: list[int], exact: Iterable[int]) -> _Scored | None:
        """The ranking by words alone, if they leave no doubt. The model is half the cost of a search."""
        if not self.vectors or len(query.texts) > 1 or len(ids) < QUERY_CANDIDATES:
            return None
        rows = self._rows(ids, scope, exact)
        if not len(rows):
            return None
        scored = self._score(query, None, rows)
        best = scored.shares[0].argmax()
        covered = scored.features["query_covered"][0, best]
        return scored if scored.shares[0, best] >= PLAIN_SHARE and covered >= PLAIN_COVER else None

    def _score(self, query: Query, meaning: Meaning | None, rows: Rows) -> _Scored:
        match = Match(self.corpus, query, rows)
        features = match.lexical()
        embedded = np.zeros(len(rows), bool)
        if self.vectors and meaning:
            embedded = self.vectors.embedded[rows]
            features |= match.dense(self.vectors, meaning)
        return _Scored(rows, match, features, embedded, self._shares(features, embedded))

    def _named(self, text: str, scope: Scope, limit: int) -> dict[int, int]:
        """The tools whose name is the query or, if it is a listed name, within it; each with its bonus."""
        corpus, found = self.corpus, {}
        for name in dict.fromkeys([text.strip(), *(word for word in text.split() if "__" in word)]):
            for form in (name.strip(_QUOTES), name):
                rows = [row for row in corpus.rows_named.get(form.casefold(), ()) if scope.mask[row]]
                for row in sorted(rows, key=corpus.order.__getitem__)[: QUERY_CANDIDATES + limit]:
                    found[row] = 2 if form in (corpus.tools[row].listed, corpus.tools[row].name) else 1
        return found

    @staticmethod
    def _shares(features: Features, embedded: np.ndarray) -> np.ndarray:
        if embedded.all():
            return shares(contributions(features, "hybrid")[1].sum(axis=0))
        # A tool without its vectors yet has the share that its words earn it. The others divide the rest.
        by_text = shares(contributions(features, "lexical")[1].sum(axis=0)) * (features["bm25"] > 0)
        if embedded.any():
            left = 1 - by_text[:, ~embedded].sum(axis=1, keepdims=True)
            sums = contributions(features, "hybrid")[1].sum(axis=0)
            by_text[:, embedded] = shares(sums[:, embedded]) * left.clip(min=1e-9)
        return by_text

"""Ranks tools for a query: the engines propose candidates, and the corpus scores them."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from retrieval_svc.corpus import Corpus, Rows
from retrieval_svc.engines import DenseEngine, LexicalEngine
from retrieval_svc.faults import DENSE, LEXICAL, MODEL, Faults
from retrieval_svc.features import Features, Match
from retrieval_svc.models import Meaning
from retrieval_svc.query import Query, parse
from retrieval_svc.scope import Scope
from retrieval_svc.scoring import contributions, shares
from retrieval_svc.vectors import CorpusVectors

# How many tools each engine proposes for a query, and for each task within it. Scoring costs in
# proportion, and recall no longer rises beyond these.
QUERY_CANDIDATES = 80
TASK_CANDIDATES = 25
# A scope this small is scored whole, which costs less than asking the engines.
SMALL_SCOPE = 200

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


@dataclass(frozen=True, slots=True, eq=False)
class Ranker:
    """Safe to use from several threads."""

    corpus: Corpus
    lexical: LexicalEngine
    faults: Faults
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
        query, meaning = self.read(text, added)
        exact = self._named(text, scope, limit)
        rows = self.candidates(query, meaning, scope, limit, exact)
        if not len(rows):
            return Ranking()
        match = Match(corpus, query, rows)
        features = match.lexical()
        embedded = np.zeros(len(rows), bool)
        if self.vectors and meaning:
            embedded = self.vectors.embedded[rows]
            features |= match.dense(self.vectors, meaning)
        by_text = self._shares(features, embedded)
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
        embeddings = self.vectors.embeddings if self.vectors else None
        query = parse(text, added, self.corpus, embeddings.model.knows if embeddings else lambda word: False)
        if embeddings and MODEL not in self.faults:
            with self.faults.guard(MODEL):
                return query, embeddings.read(query.texts)
        return query, None

    def candidates(
        self, query: Query, meaning: Meaning | None, scope: Scope, limit: int, also: Iterable[int] = ()
    ) -> Rows:
        """In the order of their names, so that equal scores always fall the same way."""
        corpus, rows = self.corpus, scope.rows
        if len(rows) > SMALL_SCOPE:
            depths = [max(QUERY_CANDIDATES, limit)] + [TASK_CANDIDATES] * (len(query.texts) - 1)
            ids: list[int] = []
            if LEXICAL not in self.faults:
                with self.faults.guard(LEXICAL):
                    for numbers, depth in zip(query.terms, depths, strict=True):
                        terms = [corpus.terms.strings[term] for term in dict.fromkeys(numbers) if term]
                        ids += self.lexical.search(terms, depth, scope.filter)
            if self.dense and meaning and DENSE not in self.faults:
                with self.faults.guard(DENSE):
                    found = self.dense.search(meaning.texts, depths[0], scope.filter)
                    ids += [id for hits, depth in zip(found, depths, strict=True) for id in hits[:depth]]
            # An engine may hold tools of another version of the catalog, and is not trusted with access.
            rows = np.fromiter({*map(corpus.row_of_id.get, ids), *also} - {None}, np.intp)
            rows = rows[scope.mask[rows]]
        return rows[np.argsort(corpus.order[rows])]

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

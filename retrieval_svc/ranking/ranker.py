"""Ranks tools for a query: the engines propose candidates, and the corpus scores them.

Candidates are scored in groups, and then share one softmax. A backend whose own rewrite rules match is a
group, since it gets a query with more words. A caller's personal tools are another.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from retrieval_svc.embedding.models import Meaning
from retrieval_svc.engines import DenseEngine, Filter, LexicalEngine
from retrieval_svc.index.corpus import Corpus, Floats, Rows
from retrieval_svc.index.outages import DENSE, LEXICAL, MODEL, Outages
from retrieval_svc.index.personal import PersonalIndex
from retrieval_svc.index.scope import Scope
from retrieval_svc.index.vectors import CorpusVectors
from retrieval_svc.ranking.features import Match
from retrieval_svc.ranking.query import Query, QueryReader
from retrieval_svc.ranking.scored import Group, Reasons, Scored
from retrieval_svc.text.addition import Addition


class Effort(NamedTuple):
    # How many tools each engine proposes. Scoring costs in proportion.
    candidates: int
    # The model is spared if words alone give one tool this share of the score.
    plain_share: float
    # Whether to look for the words that the query's may mean.
    thesaurus: bool


# Recall no longer rises beyond this.
WHOLE_QUERY = Effort(100, 0.6, thesaurus=True)
# Several phrases are in the API's own words, and each gets only a few places.
ONE_OF_SEVERAL = Effort(30, 0.35, thesaurus=False)
# How many tools each engine proposes for each task within a query.
TASK_CANDIDATES = 25
# A scope this small is scored whole, which costs less than asking the engines.
SMALL_SCOPE = 200
# The tool that spares the model must also hold this much of what the query says.
PLAIN_COVER = 0.7
# The tools of a backend that the query names have at least this share between them.
NAMED_SHARE = 0.15
# Each backend with rewrite rules of its own costs a run of the model. Those that the query names come first.
MAX_OWN_QUERIES = 4
# Nothing seems to fit if the closest tool's cosine is less than this. Words that no tool has raise the bar by
# up to the second figure, and a backend's name lowers it by the third.
DOUBT_COSINE = 0.42
DOUBT_FOR_UNKNOWN = 0.3
DOUBT_FOR_NAMED = 0.15

_QUOTES = "\"'`.,:;()?! \t\r\n"


@dataclass(frozen=True, slots=True)
class Ranking:
    """Best first. Each score is at most 1, but for an exact name, which adds 1 or 2."""

    names: list[str] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    reasons: list[Reasons] = field(default_factory=list)
    # No tool seems to fit.
    doubtful: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Ranker:
    """Safe to use from several threads."""

    corpus: Corpus
    lexical: LexicalEngine
    faults: Outages
    vectors: CorpusVectors | None = None
    dense: DenseEngine | None = None

    def rank(
        self,
        text: str,
        limit: int = 15,
        scope: Scope | None = None,
        additions: Sequence[Addition] = (),
        explain: bool = False,
        personal: PersonalIndex | None = None,
        effort: Effort = WHOLE_QUERY,
    ) -> Ranking:
        corpus, scope = self.corpus, scope or Scope(self.corpus)
        if not text.strip():
            first = scope.rows[np.argsort(corpus.order[scope.rows])[:limit]]
            return Ranking([corpus.tools[row].listed for row in first], [0.0] * len(first))
        exact = _named(text, scope, limit)
        scored = self.score(text, limit, scope, additions, personal, also=exact, effort=effort)
        if scored is None:
            return Ranking(doubtful=True)
        bonuses = {corpus.tools[row].listed: bonus for row, bonus in exact.items()}
        if personal:
            own = _named(text, Scope(personal.corpus), limit)
            bonuses |= {personal.corpus.tools[row].listed: bonus for row, bonus in own.items()}
        by_text = scored.shares()
        scores = np.maximum(by_text.mean(axis=0), _of_named_backends(scored, by_text))
        if bonuses:
            scores += [bonuses.get(tool.listed, 0) for tool in scored.tools]
        best = np.argsort(-scores, kind="stable")[:limit]
        best = best[scores[best] > 0]
        names = [scored.tools[place].listed for place in best.tolist()]
        reasons = [
            scored.reasons(place, int(by_text[:, place].argmax()), name in bonuses)
            for place, name in (zip(best.tolist(), names, strict=True) if explain else ())
        ]
        return Ranking(names, scores[best].tolist(), reasons, not bonuses and _is_doubtful(scored))

    def score(
        self,
        text: str,
        limit: int,
        scope: Scope,
        additions: Sequence[Addition] = (),
        personal: PersonalIndex | None = None,
        *,
        also: Iterable[int] = (),
        effort: Effort = WHOLE_QUERY,
        spare_model: bool = True,
    ) -> Scored | None:
        """The engines' candidates and the rows in `also`, or None if there are none."""
        queries = self._read(text, additions, scope, personal, effort)
        query = queries[""]
        depths = [max(effort.candidates, limit)] + [TASK_CANDIDATES] * (len(query.texts) - 1)
        # A backend with a query of its own, or one of several that are named, gets candidates of its own.
        apart = {*queries, *(query.backends[0] if len(set(query.backends[0])) > 1 else ())} - {""}
        filters = {backend: Filter([backend], []) for backend in apart}
        ids = self._by_words(query, depths, scope, scope.filter)
        is_crowded = len(ids) >= effort.candidates
        for backend, within in filters.items():
            ids += self._by_words(queries.get(backend, query), [TASK_CANDIDATES], scope, within)
        if self.vectors and spare_model and is_crowded and len(query.texts) == 1 and all(query.terms[0]):
            scored = self._scored(self._rows(ids, scope, also), queries, personal)
            if scored and _is_plain(scored, effort.plain_share):
                return scored
        meanings = self._meanings(queries, personal)
        if meanings:
            ids += self._by_meaning(meanings[""], depths, scope, scope.filter)
            for backend, within in filters.items():
                ids += self._by_meaning(meanings.get(backend, meanings[""]), [TASK_CANDIDATES], scope, within)
        scored = self._scored(self._rows(ids, scope, also), queries, personal)
        if scored and meanings:
            meaning_of = {id(queries[backend]): meaning for backend, meaning in meanings.items()}
            scored.add_meanings([meaning_of[id(group.query)] for group in scored.groups])
        return scored

    def _read(
        self,
        text: str,
        additions: Sequence[Addition],
        scope: Scope,
        personal: PersonalIndex | None,
        effort: Effort,
    ) -> dict[str, Query]:
        """The query for each backend that has additions of its own, and under "" that for all others."""
        knows = self.vectors.embeddings.model.knows if self.vectors else lambda word: False
        reader = QueryReader([self.corpus, *([personal.corpus] if personal else ())], knows)
        tasks = reader.tasks(text)

        def query_for(backend: str) -> Query:
            own = [one for one in additions if one.backend in ("", backend)]
            return reader.query(tasks, own, thesaurus=effort.thesaurus)

        common = query_for("")
        ruled = {one.backend for one in additions}
        ruled = (ruled & scope.backends) | ruled.intersection(personal.corpus.backends if personal else ())
        chosen = sorted(ruled, key=lambda backend: (backend not in common.backends[0], backend))
        return {"": common} | {backend: query_for(backend) for backend in chosen[:MAX_OWN_QUERIES]}

    def _meanings(self, queries: dict[str, Query], personal: PersonalIndex | None) -> dict[str, Meaning]:
        """Empty if the model is not there. It also embeds the personal tools whose words fit best."""
        if self.vectors and MODEL not in self.faults:
            with self.faults.guard(MODEL):
                embeddings = self.vectors.embeddings
                meanings = {backend: embeddings.read(query.texts) for backend, query in queries.items()}
                if personal and not (personal.vectors and personal.vectors.embedded.all()):
                    fits = Match(personal.corpus, queries[""], personal.rows).lexical()["bm25"].max(axis=0)
                    personal.embed_some(embeddings.model, personal.rows[np.argsort(-fits, kind="stable")])
                return meanings
        return {}

    def _by_words(self, query: Query, depths: list[int], scope: Scope, within: Filter | None) -> list[int]:
        """`depths` says how many tools to propose for each of the first texts."""
        ids: list[int] = []
        if len(scope.rows) > SMALL_SCOPE and LEXICAL not in self.faults:
            with self.faults.guard(LEXICAL):
                for terms, depth in zip(query.terms, depths, strict=False):
                    ids += self.lexical.search(list(filter(None, dict.fromkeys(terms))), depth, within)
        return ids

    def _by_meaning(
        self, meaning: Meaning, depths: list[int], scope: Scope, within: Filter | None
    ) -> list[int]:
        if len(scope.rows) > SMALL_SCOPE and self.dense and DENSE not in self.faults:
            with self.faults.guard(DENSE):
                found = self.dense.search(meaning.texts[: len(depths)], depths[0], within)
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

    def _scored(self, rows: Rows, queries: dict[str, Query], personal: PersonalIndex | None) -> Scored | None:
        groups = _groups(self.corpus, self.vectors, rows, queries)
        if personal:
            groups += _groups(personal.corpus, personal.vectors, personal.rows, queries)
        return Scored(groups) if groups else None


def _groups(
    corpus: Corpus, vectors: CorpusVectors | None, rows: Rows, queries: dict[str, Query]
) -> list[Group]:
    groups = []
    for backend in sorted(queries.keys() & corpus.backend_numbers.keys()):
        own = corpus.backend_of[rows] == corpus.backend_numbers[backend]
        groups.append(Group(corpus, vectors, rows[own], queries[backend]))
        rows = rows[~own]
    return [group for group in (*groups, Group(corpus, vectors, rows, queries[""])) if len(group.rows)]


def _named(text: str, scope: Scope, limit: int) -> dict[int, int]:
    """The rows whose name is the query or, if it is a listed name, within it; each with its bonus."""
    corpus, found = scope.corpus, {}
    for name in dict.fromkeys([text.strip(), *(word for word in text.split() if "__" in word)]):
        for form in (name.strip(_QUOTES), name):
            rows = [row for row in corpus.rows_named.get(form.casefold(), ()) if scope.mask[row]]
            for row in sorted(rows, key=corpus.order.__getitem__)[: WHOLE_QUERY.candidates + limit]:
                found[row] = 2 if form in (corpus.tools[row].listed, corpus.tools[row].name) else 1
    return found


def _is_plain(scored: Scored, least_share: float) -> bool:
    """Whether the words alone leave no doubt. The model is half the cost of a search."""
    shares = scored.shares()[0]
    best = shares.argmax()
    return bool(shares[best] >= least_share and scored.features["query_covered"][0, best] >= PLAIN_COVER)


def _of_named_backends(scored: Scored, by_text: Floats) -> Floats:
    """The least score of each candidate. It gives each backend that is named some of the first places."""
    least = np.zeros(len(scored.tools), by_text.dtype)
    named = scored.groups[-1].query.backends
    backends = np.array([tool.backend for tool in scored.tools] if named[0] else [], object)
    for backend in dict.fromkeys(named[0]):
        own = np.flatnonzero(backends == backend)
        shares = by_text[[backend in some for some in named]][:, own]
        least[own] = NAMED_SHARE * (shares / (shares.sum(axis=1, keepdims=True) + 1e-300)).mean(axis=0)
    return least


def _is_doubtful(scored: Scored) -> bool:
    """Without the model, only a query that shares no word with any tool is in doubt."""
    features, query = scored.features, scored.groups[-1].query
    if not scored.embedded.all():
        return not scored.embedded.any() and not features["bm25"].any()
    unknown = query.terms[0].count("") / (len(query.terms[0]) or 1)
    bar = DOUBT_COSINE + DOUBT_FOR_UNKNOWN * unknown - DOUBT_FOR_NAMED * bool(features["backend_named"].any())
    return bool(features["best_cosine"].max() < bar)

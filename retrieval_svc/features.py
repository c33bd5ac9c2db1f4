"""Measures how well each candidate fits each text of a query. Every table is texts by candidates."""

import numpy as np

from retrieval_svc.corpus import Corpus, Floats, Rows
from retrieval_svc.document import Field
from retrieval_svc.models import Vectors
from retrieval_svc.query import MAX_TERMS, Query
from retrieval_svc.text import stem, words
from retrieval_svc.vectors import CorpusVectors

Features = dict[str, Floats]

# BM25F: what an occurrence counts for in each `Field`, how soon repeats saturate, and how much length weighs.
FIELD_WEIGHTS = np.array([3, 3, 2, 0.5, 0.5, 0.3], np.float32)
K1 = 2.5
B = 0.75

# APIs and people use these verbs interchangeably.
ACTIONS = (
    "get list describe retrieve fetch read show view display find search query lookup return check see",
    "create add make new put post register generate insert allocate provision",
    "update modify change edit set put patch configure rename replace alter",
    "delete remove destroy erase drop purge deregister unregister release terminate clear",
)
_ACTIONS_OF: dict[str, int] = {}
for _bit, _verbs in enumerate(ACTIONS):
    for _verb in _verbs.split():
        _ACTIONS_OF[stem(_verb)] = _ACTIONS_OF.get(stem(_verb), 0) | 1 << _bit


class Match:
    """The terms of a query against some rows of a corpus."""

    def __init__(self, corpus: Corpus, query: Query, rows: Rows) -> None:
        self.corpus, self.query, self.rows = corpus, query, rows
        self.stems = [[stem(word) for word in text] for text in query.keywords]
        known = [[corpus.term_id(term) for term in text] for text in self.stems]
        terms = list(dict.fromkeys(term for text in known for term in text if term))[:MAX_TERMS]
        # Column 0 stands for every term that the query lacks.
        self.terms = np.array([0, *terms])
        column_of = np.zeros(len(corpus.frequency), np.uint8)
        column_of[self.terms] = np.arange(len(self.terms))
        self.columns = [column_of[text] for text in known]
        self.asked = np.zeros((len(known), len(self.terms)), np.float32)
        for text, columns in enumerate(self.columns):
            self.asked[text, columns] = 1
        self.asked[:, 0] = 0
        # Each term's share of what a text says.
        self.weights = self.asked * corpus.idf[self.terms]
        self.weights /= self.weights.sum(axis=1, keepdims=True) + 1
        self.name_terms = corpus.word_terms[corpus.name_words[rows]]
        self.name_columns = column_of[self.name_terms]

        sizes = corpus.sizes[rows]
        ends = np.cumsum(sizes)
        entries = np.repeat(corpus.starts[rows] - ends + sizes, sizes) + np.arange(ends[-1])
        columns = column_of.take(corpus.entry_terms.take(entries))
        hits = np.flatnonzero(columns)
        # Candidates by terms by fields.
        self.counts = np.zeros((len(rows), len(self.terms), len(Field)), np.float32)
        self.counts[np.searchsorted(ends, hits, "right"), columns[hits]] = corpus.entry_counts[entries[hits]]
        self.topics = self._topics()[corpus.backend_of[rows]]

    def _topics(self) -> Floats:
        """Backends by terms: the share of a backend's tools that have the term."""
        corpus = self.corpus
        shares = np.zeros((len(corpus.backends), len(self.terms)), np.float32)
        starts, ends = corpus.topic_starts[self.terms].tolist(), corpus.topic_starts[self.terms + 1].tolist()
        for column, run in enumerate(map(slice, starts, ends)):
            shares[corpus.topic_backends[run], column] = corpus.topic_shares[run]
        return shares

    def terms_in(self, place: int) -> list[str]:
        """The query's terms that one candidate has."""
        return [self.corpus.terms.strings[term] for term in self.terms[self.counts[place].any(axis=1)]]

    def covered(self, strength: Floats) -> Floats:
        """How much of each text a candidate accounts for, given how far it has each term."""
        return self.weights @ strength.T

    def lexical(self) -> Features:
        corpus, rows = self.corpus, self.rows
        damping = FIELD_WEIGHTS / (1 - B + B * corpus.field_lengths[rows] / corpus.mean_lengths)
        frequency = (self.counts @ damping[:, :, None])[:, :, 0]
        saturated = frequency / (K1 + frequency)
        has = np.minimum(self.counts, 1)
        in_name = has[:, :, Field.NAME]
        in_summary = np.maximum(in_name, has[:, :, Field.SUMMARY])
        topical = np.sqrt(self.topics)
        named = (self.name_terms > 0).astype(np.float32)
        said = self.asked[:, self.name_columns]
        name_idf = corpus.idf[self.name_terms]
        bm25 = self.covered(saturated)
        return {
            "bm25": bm25,
            "bm25_rel": bm25 / (bm25.max(axis=1, keepdims=True) + 1e-6),
            "bm25_raw": (self.asked * corpus.idf[self.terms]) @ saturated.T / 10,
            "local": self.covered(saturated * (1 - topical)),
            "q_name": self.covered(in_name),
            "q_summary": self.covered(in_summary),
            "q_any": self.covered((frequency > 0).astype(np.float32)),
            "q_any_topic": self.covered(np.maximum(frequency > 0, topical)),
            "q_args": self.covered(has[:, :, Field.ARGUMENTS] * (1 - in_summary)),
            "q_name_topic": self.covered(np.maximum(in_name, topical)),
            "topic": self.covered(topical),
            "topic_lin": self.covered(self.topics),
            "topic_any": self.covered(np.minimum(self.topics * 1000, 1)),
            "q_backend": self.covered(has[:, :, Field.BACKEND]),
            "backend_named": self._backend_named(),
            "n_cover": (said * name_idf).sum(axis=2) / (name_idf.sum(axis=1) + 1e-6),
            "n_missing": (named - said).sum(axis=2) / 3,
            "n_all": ((named - said).sum(axis=2) == 0).astype(np.float32),
            "n_nouns": ((named - said)[:, :, 1:].sum(axis=2) == 0).astype(np.float32),
            "n_last": said[:, np.arange(len(rows)), (named.sum(axis=1) - 1).astype(int)],
            "n_first": said[:, :, 0],
            "n_len": np.broadcast_to(named.sum(axis=1) / 3, bm25.shape),
            "args_len": np.broadcast_to(
                np.log1p(corpus.field_lengths[rows, Field.ARGUMENTS]) / 3, bm25.shape
            ),
            "phrases": self._phrases(),
            **self._action(),
        }

    def _backend_named(self) -> Floats:
        named = np.zeros((len(self.stems), len(self.corpus.backends)), np.float32)
        for index, text in enumerate(self.query.texts):
            said = words(text)
            for size in (1, 2, 3):
                for at in range(len(said)):
                    if backends := self.corpus.backends_spelled.get("".join(said[at : at + size])):
                        named[index, backends] = 1
        return named[:, self.corpus.backend_of[self.rows]]

    def _phrases(self) -> Floats:
        adjacent = np.zeros((len(self.stems), len(self.terms), len(self.terms)), np.float32)
        for text, columns in enumerate(self.columns):
            adjacent[text, columns[:-1], columns[1:]] = 1
        adjacent[:, 0] = adjacent[:, :, 0] = 0
        return adjacent[:, self.name_columns[:, :-1], self.name_columns[:, 1:]].sum(axis=2) / 2

    def _action(self) -> Features:
        of_term = np.zeros(len(self.corpus.frequency), np.uint8)
        for verb, actions in _ACTIONS_OF.items():
            of_term[self.corpus.term_id(verb)] = actions
        of_term[0] = 0
        offered = np.bitwise_or.reduce(of_term[self.name_terms[:, :2]], axis=1)
        wanted = np.array([_ACTIONS_OF.get(text[0], 0) if text else 0 for text in self.stems])[:, None]
        same = (offered & wanted) > 0
        lead = np.array([c[0] if len(c) else 0 for c in self.columns])[:, None]
        return {
            "action": same.astype(np.float32),
            "action_clash": (~same & (offered > 0) & (wanted > 0)).astype(np.float32),
            "action_update": ((offered & 4 > 0) & (wanted & 1 == 0)).astype(np.float32),
            "action_read": ((offered & 1 > 0) & (wanted == 0)).astype(np.float32),
            "lead": ((self.name_columns[:, 0] == lead) & (lead > 0)).astype(np.float32),
            "lead_summary": (self.counts[:, lead[:, 0], Field.SUMMARY].T > 0).astype(np.float32),
        }

    def dense(self, vectors: CorpusVectors, asked: Vectors) -> Features:
        corpus, rows = self.corpus, self.rows
        tools = vectors.tools[rows].reshape(-1, vectors.width).astype(np.float32)
        cosines = (asked @ tools.T).reshape(len(asked), -1, 2) * vectors.scales[rows]
        name, text = cosines[:, :, 0], cosines[:, :, 1]
        backends = corpus.backend_of[rows]
        best = np.zeros((len(asked), len(corpus.backends)), np.float32)
        for index in range(len(asked)):
            np.maximum.at(best[index], backends, name[index] + text[index])
        used, places = np.unique(corpus.name_words[rows], return_inverse=True)
        name_vectors = vectors.words[used]
        query_vectors = vectors.words[[corpus.word_of_term.get(term, 0) for term in self.terms.tolist()]]
        alike = ((name_vectors @ query_vectors.T - 0.3) / 0.7).clip(0, 1)
        named = (self.name_terms > 0).astype(np.float32)
        said = self.asked[:, self.name_columns]
        soft = np.maximum((alike * self.asked[:, None]).max(axis=2)[:, places], said)
        evoked = (asked @ name_vectors.T)[:, places]
        name_idf = corpus.idf[self.name_terms]
        q_soft = np.maximum(alike[places].max(axis=1), np.minimum(self.counts[:, :, Field.NAME], 1))
        lead = np.array([c[0] if len(c) else 0 for c in self.columns])
        mean = vectors.tools[:: max(1, len(corpus) // 500)].astype(np.float32)
        mean = (mean * vectors.scales[:: max(1, len(corpus) // 500), :, None]).mean(axis=0)
        hub = ((tools.reshape(len(rows), 2, -1) * mean).sum(axis=2) * vectors.scales[rows]).sum(axis=1)
        return {
            "cos_name": name * 5,
            "cos_text": text * 5,
            "cos_max": np.maximum(name, text) * 5,
            "cos_backend": best[:, backends] * 2.5,
            "hub": np.broadcast_to(hub * 2.5, name.shape),
            "n_soft": (soft * name_idf).sum(axis=2) / (name_idf.sum(axis=1) + 1e-6),
            "n_soft_missing": (named - soft).sum(axis=2) / 3,
            "n_soft_min": (soft + 1 - named).min(axis=2),
            "n_evoked": evoked.sum(axis=2) / (named.sum(axis=1) + 1e-6) * 5,
            "n_evoked_max": evoked.max(axis=2) * 5,
            "n_evoked_missing": ((named - said) * (0.4 - evoked)).sum(axis=2) * 2,
            "q_soft": self.covered(q_soft),
            "q_soft_topic": self.covered(np.maximum(q_soft, np.sqrt(self.topics))),
            "q_soft_any": self.covered(np.maximum(q_soft, np.minimum(self.counts @ FIELD_WEIGHTS, 1))),
            "lead_soft": alike[places[:, 0]][:, lead].T,
        }

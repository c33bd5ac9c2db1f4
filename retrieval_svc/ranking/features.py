"""Measures how well each candidate fits each text of a query. Every table is texts by candidates.

`docs/search/ranking.md` says what each feature means. After a change to one, fit the weights again.
"""

import numpy as np

from retrieval_svc.embedding.models import Meaning, unit
from retrieval_svc.index.corpus import Corpus, Floats, Rows
from retrieval_svc.index.vectors import CorpusVectors
from retrieval_svc.ranking.query import Query
from retrieval_svc.text.actions import CHANGE, DELETE, READ, UPDATE
from retrieval_svc.text.document import Field, is_prerelease

Features = dict[str, Floats]

# BM25F: what an occurrence counts for in each `Field`, how soon repeats saturate, and how much length weighs.
FIELD_WEIGHTS = np.array([3, 3, 2, 0.5, 0.5, 0.3], np.float32)
K1 = 2.5
B = 0.75


class Match:
    """The terms of a query against some rows of a corpus."""

    def __init__(self, corpus: Corpus, query: Query, rows: Rows) -> None:
        self._corpus, self._query, self._rows = corpus, query, rows
        self._backends = corpus.backend_of[rows]
        # Each of the query's terms has a column. Column 0 stands for all other terms.
        place = {term: column for column, term in enumerate(["", *query.idf])}
        self._terms = np.array([corpus.term_id(term) for term in place])
        self._idf = np.array([0, *query.idf.values()], np.float32)
        column_of = np.zeros(len(corpus.frequency), np.int16)
        column_of[self._terms] = np.arange(len(self._terms))
        column_of[0] = 0
        self._columns = [[place[term] for term in text] for text in query.terms]
        self._name_words = corpus.name_words[rows]
        self._name_terms = corpus.word_terms[self._name_words]
        self._name_columns = column_of[self._name_terms]
        # Texts by terms: 1 where the text has the term.
        self._asked = np.zeros((len(query.terms), len(self._terms)), np.float32)
        for text, columns in enumerate(self._columns):
            self._asked[text, columns] = 1
        self._asked[:, 0] = 0
        # The same for the terms that the text may mean.
        self._related = np.zeros_like(self._asked)
        for text, related in enumerate(query.related):
            self._related[text, [place[term] for term in related]] = 1

        sizes = corpus.sizes[rows]
        ends = np.cumsum(sizes)
        entries = np.repeat(corpus.starts[rows] - ends + sizes, sizes) + np.arange(ends[-1])
        found = column_of.take(corpus.entry_terms.take(entries))
        hits = np.flatnonzero(found)
        # Candidates by terms by fields.
        self._counts = np.zeros((len(rows), len(self._terms), len(Field)), np.float32)
        self._counts[np.searchsorted(ends, hits, "right"), found[hits]] = corpus.entry_counts[entries[hits]]

    def terms_in(self, place: int) -> list[str]:
        """The query's terms that one candidate has."""
        has = self._counts[place].any(axis=1) & self._asked.any(axis=0)
        return [self._corpus.terms.strings[term] for term in self._terms[has]]

    def lexical(self) -> Features:
        corpus, counts = self._corpus, self._counts
        damping = FIELD_WEIGHTS / (1 - B + B * corpus.field_lengths[self._rows] / corpus.mean_lengths)
        frequency = (counts @ damping[:, :, None])[:, :, 0]
        idf = self._asked * self._idf
        bm25 = idf @ (frequency / (K1 + frequency)).T / 10
        # Each term's share of what a text says.
        share = idf / (idf.sum(axis=1, keepdims=True) + 1)
        headline = counts[:, :, Field.NAME] + counts[:, :, Field.SUMMARY] > 0
        topics = np.sqrt(self._topics()[self._backends])
        in_arguments = share @ ((counts[:, :, Field.ARGUMENTS] > 0) & ~headline).T
        in_summary = (self._asked * corpus.idf[self._terms]) @ (counts[:, :, Field.SUMMARY] > 0).T
        return {
            "bm25": bm25,
            "resource_bm25": _best_of(corpus.resource_of[self._rows], bm25),
            "backend_bm25": _best_of(self._backends, bm25),
            "backend_named": self._backend_named(),
            "query_covered": share @ np.maximum(frequency > 0, topics).T,
            "query_in_backend": share @ topics.T,
            "query_in_arguments": in_arguments,
            "update_by_arguments": in_arguments * (corpus.traits["actions"][self._rows] & UPDATE > 0),
            "rarest": (idf[:, None, :] * headline).max(axis=2) / 10,
            "related_words": (self._related * self._idf) @ headline.T / 10,
            "summary_covered": in_summary / (corpus.summary_idf[self._rows] + 2),
            **{name: values[None].repeat(len(bm25), 0) for name, values in self._standing().items()},
            **self._name(),
            **self._action(),
        }

    def dense(self, vectors: CorpusVectors, meaning: Meaning) -> Features:
        rows, texts = self._rows, len(meaning.texts)
        packed, scales = vectors.tools[rows].astype(np.float32), vectors.scales[rows]
        asked = np.vstack([meaning.texts, unit(np.vstack(meaning.words))])
        # The texts and then their words, by candidates, by the tool's name and its whole text.
        cosines = (asked @ packed.reshape(-1, vectors.width).T).reshape(len(asked), -1, 2) * scales
        name, text = cosines[:, :, 0], cosines[:, :, 1]
        starts = np.cumsum([0, *map(len, meaning.words[:-1])])
        best, centres = np.maximum(name[:texts], text[:texts]), vectors.centres[self._backends]
        sizes = np.array([len(words) for words in meaning.words])[:, None]
        mean_word = np.add.reduceat(np.maximum(name[texts:], text[texts:]), starts) / sizes
        central = np.einsum("ij,ij->i", packed[:, 1], centres) * scales[:, 1]
        # How alike the tools of a backend are. Where they differ more, so do their cosines with a query.
        alike = np.einsum("ij,ij->i", centres, centres)
        return {
            "text_cosine": text[:texts],
            "best_cosine": best,
            "best_squared": best**2,
            "resource_cosine": _best_of(self._corpus.resource_of[rows], best),
            "backend_cosine": asked[:texts] @ centres.T,
            "word_cosine": np.maximum.reduceat(name[texts:] + text[texts:], starts) / 2,
            "mean_word_cosine": mean_word,
            "central": central[None].repeat(texts, 0),
            "mixed_text_cosine": text[:texts] * (1 - alike),
            "mixed_word_cosine": mean_word * (1 - alike),
        }

    def _standing(self) -> Features:
        """What does not depend on the query."""
        corpus, rows = self._corpus, self._rows
        return {
            "name_length": np.log1p(corpus.field_lengths[rows, Field.NAME]),
            "deprecated": corpus.traits["deprecated"][rows],
            "prerelease": corpus.traits["prerelease"][rows] * (not any(map(is_prerelease, self._query.idf))),
        }

    def _backend_named(self) -> Floats:
        numbers = self._corpus.backend_numbers
        named = np.zeros((len(self._asked), len(numbers)), np.float32)
        for text, backends in enumerate(self._query.backends):
            named[text, [numbers[backend] for backend in backends if backend in numbers]] = 1
        return named[:, self._backends]

    def _topics(self) -> Floats:
        """Backends by terms: the share of a backend's tools that have the term."""
        corpus = self._corpus
        shares = np.zeros((len(corpus.backends), len(self._terms)), np.float32)
        starts, ends = corpus.topic_starts[self._terms], corpus.topic_starts[self._terms + 1]
        for column, run in enumerate(map(slice, starts.tolist(), ends.tolist())):
            shares[corpus.topic_backends[run], column] = corpus.topic_shares[run]
        return shares

    def _name(self) -> Features:
        idf = self._corpus.idf[self._name_terms]
        whole = idf.sum(axis=1) + 1e-6
        nouns = idf * (self._corpus.word_actions[self._name_words] == 0)
        # Texts by candidates by the words of a name.
        said, meant = self._asked[:, self._name_columns], self._related[:, self._name_columns]
        # Texts by terms by terms: 1 where the second follows the first.
        follows = np.zeros((*self._asked.shape, len(self._terms)), np.int8)
        for text, columns in enumerate(self._columns):
            follows[text, columns[:-1], columns[1:]] = 1
        follows[:, 0] = follows[:, :, 0] = 0
        pairs = follows[:, self._name_columns[:, :-1], self._name_columns[:, 1:]]
        return {
            "whole_name": (said * idf).sum(axis=2) > 0.999 * whole,
            "related_name": (meant * idf).sum(axis=2) / whole,
            # It levels off, since a long summary may stand in for a name.
            "unasked_nouns": np.tanh((nouns * (said + meant == 0)).sum(axis=2) / 10),
            "name_phrases": pairs.sum(axis=2, dtype=np.float32) / 2,
        }

    def _action(self) -> Features:
        offered = self._corpus.traits["actions"][self._rows]
        wanted = np.array(self._query.actions)[:, None]
        lead = np.array([columns[0] or -1 if columns else -1 for columns in self._columns])[:, None]
        question = np.array(self._query.questions)[:, None]
        reads = offered == READ
        # A verb of its own, such as "cancel", may be served by a tool of any action.
        is_plain = (wanted > 0) & (wanted & CHANGE == 0)
        return {
            "same_verb": self._name_columns[:, 0] == lead,
            "same_action": offered & wanted > 0,
            "other_action": is_plain & (offered > 0) & (offered & wanted == 0),
            "question_reads": question & reads,
            "other_reads": (wanted == 0) & reads,
            "write_reads": (wanted > READ) & reads,
            "general_update": (offered & UPDATE > 0) & (wanted & (READ | UPDATE) == 0),
            "unasked_delete": (offered == DELETE) & (wanted & DELETE == 0),
        }


def _best_of(groups: Rows, table: Floats) -> Floats:
    """For each candidate, the greatest value among the candidates of its group."""
    best = np.zeros((len(table), groups.max() + 1), np.float32)
    for text, values in enumerate(table):
        np.maximum.at(best[text], groups, values)
    return best[:, groups]

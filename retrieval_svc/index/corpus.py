"""One version of the catalog as columns, from which any few tools can be scored exactly.

The engines only propose candidates. Every score comes from these columns, so a result does not
depend on which engines run, nor on the order in which tools were added and removed.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, pairwise

import numpy as np
from numpy.typing import NDArray

from retrieval_svc.index.term_cache import Analysis, Columns
from retrieval_svc.text.actions import actions_of
from retrieval_svc.text.analysis import stem, words
from retrieval_svc.text.document import MAX_NAME_WORDS, Field, Traits, content_hash, read
from toolway.catalog import Tool

Rows = NDArray[np.intp]
Floats = NDArray[np.float32]

# Terms of removed tools stay in the vocabulary. Past this many, it is built afresh.
MAX_UNUSED_TERMS = 200_000
# Bounds the memory of tools that are read but not yet in columns.
READ_SIZE = 256

_VERSION = re.compile(r"v\d+$")
_WORD = re.compile(r"\w+")


class Vocabulary(dict[str, int]):
    """Numbers each string on first use. It only grows, so versions of a corpus share it. 0 is nothing."""

    def __init__(self, strings: Sequence[str] = ("",)) -> None:
        super().__init__(zip(strings, range(len(strings)), strict=True))
        self.strings = list(strings)

    def __missing__(self, string: str) -> int:
        self.strings.append(string)
        number = self[string] = len(self)
        return number


class Corpus:
    """Never changed once built. Tools that `previous` holds unchanged are not read again."""

    def __init__(
        self,
        tools: Sequence[Tool],
        about: Mapping[str, str],
        previous: "Corpus | None" = None,
        stored: Analysis | None = None,
    ) -> None:
        """Without a `previous` that has tools, `stored` spares the reading of those that it holds."""
        if previous and len(previous.terms) - np.count_nonzero(previous.frequency) > MAX_UNUSED_TERMS:
            previous = None
        self.about = about
        self.terms: Vocabulary = previous.terms if previous else Vocabulary(stored.terms if stored else [""])
        self.words: Vocabulary = previous.words if previous else Vocabulary(stored.words if stored else [""])
        by_id = {self._id_of(tool, previous): tool for tool in tools}
        old_ids = previous.ids.tolist() if previous else []
        # The rows of `previous` that live on. They come first, in their order.
        self.kept: Rows = np.flatnonzero([id in by_id for id in old_ids])
        kept_ids = [id for id in old_ids if id in by_id]
        new_ids = [id for id in by_id if not previous or id not in previous.row_of_id]
        self.ids: NDArray[np.int64] = np.array(kept_ids + new_ids, np.int64)
        self.row_of_id: dict[int, int] = {id: row for row, id in enumerate(kept_ids + new_ids)}
        self.tools: list[Tool] = [by_id[id] for id in self.row_of_id]
        self.row_of: dict[str, int] = {tool.listed: row for row, tool in enumerate(self.tools)}
        known = previous.analysis() if previous else stored
        columns = self._columns = self._gather(known)
        self.sizes, self.entry_terms, self.entry_counts = columns[:3]
        self.field_lengths, self.name_words = columns.field_lengths, columns.name_words
        self.traits = dict(zip(Traits._fields, columns.traits.T, strict=True))
        self.summaries: list[str] = columns.summaries.tolist()
        self.starts = np.cumsum(self.sizes) - self.sizes
        # The words of names and summaries, towards which typos are corrected.
        self.spellings: Counter[str] = Counter(previous.spellings if previous else ())
        self.spellings.update(self._spelled(range(len(kept_ids), len(self))))
        if previous and len(kept_ids) < len(old_ids):
            self.spellings -= Counter(
                previous._spelled([row for row, id in enumerate(old_ids) if id not in by_id])
            )
        self._count_terms()
        self._index_names()
        self._count_backends()
        self._group_by_resource()

    def __len__(self) -> int:
        return len(self.tools)

    def _id_of(self, tool: Tool, previous: "Corpus | None") -> int:
        about = self.about.get(tool.backend, "")
        row = previous.row_of.get(tool.listed) if previous else None
        if not previous or row is None or previous.about.get(tool.backend, "") != about:
            return content_hash(tool, about)
        return int(previous.ids[row]) if previous.tools[row] is tool else content_hash(tool, about)

    def analysis(self) -> Analysis:
        return Analysis(list(self.row_of_id), self.terms.strings, self.words.strings, self._columns)

    def _gather(self, known: Analysis | None) -> Columns:
        """Takes each tool's columns from `known`, and reads the tools that it lacks."""
        place = {id: row for row, id in enumerate(known.ids)} if known else {}
        rows = np.array([place.get(id, -1) for id in self.row_of_id], np.intp)
        unread = np.flatnonzero(rows < 0)
        rows[unread] = len(place) + np.arange(len(unread))
        tools = [self.tools[row] for row in unread.tolist()]
        parts = [known.columns] if known else []
        parts += [self._read(tools[at : at + READ_SIZE]) for at in range(0, len(tools) + 1, READ_SIZE)]
        return Columns.join(parts).take(rows)

    def _read(self, tools: Sequence[Tool]) -> Columns:
        documents = [read(tool, self.about.get(tool.backend, "")) for tool in tools]
        name_words = np.zeros((len(tools), MAX_NAME_WORDS), np.int32)
        for row, document in enumerate(documents):
            name_words[row, : len(document.name_words)] = [self.words[word] for word in document.name_words]
        fields = [field for document in documents for field in document.fields]
        lengths = np.array([len(field) for field in fields], np.intp)
        numbers = np.fromiter(map(self.terms.__getitem__, chain.from_iterable(fields)), np.int64)
        rows, field_of = np.divmod(np.repeat(np.arange(len(fields)), lengths), len(Field))
        pairs, entry_of = np.unique(rows << 32 | numbers, return_inverse=True)
        counts = np.bincount(entry_of * len(Field) + field_of, minlength=len(pairs) * len(Field))
        return Columns(
            np.bincount(pairs >> 32, minlength=len(tools)).astype(np.int32),
            (pairs & 0xFFFFFFFF).astype(np.int32),
            counts.clip(max=255).astype(np.uint8).reshape(-1, len(Field)),
            lengths.astype(np.float32).reshape(-1, len(Field)),
            name_words,
            np.array([document.traits for document in documents], np.uint8).reshape(-1, len(Traits._fields)),
            np.array([document.summary for document in documents], object),
        )

    def _spelled(self, rows: Sequence[int]) -> Iterator[str]:
        for at in range(0, len(rows), READ_SIZE):
            batch = rows[at : at + READ_SIZE]
            yield from map(self.words.strings.__getitem__, self.name_words[list(batch)].ravel().tolist())
            yield from _WORD.findall(" ".join([self.summaries[row] for row in batch]).casefold())

    def _count_terms(self) -> None:
        self.word_terms = np.array([self.terms[stem(word)] if word else 0 for word in self.words], np.int32)
        self.word_actions = np.array([actions_of(word) if word else 0 for word in self.words], np.uint8)
        # How many tools have each term.
        self.frequency: NDArray[np.intp] = np.bincount(self.entry_terms, minlength=len(self.terms))
        self.idf: Floats = np.log1p((len(self) - self.frequency + 0.5) / (self.frequency + 0.5), dtype="f4")
        self.idf[0] = 0
        counts = self.entry_counts
        headline = (counts[:, Field.NAME] | counts[:, Field.BACKEND] | counts[:, Field.SUMMARY]) > 0
        self._in_headline = np.bincount(self.entry_terms[headline], minlength=len(self.terms)) > 0
        summary = counts[:, Field.SUMMARY] > 0
        rows = np.repeat(np.arange(len(self), dtype=np.int32), self.sizes)[summary]
        self.summary_idf = np.bincount(rows, self.idf[self.entry_terms[summary]], len(self)).astype("f4")
        self.mean_lengths = (self.field_lengths.sum(axis=0, dtype="f8") / max(len(self), 1) + 1e-6).astype(
            "f4"
        )

    def _index_names(self) -> None:
        # Each tool's place in the order of listed names, which breaks ties.
        self.order = np.argsort([self.row_of[name] for name in sorted(self.row_of)])
        self.rows_named: dict[str, list[int]] = {}
        for row, tool in enumerate(self.tools):
            for name in {tool.listed.casefold(), tool.name.casefold()}:
                self.rows_named.setdefault(name, []).append(row)

    def _count_backends(self) -> None:
        self.backends = sorted({tool.backend for tool in self.tools})
        number = self.backend_numbers = {backend: index for index, backend in enumerate(self.backends)}
        self.backend_of = np.array([number[tool.backend] for tool in self.tools], np.intp)
        self.backend_sizes = np.bincount(self.backend_of, minlength=len(number))
        # "route-53" is asked for as "Route 53" and as "route53", and "billing-v2" also as "billing".
        self.backends_spelled: dict[str, list[str]] = {}
        for backend in self.backends:
            name = "".join(words(backend))
            for spelled in {name, _VERSION.sub("", name)}:
                self.backends_spelled.setdefault(spelled, []).append(backend)
        # For each term, the backends whose tools speak of it, and the share of their tools that do.
        counts = self.entry_counts
        spoken = counts[:, Field.NAME] | counts[:, Field.BACKEND] | counts[:, Field.SUMMARY]
        spoken = (spoken | counts[:, Field.DESCRIPTION]) > 0
        backends = np.repeat(self.backend_of.astype(np.int32), self.sizes)[spoken]
        pairs, tools = np.unique(
            self.entry_terms[spoken].astype(np.int64) << 32 | backends, return_counts=True
        )
        self.topic_starts = np.searchsorted(pairs >> 32, np.arange(len(self.frequency) + 1))
        self.topic_backends = (pairs & 0xFFFFFFFF).astype(np.int32)
        self.topic_shares: Floats = (tools / (self.backend_sizes[self.topic_backends] + 1)).astype("f4")

    def _group_by_resource(self) -> None:
        """Tools of one backend act on one resource if their names differ in nothing but verbs."""
        nouns = np.sort(self.word_terms[self.name_words] * (self.word_actions[self.name_words] == 0))
        nouns[:, 1:] *= nouns[:, 1:] != nouns[:, :-1]
        nouns.sort()
        keys = np.column_stack([self.backend_of, nouns])
        _, self.resource_of = np.unique(keys, axis=0, return_inverse=True)

    def is_headline(self, term: str) -> bool:
        """Whether some tool has the term in its name, its backend's name or its summary."""
        return bool(self._in_headline[self.term_id(term)])

    def term_id(self, term: str) -> int:
        """0 for a term that no tool has."""
        number = self.terms.get(term, 0)
        return number if number < len(self.frequency) and self.frequency[number] else 0

    def texts(self, rows: Rows) -> list[tuple[str, str]]:
        """Each tool's terms for a lexical engine: its headline, and the rest."""
        columns = self._columns.take(rows)
        name, backend, summary, *others = columns.entry_counts.T.astype(np.intp)
        strings = np.array(self.terms.strings, object)[columns.entry_terms]
        bounds = np.cumsum(np.append(0, columns.sizes))

        def joined(repeats: Rows) -> list[str]:
            said = np.repeat(strings, repeats).tolist()
            ends = np.cumsum(np.append(0, repeats))[bounds].tolist()
            return [" ".join(said[start:end]) for start, end in pairwise(ends)]

        return list(zip(joined(2 * (name + backend) + summary), joined(np.sum(others, axis=0)), strict=True))

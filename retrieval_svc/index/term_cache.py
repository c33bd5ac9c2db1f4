"""Keeps what was read of the tools on disk, so that a restart reads only those that changed."""

import contextlib
import hashlib
import logging
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import zstandard
from numpy.typing import NDArray

log = logging.getLogger(__name__)

# The modules that decide what a tool's columns hold, and how they are written.
SOURCES = (
    "text/actions.py",
    "text/analysis.py",
    "text/document.py",
    "text/grammar.py",
    "index/corpus.py",
    "index/term_cache.py",
)


class Columns(NamedTuple):
    """What was read of some tools. Terms and words are numbers in a vocabulary."""

    # Each tool's distinct terms in a run of `sizes`, with how often each occurs in each field.
    sizes: NDArray[np.int32]
    entry_terms: NDArray[np.int32]
    entry_counts: NDArray[np.uint8]
    field_lengths: NDArray[np.float32]
    name_words: NDArray[np.int32]
    # Tools by the fields of `Traits`.
    traits: NDArray[np.uint8]
    summaries: NDArray[np.object_]

    @classmethod
    def join(cls, parts: Sequence["Columns"]) -> "Columns":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, rows: NDArray[np.intp]) -> "Columns":
        sizes = self.sizes[rows]
        shifts = (np.cumsum(self.sizes) - self.sizes)[rows] - (np.cumsum(sizes) - sizes)
        entries = np.repeat(shifts, sizes)
        entries += np.arange(len(entries))
        terms, counts = self.entry_terms.take(entries), self.entry_counts.take(entries, axis=0)
        return Columns._make([sizes, terms, counts, *(column[rows] for column in self[3:])])


class Analysis(NamedTuple):
    # Each row's content hash.
    ids: list[int]
    terms: list[str]
    words: list[str]
    columns: Columns


class AnalysisFile:
    """Holds one catalog. It is only a cache: if it is missing, damaged or of other code, tools are read."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # Taken at the start, since an upgrade may replace the files under a running process.
        code = [(Path(__file__).parents[1] / name).read_bytes() for name in SOURCES]
        self._version = hashlib.sha256(
            msgspec.msgpack.encode([code, sys.version, version("tantivy")])
        ).digest()
        self._held: list[int] | None = None

    def load(self) -> Analysis | None:
        try:
            data = self._path.read_bytes()
        except OSError:
            return None
        if data[:32] != self._seal(body := data[32:]):
            return None
        ids, terms, words, summaries, arrays = msgspec.msgpack.decode(zstandard.decompress(body))
        columns: list[Any] = [np.frombuffer(raw, kind).reshape(shape) for raw, kind, shape in arrays]
        self._held = ids
        return Analysis(ids, terms, words, Columns._make([*columns, np.array(summaries, object)]))

    def save(self, analysis: Analysis) -> None:
        if analysis.ids == self._held:
            return
        terms, entry_terms = _used(analysis.terms, analysis.columns.entry_terms)
        words, name_words = _used(analysis.words, analysis.columns.name_words)
        columns = analysis.columns._replace(entry_terms=entry_terms, name_words=name_words)
        arrays = [(column.tobytes(), column.dtype.str, column.shape) for column in columns[:-1]]
        body = zstandard.compress(
            msgspec.msgpack.encode([analysis.ids, terms, words, columns.summaries.tolist(), arrays]), 1
        )
        # One name, so that crashes leave no pile of drafts. If two processes mix theirs, the seal tells.
        draft = self._path.with_suffix(".draft")
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(self._seal(body) + body)
            draft.replace(self._path)
            self._held = analysis.ids
        except OSError as error:
            log.warning("Cannot write %s, so the next start reads the tools again: %s", self._path, error)
            with contextlib.suppress(OSError):
                draft.unlink()

    def _seal(self, body: bytes) -> bytes:
        return hashlib.sha256(self._version + body).digest()


def _used(strings: list[str], numbers: NDArray[np.int32]) -> tuple[list[str], NDArray[np.int32]]:
    """Numbers the strings again, without those that only removed tools had. 0 stays nothing."""
    used = np.bincount(numbers.ravel(), minlength=1) > 0
    used[0] = True
    return [strings[at] for at in np.flatnonzero(used).tolist()], (np.cumsum(used, dtype=np.int32) - 1)[
        numbers
    ]

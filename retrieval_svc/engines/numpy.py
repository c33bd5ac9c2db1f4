"""The embedded dense engine: every vector in one matrix, and every tool scored."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from retrieval_svc.embedding.models import Vectors
from retrieval_svc.engines import Filter


@dataclass(frozen=True, slots=True, eq=False)
class _Table:
    ids: NDArray[np.int64]
    backends: NDArray[np.int32]
    # Its first rows are those of `ids`. Adding fills the spare ones, which no search reads.
    vectors: Vectors


class NumpyEngine:
    def __init__(self) -> None:
        self._table = _Table(np.empty(0, np.int64), np.empty(0, np.int32), np.empty((0, 0), np.float32))
        self._backends: dict[str, int] = {}

    def ids(self) -> set[int]:
        return set(self._table.ids.tolist())

    def add(self, ids: Sequence[int], backends: Sequence[str], vectors: Vectors) -> None:
        table = self._table
        size, matrix = len(table.ids), table.vectors
        if size + len(ids) > len(matrix):
            matrix = np.empty((2 * (size + len(ids)), vectors.shape[1]), np.float32)
            matrix[:size] = table.vectors[:size].reshape(size, vectors.shape[1])
        matrix[size : size + len(ids)] = vectors
        numbers = np.array(
            [self._backends.setdefault(name, len(self._backends)) for name in backends], np.int32
        )
        self._table = _Table(np.append(table.ids, ids), np.append(table.backends, numbers), matrix)

    def remove(self, ids: Collection[int]) -> None:
        table = self._table
        kept = np.flatnonzero(~np.isin(table.ids, list(ids)))
        self._table = _Table(table.ids[kept], table.backends[kept], table.vectors[kept])

    def search(self, vectors: Vectors, limit: int, within: Filter | None) -> list[list[int]]:
        table = self._table
        if not len(table.ids):
            return [[] for _ in vectors]
        ids, scores = table.ids, (table.vectors[: len(table.ids)] @ vectors.T).T
        if within:
            allowed = self._allowed(table, within)
            ids, scores = ids[allowed], scores[:, allowed]
        return [ids[_best(row, limit)].tolist() for row in scores]

    def _allowed(self, table: _Table, within: Filter) -> NDArray[np.bool_]:
        ids, allowed = within.compiled.get(self, (None, None))
        if ids is not table.ids:
            backends = [self._backends.get(name, -1) for name in within.backends]
            allowed = np.isin(table.backends, backends) | np.isin(table.ids, np.array(within.ids, np.int64))
            within.compiled[self] = table.ids, allowed
        return np.asarray(allowed)

    def close(self) -> None:
        pass


def _best(scores: Vectors, limit: int) -> NDArray[np.intp]:
    top = np.argpartition(scores, -limit)[-limit:] if limit < len(scores) else np.arange(len(scores))
    return top[np.argsort(-scores[top])]

"""The two interfaces behind which search engines propose candidates.

A tool's id is the hash of its content, so an entry is never updated, only added and removed. One
thread writes while others search. Any method may raise, which means that the engine is down.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from retrieval_svc.embedding.models import Vectors

# What a term counts for outside a tool's name, backend and summary.
REST_BOOST = 0.35


@dataclass(frozen=True, slots=True, eq=False)
class Filter:
    """The tools that a search may return: all those of `backends`, and `ids`."""

    backends: Sequence[str]
    ids: Sequence[int]
    # Each engine may keep its own form of the filter here.
    compiled: dict[object, Any] = field(default_factory=dict)


class Engine(Protocol):
    def ids(self) -> set[int]: ...

    def remove(self, ids: Collection[int]) -> None: ...

    def close(self) -> None: ...


class LexicalEngine(Engine, Protocol):
    def add(self, ids: Sequence[int], backends: Sequence[str], texts: Sequence[tuple[str, str]]) -> None:
        """Each tool has a headline and the rest, as terms with spaces between them."""

    def search(self, terms: Sequence[str], limit: int, within: Filter | None) -> list[int]:
        """The best tools by BM25 that have any of the terms, best first."""


class DenseEngine(Engine, Protocol):
    def add(self, ids: Sequence[int], backends: Sequence[str], vectors: Vectors) -> None: ...

    def search(self, vectors: Vectors, limit: int, within: Filter | None) -> list[list[int]]:
        """For each vector, the tools with the greatest inner product, best first."""

"""Recall of the gateway's search, beside the plain methods that it is built from."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dataplane.builtins.inventory import Inventory
from dataplane.builtins.search.reply import reply_of
from retrieval_svc.index.outages import MODEL
from retrieval_svc.index.scope import Scope
from retrieval_svc.ranking.query import MAX_KEYWORDS
from retrieval_svc.ranking.ranker import Ranker
from retrieval_svc.search import DEFAULT_LIMIT, Knowledge, Search
from retrieval_svc.text.analysis import terms
from toolway.errors import UserError
from toolway_cli.evaluate.queries import Labelled

CUTOFFS = (1, 5, 15, 30, 60)
# Plain reciprocal rank fusion, with its usual constant, over this many hits of each engine.
RRF_K = 60
RRF_DEPTH = 100
Z_95 = 1.96


@dataclass(frozen=True, slots=True)
class Estimate:
    """A share, and its 95% confidence interval."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, shares: Sequence[float]) -> "Estimate":
        """Wilson's interval, which stays honest for few queries and near 100%.

        Partial credit varies less than hit or miss does, so with it the interval errs on the wide side.
        """
        mean, weight = statistics.fmean(shares), Z_95**2 / len(shares)
        centre = (mean + weight / 2) / (1 + weight)
        margin = math.sqrt(weight * mean * (1 - mean) + weight**2 / 4) / (1 + weight)
        return cls(mean, max(centre - margin, 0), min(centre + margin, 1))

    def __str__(self) -> str:
        return f"{self.mean * 100:.1f} ({self.low * 100:.1f}-{self.high * 100:.1f})"


@dataclass(frozen=True, slots=True)
class Miss:
    query: str
    tool: str
    # Its place in a search for the most results measured, if it is among those.
    rank: int | None
    first_hit: str | None


@dataclass(frozen=True, slots=True)
class Found:
    # By method and cutoff.
    recall: dict[str, dict[int, Estimate]]
    # How often the first hit is a relevant one.
    first: Estimate
    misses: list[Miss]
    # For each query, the text that a model would read.
    replies: list[str]


class Bench:
    """Searches in this process, as a caller who may use every tool."""

    def __init__(self, ranker: Ranker, knowledge: Knowledge) -> None:
        self.ranker, self.knowledge, self.scope = ranker, knowledge, Scope(ranker.corpus)

    def search(self, query: str, limit: int = DEFAULT_LIMIT) -> list[str]:
        found = Search(self.ranker, self.knowledge, self.scope, [query], limit).response(limit)
        return [hit.name for hit in found.tools]

    def plain(self, query: str) -> dict[str, list[str]]:
        """Each engine's own ranking of the query as written, and their plain fusion."""
        ranker, corpus = self.ranker, self.ranker.corpus
        rankings = {
            "lexical": ranker.lexical.search(
                list(dict.fromkeys(terms(query)))[:MAX_KEYWORDS], RRF_DEPTH, None
            )
        }
        if ranker.vectors and ranker.dense:
            asked = ranker.vectors.embeddings.read([query]).texts
            rankings["dense"] = ranker.dense.search(asked, RRF_DEPTH, None)[0]
            fused: dict[int, float] = {}
            for ranking in rankings.values():
                for rank, id in enumerate(ranking, 1):
                    fused[id] = fused.get(id, 0) + 1 / (RRF_K + rank)
            rankings["rrf"] = sorted(fused, key=fused.__getitem__, reverse=True)
        return {
            method: [corpus.tools[corpus.row_of_id[id]].listed for id in ids]
            for method, ids in rankings.items()
        }

    def measure(
        self,
        queries: Sequence[Labelled],
        cutoffs: Sequence[int] = CUTOFFS,
        progress: Callable[[int], object] = lambda steps: None,
    ) -> Found:
        shares: dict[str, dict[int, list[float]]] = {}
        firsts: list[float] = []
        misses: list[Miss] = []
        replies: list[str] = []
        tools = self.knowledge.snapshot.tools
        inventory = Inventory(tools.values())
        for labelled in queries:
            query, relevant = labelled.query, set(labelled.relevant)
            search = Search(self.ranker, self.knowledge, self.scope, [query], max(cutoffs))
            hits = {limit: search.response(limit).tools for limit in cutoffs}
            if MODEL in self.ranker.faults:
                raise UserError(f"Cannot embed a query: {self.ranker.faults[MODEL]}.")
            default = {limit: [hit.name for hit in hits[limit]] for limit in cutoffs}
            results = {
                m: {limit: names[:limit] for limit in cutoffs} for m, names in self.plain(query).items()
            }
            for method, result in (results | {"default": default}).items():
                for limit, names in result.items():
                    share = len(relevant.intersection(names)) / len(relevant)
                    shares.setdefault(method, {}).setdefault(limit, []).append(share)
            first, longest = next(iter(default[DEFAULT_LIMIT]), None), default[max(cutoffs)]
            firsts.append(first in relevant)
            for tool in sorted(relevant.difference(default[DEFAULT_LIMIT])):
                misses.append(Miss(query, tool, longest.index(tool) + 1 if tool in longest else None, first))
            replies.append(reply_of(search.response(), tools.get, inventory.shared_parameters).decode())
            progress(1)
        recall = {m: {limit: Estimate.of(values) for limit, values in by.items()} for m, by in shares.items()}
        return Found(recall, Estimate.of(firsts), misses, replies)

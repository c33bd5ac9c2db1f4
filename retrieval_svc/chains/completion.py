"""Fits the prerequisites of the best hits into a search result."""

import re
from collections.abc import Sequence

from retrieval_svc.chains.graph import Edge, Graph, Intent, Sees
from retrieval_svc.chains.words import singular, split
from toolway.v1.retrieval_pb2 import Step

GOALS = 3
_OWNED = re.compile(r"\b(?:my|our)((?: [\w'&]+){1,3})", re.IGNORECASE)


def intent_of(query: str) -> Intent:
    owned = " ".join(_OWNED.findall(query))
    return Intent(frozenset(map(singular, split(query))), frozenset(map(singular, split(owned))))


def steps_of(edges: list[Edge]) -> list[Step]:
    steps: dict[str, Step] = {}
    for edge in edges:
        if edge.supplier.tool not in steps:
            steps[edge.supplier.tool] = Step(name=edge.supplier.tool, supplies=edge.need.argument)
    return list(steps.values())


def complete(
    graph: Graph, query: str, ranked: list[str], limit: int, sees: Sees, scores: Sequence[float] | None = None
) -> list[tuple[str, list[Step]]]:
    intent = intent_of(query)
    ranked = ranked[:limit]
    chosen = dict.fromkeys(ranked[:1])
    for goal in ranked[:GOALS]:
        chosen[goal] = None
        for edge in graph.chain(goal, sees, intent):
            if len(chosen) < limit * 0.6:
                chosen[edge.supplier.tool] = None
    for name in ranked:
        if len(chosen) < limit:
            chosen[name] = None
    names = [name for name in ranked if name in chosen] + [name for name in chosen if name not in ranked]
    return [(name, steps_of(graph.chain(name, sees, intent))) for name in names]

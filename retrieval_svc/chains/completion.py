"""Fits the prerequisites of the best hits into a search result.

Each hit has a share of the chance of being the tool that the query means. A prerequisite earns a part
of the share of every hit that needs it, and the result is the tools with the most. So the chain of a
clear winner displaces hits that had next to no chance, and a doubtful hit's chain displaces nothing.
"""

from collections.abc import Collection, Sequence

from retrieval_svc.chains.graph import Edge, Graph, Intent, Sees
from retrieval_svc.text import analysis
from retrieval_svc.text.grammar import ID, singular
from toolway.v1.retrieval_pb2 import Step

# What a step earns of its goal's share. A thing that can only be looked up has to be. One that the caller
# could have made is more often known already, and a new one is needed least.
STEP_SHARE = {"creates": 0.04, "precedes": 0.3, "finds": 1.0}
OWN_THING_SHARE = 0.3
ALTERNATIVE_SHARE = 0.01
# A task may span backends, so each one's best hit is harder to displace than its share suggests.
BACKEND_LEAD = 3
# Only this many hits are likely enough to be worth a chain that is fitted to the query's words.
FITTED_HITS = 4
# Bounds the time spent on a very long query.
MAX_QUERY_CHARS = 1000


def intent_of(query: str, from_scratch: bool = False) -> Intent:
    return Intent(frozenset(map(singular, analysis.words(query[:MAX_QUERY_CHARS]))), from_scratch)


def complete(
    graph: Graph,
    query: str,
    ranked: list[str],
    limit: int,
    sees: Sees,
    scores: Sequence[float] | None = None,
    *,
    from_scratch: bool = False,
    keep: Collection[str] = (),
) -> list[tuple[str, list[Step]]]:
    """At most `limit` tools, each with its steps. Hits keep their order, and added prerequisites follow.

    `scores` are the hits' shares. Without them, a share falls with the square of the rank.
    No prerequisite displaces the first hit, or one in `keep`.
    """
    ranked = ranked[:limit]
    if graph.needs.keys().isdisjoint(ranked):
        return [(name, []) for name in ranked]
    shares = scores or [1 / rank**2 for rank in range(1, len(ranked) + 1)]
    worth = dict(zip(ranked, shares, strict=False))
    intent, fitted = intent_of(query, from_scratch), {*ranked[:FITTED_HITS], *keep}

    def chain_of(name: str) -> list[Edge]:
        if name in fitted:
            return graph.chain(name, sees, intent)
        return graph.usual_chain(name, sees, from_scratch)

    chains = {name: chain_of(name) for name in ranked}
    # A query that gives an id is about something that exists, and its places are better spent on hits.
    for share, chain in (
        () if ID.search(query, 0, MAX_QUERY_CHARS) else zip(shares, chains.values(), strict=False)
    ):
        for edge in chain:
            worth[edge.supplier.tool] = worth.get(edge.supplier.tool, 0) + _share_of(edge) * share
            if other := edge.alternative:
                worth[other.tool] = worth.get(other.tool, 0) + ALTERNATIVE_SHARE * share
    for name in {name.partition("__")[0]: name for name in reversed(ranked)}.values():
        worth[name] *= BACKEND_LEAD
    others = sorted(list(worth)[1:], key=lambda name: (name in keep, worth[name]), reverse=True)[: limit - 1]
    kept = {ranked[0], *others}
    names = [name for name in ranked if name in kept] + [name for name in others if name not in chains]
    return [(name, _steps(chains[name] if name in chains else chain_of(name))) for name in names]


def _share_of(edge: Edge) -> float:
    kind = edge.supplier.kind
    return OWN_THING_SHARE if kind == "finds" and edge.alternative else STEP_SHARE[kind]


def _steps(chain: Sequence[Edge]) -> list[Step]:
    """One step for each tool, with the first argument that it supplies."""
    steps: dict[str, Step] = {}
    for edge in chain:
        if edge.supplier.tool not in steps:
            steps[edge.supplier.tool] = Step(
                name=edge.supplier.tool,
                supplies=edge.need.argument,
                kind=edge.supplier.kind,
                alternative=edge.alternative.tool if edge.alternative else "",
            )
    return list(steps.values())

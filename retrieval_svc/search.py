"""A whole search: rewrite the query, rank the tools, and add their prerequisites."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import starmap

from retrieval_svc.chains import Graph, complete
from retrieval_svc.index.scope import Scope
from retrieval_svc.ranking.ranker import Ranker
from retrieval_svc.rewrite import Rewriter
from toolway.cluster.snapshot import Snapshot
from toolway.v1.retrieval_pb2 import Explanation, Hit, Step

# Each of a backend's tools is indexed with this much of what is said of the backend.
MAX_ABOUT_CHARS = 400


def about_backends(snapshot: Snapshot) -> Mapping[str, str]:
    """What the config and each catalog say of a backend."""
    about = {}
    for name, catalog in snapshot.catalogs.items():
        configured = snapshot.backends[name].description if name in snapshot.backends else ""
        about[name] = f"{configured} {catalog.title} {catalog.description}".strip()[:MAX_ABOUT_CHARS]
    return about


@dataclass(frozen=True, slots=True, eq=False)
class Knowledge:
    """What is derived from the catalog as a whole."""

    snapshot: Snapshot
    graph: Graph
    rewriter: Rewriter

    @classmethod
    def of(cls, snapshot: Snapshot, previous: "Knowledge | None" = None) -> "Knowledge":
        tools = list(snapshot.tools.values())
        graph = Graph(tools, snapshot.prerequisites.values(), previous=previous.graph if previous else None)
        rules = snapshot.rewrite_rules.values()
        earlier = previous.rewriter if previous else None
        rewriter = Rewriter(tools, snapshot.catalogs, rules, previous=earlier, profiles=graph.profiles)
        return cls(snapshot, graph, rewriter)

    def holds_for(self, snapshot: Snapshot) -> bool:
        own = self.snapshot
        return (
            own.tools is snapshot.tools
            and own.rewrite_rules is snapshot.rewrite_rules
            and own.prerequisites is snapshot.prerequisites
        )


def find(
    ranker: Ranker, knowledge: Knowledge, query: str, limit: int, scope: Scope, explain: bool = False
) -> list[Hit]:
    return find_at(ranker, knowledge, query, [limit], scope, explain)[0]


def find_at(
    ranker: Ranker,
    knowledge: Knowledge,
    query: str,
    limits: Sequence[int],
    scope: Scope,
    explain: bool = False,
) -> list[list[Hit]]:
    """The result for each limit. Prerequisites share it, so a short one is not the start of a long one."""
    corpus = ranker.corpus
    ranking = ranker.rank(query, max(limits), scope, knowledge.rewriter.expand(query, scope.holds), explain)
    scores = dict(zip(ranking.names, ranking.scores, strict=True))
    explanations = {
        name: Explanation(
            exact_name=why.exact_name, task=why.text, terms=why.terms, features=why.contributions
        )
        for name, why in zip(ranking.names, ranking.reasons, strict=False)
    }

    def hit(name: str, steps: list[Step]) -> Hit:
        summary, why = corpus.summaries[corpus.row_of[name]], explanations.get(name)
        return Hit(name=name, score=scores.get(name, 0), description=summary, requires=steps, explanation=why)

    return [
        list(
            starmap(hit, complete(knowledge.graph, query, ranking.names, n, scope.holds, ranking.scores[:n]))
        )
        for n in limits
    ]

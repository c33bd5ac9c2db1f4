"""A whole search: rewrite each phrase, rank the tools for it, share out the places, and add prerequisites."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from retrieval_svc.chains import Graph, complete
from retrieval_svc.index.personal import PersonalIndex
from retrieval_svc.index.scope import Scope
from retrieval_svc.ranking.ranker import ONE_OF_SEVERAL, WHOLE_QUERY, Ranker, Ranking
from retrieval_svc.rewrite import Rewriter
from toolway.cluster.snapshot import Snapshot
from toolway.v1.retrieval_pb2 import Explanation, Hit, SearchResponse, Step

# Each of a backend's tools is indexed with this much of what is said of the backend.
MAX_ABOUT_CHARS = 400
# The most hits of a search that sets no limit.
DEFAULT_LIMIT = 15
# Such a search leaves out a tool whose share is less than this, times the square of the best one's share. So
# the clearer the best hit is, the fewer follow it.
LEAST_SHARE = 0.005
# The same among several phrases, which are written in the API's words and make up for each other's misses.
LEAST_SHARE_OF_SEVERAL = 0.12
# A phrase's runners-up compete with at least this share, divided by the square of their rank. So a phrase
# whose best is clear keeps some places beside one whose hits are all doubtful.
RANK_SHARE = 0.1
# A doubt quotes this much of a phrase.
QUOTED_CHARS = 60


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


class Search:
    """Ranks at once. A response for any limit up to `depth` then costs little."""

    def __init__(
        self,
        ranker: Ranker,
        knowledge: Knowledge,
        scope: Scope,
        phrases: Sequence[str],
        depth: int = DEFAULT_LIMIT,
        *,
        explain: bool = False,
        personal: PersonalIndex | None = None,
    ) -> None:
        self._graph, self._scope, self._phrases, self._personal = knowledge.graph, scope, phrases, personal
        effort = ONE_OF_SEVERAL if len(phrases) > 1 else WHOLE_QUERY
        self._rankings = [
            ranker.rank(
                text, depth, scope, knowledge.rewriter.additions(text, scope.holds), explain, personal, effort
            )
            if text.strip() or len(phrases) == 1
            else Ranking()
            for text in phrases
        ]
        # For each tool, the ranking in which it has its greatest share, and its place there.
        self._best_place: dict[str, tuple[Ranking, int]] = {}
        # For each tool, the chance that some phrase means it.
        self._worth: dict[str, float] = {}
        for ranking in self._rankings:
            for place, (name, share) in enumerate(zip(ranking.names, ranking.scores, strict=True)):
                if name not in self._best_place or share > self._share(name):
                    self._best_place[name] = ranking, place
                least = RANK_SHARE / (place + 1) ** 2 if len(phrases) > 1 else 0
                self._worth[name] = self._worth.get(name, 0) + max(share, least)

    def response(self, limit: int = 0, *, from_scratch: bool = False) -> SearchResponse:
        """With a `limit` of 0, it leaves out the hits that have next to no chance."""
        bests = dict.fromkeys(name for ranking in self._rankings for name in ranking.names[:1])
        ranked = list(bests | dict.fromkeys(sorted(self._worth, key=self._worth.__getitem__, reverse=True)))
        chains = self._completed(ranked, limit or DEFAULT_LIMIT, list(bests), from_scratch)
        if not limit:
            least = LEAST_SHARE if len(self._phrases) == 1 else LEAST_SHARE_OF_SEVERAL
            wanted = {name for ranking in self._rankings for name in _likely(ranking, least)}
            if len(self._phrases) == 1:
                wanted |= {step.name for name in wanted & chains.keys() for step in chains[name]}
            chains = {name: steps for name, steps in chains.items() if name in wanted}
        return SearchResponse(
            tools=[self._hit(name, steps) for name, steps in chains.items()], doubt=self._doubt()
        )

    def _share(self, name: str) -> float:
        if name not in self._best_place:
            return 0
        ranking, place = self._best_place[name]
        return ranking.scores[place]

    def _completed(
        self, ranked: list[str], limit: int, bests: list[str], from_scratch: bool
    ) -> dict[str, list[Step]]:
        # A caller can give a personal tool any name, and must not get the chain of a hidden tool by it. So
        # the graph sees such a name with a space at its end, which no listed name has.
        own = self._personal.corpus.row_of if self._personal else {}
        keys = {name: f"{name} " if name in own else name for name in ranked[:limit]}
        names = {key: name for name, key in keys.items()}
        chains = complete(
            self._graph,
            " ".join(self._phrases),
            list(names),
            limit,
            self._scope.holds,
            [self._worth[name] for name in keys],
            from_scratch=from_scratch,
            keep=[keys[name] for name in bests[:limit]],
        )
        return {names.get(key, key): steps for key, steps in chains}

    def _hit(self, name: str, steps: list[Step]) -> Hit:
        personal = self._personal
        corpus = personal.corpus if personal and name in personal.corpus.row_of else self._scope.corpus
        hit = Hit(
            name=name,
            score=self._share(name),
            description=corpus.summaries[corpus.row_of[name]],
            requires=steps,
            best_of=[number for number, one in enumerate(self._rankings, 1) if one.names[:1] == [name]],
        )
        ranking, place = self._best_place.get(name, (Ranking(), 0))
        if ranking.reasons:
            why = ranking.reasons[place]
            hit.explanation.CopyFrom(
                Explanation(
                    exact_name=why.exact_name, task=why.text, terms=why.terms, features=why.contributions
                )
            )
        return hit

    def _doubt(self) -> str:
        doubted = [text for text, one in zip(self._phrases, self._rankings, strict=True) if one.doubtful]
        if not doubted:
            return ""
        quoted = " or ".join(f'"{" ".join(text[:QUOTED_CHARS].split())}"' for text in doubted)
        return (
            f"No tool seems to fit {quoted if len(doubted) < len(self._phrases) else 'this'}. "
            "Search again in the English words of the service's API reference, without names or values. "
            "If that finds nothing either, there is probably no tool for it."
        )


def _likely(ranking: Ranking, least: float) -> list[str]:
    return ranking.names[: sum(share >= least * min(ranking.scores[0], 1) ** 2 for share in ranking.scores)]

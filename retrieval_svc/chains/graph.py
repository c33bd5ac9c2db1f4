"""The prerequisite graph, and the walk that turns it into one tool's calling order.

The graph is no DAG. A need lists every tool that could supply it, and tools may need each other.
A walk picks one supplier for each need: one that the caller may use and that closes no cycle.
"""

from collections.abc import Callable, Iterable, Sequence

import msgspec

from retrieval_svc.chains.arguments import STATED, kind_of
from retrieval_svc.chains.derivation import Derivation
from retrieval_svc.chains.needs import Need
from retrieval_svc.chains.profile import Profile, read_profiles
from retrieval_svc.chains.suppliers import Supplier
from toolway.catalog import Tool
from toolway.v1.knowledge_pb2 import Prerequisite

# Bounds the time of a search and the size of its reply. Real chains end well before it.
MAX_STEPS = 32
# A supplier that scores less is too doubtful for a query to choose it.
CUED_SCORE = 0.45

Sees = Callable[[str], bool]


def sees_all(_tool: str) -> bool:
    return True


class Edge(msgspec.Struct, frozen=True, gc=False):
    tool: str
    need: Need
    supplier: Supplier
    # Gets the same thing the other way: finds one where `supplier` creates one, or the reverse.
    alternative: Supplier | None


class Intent(msgspec.Struct, frozen=True):
    """What a query says about the chain that it needs."""

    words: frozenset[str] = frozenset()
    # Nothing that the goal takes exists yet, so each step creates its thing if a tool can.
    from_scratch: bool = False


class Graph:
    def __init__(
        self, tools: Sequence[Tool], edges: Iterable[Prerequisite] = (), previous: "Graph | None" = None
    ) -> None:
        """With `previous`, only what depends on the tools that changed is derived again."""
        self.profiles: dict[str, Profile] = read_profiles(tools, previous.profiles if previous else {})
        self._derived: Derivation = Derivation(
            self.profiles.values(), previous._derived if previous else None
        )
        self.needs = {name: needs for own in self._derived.needs.values() for name, needs in own.items()}
        for edge in sorted(edges, key=lambda edge: (edge.remove, edge.name)):
            if edge.tool in self.profiles and edge.requires in self.profiles and edge.tool != edge.requires:
                self.needs[edge.tool] = self._without(edge) if edge.remove else self._with(edge)
        # Each search needs a dozen chains, so each is kept with the tools that it names once it is walked.
        self._usual: dict[tuple[str, bool], tuple[list[Edge], set[str]]] = {}

    def _with(self, edge: Prerequisite) -> tuple[Need, ...]:
        """An admin's edge takes the place of what was derived for its argument."""
        kind = kind_of(self.profiles[edge.requires]) if edge.argument else "precedes"
        evidence = f'the prerequisite "{edge.name}"'
        supplier = Supplier(edge.requires, kind, STATED + 1, evidence, demanded=True)
        kept = (
            need
            for need in self.needs.get(edge.tool, ())
            if not edge.argument or need.argument != edge.argument or need.suppliers[0].score > STATED
        )
        return (*kept, Need(edge.argument, (), True, "", (supplier,)))

    def _without(self, edge: Prerequisite) -> tuple[Need, ...]:
        """The best supplier takes the others of its kind with it, so that no worse guess takes its place."""
        finds = self.profiles[edge.requires].reads
        kept = []
        for need in self.needs.get(edge.tool, ()):
            alike = [one for one in need.suppliers if (one.kind == "finds") == finds]
            if edge.argument and need.argument != edge.argument:
                gone = []
            elif alike and alike[0].tool == edge.requires:
                gone = alike
            else:
                gone = [one for one in need.suppliers if one.tool == edge.requires]
            if others := tuple(one for one in need.suppliers if one not in gone):
                kept.append(msgspec.structs.replace(need, suppliers=others))
        return tuple(kept)

    def usual_chain(self, goal: str, sees: Sees, from_scratch: bool = False) -> list[Edge]:
        """The chain that no query has shaped. Callers who see all of it share one, so do not change it."""
        if goal not in self.needs:
            return []
        intent = Intent(from_scratch=from_scratch)
        if (goal, from_scratch) not in self._usual:
            chain = self.chain(goal, sees_all, intent)
            names = {one.tool for edge in chain for one in (edge.supplier, edge.alternative) if one}
            self._usual[goal, from_scratch] = chain, names
        chain, names = self._usual[goal, from_scratch]
        return chain if all(map(sees, names)) else self.chain(goal, sees, intent)

    def chain(self, goal: str, sees: Sees, intent: Intent) -> list[Edge]:
        """The edges that lead to `goal`, in the calling order of their suppliers."""
        edges: list[Edge] = []
        # True once a tool has all that it needs, False while the walk is still inside it.
        ready: dict[str, bool] = {}

        def visit(tool: str) -> None:
            ready[tool] = False
            for need in self.needs.get(tool, ()):
                if not need.required and not (tool == goal and intent.words.issuperset(need.noun)):
                    continue
                usable = [one for one in need.suppliers if ready.get(one.tool, True) and sees(one.tool)]
                if not (chosen := choose(usable, intent)):
                    continue
                supplier, alternative = chosen
                if supplier.tool not in ready:
                    if len(ready) > MAX_STEPS:
                        continue
                    visit(supplier.tool)
                edges.append(Edge(tool, need, supplier, alternative))
            ready[tool] = True

        visit(goal)
        return edges


def choose(usable: list[Supplier], intent: Intent) -> tuple[Supplier, Supplier | None] | None:
    """The supplier to call, and the best of the other kind.

    A model follows this advice, so a write is a step only from scratch, or where it is demanded.
    """
    finder = _cued([one for one in usable if one.kind == "finds"], intent.words)
    maker = _cued([one for one in usable if one.kind != "finds"], intent.words)
    if maker and (intent.from_scratch or (maker.demanded and not finder)):
        return maker, finder
    return (finder, maker) if finder else None


def _cued(suppliers: list[Supplier], words: frozenset[str]) -> Supplier | None:
    """The first, unless the query spells out what sets another apart."""
    cued = (one for one in suppliers if one.cues and one.score > CUED_SCORE and one.cues <= words)
    return next(cued, suppliers[0] if suppliers else None)

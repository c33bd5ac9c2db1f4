"""The prerequisite graph, and the walk that turns it into one tool's calling order.

The graph is no DAG. A need lists every tool that could supply it, and tools may need each other.
A walk picks one supplier for each need: one that the caller may use and that closes no cycle.
"""

from collections.abc import Callable, Iterable, Sequence

import msgspec

from retrieval_svc.chains.needs import STATED, Need, derive_needs, kind_of
from retrieval_svc.chains.profile import Profile, read_profiles, same_objects
from retrieval_svc.chains.suppliers import Supplier
from toolway.catalog import Tool
from toolway.v1.knowledge_pb2 import Prerequisite

# Bounds the time of a search and the size of its reply. Real chains end well before it.
MAX_STEPS = 32
# A supplier that scores less is too doubtful for a query to choose it.
CUED_SCORE = 0.45

# How the name of a tool says that it finds the caller's own things.
ONES_OWN = frozenset(("me", "current", "user", "own", "authenticated"))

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
    # The words after "my" or "our". Such things exist already, and are to be found rather than made.
    owned: frozenset[str] = frozenset()


class Graph:
    def __init__(
        self, tools: Sequence[Tool], edges: Iterable[Prerequisite] = (), previous: "Graph | None" = None
    ) -> None:
        """With `previous`, only the tools that changed are read again, and if none did nothing is derived."""
        self.profiles: dict[str, Profile] = read_profiles(tools, previous.profiles if previous else {})
        self._derived: dict[str, tuple[Need, ...]] = (
            previous._derived
            if previous and same_objects(self.profiles, previous.profiles)
            else derive_needs(list(self.profiles.values()))
        )
        self.needs = dict(self._derived)
        for edge in sorted(edges, key=lambda edge: (edge.remove, edge.name)):
            if edge.tool in self.profiles and edge.requires in self.profiles and edge.tool != edge.requires:
                self.needs[edge.tool] = self._without(edge) if edge.remove else self._with(edge)
        # Walked now rather than in a search, which needs a dozen of them.
        self._usual = {goal: self._walk_usual(goal) for goal in self.needs}

    def _walk_usual(self, goal: str) -> tuple[list[Edge], tuple[str, ...]]:
        chain = self.chain(goal, sees_all, Intent())
        return chain, tuple({one.tool for edge in chain for one in (edge.supplier, edge.alternative) if one})

    def _with(self, edge: Prerequisite) -> tuple[Need, ...]:
        """An admin's edge takes the place of what was derived for its argument."""
        kind = kind_of(self.profiles[edge.requires]) if edge.argument else "precedes"
        supplier = Supplier(edge.requires, kind, STATED + 1, f'the prerequisite "{edge.name}"')
        kept = (
            need
            for need in self.needs.get(edge.tool, ())
            if not edge.argument or need.argument != edge.argument or need.suppliers[0].score > STATED
        )
        return (*kept, Need(edge.argument, (), True, "", (supplier,)))

    def _without(self, edge: Prerequisite) -> tuple[Need, ...]:
        """Removing the edge that a need shows removes the need, so that no worse guess takes its place."""
        kept = []
        for need in self.needs.get(edge.tool, ()):
            if edge.argument and need.argument != edge.argument:
                kept.append(need)
            elif need.suppliers[0].tool != edge.requires:
                others = tuple(one for one in need.suppliers if one.tool != edge.requires)
                kept.append(msgspec.structs.replace(need, suppliers=others))
        return tuple(kept)

    def usual_chain(self, goal: str, sees: Sees) -> list[Edge]:
        """The chain that no query has shaped. Callers who see all of it share one, so do not change it."""
        chain, names = self._usual.get(goal, ([], ()))
        return chain if all(map(sees, names)) else self.chain(goal, sees, Intent())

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
                if not usable:
                    continue
                supplier, alternative = choose(need, usable, intent)
                if supplier.tool not in ready:
                    if len(ready) > MAX_STEPS:
                        continue
                    visit(supplier.tool)
                edges.append(Edge(tool, need, supplier, alternative))
            ready[tool] = True

        visit(goal)
        return edges


def choose(need: Need, usable: list[Supplier], intent: Intent) -> tuple[Supplier, Supplier | None]:
    """The best supplier, and the best of the other kind. Creating comes first, as it works from nothing."""
    makers = [one for one in usable if one.kind != "finds"]
    finders = usable[len(makers) :]
    owned = bool(need.noun) and need.noun[-1] in intent.owned
    if not finders:
        return _cued(makers, intent.words), None
    finder = _cued(finders, intent.words | ONES_OWN if owned else intent.words)
    if not makers:
        return finder, None
    maker = _cued(makers, intent.words)
    return (finder, maker) if owned and "new" not in intent.owned else (maker, finder)


def _cued(suppliers: list[Supplier], words: frozenset[str]) -> Supplier:
    """The first, unless the query spells out what sets another apart."""
    cued = (one for one in suppliers if one.cues and one.score > CUED_SCORE and one.cues <= words)
    return next(cued, suppliers[0])

"""Turns what a tool's arguments refer to into its needs: an argument, and the tools that can supply it."""

from collections.abc import Iterator, Mapping
from itertools import chain

import msgspec

from retrieval_svc.chains import references
from retrieval_svc.chains.arguments import LINK, Arguments, Reference
from retrieval_svc.chains.offers import INCIDENTAL, RETURNED
from retrieval_svc.chains.profile import Argument, Profile
from retrieval_svc.chains.routes import are_rivals, detours
from retrieval_svc.chains.suppliers import Noun, Supplier
from retrieval_svc.text.grammar import CHANGING, CREATING, Words, words_of

# Of each kind. The spares serve a caller who may not use the best, and a query that asks for another.
SUPPLIERS_PER_NEED = 6
# A REST look-up that scores less is left out: no advice is better than wrong advice.
SURE_LOOK_UP = 0.62


class Need(msgspec.Struct, frozen=True, gc=False):
    # Empty if a tool only has to run first.
    argument: str
    noun: Words
    required: bool
    # Why the argument refers to the noun.
    evidence: str
    # Best first, and those that create before those that find.
    suppliers: tuple[Supplier, ...]


def needs_of(backend: str, backends: Mapping[str, Arguments]) -> dict[str, tuple[Need, ...]]:
    """The needs of those of a backend's tools that have any."""
    profiles = backends[backend].own.profiles
    needs = {name: tuple(_ToolNeeds(profile, backends)) for name, profile in profiles.items()}
    return {name: found for name, found in needs.items() if found}


class _ToolNeeds:
    def __init__(self, profile: Profile, backends: Mapping[str, Arguments]) -> None:
        self._profile, self._backends = profile, backends
        self._arguments = backends[profile.tool.backend]
        self._takes = self._arguments.takes[profile.tool.listed]

    def __iter__(self) -> Iterator[Need]:
        needs = list(self._for_arguments())
        yield from needs
        covered = {one.tool for need in needs if need.required for one in need.suppliers}
        covered.add(self._profile.tool.listed)
        for supplier in self._arguments.called_first(self._profile):
            if supplier.tool not in covered:
                covered.add(supplier.tool)
                yield Need("", (), True, "", (supplier,))
        yield from self._for_changed_thing(covered)

    def _for_arguments(self) -> Iterator[Need]:
        profile = self._profile
        demands, lacks_subject = references.demands(profile.description), not self._takes
        for reference in self._arguments.references[profile.tool.listed]:
            argument, noun, evidence, stated, _ = reference
            words = noun.words if noun else argument.words
            required = argument.required or any(one.evidence == LINK for one in stated)
            if not required and noun in self._takes:
                continue
            if not required and (quote := references.demand_for(argument, demands)):
                required, evidence = True, f'a description says "{quote}"'
            if not required and lacks_subject and noun and self._is_subject(noun):
                required, evidence, lacks_subject = True, f"{evidence}, which the tool acts on", False
            # To list things, one need not have one.
            is_own = words[-1:] == profile.noun[-1:] or (profile.route and argument.path == "id")
            filters = not required and profile.reads and profile.many and is_own
            if not filters and (suppliers := self._ranked(reference)):
                yield Need(argument.path, words, required, evidence, suppliers)

    def _is_subject(self, noun: Noun) -> bool:
        """Documents often mark as optional the id of the very thing that a tool acts on."""
        profile = self._profile
        if profile.makes or profile.searches or (profile.reads and profile.many and not profile.route):
            return False
        # A procedure is named after its subject, as "/rooms.members" is.
        route = profile.route
        names = [profile.noun, *(route.above(profile.noun) or () if route and route.procedure else ())]
        if profile.reads and profile.many:
            names = names[1:]
        finders = {one.tool for one in noun.suppliers if one.kind == "finds" and one.score > RETURNED}
        subjects = filter(None, map(self._arguments.own.noun, names))
        return any(
            subject is noun or not finders.isdisjoint(one.tool for one in subject.suppliers)
            for subject in subjects
        )

    def _for_changed_thing(self, covered: set[str]) -> Iterator[Need]:
        """ReplaceRoute takes no route, and still cannot come before CreateRoute."""
        profile, noun = self._profile, self._arguments.own.noun(self._profile.noun)
        if noun and profile.verb in CHANGING and not profile.route and not profile.qualified:
            makers = tuple(one for one in noun.suppliers if one.kind == "creates" and one.score > 0.95)
            if makers and makers[0].tool not in covered and noun not in self._arguments.takes[makers[0].tool]:
                yield Need("", noun.words, True, f'the tool acts on a "{" ".join(noun.words)}"', makers[:1])

    def _ranked(self, reference: Reference) -> tuple[Supplier, ...]:
        # The same id is often returned by many tools, and belongs to the one that is named like this one.
        # Among REST operations, the paths have said that already.
        words = frozenset(() if self._profile.route else self._profile.words)
        ranked = sorted(
            [
                *reference.stated,
                *(self._inferred(reference.noun, reference.argument) if reference.noun else ()),
            ],
            key=lambda one: -one.score - 0.03 * min(len(one.cues & words), 3),
        )
        kept: dict[str, dict[str, Supplier]] = {"creates": {}, "precedes": {}, "finds": {}}
        for one in ranked:
            usable = one.tool not in (self._profile.tool.listed, reference.useless)
            if usable and len(kept[one.kind]) < SUPPLIERS_PER_NEED:
                kept[one.kind].setdefault(one.tool, one)
        if kept["finds"] and all(one.score < RETURNED - 0.05 for one in kept["creates"].values()):
            kept["creates"].clear()
        return tuple(one for kind in kept.values() for one in kind.values())

    def _inferred(self, noun: Noun, argument: Argument) -> Iterator[Supplier]:
        """The noun's suppliers that are of use to this tool. The more that one needs, the less it scores."""
        profile, home = self._profile, self._backends[noun.backend]
        for supplier in noun.suppliers:
            other, takes = home.own.profiles[supplier.tool], home.takes[supplier.tool]
            # What a tool is about to create cannot be listed beforehand.
            is_own = profile.verb in CREATING and other.noun == profile.noun
            if profile.route and other.route:
                is_own = is_own and other.route.shape == profile.route.shape
            if noun in takes or is_own or are_rivals(profile.route, other.route, noun.words):
                continue
            score = supplier.score - self._burden(supplier, noun) - self._narrowing(other, noun, argument)
            if supplier.kind != "finds" or not other.route or score >= SURE_LOOK_UP:
                yield msgspec.structs.replace(supplier, score=score)

    def _narrowing(self, other: Profile, noun: Noun, argument: Argument) -> float:
        """/reports/calls is not the usual list of calls, and /incidents/types is no list of all types."""
        qualifier = other.route.qualifier(noun.words) if other.route and other.reads else ()
        if not qualifier or not self._profile.route:
            return 0
        said = chain(*map(words_of, self._profile.route.shape), argument.words, words_of(argument.summary))
        if set(said).issuperset(qualifier):
            return 0
        thing = self._backends[noun.backend].own.noun(qualifier)
        return 0.35 if thing and thing.created else 0.17

    def _burden(self, supplier: Supplier, noun: Noun) -> float:
        home = self._backends[noun.backend]
        other, takes = home.own.profiles[supplier.tool], home.takes[supplier.tool]
        if supplier.kind != "finds":
            return 0.02 * len(takes)
        if supplier.score <= INCIDENTAL:
            # A part is best found through its whole.
            return 0.1 * abs(len(takes) - 1)
        # A list under some other thing holds only a part of the noun. The commoner that thing, the better.
        parents = sum(0.12 + 0.06 / (2 + home.own.uses[one.words]) for one in takes - self._takes)
        away = detours(self._profile.route, other.route, noun.words)
        # Beyond its parents, two segments that this tool lacks put the list in another part of the API.
        foreign = away - len(takes - self._takes) >= 2
        return parents + 0.03 * (len(takes & self._takes) + away) + 0.3 * foreign

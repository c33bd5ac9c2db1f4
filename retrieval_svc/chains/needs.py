"""Joins every source of evidence into each tool's needs: an argument, and the tools that can supply it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec

from retrieval_svc.chains import references
from retrieval_svc.chains.profile import Argument, Profile
from retrieval_svc.chains.referents import Referents
from retrieval_svc.chains.suppliers import INCIDENTAL, RETURNED, Kind, Noun, Supplier, Suppliers
from retrieval_svc.text.grammar import CHANGING, CREATING, DELETING, IDS, Words, words_of

# Of each kind. The spares serve a caller who may not use the best, and a query that asks for another.
SUPPLIERS_PER_NEED = 6
# What a document or a description states outranks anything that is inferred from names.
STATED = 2.0
NESTED = 1.5


class Need(msgspec.Struct, frozen=True, gc=False):
    # Empty if a tool only has to run first.
    argument: str
    noun: Words
    required: bool
    # Why the argument refers to the noun.
    evidence: str
    # Best first, and those that create before those that find.
    suppliers: tuple[Supplier, ...]


def kind_of(profile: Profile) -> Kind:
    return "finds" if profile.reads else "precedes" if profile.verb in CHANGING else "creates"


def _quoted(profile: Profile, sentence: str, *, demanded: bool) -> Supplier:
    return Supplier(profile.tool.listed, kind_of(profile), STATED, f'"{sentence}"', demanded=demanded)


def _burden(supplier: Supplier, takes: int) -> float:
    """The less that a supplier needs, the better. But a part is best found through its whole."""
    if supplier.kind != "finds":
        return 0.02 * takes
    return 0.1 * abs(takes - (supplier.score <= INCIDENTAL))


def derive_needs(profiles: Sequence[Profile]) -> dict[str, tuple[Need, ...]]:
    return _Derivation(profiles).needs()


class _Derivation:
    def __init__(self, profiles: Sequence[Profile]) -> None:
        self._profiles = profiles
        self._suppliers = Suppliers(profiles)
        self._referents = Referents(profiles, self._suppliers)
        self._named = {
            (one.tool.backend, name): one for one in profiles for name in (one.tool.source, one.tool.name)
        }
        self._nouns = {one.tool.listed: one.noun for one in profiles}
        self._links: dict[str, dict[str, list[Supplier]]] = defaultdict(lambda: defaultdict(list))
        # The nouns that each tool cannot be called without.
        self._takes: dict[str, set[Noun]] = defaultdict(set)
        self._usable: dict[Noun, list[Supplier]] = {}

    def needs(self) -> dict[str, tuple[Need, ...]]:
        for profile in self._profiles:
            self._read_links(profile)
        referring = [(profile, list(self._referring(profile))) for profile in self._profiles]
        needs = {profile.tool.listed: tuple(self._needs(profile, found)) for profile, found in referring}
        return {name: found for name, found in needs.items() if found}

    def _read_links(self, profile: Profile) -> None:
        for link in profile.outline.links if profile.outline else ():
            if target := self._named.get((profile.tool.backend, link.target)):
                supplier = Supplier(profile.tool.listed, kind_of(profile), STATED, "an OpenAPI link")
                for argument in link.arguments or [""]:
                    self._links[target.tool.listed][argument].append(supplier)

    def _referring(self, profile: Profile) -> Iterator[tuple[Argument, Noun | None, str, list[Supplier]]]:
        """Each argument that refers to something: its noun, why, and the suppliers that are stated for it."""
        links = self._links.get(profile.tool.listed, {})
        for argument in profile.arguments:
            stated = [*links.get(argument.path, ()), *links.get(argument.path.removeprefix("body."), ())]
            if argument.required or argument.words[-1] in IDS:
                for other, sentence in references.sources_of(profile, argument, self._named):
                    # Nobody makes a thing in order to delete it.
                    stated.append(_quoted(other, sentence, demanded=profile.verb not in DELETING))
            found = self._in_path(profile, argument, stated) or self._referents.of(profile, argument)
            noun, evidence = found or (None, "")
            if noun and argument.required:
                self._takes[profile.tool.listed].add(noun)
            if noun or stated:
                yield argument, noun, evidence, stated

    def _in_path(
        self, profile: Profile, argument: Argument, stated: list[Supplier]
    ) -> tuple[Noun | None, str] | None:
        """A path parameter picks one thing from the collection that its path is nested in."""
        backend, outline = profile.tool.backend, profile.outline
        name = profile.tool.aliases.get(argument.path, argument.path).removesuffix("_path")
        if not outline or f"/{{{name}}}" not in outline.path:
            return None
        collection, _, rest = outline.path.partition(f"/{{{name}}}")
        segments = collection.split("/")
        noun = self._suppliers.noun(backend, words_of(next((s for s in segments[::-1] if "{" not in s), "")))
        if rest.startswith("/{") or "{" in segments[-1]:
            # In /repos/{owner}/{repo}, only a parameter's own name tells which one is the repo.
            named = self._suppliers.noun(backend, argument.words)
            if not named:
                return None
            return named, f'its name says "{" ".join(named.words)}"'
        if (
            outline.method.upper() == "PUT"
            and not rest
            and not self._suppliers.route(backend, "POST", collection)
        ):
            # This is how one adds to the collection, so the value comes from somewhere else.
            found = self._referents.of(profile, argument)
            return found if found and found[0] is not noun else (None, "")
        for method, path in (("POST", collection), ("GET", f"{collection}/search"), ("GET", collection)):
            other = self._suppliers.route(backend, method, path)
            if other and other is not profile and (other.reads or CHANGING.isdisjoint(other.words)):
                kind: Kind = "finds" if other.reads else "creates"
                stated.append(Supplier(other.tool.listed, kind, NESTED, f"{method} {path}"))
        nested = noun, f"its path is nested in {collection}"
        return nested if stated else self._referents.of(profile, argument) or nested

    def _needs(
        self, profile: Profile, referring: list[tuple[Argument, Noun | None, str, list[Supplier]]]
    ) -> Iterator[Need]:
        listed = profile.tool.listed
        covered: set[str] = set()
        demanded = references.demands(profile.description)
        for argument, noun, evidence, stated in referring:
            suppliers = self._ranked(profile, stated, noun)
            words = noun.words if noun else argument.words
            required = argument.required or any(one.evidence == "an OpenAPI link" for one in stated)
            if not required and noun in self._takes[listed]:
                continue
            if not required and (quote := references.demand_for(argument, demanded)):
                required, evidence = True, f'a description says "{quote}"'
            # To list things, one need not have made one.
            filters = not required and profile.reads and profile.many and words[-1:] == profile.noun[-1:]
            if suppliers and not filters:
                if required:
                    covered.update(one.tool for one in suppliers)
                yield Need(argument.path, words, required, evidence, suppliers)
        first = [*self._links.get(listed, {}).get("", ())]
        for other, sentence in references.called_first(profile, self._named):
            first.append(_quoted(other, sentence, demanded=True))
        for supplier in first:
            if supplier.tool not in covered and supplier.tool != listed:
                covered.add(supplier.tool)
                yield Need("", (), True, "", (supplier,))
        noun = self._suppliers.noun(profile.tool.backend, profile.noun)
        if noun and profile.verb in CHANGING and not profile.outline and not profile.qualified:
            makers = [one for one in noun.suppliers if one.kind == "creates" and one.score > 0.95]
            if makers and makers[0].tool not in covered and noun not in self._takes[makers[0].tool]:
                evidence = f'the tool acts on a "{" ".join(noun.words)}"'
                yield Need("", noun.words, True, evidence, self._ranked(profile, [], noun))

    def _ranked(self, profile: Profile, stated: list[Supplier], noun: Noun | None) -> tuple[Supplier, ...]:
        words = frozenset(profile.words)
        # The same id is often returned by many tools, and belongs to the one that is named like this one.
        ranked = sorted(
            [*stated, *(self._usable_for(noun) if noun else ())],
            key=lambda one: -one.score - 0.03 * min(len(one.cues & words), 3),
        )
        kept: dict[str, dict[str, Supplier]] = {"creates": {}, "precedes": {}, "finds": {}}
        for one in ranked:
            # What a tool is about to create cannot be listed beforehand.
            own = profile.verb in CREATING and self._nouns[one.tool] == profile.noun and one.score < NESTED
            if one.tool != profile.tool.listed and not own and len(kept[one.kind]) < SUPPLIERS_PER_NEED:
                kept[one.kind].setdefault(one.tool, one)
        if kept["finds"] and all(one.score < RETURNED - 0.05 for one in kept["creates"].values()):
            kept["creates"].clear()
        return tuple(one for kind in kept.values() for one in kind.values())

    def _usable_for(self, noun: Noun) -> list[Supplier]:
        """A tool that takes a noun is no way to get one."""
        if noun not in self._usable:
            self._usable[noun] = [
                msgspec.structs.replace(one, score=one.score - _burden(one, len(takes)))
                for one in noun.suppliers
                if noun not in (takes := self._takes.get(one.tool, set()))
            ]
        return self._usable[noun]

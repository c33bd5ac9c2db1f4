"""What each argument of one backend's tools refers to, by its path, its name or what a document states."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from retrieval_svc.chains import references
from retrieval_svc.chains.neighbours import Directory, Neighbours
from retrieval_svc.chains.profile import Argument, Profile
from retrieval_svc.chains.referents import Referents
from retrieval_svc.chains.routes import PARAMETER, Route
from retrieval_svc.chains.suppliers import Kind, Noun, Supplier, Suppliers
from retrieval_svc.text.grammar import CHANGING, CREATING, IDS, Words, ends_with, words_of

# What a document or a description states outranks anything that is inferred from names.
STATED = 2.0
NESTED = 1.5
IN_WHOLE = 1.0
LINK = "an OpenAPI link"
# Where the operations on a collection lie: its method, and what follows the collection's own path.
COLLECTION_ROUTES = (
    ("POST", ()),
    ("POST", ("create",)),
    ("GET", ()),
    ("GET", ("list",)),
    ("GET", ("search",)),
    ("POST", ("search",)),
)


class Reference(NamedTuple):
    argument: Argument
    noun: Noun | None
    # Why the argument refers to the noun.
    evidence: str
    # The suppliers that a link, a description or the path gives for it.
    stated: list[Supplier]
    # A tool that lists the noun and still is no use, because it lists those that were added already.
    useless: str = ""


def kind_of(profile: Profile) -> Kind:
    return "finds" if profile.reads else "precedes" if profile.verb in CHANGING else "creates"


class Arguments:
    def __init__(self, own: Suppliers, directory: Directory) -> None:
        self.own, profiles = own, own.profiles.values()
        self.neighbours = Neighbours(own.backend, profiles)
        # It is not kept, because it would keep this version of every other backend in memory.
        referents = Referents(own, partial(self.neighbours.ask, directory))
        self._named = {name: one for one in profiles for name in (one.tool.source, one.tool.name)}
        self._links: dict[tuple[str, str], list[Supplier]] = defaultdict(list)
        for profile in profiles:
            self._read_links(profile)
        self.references = {name: list(self._references(one, referents)) for name, one in own.profiles.items()}
        # The nouns that each tool cannot be called without.
        self.takes = {
            name: {one.noun for one in found if one.noun and one.argument.required}
            for name, found in self.references.items()
        }
        # The backends whose nouns any argument refers to.
        self.draws_on = {one.noun.backend for found in self.references.values() for one in found if one.noun}

    def called_first(self, profile: Profile) -> Iterator[Supplier]:
        """The tools that are said to come before this one, whatever its arguments."""
        yield from self._links.get((profile.tool.listed, ""), ())
        for other, sentence in references.called_first(profile, self._named):
            yield _quoted(other, sentence, demanded=True)

    def _read_links(self, profile: Profile) -> None:
        for link in profile.outline.links if profile.outline else ():
            if target := self._named.get(link.target):
                supplier = Supplier(profile.tool.listed, kind_of(profile), STATED, LINK)
                for argument in link.arguments or [""]:
                    self._links[target.tool.listed, argument].append(supplier)

    def _references(self, profile: Profile, referents: Referents) -> Iterator[Reference]:
        for argument in profile.arguments:
            noun, evidence = referents.of(profile, argument) or (None, "")
            found = Reference(argument, noun, evidence, [])
            found = self._in_path(profile, found) or found
            for name in dict.fromkeys((argument.path, argument.path.removeprefix("body."))):
                found.stated.extend(self._links.get((profile.tool.listed, name), ()))
            if argument.required or argument.words[-1] in IDS:
                for other, sentence in references.sources_of(profile, argument, self._named):
                    found.stated.append(_quoted(other, sentence, demanded=_starts_work(other, profile)))
            if found.noun or found.stated:
                yield found

    def _in_path(self, profile: Profile, named: Reference) -> Reference | None:
        """A path parameter picks one thing from the collection that it is nested in."""
        argument = named.argument
        route, name = profile.route, profile.tool.aliases.get(argument.path, argument.path)
        at = route.place_of(name.removesuffix("_path")) if route else None
        if not route or not at:
            return None
        collection = route.shape[:at]
        if collection[-1] == PARAMETER and (listing := self._lists_under(collection, argument)):
            return named._replace(stated=[listing])
        owner = (named.noun or self.own.noun(argument.words)) if collection in self.own.paired else None
        if owner and not ends_with(words_of(collection[-1]), owner.words):
            return Reference(argument, owner, f'its name says "{" ".join(owner.words)}"', [])
        if PARAMETER in (collection[-1], *route.shape[at + 1 : at + 2]):
            # In /repos/{owner}/{repo}, only a parameter's own name tells which one is the repo.
            if argument.words[:-1] and named.noun:
                return named
            noun = self.own.noun(argument.words)
            if noun or collection[-1] == PARAMETER or argument.words[-1] not in self.own.keys:
                return Reference(argument, noun, f'its name says "{" ".join(argument.words)}"', [])
        if at == len(route.shape) - 1 and self._adds_to_collection(profile, route):
            members = self.own.route("GET", collection)
            return named._replace(useless=members.tool.listed if members else "")
        stated = list(self._on_collection(collection))
        words = words_of(collection[-1])
        noun, is_listed = self.own.noun(words), any(one.kind == "finds" for one in stated)
        # In /stages/{channel_id} the name knows best, but not in /billing_sessions/{session}.
        repeats_path = named.noun and (ends_with(words, named.noun.words) or argument.words[:-1] == words)
        if named.noun and not (noun and is_listed) and not repeats_path:
            return named._replace(stated=stated)
        if not is_listed:
            if noun and not stated and not self._identifies(argument.words, noun):
                return named
            stated += self._whole(collection)
        return Reference(argument, noun, f"its path is nested in /{'/'.join(route.segments[:at])}", stated)

    def _identifies(self, parameter: Words, noun: Noun) -> bool:
        """The parameter of /devices/{serial} is a device, but that of /statuses/{commit} is no status."""
        if parameter[-1] in self.own.keys or not set(noun.words).isdisjoint(parameter):
            return True
        replies = (self.own.profiles[one.tool].returns for one in noun.suppliers)
        return any(leaf == parameter for fields in replies for _, leaf in fields)

    def _lists_under(self, collection: tuple[str, ...], argument: Argument) -> Supplier | None:
        """GET /repositories/{workspace} lists the repositories, and so gives a "repo_slug"."""
        other, things = self.own.route("GET", collection), "".join(words_of("".join(collection[-2:-1])))
        lists = other and "list" in (other.verb, *words_of(other.description[:40])[:1])
        is_thing = argument.words[0] in self.own.keys or things.startswith(argument.words[0])
        return _at_path(other, NESTED) if other and lists and is_thing else None

    def _whole(self, collection: tuple[str, ...]) -> Iterator[Supplier]:
        """Parts that have no list of their own are often in the reply about their whole."""
        whole = self.own.route("GET", collection[:-1]) if collection[-2:-1] == (PARAMETER,) else None
        if whole and whole.reads and any(words_of(collection[-1]) in field for field in whole.returns):
            yield _at_path(whole, IN_WHOLE)

    def _adds_to_collection(self, profile: Profile, route: Route) -> bool:
        """PUT /teams/{team}/members/{user} takes its user from somewhere else."""
        collection = route.shape[:-1]
        edits = profile.verb in CHANGING or (
            profile.verb == "put" and any(one.path.startswith("body.") for one in profile.arguments)
        )
        nested = PARAMETER in collection
        return route.method == "PUT" and nested and not edits and not self.own.route("POST", collection)

    def _on_collection(self, collection: tuple[str, ...]) -> Iterator[Supplier]:
        for method, rest in COLLECTION_ROUTES:
            other = self.own.route(method, (*collection, *rest))
            if other and (other.reads or CHANGING.isdisjoint(other.words)):
                yield _at_path(other, NESTED)


def _at_path(profile: Profile, score: float) -> Supplier:
    assert profile.outline
    kind: Kind = "finds" if profile.reads else "creates"
    evidence = f"{profile.outline.method.upper()} {profile.outline.path}"
    return Supplier(profile.tool.listed, kind, score - 0.1 * profile.deprecated, evidence)


def _starts_work(source: Profile, profile: Profile) -> bool:
    """Whether "returned by <source>" means that the source must run first, as a job does before its result.

    More often it only says where the id of an existing thing came from.
    """
    changes = source.verb in CREATING | CHANGING or profile.verb in CHANGING
    return not changes and not (source.makes and source.noun == profile.noun)


def _quoted(profile: Profile, sentence: str, *, demanded: bool) -> Supplier:
    return Supplier(profile.tool.listed, kind_of(profile), STATED, f'"{sentence}"', demanded=demanded)

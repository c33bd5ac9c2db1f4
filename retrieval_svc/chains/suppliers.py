"""The nouns of one backend, with the tools that create each and those that look an existing one up."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Literal, NamedTuple

import msgspec

from retrieval_svc.chains.offers import NAMED, RETURNED, creations, look_ups
from retrieval_svc.chains.profile import Profile, by_backend
from retrieval_svc.chains.routes import PARAMETER
from retrieval_svc.text.grammar import CREATING, DELETING, FILLERS, IDS, NAMES, VERBS, Words, words_of

Kind = Literal["creates", "finds", "precedes"]

# A noun keeps its best few suppliers, so that no argument is compared with a share of the catalog.
MAX_SUPPLIERS = 24
# A word is one of the catalog's keys once this many nouns are deleted by "<noun><word>".
MIN_NOUNS_PER_KEY = 2
# Or by "<word>" alone, if this many different arguments end in it.
MIN_NAMES_PER_KEY = 8


class Supplier(msgspec.Struct, frozen=True, gc=False):
    tool: str
    kind: Kind
    score: float
    evidence: str
    # The words that set it apart from the noun's other suppliers: "peering", "top rated".
    cues: frozenset[str] = frozenset()
    # A description or an admin says that it must run first, so it is advised even though it writes.
    demanded: bool = False


class Noun(msgspec.Struct, eq=False):
    backend: str
    words: Words
    suppliers: list[Supplier]
    # The last words of what its creators take and return: whether it has an "id", or only a "name".
    keys: set[str]
    # Some tool's name says that it creates one.
    created: bool = False


class KeySigns(NamedTuple):
    """What one backend shows of its words for "id". What it takes to delete a thing is what identifies it."""

    # For each word, the nouns that are deleted by it.
    deleted: Mapping[str, set[Words]]
    # The words that a creating tool also returns.
    certain: set[str]
    # The last words of all arguments.
    endings: set[str]

    @classmethod
    def of(cls, profiles: Sequence[Profile]) -> "KeySigns":
        makers = (one for one in profiles if one.verb in CREATING)
        made = {leaf for one in makers for _, leaf in one.returns if leaf[:-1] == one.noun}
        endings = Counter(words[-1] for words in {a.words for one in profiles for a in one.arguments})
        signs = cls({}, set(), set(endings))
        deleted: dict[str, set[Words]] = defaultdict(set)
        for profile in profiles:
            last = words_of("".join(profile.route.segments[-1:])) if profile.route else ()
            for words in _deleted_by(profile):
                # As in DELETE /calls/{sid}, where other operations take a "call_sid".
                alone = words == last == words[-1:] and endings[words[0]] >= MIN_NAMES_PER_KEY
                if alone or words[:-1] == profile.noun:
                    deleted[words[-1]].add(profile.noun)
                    signs.certain.update(words[-1:] if words in made else ())
        return signs._replace(deleted=deleted)


def keys_from(signs: Mapping[str, KeySigns]) -> dict[str, frozenset[str]]:
    """Each backend's words for "id". One vendor's backends share theirs, so all are counted together."""
    nouns: dict[str, set[Words]] = defaultdict(set)
    for key, deleted in chain.from_iterable(one.deleted.items() for one in signs.values()):
        nouns[key] |= deleted
    least = max(MIN_NOUNS_PER_KEY, max(map(len, nouns.values()), default=0) / 50)
    common = {key for key, deleted in nouns.items() if len(deleted) >= least}
    return {backend: IDS | NAMES | one.certain | (common & one.endings) for backend, one in signs.items()}


def learn_keys(profiles: Sequence[Profile]) -> dict[str, frozenset[str]]:
    return keys_from({backend: KeySigns.of(own) for backend, own in by_backend(profiles).items()})


def _deleted_by(profile: Profile) -> list[Words]:
    if profile.verb not in DELETING or not profile.noun:
        return []
    return [one.words for one in profile.arguments if one.required and "." not in one.path]


class Suppliers:
    def __init__(self, backend: str, profiles: Sequence[Profile], keys: frozenset[str]) -> None:
        self.backend, self.profiles = backend, {one.tool.listed: one for one in profiles}
        # Last words that turn a noun into a reference.
        self.keys = keys
        # Arguments such as "Bucket", which refer to a thing without any key.
        self.bare = {one.noun for one in profiles if one.noun in _deleted_by(one)}
        # How many tools cannot do without each noun.
        self.uses = Counter(a.words[:-1] for one in profiles for a in one.arguments if a.required)
        # Keyed without spaces, because one catalog spells both "WorkGroup" and "workgroup".
        self.nouns: dict[str, Noun] = {}
        self._by_head: dict[str, list[Noun]] = defaultdict(list)
        self._by_field: dict[Words, list[Noun]] = defaultdict(list)
        self._routes = {(one.route.method, one.route.shape): one for one in profiles if one.route}
        # The collections whose things have two parameters, as in /repos/{owner}/{repo}.
        self.paired = {
            shape[:at]
            for _, shape in self._routes
            for at in range(len(shape))
            if shape[at : at + 2] == (PARAMETER, PARAMETER)
        }
        segments = {segment for one in self._routes.values() if one.route for segment in one.route.segments}
        self.in_paths = {words_of(segment) for segment in segments if segment[0] == "{"}
        subjects = {words for one in profiles for words in (one.noun, one.noun[:1])}
        for profile in profiles:
            self._add_offers(profile, subjects)
        for noun in self.nouns.values():
            noun.suppliers = _best_of_each_kind(noun.suppliers)
            if noun.created and len(peers := self._by_head[noun.words[-1]]) < MAX_SUPPLIERS:
                peers.append(noun)

    def _add_offers(self, profile: Profile, subjects: set[Words]) -> None:
        kind: Kind = "finds" if profile.reads else "creates"
        offers = look_ups if profile.reads else creations
        # A deprecated tool is advised only where no other will do.
        handicap = 0.2 * profile.deprecated
        for words, score, evidence, tentative in offers(profile, self.keys):
            if tentative and words not in subjects:
                continue
            noun = self.nouns.setdefault("".join(words), Noun(self.backend, words, [], set()))
            cues = frozenset(profile.words).difference(words, VERBS, FILLERS)
            ranked = score - 0.01 * len(cues) - handicap
            noun.suppliers.append(Supplier(profile.tool.listed, kind, ranked, evidence, cues))
            if kind == "creates" and score >= NAMED:
                self._note_creator(noun, profile)

    def _note_creator(self, noun: Noun, profile: Profile) -> None:
        noun.created = True
        returned = [leaf for _, leaf in profile.returns if leaf]
        noun.keys.update(words[-1] for words in (*returned, *(one.words for one in profile.arguments)))
        for leaf in returned:
            if len(leaf) > 1 and set(leaf[:-1]) < set(noun.words):
                peers = self._by_field[leaf]
                if noun not in peers and len(peers) < MAX_SUPPLIERS:
                    peers.append(noun)

    def noun(self, words: Words) -> Noun | None:
        return self.nouns.get("".join(words))

    def returning(self, field: Words) -> Sequence[Noun]:
        """The nouns that a field such as "ClientId" is short for, as in "user pool client"."""
        return self._by_field.get(field, ())

    def created_with_head(self, head: str) -> Sequence[Noun]:
        return self._by_head.get(head, ())

    def route(self, method: str, shape: tuple[str, ...]) -> Profile | None:
        return self._routes.get((method, shape))


def _best_of_each_kind(suppliers: list[Supplier]) -> list[Supplier]:
    counts: Counter[str] = Counter()
    kept: dict[str, Supplier] = {}
    named = any(one.kind == "creates" and one.score >= NAMED for one in suppliers)
    for supplier in sorted(suppliers, key=lambda one: (-one.score, one.tool)):
        if named and supplier.kind == "creates" and supplier.score <= RETURNED:
            continue
        if supplier.tool not in kept and counts[supplier.kind] < MAX_SUPPLIERS:
            counts[supplier.kind] += 1
            kept[supplier.tool] = supplier
    return list(kept.values())

"""Which tools create each of the catalog's nouns, and which look an existing one up."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal

import msgspec

from retrieval_svc.chains.profile import WRAPPERS, Profile, shape_of
from retrieval_svc.text.grammar import (
    CHANGING,
    CREATING,
    DELETING,
    FILLERS,
    IDS,
    MAYBE_CREATING,
    NAMES,
    VERBS,
    Words,
    ends_with,
    suffixes,
    words_of,
)

Kind = Literal["creates", "finds", "precedes"]

# A noun keeps its best few suppliers, so that no argument is compared with a share of the catalog.
MAX_SUPPLIERS = 24
# A word is one of the catalog's keys once this many nouns are deleted by "<noun><word>".
MIN_NOUNS_PER_KEY = 2
# Or by "<word>" alone, if this many different arguments end in it.
MIN_NAMES_PER_KEY = 8
# From this score on, a supplier's name itself says that it makes or finds the noun.
NAMED = 0.7
# Up to this score, all that speaks for a creator is an id in its reply.
RETURNED = 0.5
# The score of a tool that returns the noun as a part of something else.
INCIDENTAL = 0.4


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


def _deleted_by(profiles: Sequence[Profile]) -> Iterator[tuple[Profile, Words]]:
    for profile in profiles:
        if profile.verb in DELETING and profile.noun:
            yield from (
                (profile, one.words) for one in profile.arguments if one.required and "." not in one.path
            )


def learn_keys(profiles: Sequence[Profile]) -> dict[str, frozenset[str]]:
    """Each backend's words for "id". What a tool needs in order to delete a thing is what identifies it."""
    made = {
        leaf for one in profiles if one.verb in CREATING for _, leaf in one.returns if leaf[:-1] == one.noun
    }
    nouns: dict[str, set[Words]] = defaultdict(set)
    keys: dict[str, set[str]] = {profile.tool.backend: set() for profile in profiles}
    names = {
        (one.tool.backend, argument.words) for one in profiles if one.outline for argument in one.arguments
    }
    endings = Counter((backend, words[-1:]) for backend, words in names)
    for profile, words in _deleted_by(profiles):
        # As in DELETE /calls/{sid}, where other operations take a "call_sid".
        last = profile.outline and words_of(profile.outline.path.removesuffix(".json").rpartition("/")[2])
        if words[:-1] == profile.noun or (
            words == last and endings[profile.tool.backend, words] >= MIN_NAMES_PER_KEY
        ):
            nouns[words[-1]].add(profile.noun)
            if words in made:
                keys[profile.tool.backend].add(words[-1])
    least = max(MIN_NOUNS_PER_KEY, max(map(len, nouns.values()), default=0) / 50)
    common = {key for key, keyed in nouns.items() if len(keyed) >= least}
    for profile in profiles:
        keys[profile.tool.backend].update(common.intersection(one.words[-1] for one in profile.arguments))
    return {backend: IDS | NAMES | own for backend, own in keys.items()}


class Suppliers:
    def __init__(self, profiles: Sequence[Profile]) -> None:
        # Last words that turn a noun into a reference, by backend.
        self.keys = learn_keys(profiles)
        # Arguments such as "Bucket", which refer to a thing without any key.
        self.bare: set[tuple[str, Words]] = {
            (profile.tool.backend, profile.noun)
            for profile, words in _deleted_by(profiles)
            if words == profile.noun
        }
        # Keyed without spaces, because one catalog spells both "WorkGroup" and "workgroup".
        self._nouns: dict[tuple[str, str], Noun] = {}
        self._by_head: dict[tuple[str, str], list[Noun]] = defaultdict(list)
        self._by_field: dict[tuple[str, Words], list[Noun]] = defaultdict(list)
        self._created: dict[str, list[Noun]] = defaultdict(list)
        self._routes: dict[tuple[str, str, str], Profile] = {}
        # A part of a reply, such as an "owner", is a noun only if some tool is about it.
        subjects = {(one.tool.backend, words) for one in profiles for words in (one.noun, one.noun[:1])}
        for profile in profiles:
            backend = profile.tool.backend
            if profile.outline:
                self._routes[backend, profile.outline.method.upper(), shape_of(profile.outline.path)] = (
                    profile
                )
            offers = self._finds(profile) if profile.reads else self._creates(profile)
            kind: Kind = "finds" if profile.reads else "creates"
            for words, score, evidence in offers:
                if score == INCIDENTAL and kind == "finds" and (backend, words) not in subjects:
                    continue
                cues = frozenset(profile.words).difference(words, VERBS, FILLERS)
                supplier = Supplier(profile.tool.listed, kind, score - 0.01 * len(cues), evidence, cues)
                key = backend, "".join(words)
                if key not in self._nouns:
                    self._nouns[key] = Noun(backend, words, [], set())
                self._nouns[key].suppliers.append(supplier)
                if kind == "creates" and score >= NAMED:
                    self._note_creator(self._nouns[key], profile)
        for (backend, joined), noun in self._nouns.items():
            noun.suppliers = _best_of_each_kind(noun.suppliers)
            if noun.created:
                self._created[joined].append(noun)
                if len(peers := self._by_head[backend, noun.words[-1]]) < MAX_SUPPLIERS:
                    peers.append(noun)

    def _note_creator(self, noun: Noun, profile: Profile) -> None:
        noun.created = True
        returned = [leaf for _, leaf in profile.returns if leaf]
        noun.keys.update(words[-1] for words in (*returned, *(one.words for one in profile.arguments)))
        for leaf in returned:
            if len(leaf) > 1 and set(leaf[:-1]) < set(noun.words):
                peers = self._by_field[noun.backend, leaf]
                if noun not in peers and len(peers) < MAX_SUPPLIERS:
                    peers.append(noun)

    def returning(self, backend: str, field: Words) -> Sequence[Noun]:
        """The nouns that a field such as "ClientId" is short for, as in "user pool client"."""
        return self._by_field.get((backend, field), ())

    def noun(self, backend: str, words: Words) -> Noun | None:
        return self._nouns.get((backend, "".join(words)))

    def created_with_head(self, backend: str, head: str) -> Sequence[Noun]:
        return self._by_head.get((backend, head), ())

    def created_anywhere(self, words: Words) -> Sequence[Noun]:
        return self._created.get("".join(words), ())

    def route(self, backend: str, method: str, path: str) -> Profile | None:
        return self._routes.get((backend, method, shape_of(path)))

    def _creates(self, profile: Profile) -> Iterator[tuple[Words, float, str]]:
        noun, verb = profile.noun, profile.verb
        keys = self.keys[profile.tool.backend]
        taken = {one.words[:-1] for one in profile.arguments if one.words[-1] in keys}
        asks_for_id = any(
            one.required and one.words[-1] in keys - NAMES and ends_with(noun, one.words[:-1] or noun)
            for one in profile.arguments
        )
        returned = {
            leaf[:-1] or holder
            for holder, leaf in profile.returns
            if leaf and leaf[-1] in keys - NAMES and (leaf[:-1] or holder)
        }
        outline = profile.outline
        says = f"{outline.method.upper()} {outline.path}" if outline else f'its verb is "{verb}"'
        if noun and verb in CREATING:
            yield noun, 0.9 if profile.qualified else 1.0, says
        elif noun and verb in MAYBE_CREATING and not profile.qualified and not asks_for_id:
            if noun in returned or any(ends_with(noun, one) for one in returned):
                yield noun, 0.85, f"{says} and it returns the new id"
            elif verb != "post" or not outline:
                yield noun, 0.75 if verb in ("put", "register", "add") else 0.6, says
        if verb in DELETING or outline:
            return
        for holder, leaf in profile.returns:
            other = leaf[:-1]
            # An id that a tool gives back without having been told it is one that it has just made.
            if other in returned and leaf[-1] in keys and other not in taken and other != noun:
                own = not holder or ends_with(noun, holder) or ends_with(holder, other)
                doing = (verb,) if verb in CHANGING else profile.words
                if own and (verb not in VERBS or other[-1][:5] in (word[:5] for word in doing)):
                    yield other, RETURNED, f'it returns "{" ".join(leaf)}" without taking one'
                elif own and verb in CREATING | MAYBE_CREATING and len(returned) <= 2:
                    yield other, 0.4, f'it returns "{" ".join(leaf)}" without taking one'

    def _finds(self, profile: Profile) -> Iterator[tuple[Words, float, str]]:
        noun = tuple(word for word in profile.noun if word not in VERBS) or profile.noun
        keys = self.keys[profile.tool.backend]
        how, base = ("searches for", 1.0) if profile.searches else ("lists", 0.85)
        offered = set()
        holders = {holder for holder, leaf in profile.returns if len(leaf) == 1 and leaf[0] in keys}
        paged = profile.paged or (profile.outline is not None and not holders.isdisjoint(WRAPPERS))
        if noun and profile.many:
            for at, words in enumerate(suffixes(noun)):
                offered.add(words)
                if not at or words in holders or paged:
                    yield words, base - 0.25 * bool(at), f"it {how} them"
        if not profile.outline and (paged or () in holders):
            # "movie popular" and "current user profile" do not end in their noun.
            joined = profile.words[profile.words.index("and") + 1 :] if "and" in profile.words else ()
            for word in joined if profile.many and not profile.searches else profile.words:
                if (word,) not in offered and word not in VERBS and word not in FILLERS:
                    offered.add((word,))
                    yield (word,), 0.55 if paged else 0.5, f'its name says "{word}" and it returns ids'
        listed = {leaf for holder, leaf in profile.returns if not holder} if profile.searches else set()
        for holder in sorted(holders | listed):
            for words in (holder, holder[-1:]):
                if words and words not in offered and words not in WRAPPERS:
                    offered.add(words)
                    yield (
                        words,
                        0.9 if profile.searches else INCIDENTAL,
                        f'it returns "{" ".join(holder)}"',
                    )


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

"""Which nouns one tool creates or looks up, and how sure that is."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from retrieval_svc.chains.profile import WRAPPERS, Profile
from retrieval_svc.text import analysis
from retrieval_svc.text.grammar import (
    CHANGING,
    CREATING,
    DELETING,
    FILLERS,
    MAYBE_CREATING,
    NAMES,
    ONES_OWN,
    VERBS,
    Words,
    ends_with,
    singular,
    suffixes,
)

# From this score on, a tool's name itself says that it makes or finds the noun.
NAMED = 0.7
# Up to this score, all that speaks for a creator is an id in its reply.
RETURNED = 0.5
# The score of a tool that returns the noun as a part of something else.
INCIDENTAL = 0.4
# The opening of a description says what a tool finds. The rest names other things too.
OPENING_CHARS = 200
# A search for one of these is a search for anything.
ANYTHING = WRAPPERS | {(), ("content",), ("object",), ("resource",), ("all",)}


class Offer(NamedTuple):
    noun: Words
    score: float
    evidence: str
    # The words may be no noun at all, so the offer counts only if some tool is about them.
    tentative: bool = False


def creations(profile: Profile, keys: frozenset[str]) -> Iterator[Offer]:
    noun, verb, outline = profile.noun, profile.verb, profile.outline
    ids = keys - NAMES
    asks_for_id = any(
        one.required and one.words[-1] in ids and ends_with(noun, one.words[:-1] or noun)
        for one in profile.arguments
    )
    returned = {leaf[:-1] or holder for holder, leaf in profile.returns if leaf and leaf[-1] in ids} - {()}
    says = f"{outline.method.upper()} {outline.path}" if outline else f'its verb is "{verb}"'
    if noun and verb in CREATING:
        yield Offer(noun, 0.9 if profile.qualified else 1.0, says)
    elif noun and verb in MAYBE_CREATING and not profile.qualified and not asks_for_id:
        if any(ends_with(noun, one) for one in returned):
            yield Offer(noun, 0.85, f"{says} and it returns the new id")
        elif verb != "post" or not outline:
            yield Offer(noun, 0.75 if verb in ("put", "register", "add") else 0.6, says)
    if verb not in DELETING and not outline:
        yield from _new_ids(profile, keys, returned)


def _new_ids(profile: Profile, keys: frozenset[str], returned: set[Words]) -> Iterator[Offer]:
    """An id that a tool gives back without having been told it is one that it has just made."""
    noun, verb = profile.noun, profile.verb
    taken = {one.words[:-1] for one in profile.arguments if one.words[-1] in keys}
    doing = (verb,) if verb in CHANGING else profile.words
    for holder, leaf in profile.returns:
        other = leaf[:-1]
        is_new = other in returned and leaf[-1] in keys and other not in taken and other != noun
        if is_new and (not holder or ends_with(noun, holder) or ends_with(holder, other)):
            evidence = f'it returns "{" ".join(leaf)}" without taking one'
            if verb not in VERBS or other[-1][:5] in (word[:5] for word in doing):
                yield Offer(other, RETURNED, evidence)
            elif verb in CREATING | MAYBE_CREATING and len(returned) <= 2:
                yield Offer(other, INCIDENTAL, evidence)


def look_ups(profile: Profile, keys: frozenset[str]) -> Iterator[Offer]:
    """The surest offers come first."""
    noun = profile.noun if profile.route else tuple(word for word in profile.noun if word not in VERBS)
    holders = {holder for holder, leaf in profile.returns if len(leaf) == 1 and leaf[0] in keys}
    if profile.searches and tuple(word for word in noun if word not in VERBS) in ANYTHING:
        # A bare "query" runs whatever statement it is given.
        yield from _general_search(profile) if profile.verb != "query" else ()
    elif noun and profile.many:
        yield from _listing(profile, noun, holders)
    elif noun and _is_own(profile) and not any(one.required for one in profile.arguments):
        yield Offer(noun, NAMED, "it gives the caller's own")
    if not profile.route and (profile.paged or () in holders):
        # A name such as "movie popular" does not end in its noun.
        joined = profile.words[profile.words.index("and") + 1 :] if "and" in profile.words else ()
        for word in joined if profile.many and not profile.searches else profile.words:
            if word not in VERBS and word not in FILLERS:
                evidence = f'its name says "{word}" and it returns ids'
                yield Offer((word,), 0.55 if profile.paged else 0.5, evidence)
    if not profile.route:
        for holder in sorted(holders - WRAPPERS - {()}):
            score, evidence = 0.75 if profile.searches else INCIDENTAL, f'it returns "{" ".join(holder)}"'
            yield from (Offer(words, score, evidence, tentative=True) for words in (holder, holder[-1:]))


def _is_own(profile: Profile) -> bool:
    """The caller's own application is the one that a task means, but a user is mostly somebody else."""
    words = profile.route.segments if profile.route else profile.words
    return profile.noun != ("user",) and not ONES_OWN.isdisjoint(words)


def _listing(profile: Profile, noun: Words, holders: set[Words]) -> Iterator[Offer]:
    # A REST search often has a query language of its own, while the collection beside it takes filters.
    listing, searching = (0.95, 0.93) if profile.route else (0.85, 1.0)
    how, score = ("it searches for them", searching) if profile.searches else ("it lists them", listing)
    yield Offer(noun, score, how)
    paged = profile.paged and not profile.route
    yield from (Offer(words, score - 0.25, how) for words in suffixes(noun)[1:] if paged or words in holders)
    if noun[-1] in ("member", "membership") and len(holders) == 1 and holders.isdisjoint(ANYTHING):
        # The members of a team have no ids but those of their users.
        yield from (Offer(words, score - 0.1, f'it returns "{" ".join(words)}"') for words in holders)
    # An API may have two words for a thing: "list conversations" says that it returns `channels`.
    fields = {leaf for holder, leaf in profile.returns if not holder} - ANYTHING
    for words in _plurals(profile):
        if words in fields:
            yield Offer(words, score - 0.1, f'it lists them as "{" ".join(noun)}"')


def _general_search(profile: Profile) -> Iterator[Offer]:
    fields = (leaf for holder, leaf in profile.returns if not holder)
    for words in (*profile.choices, *_plurals(profile), *fields):
        if words not in ANYTHING:
            yield Offer(words, 0.9, "it searches for them, among other things", tentative=True)


def _plurals(profile: Profile) -> Iterator[Words]:
    """Each plural at the start of the description, in the singular, with and without the word before it."""
    words = analysis.words(profile.description[:OPENING_CHARS])
    for before, word in pairwise(words):
        if (one := singular(word)) != word and one not in VERBS:
            yield from ((before, one), (one,))

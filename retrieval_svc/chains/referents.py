"""Which noun an argument refers to, going by its name, its description and its tool's name.

`Referents.of` splits the argument into clues and turns away one that holds a new value. It then tries the
functions in RULES, surest first, until one gives a noun. Each rule states its own conditions, so one can
be added, moved or deleted alone. `python -m benchmarks.chains rules` shows what each one earns.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import dropwhile, takewhile
from typing import NamedTuple

from retrieval_svc.chains.neighbours import Question
from retrieval_svc.chains.offers import NAMED
from retrieval_svc.chains.profile import WRAPPERS, Argument, Profile
from retrieval_svc.chains.routes import PARAMETER
from retrieval_svc.chains.suppliers import Noun, Suppliers
from retrieval_svc.text.grammar import (
    ARTICLES,
    CREATING,
    DELETING,
    FILLERS,
    IDS,
    NAMES,
    PLAIN_VALUES,
    WEAK_KEYS,
    Words,
    ends_with,
    suffixes,
    words_of,
)

MAX_PHRASE_WORDS = 6


class Clues(NamedTuple):
    profile: Profile
    argument: Argument
    # The argument's name without its key: "source volume" in "SourceVolumeId".
    base: Words
    # The word for "id" in its name or else in its description, if there is one.
    key: str
    # The words of its description's first sentence.
    summary: Words
    # The phrases that the description puts beside a key.
    described: list[Words]

    @property
    def is_plain(self) -> bool:
        """Whether neither the name nor the description speaks of an id."""
        return self.base == self.argument.words and not self.described


class Referents:
    def __init__(self, own: Suppliers, elsewhere: Callable[[Question], Noun | None]) -> None:
        self.own, self.elsewhere = own, elsewhere

    def of(self, profile: Profile, argument: Argument) -> tuple[Noun, str] | None:
        """The noun, and the reason to think so."""
        base, key = _base_and_key(argument.words, self.own.keys)
        if not key and not argument.required and not self.own.noun(base[-1:]):
            return None
        if _holds_new_value(profile, argument, base, key):
            return None
        summary = words_of(argument.summary)
        key = key or next((one for one in summary[:MAX_PHRASE_WORDS] if one in self.own.keys - NAMES), "")
        clues = Clues(profile, argument, base, key, summary, _described(summary, self.own.keys))
        for rule, source in RULES:
            if noun := rule(self, clues):
                return noun, f'{source} says "{" ".join(noun.words)}"'
        return None

    def first(self, phrases: Iterable[Words]) -> Noun | None:
        return next(filter(None, map(self.own.noun, phrases)), None)


def _holds_new_value(profile: Profile, argument: Argument, base: Words, key: str) -> bool:
    """Whether the argument names or fills what the tool writes, rather than something that must exist."""
    if (argument.words[-1] in PLAIN_VALUES and not key) or base == ("external",):
        return True
    noun, route = profile.noun, profile.route
    if route and argument.words in (("key",), ("type",)):
        # Most APIs list some keys or types, and hardly ever these.
        return True
    if route and route.place_of(argument.path) is None:
        if key in NAMES and not profile.reads and profile.verb not in DELETING:
            # A REST write says by an id which thing it means, so a name beside that is a new one.
            return True
        if key and base and PARAMETER in route.shape:
            # POST /teams/{team}/users with a "user_id" adds a user that exists.
            return False
    if not profile.makes or (key not in NAMES and profile.verb not in CREATING):
        return False
    return not base or "".join(base) == "".join(noun) or (key in NAMES and ends_with(noun, base))


def by_weak_key(known: Referents, clues: Clues) -> Noun | None:
    """Reads "issue_number", and a "key" that is described as "the object key"."""
    argument, (*words, last) = clues.argument, clues.argument.words
    if (
        last not in WEAK_KEYS
        or not argument.required
        or "." in argument.path
        or known.own.noun(argument.words)
    ):
        return None
    if not words and last in clues.summary and not clues.profile.route:
        words = [*clues.summary[: clues.summary.index(last)][-1:]]
    is_new = clues.profile.makes and ends_with(clues.profile.noun, tuple(words))
    return None if is_new else known.own.noun(tuple(words))


def by_plain_noun(known: Referents, clues: Clues) -> Noun | None:
    """A plain "stage" is a reference, but the "policy" of "put bucket policy" is its content."""
    base, noun = clues.base, known.own.noun(clues.base)
    holders = clues.argument.path.split(".")[1:-1] if clues.profile.route else ()
    # Deep in a body, a "role" or a "port" is a value, unless paths pick things by that word alone.
    is_value = not WRAPPERS.issuperset(map(words_of, holders)) and base not in known.own.in_paths
    if not clues.is_plain or not noun or is_value:
        return None
    if base in known.own.bare:
        return noun
    listed = noun.suppliers[0].score >= NAMED and base in (
        clues.summary[at : at + len(base)] for at in (0, 1)
    )
    is_content = ends_with(clues.profile.noun, base) and not clues.profile.reads
    return noun if (noun.created or listed) and not is_content else None


def by_backend_in_text(known: Referents, clues: Clues) -> Noun | None:
    """Reads "the Billing account", where another backend is called billing."""
    if clues.is_plain:
        return None
    said = (*clues.argument.words, *clues.summary)
    described = (words for phrase in clues.described if clues.argument.required for words in suffixes(phrase))
    for words in (*suffixes(clues.base), *described):
        for at in (at for at in range(1, len(said)) if said[at : at + len(words)] == words):
            for prefix in (said[at - 1], "".join(said[max(at - 2, 0) : at])):
                if noun := known.elsewhere(Question(words, prefix=prefix)):
                    return noun
        if known.own.noun(words):
            break
    return None


def by_fuller_phrase(known: Referents, clues: Clues) -> Noun | None:
    """Reads "GroupName" as a placement group where its description or its tool's name says so."""
    phrases = (*clues.described, clues.profile.noun)
    base, short = clues.base, known.own.noun(clues.base)
    for words in (words for phrase in phrases if base and not clues.is_plain for words in _parts(phrase)):
        noun = known.own.noun(words) if len(words) > len(base) and ends_with(words, base) else None
        if noun and noun.created and (clues.key in noun.keys or not (short and short.created)):
            return noun
    return None


def by_name(known: Referents, clues: Clues) -> Noun | None:
    """Reads "SourceVolumeId" as a source volume or else a volume, or as what either is short for."""
    for words in () if clues.is_plain else suffixes(clues.base):
        # A "menu item" is not whatever some tool calls an item.
        noun = known.own.noun(words) if words == clues.base or words not in WRAPPERS else None
        if not (noun and noun.created) and (words == clues.base or (noun and len(words) > 1)):
            noun = _longer(known, clues, words) or noun
        if noun:
            return noun
    return None


def _longer(known: Referents, clues: Clues, base: Words) -> Noun | None:
    """A created noun that `base` is short for, or else another backend's."""
    own, profile, key = known.own, clues.profile, clues.key
    kinds = list(own.returning((*base, key)))
    if own.noun(base):
        # A gateway's route table returns the gateway's id, and is still no kind of gateway.
        kinds = [noun for noun in kinds if ends_with(noun.words, base)]
    heads = [
        noun
        for noun in own.created_with_head(base[-1])
        if set(base) < set(noun.words) and not (profile.makes and noun.words == profile.noun)
    ]
    if len(base) > 1 or (len(heads) == 1 and key in IDS):
        kinds += heads

    def fit(noun: Noun) -> tuple[int, int, int]:
        extra = tuple(word for word in noun.words if word not in base)
        return len(set(extra).intersection(profile.words)), -len(extra), own.uses[extra]

    if kinds:
        return max(kinds, key=fit)
    return known.elsewhere(Question(base, key)) if key and len(base) > 1 else None


def by_description(known: Referents, clues: Clues) -> Noun | None:
    """Reads a "target" that is described as "the ID of the volume"."""
    names_other = clues.key in NAMES and clues.base and clues.base[0] not in clues.profile.noun
    if clues.base and (not clues.argument.required or not clues.key or names_other):
        return None
    return known.first(
        words for phrase in clues.described for words in suffixes(phrase) if words not in WRAPPERS
    )


def by_tool_name(known: Referents, clues: Clues) -> Noun | None:
    """Reads a bare "id" as the tool's own noun. The id of "get album tracks" is the album's."""
    profile, noun = clues.profile, clues.profile.noun
    if clues.base or "." in clues.argument.path.removeprefix("body."):
        return None
    if clues.key not in IDS:
        return known.first(suffixes(noun)) if clues.argument.required else None
    owners = (noun[:end] for end in range(len(noun) - 1, 0, -1))
    whole = () if profile.many and profile.reads and noun[1:] else (noun,)
    return known.first((*whole, *owners, *_parts(noun)))


def by_name_elsewhere(known: Referents, clues: Clues) -> Noun | None:
    """Reads "RoleArn" as the role of a related backend."""
    for words in suffixes(clues.base) if clues.key else ():
        noun = known.elsewhere(Question(words, clues.key))
        # Every API has its "key name", and an "agent alias id" is not that of any alias.
        vague = len(words) == 1 and (clues.key in NAMES or (clues.key in IDS and words != clues.base))
        if noun and (not vague or known.own.backend.startswith(noun.backend)):
            return noun
    return None


def by_description_elsewhere(known: Referents, clues: Clues) -> Noun | None:
    """Reads "the ARN of the function" as the function of a related backend."""
    if not (clues.key and clues.described and clues.argument.required):
        return None
    phrases = (words for words in suffixes(clues.described[0]) if not ends_with(words, clues.base))
    return next(filter(None, (known.elsewhere(Question(words, clues.key)) for words in phrases)), None)


# Each rule, with what `explain` calls the place that it reads.
RULES: list[tuple[Callable[[Referents, Clues], Noun | None], str]] = [
    (by_weak_key, "the argument"),
    (by_plain_noun, "its name"),
    (by_fuller_phrase, "the tool"),
    (by_backend_in_text, "the argument"),
    (by_name, "its name"),
    (by_description, "its description"),
    (by_tool_name, "the tool"),
    (by_name_elsewhere, "its name"),
    (by_description_elsewhere, "its description"),
]


def _parts(phrase: Words) -> Iterator[Words]:
    for end in range(len(phrase), 0, -1):
        yield from suffixes(phrase[:end])


def _base_and_key(words: Words, keys: frozenset[str]) -> tuple[Words, str]:
    if words[-1] in keys:
        return words[:-1], words[-1]
    if len(words) == 1 and words[0].endswith("name"):
        return (words[0].removesuffix("name"),), "name"
    return words, ""


def _described(summary: Words, keys: frozenset[str]) -> list[Words]:
    """The noun phrases in "the ID of the EBS volume" and in "the track URIs"."""
    at = next((at for at, word in enumerate(summary[: 2 * MAX_PHRASE_WORDS]) if word in keys), None)
    if at is None:
        return []
    after = tuple(dropwhile(lambda word: word in keys or word == "or", summary[at:]))
    phrases = []
    if after[:1] in (("of",), ("for",)):
        start = dropwhile(lambda word: word in ARTICLES or word == "or", after[1:])
        phrase = takewhile(lambda word: word == "s" or word not in FILLERS, start)
        phrases.append(tuple(word for word in phrase if word != "s")[:MAX_PHRASE_WORDS])
    before = tuple(takewhile(lambda word: word not in FILLERS, reversed(summary[:at])))
    phrases.append(before[:MAX_PHRASE_WORDS][::-1])
    return [phrase for phrase in phrases if phrase]

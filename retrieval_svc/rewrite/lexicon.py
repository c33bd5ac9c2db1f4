"""The catalog's own vocabulary: its nouns, and the abbreviations and id prefixes that it states."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

import msgspec

from retrieval_svc.chains.profile import Profile
from retrieval_svc.chains.suppliers import learn_keys
from retrieval_svc.chains.words import FILLERS, Words, split, words_of
from retrieval_svc.rewrite.stated import Shape, abbreviations, shapes
from toolway.catalog import Catalog

# Nobody shortens a longer phrase.
MAX_PHRASE_WORDS = 5
# How much one use speaks for a phrase: as a tool's whole noun, as part of it, and anywhere else.
WHOLE, PART, MENTION = 1.0, 0.3, 0.15

_LETTERS = re.compile(r"[a-z]{2,}")
_PROPER_NAME = re.compile(r"(?<=[a-z,] )[A-Z][A-Za-z0-9]+(?: [A-Z0-9][A-Za-z0-9]+){0,3}")
_RUN = re.compile(r"\d+|\D+")


class Reading(msgspec.Struct, frozen=True, gc=False):
    """What one tool adds to the lexicon. It is kept for as long as its tool stays the same."""

    profile: Profile
    phrases: tuple[tuple[Words, float], ...]
    abbreviations: tuple[tuple[str, str], ...]
    shapes: tuple[Shape, ...]
    prose: str


class Phrase(msgspec.Struct, eq=False):
    text: str
    words: Words
    # The tools that it comes from. A caller who sees none of them does not get it.
    tools: list[str] = []
    weight: float = 0
    # How many arguments are its id.
    ids: int = 0
    # The words that stand beside it in tools' names.
    company: set[str] = set()
    backends: set[str] = set()


def read_tool(profile: Profile) -> Reading:
    texts = [profile.description, *(argument.description for argument in profile.arguments)]
    text = " . ".join(texts)
    phrases: dict[Words, float] = {}
    for name in _PROPER_NAME.findall(" . ".join([texts[0], *(one.summary for one in profile.arguments)])):
        parts = name.split()
        phrases.update((words_of(" ".join(parts[start:])), MENTION) for start in range(len(parts)))
    phrases.update((argument.words, MENTION) for argument in profile.arguments if len(argument.words) > 1)
    noun = profile.words[1:] if profile.qualified and profile.words[0] == profile.verb else profile.noun
    noun = noun[: 2 * MAX_PHRASE_WORDS]
    phrases.update((noun[start:end], PART) for end in range(len(noun) + 1) for start in range(end))
    phrases[profile.noun] = WHOLE
    return Reading(
        profile,
        tuple(
            (words, weight)
            for words, weight in phrases.items()
            if 0 < len(words) <= MAX_PHRASE_WORDS and FILLERS.isdisjoint((words[0], words[-1]))
        ),
        tuple(set(abbreviations(text))),
        tuple(set(shapes(profile))),
        " ".join(set(_LETTERS.findall(text.lower()))),
    )


class Lexicon:
    def __init__(self, readings: Sequence[Reading], catalogs: Mapping[str, Catalog]) -> None:
        self.phrases: dict[Words, Phrase] = {}
        # Each short form's meanings, and each id prefix's with the length of such an id.
        self.defined: dict[str, dict[str, Phrase]] = defaultdict(dict)
        self.prefixes: dict[tuple[str, int], dict[str, Phrase]] = defaultdict(dict)
        # How many tools have each word in their name, and in their prose.
        self.named: Counter[str] = Counter()
        self.written: Counter[str] = Counter()
        profiles = [reading.profile for reading in readings]
        keys = learn_keys(profiles)
        members: dict[str, list[Profile]] = defaultdict(list)
        for reading in readings:
            profile = reading.profile
            backend = profile.tool.backend
            members[backend].append(profile)
            self.named.update({*profile.words, *words_of(backend)})
            self.written.update(reading.prose.split())
            for words, weight in reading.phrases:
                self._note(
                    self.phrases,
                    words[:-1] if words[-1] in keys[backend] and weight == MENTION else words,
                    profile,
                    weight,
                )
            for argument in profile.arguments:
                if argument.words[-1] == "id" and (
                    phrase := self.phrases.get(self._noun(argument.words, profile, keys[backend]))
                ):
                    phrase.ids += 1
            for short, long in reading.abbreviations:
                _meaning(self.defined[short], words_of(long), profile)
            for shape in reading.shapes:
                noun = self._noun(shape.noun, profile, keys[backend])
                if noun and (shape.noun[-1] in keys[backend] or noun in self.phrases):
                    _meaning(self.prefixes[shape.prefix, shape.length], noun, profile)
        for backend, own in members.items():
            catalog = catalogs.get(backend)
            for profile in own:
                self._note(self.phrases, tuple(split(backend)), profile, PART)
            for short, long in abbreviations(f"{catalog.title} . {catalog.description}" if catalog else ""):
                for profile in own:
                    _meaning(self.defined[short], words_of(long), profile)

    @staticmethod
    def _noun(field: Words, profile: Profile, keys: frozenset[str]) -> Words:
        """What a field identifies. A bare "id", or the "GroupId" of a security group, takes its tool's noun."""
        base = field[:-1] if field[-1] in keys else field
        return profile.noun if profile.noun[len(profile.noun) - len(base) :] == base else base

    @staticmethod
    def _note(phrases: dict[Words, Phrase], words: Words, profile: Profile, weight: float) -> None:
        if not words:
            return
        if not (phrase := phrases.get(words)):
            phrase = phrases[words] = Phrase(" ".join(words), tuple(_runs(words)))
        phrase.weight += weight
        phrase.tools.append(profile.tool.listed)
        phrase.backends.add(profile.tool.backend)
        if weight > MENTION:
            phrase.company.update(profile.words)


def _meaning(meanings: dict[str, Phrase], words: Words, profile: Profile) -> None:
    text = " ".join(words)
    phrase = meanings.setdefault(text, Phrase(text, words))
    phrase.weight += 1
    phrase.tools.append(profile.tool.listed)


def _runs(words: Words) -> Iterator[str]:
    """Digits apart from letters, so that "R53" can stand for "route53"."""
    for word in words:
        yield from _RUN.findall(word)

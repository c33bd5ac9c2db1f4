"""The catalog's own vocabulary: its nouns, and the abbreviations and id prefixes that it states."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import msgspec

from retrieval_svc.chains.profile import MAX_TEXT, Profile
from retrieval_svc.chains.suppliers import learn_keys
from retrieval_svc.rewrite.stated import IdShape, abbreviations, shapes
from retrieval_svc.text import analysis
from retrieval_svc.text.grammar import CREATING, DELETING, FILLERS, IDS, READING, Words, suffixes, words_of
from toolway.catalog import Catalog

# Nobody shortens a longer phrase.
MAX_PHRASE_WORDS = 5
# How much one use speaks for a phrase: as a tool's whole noun, as part of it, and anywhere else.
WHOLE, PART, MENTION = 1.0, 0.3, 0.15
# One API lists what another describes.
SAME_VERB = {
    **dict.fromkeys(READING, "list"),
    **dict.fromkeys(DELETING, "delete"),
    **dict.fromkeys(CREATING | {"add"}, "create"),
}

_LETTERS = re.compile(r"[a-z]{2,}")
_PROPER_NAME = re.compile(r"(?<=[a-z,] )[A-Z][A-Za-z0-9]+(?: [A-Z0-9][A-Za-z0-9]+){0,3}")


class Reading(msgspec.Struct, frozen=True, gc=False):
    """What one tool adds to the lexicon. It is kept for as long as its tool stays the same."""

    profile: Profile
    nouns: tuple[Words, ...]
    mentions: tuple[Words, ...]
    abbreviations: tuple[tuple[str, str], ...]
    shapes: tuple[IdShape, ...]
    # The distinct words of its descriptions.
    prose: str


class Phrase(msgspec.Struct, eq=False):
    words: Words
    # The tools that it comes from. A caller who sees none of them does not get it.
    tools: list[str] = []
    weight: float = 0
    # How many arguments are its id.
    ids: int = 0
    # The words that stand beside it in tools' names, with those of their backends.
    company: set[str] = set()

    @property
    def text(self) -> str:
        return " ".join(self.words)


Meanings = dict[Words, Phrase]


def read_tool(profile: Profile) -> Reading:
    prose = " . ".join([profile.description, *(one.description for one in profile.arguments)])
    names = _PROPER_NAME.findall(
        " . ".join([profile.description, *(one.summary for one in profile.arguments)])
    )
    mentions = {words for name in set(names) for words in suffixes(words_of(name))}
    mentions.update(one.words for one in profile.arguments if len(one.words) > 1)
    noun = profile.words[1:] if profile.qualified and profile.words[0] == profile.verb else profile.noun
    noun = noun[: 2 * MAX_PHRASE_WORDS]
    nouns = {noun[start:end] for end in range(len(noun) + 1) for start in range(end)} | {
        profile.noun,
        (profile.verb,),
    }
    return Reading(
        profile,
        tuple(filter(_is_phrase, nouns)),
        tuple(filter(_is_phrase, mentions - nouns)),
        tuple(set(abbreviations(prose))),
        tuple(dict.fromkeys(shapes(profile))),
        " ".join(set(_LETTERS.findall(prose.lower()))),
    )


def _is_phrase(words: Words) -> bool:
    return (
        0 < len(words) <= MAX_PHRASE_WORDS
        and all(words)
        and words[0] not in FILLERS
        and words[-1] not in FILLERS
    )


class Lexicon:
    def __init__(self, readings: Sequence[Reading], catalogs: Mapping[str, Catalog]) -> None:
        self.phrases: Meanings = {}
        self.defined: dict[str, Meanings] = defaultdict(dict)
        # By prefix and length, as in `IdShape`.
        self.prefixes: dict[tuple[str, int], Meanings] = defaultdict(dict)
        # How many tools have each word in their name, and in their prose.
        self.named: Counter[str] = Counter()
        self.written: Counter[str] = Counter()
        self._keys = learn_keys([reading.profile for reading in readings])
        titled = {
            backend: set(abbreviations(f"{catalog.title} . {catalog.description}"[:MAX_TEXT]))
            for backend, catalog in catalogs.items()
        }
        for reading in readings:
            self._add_phrases(reading)
        for reading in readings:
            self._add_stated(reading, titled.get(reading.profile.tool.backend, set()))

    def _add_phrases(self, reading: Reading) -> None:
        profile = reading.profile
        backend, keys = tuple(analysis.words(profile.tool.backend)), self._keys[profile.tool.backend]
        name = {*profile.words, *words_of(profile.tool.backend)}
        self.named.update(name)
        self.written.update(reading.prose.split())
        company = {SAME_VERB.get(word, word) for word in name}
        for words in (*reading.nouns, backend):
            _note(self.phrases, words, profile, WHOLE if words == profile.noun else PART).company |= company
        for words in reading.mentions:
            _note(self.phrases, words[:-1] if words[-1] in keys and words[1:] else words, profile, MENTION)

    def _add_stated(self, reading: Reading, titled: set[tuple[str, str]]) -> None:
        profile = reading.profile
        for short, long in sorted(titled.union(reading.abbreviations)):
            _note(self.defined[short], tuple(long.split()), profile, WHOLE)
        for argument in profile.arguments:
            in_path = profile.outline and f"{{{argument.path}}}" in profile.outline.path
            if (in_path or argument.words[-1] in IDS) and (
                phrase := self._identified(argument.words, profile)
            ):
                phrase.ids += 1
        for shape in reading.shapes:
            if phrase := self._identified(shape.field, profile):
                _note(self.prefixes[shape.prefix, shape.length], phrase.words, profile, WHOLE)

    def _identified(self, field: Words, profile: Profile) -> Phrase | None:
        """A bare "id", or the "GroupId" of a security group, takes its tool's noun."""
        base = field[:-1] if field[-1] in self._keys[profile.tool.backend] else field
        if profile.noun and profile.noun[len(profile.noun) - len(base) :] == base:
            return self.phrases.get(profile.noun)
        known = [phrase for words in suffixes(base) if (phrase := self.phrases.get(words))]
        return next((phrase for phrase in known if phrase.company), known[0] if known else None)


def _note(meanings: Meanings, words: Words, profile: Profile, weight: float) -> Phrase:
    phrase = meanings.get(words) or meanings.setdefault(words, Phrase(words))
    phrase.weight += weight
    phrase.tools.append(profile.tool.listed)
    return phrase

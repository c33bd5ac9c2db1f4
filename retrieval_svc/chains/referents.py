"""Which noun an argument refers to, going by its name, its description and its tool's name."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import dropwhile, takewhile

from retrieval_svc.chains.profile import Argument, Profile
from retrieval_svc.chains.suppliers import MAX_SUPPLIERS, NAMED, Noun, Suppliers
from retrieval_svc.text import analysis
from retrieval_svc.text.grammar import (
    ARTICLES,
    CREATING,
    FILLERS,
    IDS,
    MAYBE_CREATING,
    NAMES,
    WEAK_KEYS,
    Words,
    ends_with,
    suffixes,
    words_of,
)

# A capital in mid-sentence tells the product "Logs" from the word "logs".
_PROPER_NAME = re.compile(r"(?<=[a-z,] )[A-Z][A-Za-z0-9]+")
MAX_PHRASE_WORDS = 6


class Referents:
    def __init__(self, profiles: Sequence[Profile], suppliers: Suppliers) -> None:
        self._suppliers = suppliers
        self._backends = {"".join(analysis.words(one.tool.backend)): one.tool.backend for one in profiles}
        # The backends that each one's descriptions speak of. Only they can supply its arguments.
        self._speaks_of: dict[str, set[str]] = defaultdict(set)
        # How many arguments take each noun: where several backends create it, the busiest owns it.
        self._uses: Counter[tuple[str, Words]] = Counter()
        for profile in profiles:
            backend = profile.tool.backend
            said = " ".join([profile.description, *(one.summary for one in profile.arguments)])
            names = {name.lower() for name in _PROPER_NAME.findall(said)}
            self._speaks_of[backend].update(self._backends[name] for name in names if name in self._backends)
            self._uses.update((backend, one.words[:-1]) for one in profile.arguments if one.required)
        self._foreign: dict[tuple[str, Words, str], Noun | None] = {}

    def of(self, profile: Profile, argument: Argument) -> tuple[Noun, str] | None:
        """The noun, and the reason to think so."""
        backend = profile.tool.backend
        keys = self._suppliers.keys[backend]
        if argument.words[-1] in WEAK_KEYS and (noun := self._beside(profile, argument)):
            return noun, _says("its name" if argument.words[1:] else "its description", noun.words)
        base, key = _base_and_key(argument.words, keys)
        whole = self._suppliers.noun(backend, argument.words)
        own = whole and _makes(profile) and ends_with(profile.noun, whole.words)
        if whole and whole.created and key and base:
            return None if own else (whole, _says("its name", whole.words))
        if not key and not argument.required and not self._suppliers.noun(backend, base[-1:]):
            return None
        summary = words_of(argument.summary)
        described = _described(summary, keys)
        if (
            _makes(profile)
            and (key in NAMES or profile.verb in CREATING)
            and _is_own(profile.noun, base, key)
        ):
            return None if base or not argument.required else self._other_than_own(profile, described)
        if not key and not described and (backend, base) not in self._suppliers.bare:
            # A plain "stage" is a reference, but the "policy" of "put bucket policy" is its content.
            listed = whole and whole.suppliers[0].score >= NAMED and summary[1 : 1 + len(base)] == base
            plain = whole and (whole.created or listed) and not ends_with(profile.noun, base)
            return (whole, _says("its name", base)) if whole and plain else None
        if not key:
            key = next((word for word in summary[:MAX_PHRASE_WORDS] if word in keys - NAMES), "")
        said = (*argument.words, *summary)
        for words, source in self._readings(profile, argument, base, key, described):
            noun = self._named_elsewhere(backend, words, said) or self._suppliers.noun(backend, words)
            named = source == "its name" and (words == base or (noun and len(words) > 1))
            if named and not (noun and noun.created):
                noun = self._longer(profile, words, key) or noun
            if noun:
                return noun, _says(source, words)
        for words in suffixes(base) if key else ():
            noun = self._elsewhere(backend, words, key)
            # Every API has its "key name", and an "agent alias id" is not that of any alias.
            vague = len(words) == 1 and (key in NAMES or (key in IDS and words != base))
            if noun and (not vague or backend.startswith(noun.backend)):
                return noun, _says("its name", words)
        for words in suffixes(described[0]) if key and described and argument.required else ():
            if not ends_with(words, base) and (noun := self._elsewhere(backend, words, key)):
                return noun, _says("its description", words)
        return None

    def _beside(self, profile: Profile, argument: Argument) -> Noun | None:
        """The noun of an "issue_number", or of a "key" that is described as "the object key"."""
        backend, summary = profile.tool.backend, words_of(argument.summary)
        if not argument.required or "." in argument.path or self._suppliers.noun(backend, argument.words):
            return None
        words = argument.words[:-1]
        if not words and argument.words[0] in summary:
            words = summary[: summary.index(argument.words[0])][-1:]
        noun = self._suppliers.noun(backend, words)
        return None if _makes(profile) and ends_with(profile.noun, words) else noun

    def _other_than_own(self, profile: Profile, described: list[Words]) -> tuple[Noun, str] | None:
        """A creating tool's "name" is the new thing's, unless its description names something else."""
        if described and set(profile.noun).isdisjoint(described[0]):
            for words in suffixes(described[0]):
                noun = self._suppliers.noun(profile.tool.backend, words)
                if noun and noun.created and not "".join(profile.noun).endswith("".join(words)):
                    return noun, _says("its description", words)
        return None

    def _readings(
        self, profile: Profile, argument: Argument, base: Words, key: str, described: list[Words]
    ) -> Iterator[tuple[Words, str]]:
        """Phrases that may be the noun, the most specific first."""
        backend = profile.tool.backend
        if base:
            plain = self._suppliers.noun(backend, base)
            # "GroupName" is a placement group in DeletePlacementGroup, or where its description says so.
            for phrase, source in (
                *((one, "its description") for one in described),
                (profile.noun, "the tool"),
            ):
                for words in _parts(phrase):
                    if len(words) > len(base) and ends_with(words, base):
                        noun = self._suppliers.noun(backend, words)
                        if noun and noun.created and (key in noun.keys or not (plain and plain.created)):
                            yield words, source
            yield from ((words, "its name") for words in suffixes(base))
            if not argument.required or not key or (key in NAMES and base[0] not in profile.noun):
                return
        yield from ((words, "its description") for phrase in described for words in suffixes(phrase))
        if not base and "." not in argument.path:
            if key in IDS:
                # The id of "get album tracks" is the album's.
                owners = (profile.noun[:end] for end in range(len(profile.noun) - 1, 0, -1))
                whole = () if profile.many and profile.reads and profile.noun[1:] else (profile.noun,)
                for words in (*whole, *owners, *_parts(profile.noun)):
                    yield words, "the tool"
            elif argument.required:
                yield from ((words, "the tool") for words in suffixes(profile.noun))

    def _longer(self, profile: Profile, base: Words, key: str) -> Noun | None:
        """A created noun that `base` is short for, or else another backend's."""
        backend = profile.tool.backend
        kinds = list(self._suppliers.returning(backend, (*base, key)))
        if self._suppliers.noun(backend, base):
            # A gateway's route table returns the gateway's id, and is still no kind of gateway.
            kinds = [noun for noun in kinds if ends_with(noun.words, base)]
        heads = [
            noun
            for noun in self._suppliers.created_with_head(backend, base[-1])
            if set(base) < set(noun.words) and not (_makes(profile) and noun.words == profile.noun)
        ]
        if len(base) > 1 or (len(heads) == 1 and key in IDS):
            kinds += heads

        def fit(noun: Noun) -> tuple[int, int, int]:
            extra = tuple(word for word in noun.words if word not in base)
            return len(set(extra).intersection(profile.words)), -len(extra), self._uses[backend, extra]

        if kinds:
            return max(kinds, key=fit)
        return self._elsewhere(backend, base, key) if key and len(base) > 1 else None

    def _named_elsewhere(self, backend: str, words: Words, said: Words) -> Noun | None:
        """The noun in a backend whose name comes right before it, as in "the IAM role"."""
        for at in range(1, len(said)):
            if said[at : at + len(words)] == words:
                for start in (at - 1, max(at - 2, 0)):
                    joined = "".join(said[start:at])
                    other = self._backends.get(joined) or self._backends.get(joined + "s")
                    if other and other != backend:
                        noun = self._suppliers.noun(other, words)
                        if noun and noun.created:
                            return noun
        return None

    def _elsewhere(self, backend: str, words: Words, key: str) -> Noun | None:
        """Two unrelated APIs both have users, so a backend must show that it belongs with the other.

        It speaks of the other by name, or both use a key of their own making for a noun of several words.
        """
        if (backend, words, key) not in self._foreign:
            shared_key = key not in IDS | NAMES and len(words) > 1
            related = [
                noun
                for noun in self._suppliers.created_anywhere(words)[: MAX_SUPPLIERS * 4]
                if noun.backend != backend
                and (
                    noun.backend in self._speaks_of[backend]
                    or (shared_key and key in self._suppliers.keys[noun.backend])
                )
            ]
            self._foreign[backend, words, key] = max(
                related, key=lambda noun: self._uses[noun.backend, words], default=None
            )
        return self._foreign[backend, words, key]


def _says(source: str, words: Words) -> str:
    return f'{source} says "{" ".join(words)}"'


def _parts(phrase: Words) -> Iterator[Words]:
    for end in range(len(phrase), 0, -1):
        yield from suffixes(phrase[:end])


def _base_and_key(words: Words, keys: frozenset[str]) -> tuple[Words, str]:
    if words[-1] in keys:
        return words[:-1], words[-1]
    if len(words) == 1 and words[0].endswith("name"):
        return (words[0].removesuffix("name"),), "name"
    return words, ""


def _makes(profile: Profile) -> bool:
    return profile.verb in CREATING or (profile.verb in MAYBE_CREATING and not profile.qualified)


def _is_own(noun: Words, base: Words, key: str) -> bool:
    """Whether a creating tool's argument names the new thing, rather than one that must exist."""
    return not base or "".join(base) == "".join(noun) or (key in NAMES and ends_with(noun, base))


def _described(summary: Words, keys: frozenset[str]) -> list[Words]:
    """The noun phrases in "the ID of the EBS volume" and in "the track URIs"."""
    at = next((at for at, word in enumerate(summary) if word in keys), None)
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

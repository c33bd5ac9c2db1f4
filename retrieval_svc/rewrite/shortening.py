"""Finds the catalog's phrases that a short form may stand for.

People shorten a phrase by cutting each of its words down: to its initial ("ASG"), to its start ("repo")
or to some of its consonants ("svc", the "gw" of "igw"). The short forms of a catalog are too many to
list, so phrases are indexed by their initials. Each way to cut a short form into pieces is then one
look-up, and only the few phrases that it gives are compared letter by letter.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

import msgspec

from retrieval_svc.rewrite.lexicon import Phrase
from retrieval_svc.text.grammar import FILLERS, Words

# Keeps a look-up's time the same in any catalog. The least used phrases give way.
MAX_PER_INITIALS = 400
MAX_SHORT_CHARS = 10
SKIPPED_WORD_COST = 1.0
NEVER = float("inf")

_RUN = re.compile(r"\d+|\D+")
_VOWELS = frozenset("aeiou")
# "k8s": a word's first letter, the count of those between, and its last.
_NUMERONYM = re.compile(r"([a-z])(\d\d?)([a-z])")


def _letters(text: str) -> int:
    return sum({1 << (ord(letter) & 127) for letter in text})


def _spellings(phrase: Phrase) -> Iterator[tuple[Words, float]]:
    """The words that a short form may be cut from, with digits apart so that "R53" fits "route53"."""
    words = tuple(run for word in phrase.words for run in _RUN.findall(word))
    yield words, 0
    if phrase.company:
        for at in range(1, len(words) - 1):
            yield words[:at] + words[at + 1 :], 0 if words[at] in FILLERS else SKIPPED_WORD_COST


class Shortenings:
    def __init__(self, phrases: Iterable[Phrase]) -> None:
        self._by_initials: dict[str, list[tuple[int, Words, float, Phrase]]] = defaultdict(list)
        for phrase in sorted(phrases, key=lambda phrase: (-phrase.weight, phrase.words)):
            letters = _letters("".join(phrase.words))
            for words, cost in _spellings(phrase):
                peers = self._by_initials["".join(word[0] for word in words)]
                if len(peers) < MAX_PER_INITIALS:
                    peers.append((letters, words, cost, phrase))
        self._starts = {key[:end] for key in self._by_initials for end in range(1, len(key) + 1)}

    def matches(self, short: str) -> Iterator[tuple[float, Phrase]]:
        """Each phrase that fits, with a cost that is 0 for plain initials and grows as the cut gets odder."""
        if len(short) > MAX_SHORT_CHARS:
            return
        if match := _NUMERONYM.fullmatch(short):
            for _, (word,), _, phrase in self._by_initials.get(match[1], ()):
                # Words are held in the singular, which "kubernetes" only seems not to be.
                for spelled in (word, word + "s"):
                    if len(spelled) == int(match[2]) + 2 and spelled[-1] == match[3]:
                        yield 0, msgspec.structs.replace(phrase, words=(spelled,))
        letters = _letters(short)
        for pieces in self._cuts(short, ""):
            for held, words, cost, phrase in self._by_initials.get("".join(one[0] for one in pieces), ()):
                if held & letters == letters and pieces != words:
                    cost += sum(map(_cost, pieces, words))
                    if cost < NEVER:
                        yield cost, phrase

    def _cuts(self, rest: str, initials: str) -> Iterator[tuple[str, ...]]:
        initials += rest[0]
        if initials in self._starts:
            yield (rest,)
            for end in range(1, len(rest)):
                yield from ((rest[:end], *more) for more in self._cuts(rest[end:], initials))


def _cost(piece: str, word: str) -> float:
    if piece == word:
        return 0
    if word.isdigit():
        return NEVER
    if len(piece) == 1:
        return 0
    if word.startswith(piece):
        return 0.2 if len(piece) > 2 else 1.2
    # What follows the word's start must be consonants: "svc" and "acct", but not "sie".
    same = next(at for at, (one, other) in enumerate(zip(piece, word + " ", strict=False)) if one != other)
    rest = iter(word[same:])
    if all(letter not in _VOWELS and letter in rest for letter in piece[same:]):
        return 0.8 if len(piece) > 2 else 1.0
    return NEVER

"""Puts the common words of software into English, for a query that is in another language.

Most catalogs, the stemmer and the default model are English. Word for word is enough to find a tool, and a
multilingual model reads the mixed text as well.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import lru_cache
from importlib.resources import files

from retrieval_svc.text.analysis import STOP_WORDS, is_unspaced

# An entry this long may be the start of a word, and a longer one may also be a later part of a compound.
MIN_STEM_CHARS = 4
MIN_PART_CHARS = 6
# A request states its task early, and this bounds the time spent on a pasted text.
MAX_TRANSLATED_CHARS = 1000
# Bounds the memory of the words that are kept with their translations.
CACHED_WORDS = 4096

_WORD = re.compile(r"(?<![A-Za-z0-9_@#./-])[A-Za-z\u00c0-\u024f]+(?![A-Za-z0-9_@/]|\.\w)|[^\W\x00-\u024f]+")
_ACCENTS = re.compile("[\u0300-\u036f]")


def _folded(word: str) -> str:
    return unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFD", word.casefold())))


def _entries() -> Iterator[tuple[str, str]]:
    for line in (files(__package__) / "glossary.txt").read_text(encoding="utf-8").splitlines():
        english, _, foreign = line.partition("#")[0].partition(":")
        yield from ((_folded(word), english) for word in foreign.split())


_ENGLISH = dict(_entries())
_LONGEST = max(map(len, _ENGLISH))


def in_english(text: str, is_english: Callable[[str], bool], is_known: Callable[[str], bool]) -> str:
    """`is_english` knows English words beside the stop words. A word that `is_known` is kept as well."""
    start = text[:MAX_TRANSLATED_CHARS]
    said = _WORD.findall(start)
    english = sum(word.lower() in STOP_WORDS for word in said)
    found = {
        word: parts
        for word in said
        if (parts := _translation(word))
        and not (word.isascii() and (word.lower() in STOP_WORDS or is_english(word.lower())))
    }
    # One word that looks foreign is more likely a name, unless its letters are not English.
    if sum(len(parts) + (not word.isascii()) for word, parts in found.items()) < max(2, english + 1):
        return text

    def translated(match: re.Match[str]) -> str:
        word = match[0]
        if word not in found:
            return word
        return " ".join(["", *found[word], word if is_known(word) else "", ""])

    return " ".join(_WORD.sub(translated, start).split()) + text[MAX_TRANSLATED_CHARS:]


@lru_cache(CACHED_WORDS)
def _translation(word: str) -> list[str]:
    """The English for each entry in a word, or in a run of a script without spaces."""
    word, parts, at = _folded(word), [], 0
    if word in _ENGLISH:
        return [_ENGLISH[word]]
    while at < len(word):
        shortest = 1 if is_unspaced(word[at]) else MIN_PART_CHARS if at else MIN_STEM_CHARS
        ends = range(min(len(word), at + _LONGEST), at + shortest - 1, -1)
        end = next((end for end in ends if _ENGLISH.get(word[at:end])), 0)
        if end:
            parts.append(_ENGLISH[word[at:end]])
        at = end or at + 1
    return parts

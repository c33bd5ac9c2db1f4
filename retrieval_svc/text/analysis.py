"""Text analysis. Queries and tools pass through it alike, and the engines only ever see its terms."""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

from tantivy import Filter, TextAnalyzerBuilder, Tokenizer

# Longer runs are hashes and encoded data. They would only bloat the vocabulary.
MAX_WORD_CHARS = 64
# Bounds the memory of the caches below. A catalog of 20,000 tools has about half as many distinct words.
CACHED_WORDS = 1 << 17
# Normalizing takes time quadratic in a run of accents, and holds the interpreter. So it goes in blocks.
NORMALIZED_CHARS = 512

STOP_WORDS = frozenset(
    """
    a about additionally also am an and any are as at be been being but by can could did do does for from had
    has have he her his how i if in into is it its let like ll m may me might must my need of on or our please
    re s shall she should so some specified such t than that the their them then there these they this those
    to us ve want was we were what when where whether which while who whose why will with would you your
    """.split()  # noqa: SIM905
)

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul: scripts whose words are not told apart by spaces.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30ff\u3400-\u9fff\uac00-\ud7af"
# Vowel signs and accents, which belong to their word although `\w` leaves them out.
_MARKS = "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0966-\u0dff"
_RUN = re.compile(rf"([{_UNSPACED}]+)|((?:[^\W_{_UNSPACED}]|[{_MARKS}])+)")
_UNSPACED_CHARACTER = re.compile(f"[{_UNSPACED}]")
# Splits "listDBInstances" and "S3Bucket", but neither "ACLs" nor "IPv6".
_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z](?!s(?![a-z])|v\d)[a-z])")
_SENTENCE_END = re.compile(r"(?<=[.!?;])(?<!\be\.g\.)(?<!\bi\.e\.)(?<!\bvs\.)\s+|(?<=[。！？；])|\n")  # noqa: RUF001
_STEMMER = (
    TextAnalyzerBuilder(Tokenizer.raw()).filter(Filter.ascii_fold()).filter(Filter.stemmer("english")).build()
)


def _normalized(text: str) -> str:
    if text.isascii():
        return text
    blocks = (text[at : at + NORMALIZED_CHARS] for at in range(0, len(text), NORMALIZED_CHARS))
    return "".join(unicodedata.normalize("NFKC", block) for block in blocks)


def is_unspaced(character: str) -> bool:
    """Whether its script puts no spaces between words."""
    return bool(_UNSPACED_CHARACTER.match(character))


def words(text: str) -> list[str]:
    """The lower-case words of a text or identifier: "getDBSnapshot" gives get, db and snapshot."""
    runs = _RUN.finditer(_normalized(text))
    return [part.casefold() for run in runs for part in _HUMP.split(run[0])]


@lru_cache(CACHED_WORDS)
def stem(word: str) -> str:
    """The term of one lower-case word."""
    return _STEMMER.analyze(word)[0]


def terms(text: str) -> list[str]:
    """What is indexed and searched: stems without stop words, a camelCase word both split and whole."""
    return [term for _, found in _chunks(text) for term in found]


def keywords(text: str) -> list[str]:
    """The words behind `terms`, before stemming."""
    return [word for found, _ in _chunks(text) for word in found]


def _chunks(text: str) -> Iterator[tuple[tuple[str, ...], tuple[str, ...]]]:
    """The keywords and the terms of each run between spaces. Most texts go straight to the cache."""
    chunks = text.split()
    is_short = len(text) <= MAX_WORD_CHARS or max(map(len, chunks), default=0) <= MAX_WORD_CHARS
    return map(_cached if is_short else _read, chunks)


def _read(chunk: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    return _cached(chunk) if len(chunk) <= MAX_WORD_CHARS else _cached.__wrapped__(chunk)


@lru_cache(CACHED_WORDS)
def _cached(chunk: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    found = _keywords(chunk)
    return tuple(found), tuple(map(stem, found))


def _keywords(text: str) -> list[str]:
    found: list[str] = []
    for unspaced, run in _RUN.findall(_normalized(text)):
        if unspaced:
            found += map("".join, pairwise(unspaced)) if len(unspaced) > 1 else unspaced
        else:
            parts = _HUMP.split(run)
            found += [part.casefold() for part in (parts if len(parts) == 1 else [*parts, run])]
    return [word for word in found if word not in STOP_WORDS and len(word) <= MAX_WORD_CHARS]


def sentences(text: str) -> list[str]:
    return [sentence for part in _SENTENCE_END.split(text) if (sentence := part.strip())]

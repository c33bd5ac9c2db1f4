"""Reads the ids and short forms in a query by the catalog's lexicon."""

import math
import re
from collections.abc import Callable, Iterator
from functools import lru_cache

import msgspec

from retrieval_svc.chains.words import FILLERS, VERBS, singular
from retrieval_svc.rewrite.lexicon import Lexicon, Phrase
from retrieval_svc.rewrite.shortening import Shortenings

# These bound the time of one query, and the memory of the short forms that queries have brought.
MAX_TOKENS = 200
MAX_GUESSES = 6
CACHED_SHORT_FORMS = 4096
CANDIDATES = 16
# A guess is kept with its closest rivals, since the ranker can tell them apart by the rest of the query.
READINGS = 2
RIVAL_MARGIN = 0.7
# People abbreviate in lower case only when they are terse. In a longer query, an unknown word is a word.
TERSE_WORDS = 7
COMPANY_BONUS = 1.5
SPARE_LETTER_COST = 2.0

_TOKEN = re.compile(r"(?<![\w-])[A-Za-z][\w-]{0,80}", re.ASCII)
_ID = re.compile(r"([a-z]{1,12}(?:[-_][a-z]{1,12}){0,2}?[-_])(?=[A-Za-z]{0,24}\d)[A-Za-z0-9]{6,}(?:[-_]\w+)*")
_CAPITALS = re.compile(r"([A-Z][a-z]?[A-Z0-9][A-Z0-9]{0,7})(?:e?s)?")
_SEPARATOR = re.compile(r"[-_]")


class Addition(msgspec.Struct, frozen=True):
    # The part of the query that it is for.
    token: str
    words: str
    origin: str


class Extracted:
    def __init__(self, lexicon: Lexicon) -> None:
        self.lexicon = lexicon
        self._shortenings = Shortenings(lexicon.phrases.values())
        self._candidates = lru_cache(CACHED_SHORT_FORMS)(self._find_candidates)

    def additions(self, query: str, sees: Callable[[str], bool]) -> Iterator[Addition]:
        tokens = _TOKEN.findall(query)[:MAX_TOKENS]
        context = {singular(token.lower()) for token in tokens} - FILLERS
        guesses = 0
        for token in dict.fromkeys(tokens):
            if stated := _best(self._stated_id(token), sees):
                yield Addition(token, stated.text, f"an id shape in {_source(stated, sees)}")
                continue
            for short, form in self._short_forms(token, len(tokens) <= TERSE_WORDS):
                if stated := _best(self.lexicon.defined.get(short), sees):
                    if not self.lexicon.named[short]:
                        yield Addition(token, stated.text, f"spelled out in {_source(stated, sees)}")
                elif not self._is_word(short, form) and (guesses := guesses + 1) <= MAX_GUESSES:
                    for phrase in self._guess(short, form, context - {short}, sees):
                        yield Addition(token, phrase.text, f"short for a noun of {_source(phrase, sees)}")

    def _stated_id(self, token: str) -> dict[str, Phrase] | None:
        if len(token) < 8 or token.isalpha():
            return None
        prefixes = self.lexicon.prefixes
        if (match := _ID.fullmatch(token)) and (found := prefixes.get((match[1], 0))):
            return found
        return next(filter(None, (prefixes.get((token[:end], len(token))) for end in (4, 3, 2, 1))), None)

    def _short_forms(self, token: str, terse: bool) -> Iterator[tuple[str, str]]:
        if match := _ID.fullmatch(token):
            yield from ((part, "id") for part in _SEPARATOR.split(match[1][:-1]))
        elif match := _CAPITALS.fullmatch(token):
            yield match[1].lower(), "capitals"
        elif terse and token.islower() and token.isalnum() and 2 <= len(token) <= 7:
            if token not in FILLERS and token not in VERBS:
                yield (
                    (
                        token[:-1]
                        if len(token) == 3 and token.endswith("s") and not token[1].isdigit()
                        else singular(token)
                        if token.isalpha()
                        else token
                    ),
                    "lower",
                )

    def _is_word(self, short: str, form: str) -> bool:
        """Whether the catalog uses it as it stands, so that it needs no help."""
        named, written = self.lexicon.named, self.lexicon.written
        if named[short] or named[short + "s"] or short in FILLERS - {"a"}:
            return True
        return (
            form == "lower" and written[short] + written[short + "s"] > 3 + len(self.lexicon.phrases) / 1000
        )

    def _guess(self, short: str, form: str, context: set[str], sees: Callable[[str], bool]) -> list[Phrase]:
        scored = []
        for score, phrase in self._candidates(short, form):
            company = len(context.intersection(phrase.company).difference(phrase.words))
            if (company or form != "lower") and any(map(sees, phrase.tools)):
                scored.append((score + COMPANY_BONUS * min(company, 2), phrase))
        scored.sort(key=lambda pair: -pair[0])
        return [
            phrase
            for score, phrase in scored[:READINGS]
            if score >= scored[0][0] - RIVAL_MARGIN and score > 0
        ]

    def _find_candidates(self, short: str, form: str) -> list[tuple[float, Phrase]]:
        fits = list(self._shortenings.matches(short))
        if form != "lower" and len(short) > 2:
            # A letter or two often stand for words that the catalog leaves out: "ENI", "fsap".
            spare = [(short[1:], 1), (short[:-1], 1.25)] + [(short[2:], 1.25)] * (len(short) > 3)
            for part, letters in spare:
                fits += [
                    (cost + SPARE_LETTER_COST * letters, phrase)
                    for cost, phrase in self._shortenings.matches(part)
                    if len(phrase.words) > 1
                ]
        best: dict[Phrase, float] = {}
        for cost, phrase in fits:
            if len(short) < 3 and len(phrase.words) == 1 and form == "capitals":
                cost += 1
            use = phrase.weight + (phrase.ids if form == "id" else 0)
            score = math.log(use) + 0.5 * len(phrase.words) - 2 * cost + (form == "id" and phrase.ids > 0)
            best[phrase] = max(score, best.get(phrase, score))
        return sorted(((score, phrase) for phrase, score in best.items()), key=lambda pair: -pair[0])[
            :CANDIDATES
        ]


def _best(meanings: dict[str, Phrase] | None, sees: Callable[[str], bool]) -> Phrase | None:
    visible = (phrase for phrase in meanings.values() if any(map(sees, phrase.tools))) if meanings else ()
    return max(visible, key=lambda phrase: phrase.weight, default=None)


def _source(phrase: Phrase, sees: Callable[[str], bool]) -> str:
    return next(filter(sees, phrase.tools))

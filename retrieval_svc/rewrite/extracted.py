"""Reads the ids and short forms in a query by the catalog's lexicon.

A short form usually fits several phrases. Each gets a score from how much the catalog uses it, how
naturally it is cut down, and whether some tool's name joins it with the query's other words.
"""

import math
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Literal

import msgspec

from retrieval_svc.chains.graph import Sees
from retrieval_svc.rewrite.lexicon import SAME_VERB, Lexicon, Meanings, Phrase
from retrieval_svc.rewrite.shortening import Shortenings
from retrieval_svc.text.addition import Addition
from retrieval_svc.text.grammar import FILLERS, ID, VERBS, singular, words_of
from retrieval_svc.text.values import without_quotations

# These bound the time of one query, and the memory of the short forms that queries have brought.
MAX_TOKENS = 200
MAX_SHORT_FORMS = 8
CACHED_SHORT_FORMS = 4096
CANDIDATES = 24
# A guess keeps its closest rival, since the ranker can tell them apart by the rest of the query.
READINGS = 2
RIVAL_MARGIN = 1.3
# People abbreviate in lower case only when they are terse. In a longer query, an unknown word is a word.
TERSE_WORDS = 7
# Scores are on the scale of the logarithm of a phrase's use.
STATED_SCORE = 5.0
COMPANY_SCORE = 1.5
SPARE_LETTER_COST = 2.0

Form = Literal["id", "capitals", "lower"]

# An accented letter is part of its word, or "café" would be read as "caf". Other scripts end a token.
_LATIN = "A-Za-z\u00c0-\u024f\u0300-\u036f\u1e00-\u1eff"
_TOKEN = re.compile(rf"(?<![{_LATIN}0-9_-])[{_LATIN}][{_LATIN}0-9_-]{{0,80}}")
_CAPITALS = re.compile(r"([A-Z][a-z]?[A-Z0-9][A-Z0-9]{0,7})(?:e?s)?")
_WORDLIKE = re.compile(r"[^aeiou\d]+[aeiou]+[^aeiou\d]+")
_SEPARATOR = re.compile(r"[-_]")


class Candidate(msgspec.Struct, frozen=True):
    score: float
    phrase: Phrase
    company: set[str]
    stated: bool = False
    # It is too odd a cut to stand unless the query's other words bear it out.
    needs_company: bool = False


class Extracted:
    def __init__(self, lexicon: Lexicon) -> None:
        self.lexicon = lexicon
        self._shortenings = Shortenings(lexicon.phrases.values())
        self._best = lru_cache(CACHED_SHORT_FORMS)(lambda *key: self._find_candidates(*key)[:CANDIDATES])

    def additions(self, query: str, sees: Sees) -> Iterator[Addition]:
        tokens = _TOKEN.findall(without_quotations(query))[:MAX_TOKENS]
        context: set[str] = set()
        terse, tried = len(tokens) <= TERSE_WORDS, 0
        for token in dict.fromkeys(tokens):
            shaped = [one for one in self._shaped(token).values() if any(map(sees, one.tools))]
            if phrase := max(shaped, key=lambda one: one.weight, default=None):
                yield Addition(token, phrase.text, f"an id shape in {_source(phrase, sees)}")
                continue
            for short, form in self._short_forms(token, terse):
                if (tried := tried + 1) > MAX_SHORT_FORMS:
                    return
                if candidates := self._candidates(short, form, terse, sees):
                    context = context or _context(tokens)
                    for one in _likeliest(candidates, context - {short}):
                        origin = "spelled out in" if one.stated else "short for a noun of"
                        yield Addition(token, one.phrase.text, f"{origin} {_source(one.phrase, sees)}")

    def stated(self) -> Iterator[Addition]:
        for (prefix, _), meanings in sorted(self.lexicon.prefixes.items()):
            phrase = max(meanings.values(), key=lambda one: one.weight)
            yield Addition(f"{prefix}…", phrase.text, f"an id shape in {phrase.tools[0]}")
        for short, meanings in sorted(self.lexicon.defined.items()):
            for phrase in () if self.lexicon.named[singular(short)] else meanings.values():
                yield Addition(short.upper(), phrase.text, f"spelled out in {phrase.tools[0]}")

    def _shaped(self, token: str) -> Meanings:
        if len(token) < 8 or token.isalpha():
            return {}
        match = ID.fullmatch(token)
        keys = [(match[1], 0)] if match else [(token[:end], len(token)) for end in (4, 3, 2, 1)]
        return next(filter(None, map(self.lexicon.prefixes.get, keys)), {})

    def _short_forms(self, token: str, terse: bool) -> Iterator[tuple[str, Form]]:
        if match := ID.fullmatch(token):
            yield from ((part, "id") for part in _SEPARATOR.split(match[1][:-1]))
        elif match := _CAPITALS.fullmatch(token):
            if not self.lexicon.named[singular(match[1].lower())]:
                yield match[1].lower(), "capitals"
        elif terse and token.islower() and token.isalnum() and 2 <= len(token) <= 7:
            known = token in FILLERS or token in VERBS or self.lexicon.named[singular(token)]
            if not known:
                yield token, "lower"

    def _candidates(self, short: str, form: Form, terse: bool, sees: Sees) -> list[Candidate]:
        """The best of those that the caller sees, however many hidden ones are better."""

        def seen(one: Candidate) -> bool:
            return any(map(sees, one.phrase.tools))

        best = self._best(short, form, terse)
        visible = list(filter(seen, best))
        if len(visible) < len(best) == CANDIDATES:
            rest = self._find_candidates(short, form, terse)[CANDIDATES:]
            visible += islice(filter(seen, rest), CANDIDATES - len(visible))
        return visible

    def _find_candidates(self, short: str, form: Form, terse: bool) -> list[Candidate]:
        lexicon = self.lexicon
        spellings = (
            [short, short[:-1]] if form == "lower" and len(short) > 2 and short[-1] == "s" else [short]
        )
        # What the catalog itself often writes is a word, unless it is plainly some phrase's initials.
        written = max(lexicon.written[one] for one in spellings)
        common = written > 3 + len(lexicon.phrases) / 1000
        own = lexicon.phrases.get((singular(short),))
        best: dict[tuple[str, ...], Candidate] = {}
        for cost, phrase in (fit for one in spellings for fit in self._fits(one, form)):
            if (common and form == "lower") or (written > 2 and cost and form == "capitals"):
                continue
            if not _is_plausible(short, form, terse, cost, phrase):
                continue
            # An id's prefix that is a word of the catalog's names may still be short for a commoner one.
            if lexicon.named[singular(short)] and (not own or phrase.weight < 4 * own.weight or cost > 1):
                continue
            use = phrase.weight + (phrase.ids if form == "id" else 0)
            score = 0.8 * math.log(use + 0.2) + 0.5 * len(phrase.words) - 2 * cost
            if form == "id":
                # An id is some noun's for certain, and most likely of one that arguments take ids of.
                score += 2 + (phrase.ids > 0)
            if phrase.words not in best or score > best[phrase.words].score:
                doubtful = (form == "lower" and short.isalpha()) or cost >= SPARE_LETTER_COST
                best[phrase.words] = Candidate(score, phrase, phrase.company, needs_company=doubtful)
        if not lexicon.named[singular(short)] and not (common and form == "lower" and len(short) < 3):
            for phrase in (phrase for one in spellings for phrase in lexicon.defined.get(one, {}).values()):
                words = words_of(phrase.text)
                company = noun.company if (noun := lexicon.phrases.get(words)) else set()
                best[words] = Candidate(STATED_SCORE + math.log(phrase.weight), phrase, company, stated=True)
        return sorted(best.values(), key=lambda one: (-one.score, one.phrase.words))

    def _fits(self, short: str, form: Form) -> Iterator[tuple[float, Phrase]]:
        yield from self._shortenings.matches(short)
        if form != "lower" and len(short) > 2:
            # A letter or two may stand for words that the catalog leaves out, or for nothing at all.
            for part in {short[1:], short[:-1], short[2:]}:
                for cost, phrase in self._shortenings.matches(part) if len(part) > 1 else ():
                    if len(phrase.words) > 1:
                        yield cost + SPARE_LETTER_COST, phrase


def _is_plausible(short: str, form: Form, terse: bool, cost: float, phrase: Phrase) -> bool:
    """Keeps ordinary words, and names from outside the catalog, from being read as short forms."""
    if form == "capitals":
        is_initials = not cost and len(short) > 2
        return is_initials or (terse and not _WORDLIKE.fullmatch(short))
    if form == "lower" and _WORDLIKE.fullmatch(short):
        return len(short) > 3 and phrase.text.startswith(short)
    return True


def _context(tokens: list[str]) -> set[str]:
    words = {singular(token.lower()) for token in tokens} - FILLERS
    return {SAME_VERB.get(word, word) for word in words}


def _likeliest(candidates: list[Candidate], context: set[str]) -> list[Candidate]:
    scored = []
    for one in candidates:
        company = len(context.intersection(one.company).difference(one.phrase.words))
        score = one.score + COMPANY_SCORE * min(company, 2)
        if score > 0 and (company or not one.needs_company):
            scored.append((score, one))
    kept: list[Candidate] = []
    least = 0.0
    for score, one in sorted(scored, key=lambda pair: -pair[0]):
        if len(kept) == READINGS or score < least:
            break
        least = least or score - RIVAL_MARGIN
        kept.append(one)
    return kept


def _source(phrase: Phrase, sees: Sees) -> str:
    return next(filter(sees, phrase.tools))

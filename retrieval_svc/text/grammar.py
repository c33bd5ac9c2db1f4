"""The little English that it takes to read a tool's name as a verb and a noun.

The ranker's stems will not do here: nouns are shown to people and added to queries, so they stay words.
"""

import re
from functools import lru_cache

from retrieval_svc.text import analysis

Words = tuple[str, ...]

# The catalog's distinct names and words fit many times over; queries cannot grow the caches past it.
CACHED_WORDS = 1 << 16

# An id such as "vol-04a9c1e7" or "cus_N4f9rFeU". The group is its prefix.
ID = re.compile(
    r"\b([a-z]{1,12}(?:[-_][a-z]{1,12}){0,2}?[-_])(?=(?:[A-Za-z]{0,24}\d)|[a-z]{0,9}(?:[A-Z]{1,9}[a-z]{1,9}){3})[A-Za-z0-9]{8}[\w-]*"
)


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


CREATING = _set("create new")
# These make something only when they do not ask for its id: "run instances" does, "start instances" does not.
MAYBE_CREATING = _set(
    "add allocate define generate import insert issue launch make open post provision publish put register"
    " request run start submit upload"
)
SEARCHING = _set("search find lookup query typeahead autocomplete")
READING = SEARCHING | _set("get list describe fetch read retrieve show view head")
# People and summaries say these for a read. In a tool's name, they do not promise that it finds anything.
LOOKING = _set("check display download inspect return see")
DELETING = _set("delete remove destroy deregister terminate drop erase purge unregister")
UPDATING = _set("update modify change edit set patch rename replace configure alter")
CHANGING = (DELETING | UPDATING) | _set(
    "accept apply assign associate attach cancel close copy detach disable disassociate enable move reject"
    " reset restore revoke save send stop"
)
VERBS = CREATING | MAYBE_CREATING | READING | CHANGING

ARTICLES = _set("a an the s all any each one more your my this these its specified given existing")
PREPOSITIONS = _set("about and as at by for from in into of on or to using via with")
CLAUSE_WORDS = _set(
    "are be being can if is it me must not should that used was we when where which whose will you"
)
FILLERS = ARTICLES | PREPOSITIONS | CLAUSE_WORDS

# Last words by which an argument refers to a thing. A catalog adds its own: see `Suppliers.keys`.
IDS = _set("id identifier uuid guid uid uri")
NAMES = _set("name slug")
# These refer to a thing only beside its noun: "issue_number" does, and "the number of issues" does not.
WEAK_KEYS = _set("number key")
# An argument that ends in one of these holds a value, even where some tool lists things of that name.
PLAIN_VALUES = _set("body comment content description email path text title url value version")
# A tool with one of these in its name is about the caller's own thing.
ONES_OWN = _set("me my myself self current authenticated")


@lru_cache(CACHED_WORDS)
def singular(word: str) -> str:
    if not word.endswith("s") or word.endswith(("ss", "us", "sis", "alias", "bias", "series", "this")):
        return word
    if len(word) <= 3:
        return word[:-1] if word in ("ids", "ips") else word
    if word.endswith("ies") and not word.endswith(("vies", "kies")):
        return word[:-3] + "y"
    if word.endswith(("sses", "xes", "shes", "ches", "iases", "tuses")) and word != "caches":
        return word[:-2]
    return word[:-1]


@lru_cache(CACHED_WORDS)
def words_of(name: str) -> Words:
    """The words of a short, often repeated text, each in the singular."""
    return tuple(map(singular, analysis.words(name)))


def ends_with(words: Words, end: Words) -> bool:
    return words[-len(end) :] == end


def suffixes(words: Words) -> list[Words]:
    """Longest first. English puts a phrase's head last, so each one still names the same kind of thing."""
    return [words[start:] for start in range(len(words))]

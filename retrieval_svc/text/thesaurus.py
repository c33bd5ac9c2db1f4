"""Gives the words that APIs use for what a person said, such as "delete" for "get rid of"."""

from collections import defaultdict
from collections.abc import Sequence
from importlib.resources import files
from itertools import chain, pairwise

from retrieval_svc.text.analysis import stem


def _entries() -> dict[tuple[str, ...], list[str]]:
    meanings: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for line in (files(__package__) / "thesaurus.txt").read_text(encoding="utf-8").splitlines():
        theirs, _, said = line.partition("#")[0].partition(":")
        for phrase in said.split():
            meanings[tuple(map(stem, phrase.split("-")))] += theirs.split()
    return dict(meanings)


# The terms of one or two words that people say -> the words of APIs.
MEANINGS = _entries()


def related_terms(said: Sequence[str]) -> list[str]:
    """The terms that these terms may mean, alone or in pairs, without those that were said."""
    meant = (word for phrase in chain(zip(said), pairwise(said)) for word in MEANINGS.get(phrase, ()))
    return [term for term in dict.fromkeys(map(stem, meant)) if term not in said]

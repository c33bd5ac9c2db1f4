"""The nouns that one backend may take from another.

Two unrelated APIs both have users, so a backend must show that it belongs with the other one.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from retrieval_svc.chains.profile import Profile
from retrieval_svc.chains.suppliers import Noun, Suppliers
from retrieval_svc.text import analysis
from retrieval_svc.text.grammar import IDS, NAMES, Words

# Bounds the work on a noun that a great many backends create.
MAX_CREATING_BACKENDS = 96

# A capital in mid-sentence tells the product "Logs" from the word "logs".
_PROPER_NAME = re.compile(r"(?<=[a-z,] )[A-Z][A-Za-z0-9]+")


class Question(NamedTuple):
    noun: Words
    # The argument's word for "id".
    key: str = ""
    # What stands right before the noun and may be a backend's name, as in "the Billing account".
    prefix: str = ""


class Directory:
    """Which backends create each noun."""

    def __init__(self, backends: Mapping[str, Suppliers]) -> None:
        self.backends = backends
        self.spelled = {name: "".join(analysis.words(name)) for name in backends}
        self.creating: dict[str, list[Noun]] = defaultdict(list)
        for suppliers in backends.values():
            for joined, noun in suppliers.nouns.items():
                if noun.created and len(self.creating[joined]) < MAX_CREATING_BACKENDS:
                    self.creating[joined].append(noun)


class Neighbours:
    """One backend's view of the others. It keeps its answers, to tell later whether they still hold."""

    def __init__(self, backend: str, profiles: Iterable[Profile]) -> None:
        self._backend = backend
        texts = (text for one in profiles for text in (one.description, *(a.summary for a in one.arguments)))
        self._proper_names = {name.lower() for name in _PROPER_NAME.findall("\n".join(texts))}
        self._answers: dict[Question, Noun | None] = {}

    def ask(self, directory: Directory, question: Question) -> Noun | None:
        if question not in self._answers:
            self._answers[question] = self._answer(directory, question)
        return self._answers[question]

    def holds_in(self, directory: Directory) -> bool:
        """Whether a newer catalog gives every answer as before."""
        return all(self._answer(directory, question) is noun for question, noun in self._answers.items())

    def _answer(self, directory: Directory, question: Question) -> Noun | None:
        """Of several backends that create the noun, the one that uses it most owns it."""
        backends, (words, key, prefix) = directory.backends, question
        creating = directory.creating.get("".join(words))
        if not creating:
            return None

        def belongs(other: str) -> bool:
            spelled = directory.spelled[other]
            if prefix:
                return spelled in (prefix, prefix + "s")
            shares_key = key not in IDS | NAMES and len(words) > 1 and key in backends[other].keys
            return shares_key or spelled in self._proper_names

        related = (noun for noun in creating if noun.backend != self._backend and belongs(noun.backend))
        return max(related, key=lambda noun: backends[noun.backend].uses[words], default=None)

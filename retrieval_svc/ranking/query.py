"""Reads a query: corrects its typos, splits it into the tasks that it holds, and leaves out its values."""

import math
import re
import string
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, TypeVar

from retrieval_svc.index.corpus import Corpus
from retrieval_svc.text.actions import actions_asked, is_question
from retrieval_svc.text.addition import Addition
from retrieval_svc.text.analysis import STOP_WORDS, keywords, sentences, stem, terms
from retrieval_svc.text.glossary import in_english
from retrieval_svc.text.thesaurus import related_terms
from retrieval_svc.text.values import without_quotations, without_values

T = TypeVar("T")

# A task may come with a whole document pasted into it. Only a part of so long a query is read.
MAX_QUERY_CHARS = 100_000
MAX_READ_CHARS = 4000
# Each task costs a run of the model and a search of each engine. Further ones are joined to their neighbours.
MAX_TASKS = 8
# Bounds the tables of tools by terms that one search builds.
MAX_KEYWORDS = 256
# A shorter word is one edit away from too many others.
MIN_TYPO_CHARS = 5

_CONJUNCTION = re.compile(r",? (?:and then|and also|as well as|along with|and|then) |, ")
_RUN = re.compile("[a-z0-9]+")
_TITLE_WORD = re.compile(r"\b[A-Z][a-z]+\b")
# A capital within a sentence starts a name, which is no typo.
_PLAIN_WORD = re.compile(rf"(?:^[A-Z]|(?<![\w./@#-])[a-z])[a-z]{{{MIN_TYPO_CHARS - 1},23}}(?![\w/@-]|\.\w)")


@dataclass(frozen=True, slots=True)
class Query:
    """Each list has an entry for the whole query and then, if it holds several, for each task."""

    texts: list[str]
    # A term for each word that is no stop word. It is empty if no tool has it.
    terms: list[list[str]]
    # The terms that those may mean, by the thesaurus, and that some tool has.
    related: list[list[str]]
    # The backends that the text names.
    backends: list[list[str]]
    # What the text asks to be done, as the bits of `text.actions`.
    actions: list[int]
    questions: list[bool]
    # How rare each of the terms is among the tools.
    idf: dict[str, float]


class Task(NamedTuple):
    written: str
    # The same without names and values.
    topic: str


class QueryReader:
    def __init__(self, corpora: Sequence[Corpus], is_word: Callable[[str], bool]) -> None:
        """The corpora count as one catalog. `is_word` knows words that the catalog may lack."""
        self._corpora, self._is_word = corpora, is_word

    def tasks(self, text: str) -> list[Task]:
        """There is always at least one."""
        text = without_quotations(_shortened(text))
        english = in_english(text, self._is_topic, self._is_known)
        # What is left of another language is no typo.
        text = _PLAIN_WORD.sub(self._corrected, text, MAX_KEYWORDS) if english == text else english
        tasks: list[Task] = []
        for sentence in sentences(text):
            # A clause of one word, as in "start and stop a server", is no task of its own.
            said = 0
            for written in _CONJUNCTION.split(sentence):
                clause = Task(written, without_values(written, self._is_topic))
                size = len(keywords(clause.topic))
                if said and min(size, said) < 2:
                    tasks[-1] = _together([tasks[-1], clause], ", ")
                    said += size
                elif size:
                    tasks.append(clause)
                    said = size
        step = -(-len(tasks) // MAX_TASKS) or 1
        joined = [_together(tasks[at : at + step], " ") for at in range(0, len(tasks), step)]
        return joined or [Task(text, text)]

    def query(self, tasks: Sequence[Task], additions: Sequence[Addition], *, thesaurus: bool = True) -> Query:
        """An addition joins the first task that holds its token, or else the last task."""
        added: list[dict[str, None]] = [{} for _ in tasks]
        for one in additions:
            added[next((at for at, task in enumerate(tasks) if one.token in task.written), -1)][one.words] = (
                None
            )
        texts, said, backends = [], [], []
        for task, more in zip(tasks, added, strict=True):
            texts.append(" ".join([task.topic, *more]))
            named = self._backends(" ".join([task.written, *more]))
            own = terms(task.topic)[: MAX_KEYWORDS // len(tasks)] + terms(" ".join(more))
            own += [term for backend in named for term in terms(backend) if term not in own]
            said.append(own)
            backends.append(named)
        size = sum(map(len, self._corpora))
        related = [related_terms(own) if thesaurus else [] for own in said]
        counts = {term: self._frequency(term) for term in chain(*said, *related)}
        idf = {term: math.log1p((size - n + 0.5) / (n + 0.5)) for term, n in counts.items() if n}
        said = [[term if term in idf else "" for term in own] for own in said]
        related = [[term for term in some if term in idf] for some in related]
        actions = [actions_asked(task.topic) for task in tasks]
        questions = [is_question(task.topic) for task in tasks]
        if len(tasks) == 1:
            return Query(texts, said, related, backends, actions, questions, idf)
        return Query(
            [" ".join(texts), *texts],
            _with_whole(said),
            _with_whole(related),
            _with_whole(backends),
            [actions[0], *actions],
            [all(questions), *questions],
            idf,
        )

    def _frequency(self, term: str) -> int:
        return sum(int(one.frequency[number]) for one in self._corpora if (number := one.term_id(term)))

    def _is_topic(self, word: str) -> bool:
        return any(one.is_headline(stem(word)) for one in self._corpora)

    def _is_known(self, word: str) -> bool:
        return any(map(self._frequency, terms(word))) and not word.isascii()

    def _backends(self, text: str) -> list[str]:
        """A name may be written apart or together, and a short one may be the initials of a longer one."""
        said = _RUN.findall(text.lower())[:MAX_KEYWORDS]
        initials = [word[0].lower() for word in _TITLE_WORD.findall(text)[:MAX_KEYWORDS]]
        names = [*said, *_joined(said, 2), *_joined(said, 3), *_joined(initials, 3), *_joined(initials, 4)]
        spellings = [one.backends_spelled for one in self._corpora]
        found = {backend for known in spellings for name in known.keys() & names for backend in known[name]}
        return sorted(found)[:MAX_TASKS]

    def _corrected(self, match: re.Match[str]) -> str:
        word = match[0].lower()
        if word in STOP_WORDS or self._frequency(stem(word)) or self._is_word(word):
            return match[0]
        edits = _edits(word)
        near = (edit for one in self._corpora for edit in one.spellings.keys() & edits)
        options = [(count, edit) for edit in near if (count := self._frequency(stem(edit)))]
        return max(options, default=(0, match[0]))[1]


def _shortened(text: str) -> str:
    """The start of each of a long text's equal parts, and its end, where a request often stands."""
    if len(text) <= MAX_READ_CHARS:
        return text
    size, step = MAX_READ_CHARS // MAX_TASKS, len(text) // (MAX_TASKS - 1)
    return "\n".join(
        [*(text[part * step : part * step + size] for part in range(MAX_TASKS - 1)), text[-size:]]
    )


def _together(tasks: Sequence[Task], separator: str) -> Task:
    return Task(*map(separator.join, zip(*tasks, strict=True)))


def _with_whole(tasks: list[list[T]]) -> list[list[T]]:
    return [list(chain.from_iterable(tasks)), *tasks]


def _joined(parts: list[str], size: int) -> Iterator[str]:
    return map("".join, zip(*(parts[at:] for at in range(size)), strict=False))


def _edits(word: str) -> list[str]:
    """Every word that one slip of the fingers turns into this one."""
    edits = []
    for at in range(len(word) + 1):
        head, tail = word[:at], word[at:]
        edits += [head + tail[1:], head + tail[1:2] + tail[:1] + tail[2:]]
        edits += [head + letter + rest for letter in string.ascii_lowercase for rest in (tail, tail[1:])]
    return edits

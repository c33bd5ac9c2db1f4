"""Reads a query: corrects its typos, and splits it into the tasks that it holds."""

import re
import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

from retrieval_svc.index.corpus import Corpus
from retrieval_svc.text.analysis import STOP_WORDS, keywords, sentences, stem

T = TypeVar("T")

# A task may come with a whole document pasted into it. This bounds the time that reading it takes.
MAX_QUERY_CHARS = 100_000
# Each task costs a run of the model and a search of each engine. Further ones are joined to their neighbours.
MAX_TASKS = 8
# Bounds the tables of tools by terms that one search builds.
MAX_KEYWORDS = 256
# A shorter word is one edit away from too many others.
MIN_TYPO_CHARS = 4

_CONJUNCTION = re.compile(r",? (?:and then|and also|as well as|along with|and|then) |, ")
_RUN = re.compile("[a-z0-9]+")
_TITLE_WORD = re.compile(r"\b(?:[A-Z][a-z]+|v\d+)\b")
_PLAIN_WORD = re.compile(rf"(?<![\w./@-])[A-Za-z][a-z]{{{MIN_TYPO_CHARS - 1},23}}(?![\w/@-]|\.\w)")


@dataclass(frozen=True, slots=True)
class Query:
    """Each list has an entry for the whole query and then, if it holds several, for each task."""

    texts: list[str]
    # Without stop words.
    keywords: list[list[str]]
    # The corpus's number for each of those, or 0.
    terms: list[list[int]]
    # The corpus's numbers of the backends that it names.
    backends: list[list[int]]


def parse(text: str, added: str, corpus: Corpus, is_word: Callable[[str], bool]) -> Query:
    """`added` holds words from rewrite rules, and `is_word` knows words that the catalog may lack."""
    text = _PLAIN_WORD.sub(lambda match: _corrected(match[0], corpus, is_word), text, MAX_KEYWORDS)
    tasks = _tasks(text)
    texts = [*tasks, *filter(None, [added])] if len(tasks) > 1 else [f"{text} {added}".strip()]
    said = [keywords(text)[: MAX_KEYWORDS // len(texts)] for text in texts]
    backends = [_backends(text, corpus) for text in texts]
    terms = [[corpus.term_id(stem(word)) for word in text] for text in said]
    for own, named in zip(terms, backends, strict=True):
        own += [term for backend in named for term in corpus.backend_terms[backend] if term not in own]
    if len(texts) == 1:
        return Query(texts, said, terms, backends)
    return Query([text, *texts], _with_whole(said), _with_whole(terms), _with_whole(backends))


def _with_whole(tasks: list[list[T]]) -> list[list[T]]:
    return [list(chain.from_iterable(tasks)), *tasks]


def _backends(text: str, corpus: Corpus) -> list[int]:
    """A name may be written apart or together, and a short one may be the initials of a longer one."""
    said = _RUN.findall(text.lower())[:MAX_KEYWORDS]
    initials = [(word if word[-1].isdigit() else word[0]).lower() for word in _TITLE_WORD.findall(text)]
    names = [*said, *_joined(said, 2), *_joined(said, 3), *_joined(initials, 3), *_joined(initials, 4)]
    spelled = corpus.backends_spelled
    return sorted({backend for name in spelled.keys() & names for backend in spelled[name]})[:MAX_TASKS]


def _joined(parts: list[str], size: int) -> Iterator[str]:
    return map("".join, zip(*(parts[at:] for at in range(size)), strict=False))


def _tasks(text: str) -> list[str]:
    tasks: list[str] = []
    for sentence in sentences(text):
        # A clause of one word, as in "start and stop a server", is no task of its own.
        said = 0
        for clause in _CONJUNCTION.split(sentence):
            size = len(keywords(clause))
            if said and min(size, said) < 2:
                tasks[-1] += f", {clause}"
                said += size
            elif size:
                tasks.append(clause)
                said = size
    step = -(-len(tasks) // MAX_TASKS) or 1
    return [" ".join(tasks[at : at + step]) for at in range(0, len(tasks), step)]


def _corrected(written: str, corpus: Corpus, is_word: Callable[[str], bool]) -> str:
    word = written.lower()
    if corpus.term_id(stem(word)) or word in STOP_WORDS or is_word(word):
        return written
    options = [(corpus.term_id(stem(edit)), edit) for edit in corpus.spellings.keys() & _edits(word)]
    return max(((corpus.frequency[term], edit) for term, edit in options if term), default=(0, written))[1]


def _edits(word: str) -> list[str]:
    """Every word that one slip of the fingers turns into this one."""
    edits = []
    for at in range(len(word) + 1):
        head, tail = word[:at], word[at:]
        edits += [head + tail[1:], head + tail[1:2] + tail[:1] + tail[2:]]
        edits += [head + letter + rest for letter in string.ascii_lowercase for rest in (tail, tail[1:])]
    return edits

"""What the rule agent says to a language model, and how it reads the answers."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec

from retrieval_svc.chains.profile import Profile
from retrieval_svc.text import analysis

# A prompt of this size fits the smallest chat models.
NOUNS_PER_PROMPT = 60
MAX_SUMMARY_CHARS = 160
# These bound the work that one answer can cause.
MAX_RULES_PER_ANSWER = 40
MAX_ANSWER_CHARS = 20_000

INSTRUCTIONS = """\
You write rewrite rules for a search engine that finds API tools. When a rule's pattern (RE2, case is \
ignored) matches a query, the rule's words are added to the query. A good rule matches a short term that \
many users type, such as an abbreviation, an id prefix, slang or a synonym, and adds the words that the \
tools use for it. Never copy a whole query into a pattern. Answer with JSON alone, like this:
{"rules": [{"pattern": "\\\\bPRs?\\\\b", "words": "pull request"}, \
{"pattern": "\\\\binv-\\\\d+", "words": "invoice"}]}"""

_FLAT_OBJECT = re.compile(r'\{(?:\s*+"\w++"\s*+:\s*+"(?:[^"\\]|\\.)*+"\s*+,?)++\s*+\}')
_ESCAPE = re.compile(r"\\(.)")


@dataclass(frozen=True)
class Proposal:
    pattern: str
    words: str


def about_catalog(backend: str, profiles: Sequence[Profile]) -> Iterator[str]:
    """One question for each page of the backend's nouns."""
    nouns = sorted({" ".join(profile.noun) for profile in profiles if profile.noun})
    for start in range(0, len(nouns), NOUNS_PER_PROMPT):
        page = ", ".join(nouns[start : start + NOUNS_PER_PROMPT])
        yield (
            f'The tools of the service "{backend}" act on: {page}.\n'
            "Which abbreviations, id prefixes and other names do people use for these? Write a rule for each."
        )


def summary_of(profile: Profile) -> str:
    first = "".join(analysis.sentences(profile.description)[:1])[:MAX_SUMMARY_CHARS]
    return first or " ".join(profile.words)


def about_miss(query: str, wanted: Sequence[Profile], found: Sequence[str], refused: Sequence[str]) -> str:
    lines = [f"Query: {query}", "The search missed:"]
    lines += [f"- {profile.tool.listed}: {summary_of(profile)}" for profile in wanted]
    lines.append(f"It found instead: {', '.join(found[:3]) or 'nothing'}")
    if refused:
        lines += ["These rules were tried and dropped:", *(f"- {reason}" for reason in refused)]
    return "\n".join([*lines, "Write rules that would fix this query and others like it."])


def read_answer(answer: str) -> list[Proposal]:
    """Every `{"pattern", "words"}` object in it. Models wrap JSON in prose and fences, or cut it short."""
    proposals = []
    for match in _FLAT_OBJECT.finditer(answer, 0, MAX_ANSWER_CHARS):
        # A model that writes "\b" or "\d" with one backslash means the pattern's escape, not JSON's.
        escaped = _ESCAPE.sub(lambda one: one[0] if one[1] in '\\"/u' else "\\" + one[0], match[0])
        with contextlib.suppress(msgspec.DecodeError):
            proposals.append(msgspec.json.decode(escaped, type=Proposal))
    return proposals[:MAX_RULES_PER_ANSWER]

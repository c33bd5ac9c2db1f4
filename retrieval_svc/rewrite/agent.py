"""Learns rewrite rules with a language model, and trusts the model with nothing but ideas.

The model sees each backend's nouns and, if there are labelled queries, the misses of half of them. A rule
that it proposes counts for that backend alone, and is kept unless it does harm. It is tried on every labelled
query that it matches, and on the tools' own summaries, each of which should find its tool. Rules are tried
one at a time on top of those already kept, so that the promise holds for them together too.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from retrieval_svc.chains.profile import Profile
from retrieval_svc.rewrite import proposals
from retrieval_svc.rewrite.proposals import Proposal
from retrieval_svc.rewrite.rules import RuleSet, compiles
from toolway.errors import UserError
from toolway.v1.knowledge_pb2 import RewriteRule

# A rule is a term and its meaning. Anything longer is a memorised query, or a description in disguise.
MAX_PATTERN_CHARS = 200
MAX_WORDS = 8
# The last few are enough to steer the next attempt.
REMEMBERED_REFUSALS = 5
# A rule is tried on at most this many of the summaries that it matches, which bounds the time of a run.
TRIED_SUMMARIES = 12

# The names that a query finds, best first, with these rules on top of those in force.
Search = Callable[[str, Sequence[RewriteRule]], Sequence[str]]
# A model's answer to its instructions and a question.
Ask = Callable[[str, str], str]


@dataclass(frozen=True)
class Case:
    query: str
    relevant: frozenset[str]


@dataclass(frozen=True, order=True)
class Score:
    recall: float
    # One over the rank of the first relevant tool.
    first: float


@dataclass
class Outcome:
    # Each with the held-out queries that it helps, if any.
    kept: list[tuple[RewriteRule, list[str]]] = field(default_factory=list)
    # Each with the reason.
    dropped: list[tuple[Proposal, str]] = field(default_factory=list)
    questions: int = 0
    held_out: int = 0
    # Mean recall of the held-out queries, if there are any.
    before: float = 0
    after: float = 0
    interruption: str = ""


def split(cases: Iterable[Case]) -> tuple[list[Case], list[Case]]:
    """The half to show and the half to hold out. A repeated query is one query, so it is never in both."""
    merged: dict[str, Case] = {}
    for case in cases:
        key = " ".join(case.query.casefold().split())
        merged[key] = Case(case.query, case.relevant | merged.get(key, case).relevant)
    ordered = [merged[key] for key in sorted(merged, key=lambda key: hashlib.sha256(key.encode()).digest())]
    return ordered[::2], ordered[1::2]


class Agent:
    def __init__(
        self, profiles: Mapping[str, Profile], cases: Iterable[Case], search: Search, ask: Ask, origin: str
    ) -> None:
        self._profiles, self._search, self._ask, self._origin = profiles, search, ask, origin
        self._shown, self._held_out = split(cases)
        self._summaries = [
            Case(proposals.summary_of(one), frozenset([name])) for name, one in profiles.items()
        ]
        self._found = {case: search(case.query, ()) for case in (*self._shown, *self._held_out)}
        self._tried: set[tuple[str, Proposal]] = set()
        self._outcome = Outcome(held_out=len(self._held_out), before=self._recall())

    def learn(self, rounds: int, max_questions: int) -> Outcome:
        """If the endpoint fails midway, what was learned until then is the outcome."""
        try:
            self._rounds(rounds, max_questions)
        except UserError as error:
            if not self._outcome.kept:
                raise
            self._outcome.interruption = str(error)
        self._outcome.after = self._recall()
        return self._outcome

    def _rounds(self, rounds: int, max_questions: int) -> None:
        """Asks about each miss, then about the catalog, and then about the misses that remain."""
        refused: dict[Case, list[str]] = defaultdict(list)
        for number in range(rounds):
            for case in self._shown:
                missed = sorted(case.relevant.difference(self._found[case]) & self._profiles.keys())
                for backend, wanted in _by_backend(self._profiles[name] for name in missed).items():
                    if self._outcome.questions < max_questions:
                        recent = refused[case][-REMEMBERED_REFUSALS:]
                        question = proposals.about_miss(case.query, wanted, self._found[case], recent)
                        refused[case] += self._consult(backend, question)
            for backend, question in self._catalog_questions() if number == 0 else ():
                # A quarter of the questions is saved for the later rounds.
                if self._outcome.questions < max_questions * (0.75 if rounds > 1 and self._shown else 1):
                    self._consult(backend, question)

    def _catalog_questions(self) -> Iterable[tuple[str, str]]:
        """The backends that the shown queries ask for most come first."""
        members = _by_backend(self._profiles.values())
        asked: dict[str, int] = defaultdict(int)
        for name in (name for case in self._shown for name in case.relevant if name in self._profiles):
            asked[self._profiles[name].tool.backend] += 1
        for backend in sorted(members, key=lambda backend: (-asked[backend], backend)):
            yield from ((backend, one) for one in proposals.about_catalog(backend, members[backend]))

    def _consult(self, backend: str, question: str) -> list[str]:
        """Tries each rule in the answer. The refusals go back to the model, so they quote no query."""
        self._outcome.questions += 1
        refusals = []
        for proposal in proposals.read_answer(self._ask(proposals.INSTRUCTIONS, question)):
            if (backend, proposal) not in self._tried:
                self._tried.add((backend, proposal))
                if reason := _fault(proposal) or self._try(self._rule(backend, proposal)):
                    self._outcome.dropped.append((proposal, reason))
                    refusals.append(f"{proposal.pattern[:MAX_PATTERN_CHARS]}: it {reason}")
        return refusals

    def _try(self, rule: RewriteRule) -> str:
        """Keeps the rule, or says why not."""
        if any(kept.name == rule.name for kept, _ in self._outcome.kept):
            return "repeats another rule"
        matcher = RuleSet([rule])
        kept = [one for one, _ in self._outcome.kept]
        summaries = [case for case in self._summaries if matcher.matching(case.query)]
        summaries = summaries[:: -(-len(summaries) // TRIED_SUMMARIES) or 1]
        before = {case: found for case, found in self._found.items() if matcher.matching(case.query)}
        before |= {case: self._search(case.query, kept) for case in summaries}
        after = {}
        for case, found in before.items():
            after[case] = self._search(case.query, [*kept, rule])
            old, new = _score(case, found), _score(case, after[case])
            if new.recall < old.recall or new.first < old.first:
                return (
                    "harms a labelled query" if case in self._found else "hides a tool from its own summary"
                )
        helped = [
            case.query
            for case in self._held_out
            if case in after and _score(case, after[case]) > _score(case, before[case])
        ]
        self._found |= {case: found for case, found in after.items() if case in self._found}
        self._outcome.kept.append((rule, helped))
        return ""

    def _rule(self, backend: str, proposal: Proposal) -> RewriteRule:
        pattern = "(?i)" + proposal.pattern.removeprefix("(?i)")
        words = " ".join(proposal.words.split())
        slug = "-".join(re.findall("[a-z0-9]+", words.lower()))[:16].strip("-")
        digest = hashlib.sha256(f"{backend} {pattern} {words}".encode()).hexdigest()[:6]
        name = "-".join(filter(None, ("learned", slug, digest)))
        return RewriteRule(name=name, pattern=pattern, words=words, origin=self._origin, backend=backend)

    def _recall(self) -> float:
        return fmean([_score(case, self._found[case]).recall for case in self._held_out] or [0])


def _by_backend(profiles: Iterable[Profile]) -> dict[str, list[Profile]]:
    members: dict[str, list[Profile]] = {}
    for profile in profiles:
        members.setdefault(profile.tool.backend, []).append(profile)
    return members


def _score(case: Case, found: Sequence[str]) -> Score:
    ranks = [rank for rank, name in enumerate(found, 1) if name in case.relevant]
    return Score(len(ranks) / len(case.relevant), 1 / ranks[0] if ranks else 0)


def _fault(proposal: Proposal) -> str:
    if not 0 < len(proposal.words.split()) <= MAX_WORDS or len(proposal.words) > MAX_PATTERN_CHARS:
        return f"does not add 1 to {MAX_WORDS} words"
    if not (proposal.pattern + " ".join(proposal.words.split())).isprintable():
        return "holds a control character"
    if len(proposal.pattern) > MAX_PATTERN_CHARS or not compiles(f"(?i){proposal.pattern}"):
        return f"is not an RE2 pattern of at most {MAX_PATTERN_CHARS} characters"
    if RuleSet([RewriteRule(pattern=proposal.pattern)]).matching(""):
        return "matches every query"
    return ""

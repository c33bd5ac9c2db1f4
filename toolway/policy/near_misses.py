"""Tells a misspelt name in a rule from one that is given in advance.

A rule that holds callers back fails open when its pattern or group matches nothing. Naming what does not
exist yet is legitimate, though. A name counts as misspelt if it matches nothing but would match with one
letter of one word changed, or with its words joined in another way. So does a pattern that is two run
together, or that stands in a word processor's quotes.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

from toolway.catalog import Catalog, Tool
from toolway.cluster.restrictions import resources, restricts
from toolway.cluster.snapshot import Snapshot
from toolway.policy.patterns import PROMPT, RESOURCE, Pattern, Patterns, Shelf, Target
from toolway.v1.access_pb2 import Policy

# Shorter words that differ in one letter are mostly other words, such as `get` and `git`.
MIN_LETTERS = 4
# The same holds up to this length for words that start differently, such as `drop` and `crop`.
MIN_LETTERS_FOR_ANY_START = 6
# Each word of a pattern is compared with every known word, and no tool has a name this long.
MAX_PATTERN_CHARACTERS = 200

_JOINT = re.compile(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|[-./: ]")
_STRAY = re.compile(r"[\s,;\u2018\u2019\u201c\u201d]+")
_WORD = re.compile(r"[^\W\d_]+")


def _spaced(name: str) -> str:
    """With the words in lower case, and joined by underscores."""
    return _JOINT.sub("_", name).casefold()


def _is_typo(one: str, other: str) -> bool:
    """Whether a letter was added, dropped or replaced, or two were swapped."""
    short, long = sorted((one, other), key=len)
    least = MIN_LETTERS if one[0] == other[0] else MIN_LETTERS_FOR_ANY_START
    if one == other or len(long) < MIN_LETTERS or len(long) - len(short) > 1:
        return False
    at = next((at for at, letter in enumerate(short) if letter != long[at]), len(short))
    if short[at:] == long[at : at + 2][::-1] + long[at + 2 :]:
        return True
    return len(long) >= least and short[at + (len(short) == len(long)) :] == long[at + 1 :]


class Spellings:
    """Names that exist."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_spaced: dict[str, list[str]] = defaultdict(list)
        for name in names:
            self._by_spaced[_spaced(name)].append(name)
        self._sorted = sorted(self._by_spaced)
        self._words = sorted(set(_WORD.findall(" ".join(self._sorted))))

    def near(self, text: str) -> list[str]:
        """The names that a pattern would match after one correction."""
        whole = self._corrections(_spaced(text)) if len(text) <= MAX_PATTERN_CHARACTERS else ()
        parts = (_spaced(part) for part in _STRAY.split(text) if "__" in part and part != text)
        for corrected in chain(whole, parts):
            if places := Pattern(corrected).among(self._sorted):
                return [name for place in places for name in self._by_spaced[self._sorted[place]]]
        return []

    def _corrections(self, text: str) -> Iterator[str]:
        yield text
        for word in _WORD.finditer(text):
            for known in self._words:
                if _is_typo(word[0], known):
                    yield text[: word.start()] + known + text[word.end() :]
        for joint in re.finditer(r"_+", text):
            yield text[: joint.start()] + ("_" if joint[0] == "__" else "__") + text[joint.end() :]


class Offer:
    """The tools and prompts of some catalogs, by backend."""

    def __init__(self, catalogs: Mapping[str, Catalog]) -> None:
        self._catalogs = catalogs
        self._shelves: dict[str, Shelf] = defaultdict(Shelf)
        for backend, catalog in catalogs.items():
            self._shelves[backend] += catalog.tools

    def _prompts(self, backend: str) -> Iterator[Target]:
        return (Target(PROMPT, backend, prompt.get("name", "")) for prompt in self._catalogs[backend].prompts)

    @cached_property
    def _spellings(self) -> Spellings:
        tools = (Target.of(tool) for shelf in self._shelves.values() for tool in shelf)
        targets = chain(tools, *map(self._prompts, self._catalogs))
        return Spellings(name for target in targets for name in names_of(target))

    def lacks(self, text: str) -> bool:
        """Resources are never known in advance, so no pattern that could match one is lacking."""
        pattern = Pattern(text, loose=True)
        if RESOURCE in pattern.kinds:
            return False
        backends = filter(pattern.touches, self._catalogs)
        if PROMPT in pattern.kinds:
            return not any(map(Patterns([text], loose=True).match, chain(*map(self._prompts, backends))))
        return all(next(self._shelves[each].matching(pattern, True), None) is None for each in backends)

    def near(self, text: str) -> list[str]:
        """What a pattern nearly matches. It is empty for a pattern that does match."""
        return self._spellings.near(text.removeprefix("tool:")) if self.lacks(text) else []


def backend_in(text: str) -> str:
    """The part of a pattern, or of a full name, that names the backend."""
    return text.partition("__")[0].rpartition(":")[2]


def names_of(target: Target) -> set[str]:
    """As a pattern would give them."""
    if target.tool is None:
        return {f"{target.kind}:{target.backend}__{target.name}"}
    return {*target.exact_names(), f"{target.backend}__{target.tool.source}"}


class Miss(NamedTuple):
    # The resource, such as `policies/readers`.
    title: str
    text: str
    near: Sequence[str]

    def __str__(self) -> str:
        hint = f" Did you mean {min(self.near)!r}?" if self.near else ""
        place = " on the rule that has that name" if self.title.startswith("identities/") else ""
        return (
            f"{self.text!r} matches nothing.{hint} If it is meant as written, set `in_advance: true`{place}."
        )


def held_back(rule: Any) -> Sequence[str]:
    """The patterns of a rule that must match something to protect it."""
    if getattr(rule, "in_advance", True):
        return ()
    patterns: Sequence[str] = rule.deny if isinstance(rule, Policy) else rule.tools
    return patterns


def misspelt(before: Snapshot, after: Snapshot) -> Iterator[Miss]:
    """The near misses that a change brings about. One that was there before stands in no change's way."""
    yield from _misspelt_subjects(before, after)
    former, new_backends = dict(resources(before)), after.backends.keys() - before.backends.keys()
    offer, backends = Offer(after.catalogs), Spellings(f"{name}__" for name in after.backends)
    for title, rule in resources(after):
        had = held_back(former.get(title))
        # No team's rule keeps another's backend from being added.
        meets_new_backends = new_backends and not rule.metadata.delegated
        for text in (text for text in held_back(rule) if text not in had or meets_new_backends):
            backend, near = backend_in(text), offer.near(text)
            if backend in after.backends:
                near = [name for name in near if backend_in(name) == backend]
            elif not (near or any(map(Pattern(text, loose=True).touches, after.backends))):
                near = [f"{name}*" for name in backends.near(f"{backend}__")]
            if near := [name for name in near if text not in had or backend_in(name) in new_backends]:
                yield Miss(title, text, near)


def missed_in(snapshot: Snapshot, backend: str, catalog: Catalog) -> Iterator[Miss]:
    """For tools that no apply has seen. The caller checks whether a pattern matches another backend's."""
    offer = Offer({backend: catalog})
    for title, rule in resources(snapshot):
        for text in held_back(rule):
            if Pattern(text, loose=True).touches(backend) and (near := offer.near(text)):
                yield Miss(title, text, near)
    for name, toolset in snapshot.toolsets.items():
        if not toolset.in_advance and any(Pattern(text).touches(backend) for text in toolset.tools):
            for text in (text for text in toolset.exclude if Pattern(text, loose=True).touches(backend)):
                if (near := offer.near(text)) or (backend_in(text) == backend and offer.lacks(text)):
                    yield Miss(f"toolsets/{name}", text, near)


def without_missed(snapshot: Snapshot, backend: str, catalog: Catalog) -> list[Tool]:
    """The tools of a caller's own list, less those that a misspelt pattern was meant to hold back."""
    misses = (miss for miss in missed_in(snapshot, backend, catalog) if miss.near)
    meant = {name for miss in misses if Offer(snapshot.catalogs).lacks(miss.text) for name in miss.near}
    return [tool for tool in catalog.tools if not meant or meant.isdisjoint(names_of(Target.of(tool)))]


def _misspelt_subjects(before: Snapshot, after: Snapshot) -> Iterator[Miss]:
    """Each group or scope that is new in a rule or an identity, and that nearly joins the two."""

    def held_by(identity: Any) -> Iterator[str]:
        return chain((f"group:{g}" for g in identity.groups), (f"scope:{s}" for s in identity.scopes))

    def near(subject: str, known: Spellings) -> list[str]:
        return [name for name in known.near(subject) if name.startswith(subject.partition(":")[0])]

    rules, former = dict(resources(after)), dict(resources(before))
    strict = {title: rule for title, rule in rules.items() if restricts(rule) and not rule.in_advance}
    added = [
        (title, subject)
        for title, rule in strict.items()
        if rule is not former.get(title)
        for subject in rule.subjects
        if subject.startswith(("group:", "scope:"))
        and subject not in getattr(former.get(title), "subjects", ())
    ]
    if added:
        known = {subject for identity in after.identities.values() for subject in held_by(identity)}
        known.update(subject for rule in rules.values() if not restricts(rule) for subject in rule.subjects)
        spellings = Spellings(known)
        for title, subject in added:
            if subject not in known and (meant := near(subject, spellings)):
                yield Miss(title, subject, meant)
    changed = (new for name, new in after.identities.items() if new is not before.identities.get(name))
    given = {subject: identity.name for identity in changed for subject in held_by(identity)}
    for rule in rules.values():
        for subject in (*rule.subjects, *getattr(rule, "by", ())):
            given.pop(subject, None)
    spellings = Spellings(subject for rule in strict.values() for subject in rule.subjects if given)
    for subject, name in given.items():
        if meant := near(subject, spellings):
            is_read = any(subject.partition(":")[2] in getattr(rule, "when", "") for rule in rules.values())
            if not (is_read or any(subject in held_by(each) for each in before.identities.values())):
                yield Miss(f"identities/{name}", subject, meant)

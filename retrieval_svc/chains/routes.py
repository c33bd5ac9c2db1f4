"""What a REST operation's method and path say that it does, and to what."""

import re
from itertools import pairwise

import msgspec

from retrieval_svc.text import analysis
from retrieval_svc.text.grammar import (
    CREATING,
    ONES_OWN,
    READING,
    SEARCHING,
    VERBS,
    Words,
    singular,
    words_of,
)

# Stands for a parameter in a shape. Its name differs between the operations on one resource.
PARAMETER = "{}"

_FORMAT = re.compile(r"(?:[./](?:json|xml)|\.\{\w+\})?/?(?:[#?].*)?$")
# Dots and colons divide a path too, as in "/users.list" and "/jobs/{id}:cancel".
_SEGMENT = re.compile(r"\{[^{}/]*\}|[\w-]+")
# A segment that says nothing of what lies under it.
_PREFIX = re.compile(r"v?\d|(?:apis?|rest)$")


class Route(msgspec.Struct, frozen=True, gc=False):
    method: str
    segments: tuple[str, ...]
    # The segments, with PARAMETER in the place of each parameter.
    shape: tuple[str, ...]
    # The path is a procedure's name, as "/users.list" is.
    procedure: bool

    @classmethod
    def of(cls, method: str, path: str) -> "Route":
        path = _FORMAT.sub("", path, count=1)
        segments = tuple(one for one in _SEGMENT.findall(path) if one[0] == "{" or analysis.words(one))
        shape = tuple(PARAMETER if one[0] == "{" else one for one in segments)
        last = path.rpartition("/")[2]
        return cls(method.upper(), segments, shape, "." in last.strip(".") and "{" not in last)

    @property
    def ends_in_parameter(self) -> bool:
        return self.shape[-1:] == (PARAMETER,)

    def place_of(self, parameter: str) -> int | None:
        segment = f"{{{parameter}}}"
        return self.segments.index(segment) if segment in self.segments else None

    def above(self, noun: Words) -> frozenset[Words] | None:
        """The fixed segments before the one that names `noun`, or None if no segment does."""
        fixed = [words_of(one) for one in self.shape if one != PARAMETER and not _PREFIX.match(one)]
        at = next((at for at in reversed(range(len(fixed))) if fixed[at][-len(noun) :] == noun), None)
        if at is None:
            return None
        # The caller's own things, as in /users/me/teams, are no other kind of thing.
        return frozenset(fixed[:at] if ONES_OWN.isdisjoint(self.segments) else ())

    def qualifier(self, noun: Words) -> Words:
        """The segment that narrows `noun` from right before it, as "incident" does in /incidents/types."""
        for before, segment in reversed(list(pairwise(self.shape))):
            if words_of(segment)[-len(noun) :] == noun:
                # In /user/teams, "user" is the caller.
                is_own = before == "user" or not ONES_OWN.isdisjoint(self.segments)
                return () if is_own or before in VERBS or _PREFIX.match(before) else words_of(before)
        return ()

    def verb_and_noun(self, verb: str, phrase: list[str]) -> tuple[str, list[str]]:
        """Corrects what was read from the operation's name, which is often made from its method and path."""
        fixed = [analysis.words(one) for one in self.shape if one != PARAMETER and not _PREFIX.match(one)]
        if not fixed or (fixed == [[verb]] and verb in SEARCHING and phrase):
            return verb, phrase
        last, one_thing = fixed[-1], self.ends_in_parameter
        plural = singular(last[-1]) != last[-1]
        if len(fixed) > 1 and len(last) == 1 and last[0] in ONES_OWN:
            last, one_thing = fixed[-2], True
        elif len(fixed) > 1 and self.procedure and last[0] in VERBS and plural:
            return last[0], last[1:]
        elif len(fixed) > 1 and (not plural if self.procedure else len(last) == 1 and last[0] in VERBS):
            return last[0], fixed[-2] if last[0] in READING else [*map(singular, fixed[-2])]
        if one_thing:
            return ("update" if verb == "post" else verb), [*map(singular, last)]
        if last[0] in VERBS and len(last) > 1 and not plural:
            return verb, phrase
        if self.method == "POST" and verb not in READING:
            collection = plural and last[0] not in ("add", "remove", "set")
            creates = collection or verb in CREATING or (verb, *last) == ("add", *phrase)
            verb = "create" if creates else "update"
        return verb, last


def detours(one: Route | None, other: Route | None, noun: Words) -> int:
    """How many segments lead to `noun` in the other path that the first one lacks."""
    if one is None or other is None:
        return 0
    return len((other.above(noun) or frozenset()).difference(map(words_of, one.shape)))


def are_rivals(one: Route | None, other: Route | None, noun: Words) -> bool:
    """Whether two paths mean different things by one noun, as /tax/entries and /bank/entries do."""
    if one is None or other is None:
        return False
    first, second = one.above(noun), other.above(noun)
    return first is not None and second is not None and not (first <= second or second <= first)

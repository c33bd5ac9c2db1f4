"""Name patterns, and the forms of a name that they are tried on.

`*` stands for any run of characters and nothing else is special. An allow is tried on exact names.
A deny is also tried on every other spelling that could reach the same thing, ignoring case.
"""

import re
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple
from unicodedata import normalize
from urllib.parse import unquote

from toolway.catalog import Tool
from toolway.policy import uris

TOOL, PROMPT, RESOURCE = KINDS = ("tool", "prompt", "resource")
# Indexing this many takes under a millisecond.
TOOLS_PER_STEP = 500
# The values of `Shelf.hints`.
HINT_KINDS = 16
_UNLISTABLE = re.compile(r"[^A-Za-z0-9_-]")


class Target(NamedTuple):
    """A tool, prompt or resource, as patterns and conditions see it."""

    kind: str
    backend: str
    name: str
    tool: Tool | None = None

    @classmethod
    def of(cls, tool: Tool) -> "Target":
        return cls(TOOL, tool.backend, tool.name, tool)

    def exact_names(self) -> tuple[str, ...]:
        full = f"{self.backend}__{self.name}"
        return (full, self.tool.listed) if self.tool and self.tool.listed not in ("", full) else (full,)

    def loose_names(self) -> set[str]:
        names = {self.name}
        if self.tool:
            names.add(self.tool.source)
            names.update([_UNLISTABLE.sub("_", name) for name in names])
        elif self.kind == RESOURCE:
            names = uris.spellings(self.name)
        return {_folded(name) for name in (*self.exact_names(), *(f"{self.backend}__{n}" for n in names))}


def _folded(name: str) -> str:
    return normalize("NFC", name).casefold()


class Pattern:
    __slots__ = ("_head", "_middle", "_tail", "kinds", "text", "whole")

    def __init__(self, text: str, *, loose: bool = False) -> None:
        self.text = text
        kind, colon, glob = text.partition(":")
        if not colon or kind not in KINDS:
            kind, glob = "", text
        # It covers everything of the backends that it touches, whatever the name.
        self.whole = glob == "*" or glob.partition("__")[2] == "*"
        self.kinds = (kind,) if kind else KINDS if self.whole else (TOOL,)
        self._head, *rest = (_folded(glob) if loose else glob).split("*")
        self._tail = rest.pop() if rest else None
        self._middle = rest

    def matches(self, name: str) -> bool:
        """Takes each piece at its first place, so no name makes it slow."""
        if self._tail is None:
            return name == self._head
        if not name.startswith(self._head):
            return False
        at = len(self._head)
        for piece in self._middle:
            if (at := name.find(piece, at)) < 0:
                return False
            at += len(piece)
        return name.endswith(self._tail, at)

    def among(self, names: Sequence[str]) -> list[int]:
        """The places of those that match. `names` are sorted, so only those with its start are tried."""
        start, end = (bisect_left(names, self._head + more) for more in ("", "\U0010ffff"))
        longest = max((*self._middle, self._tail or ""), key=len)
        return [at for at in range(start, end) if longest in names[at] and self.matches(names[at])]

    def touches(self, backend: str) -> bool:
        """Whether it could match anything of this backend."""
        prefix = f"{backend}__"
        if self.whole:
            return self.matches(prefix)
        return self._head.startswith(prefix) or (self._tail is not None and prefix.startswith(self._head))


class Patterns:
    """A list of patterns, sorted by backend as backends are asked about."""

    __slots__ = ("_by_backend", "_loose", "all")

    def __init__(self, texts: Iterable[str], *, loose: bool = False) -> None:
        self.all = [Pattern(text, loose=loose) for text in texts]
        if loose:
            self.all += [Pattern(unquote(p.text), loose=True) for p in self.all if "%" in p.text]
        self._loose = loose
        self._by_backend: dict[tuple[str, str], list[Pattern]] = {}

    def touching(self, kind: str, backend: str) -> list[Pattern]:
        found = self._by_backend.get((kind, backend))
        if found is None:
            found = self._by_backend[kind, backend] = [
                pattern for pattern in self.all if kind in pattern.kinds and pattern.touches(backend)
            ]
        return found

    def cover(self, kind: str, backend: str) -> bool:
        return any(pattern.whole for pattern in self.touching(kind, backend))

    def match(self, target: Target) -> Pattern | None:
        patterns = self.touching(target.kind, target.backend)
        whole = next((pattern for pattern in patterns if pattern.whole), None)
        if whole or not patterns:
            return whole
        if target.kind == RESOURCE and uris.climbs(target.name):
            return patterns[0] if self._loose else None
        names = target.loose_names() if self._loose else target.exact_names()
        for pattern in patterns:
            if any(map(pattern.matches, names)) and (self._loose or _stays_within(pattern, target)):
                return pattern
        return None


def _stays_within(pattern: Pattern, target: Target) -> bool:
    """`file:///key#.md` ends like an allowed URI and is not one."""
    if target.kind != RESOURCE:
        return True
    marks = "".join(mark for mark in "?#" if mark not in pattern.text)
    return pattern.matches(f"{target.backend}__{uris.without(target.name, marks)}")


class Shelf(list[Tool]):
    """One backend's tools, with their names in sorted order once a pattern needs them."""

    def __init__(self) -> None:
        self._indexes: dict[bool, tuple[list[str], Sequence[int]]] = {}

    @cached_property
    def hints(self) -> bytes:
        """For each tool, a number that is equal where only the names tell tools apart."""
        return bytes(t.read_only + 2 * t.destructive + 4 * t.idempotent + 8 * t.connects for t in self)

    def matching(self, pattern: Pattern, loose: bool) -> Iterator[int]:
        """The places of the tools that match."""
        for _ in self.indexing(loose):
            pass
        known, places = self._indexes[loose]
        return map(places.__getitem__, pattern.among(known))

    def indexing(self, loose: bool) -> Iterator[None]:
        """Builds the index if there is none, in short steps."""
        if loose in self._indexes:
            return
        known: list[str] = []
        places = array("I")
        for place, tool in enumerate(self):
            full = f"{tool.backend}__{tool.name}"
            if tool.listed == full and tool.source == tool.name:
                names: Iterable[str] = (_folded(full) if loose else full,)
            else:
                names = Target.of(tool).loose_names() if loose else Target.of(tool).exact_names()
            for name in names:
                known.append(name)
                places.append(place)
            if not (len(self) - 1 - place) % TOOLS_PER_STEP:
                yield
        order = sorted(range(len(known)), key=known.__getitem__)
        yield
        self._indexes[loose] = [known[at] for at in order], array("I", map(places.__getitem__, order))

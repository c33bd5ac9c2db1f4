"""The tools that one caller sees, by backend. Every hint comes from here, so none can name a hidden tool."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import islice

import msgspec

from dataplane.routing.view import View
from toolway.catalog import Tool
from toolway.errors import nearest

# These bound the time that a wrong name can cost.
MAX_NAME_CHARS = 100
MAX_NAMES_COMPARED = 3000
# A name is offered as the one that was meant only if it has this share of the wrong name's letter triples.
MIN_LIKENESS = 0.5
# A parameter is shared if a third of a sample of the backend's tools take it, and at least a few.
SAMPLED_TOOLS = 32
MIN_SHARING_TOOLS = 4


class _Schema(msgspec.Struct):
    properties: dict[str, msgspec.Raw] = {}


class _Definition(msgspec.Struct, rename="camel"):
    input_schema: _Schema


class Inventory:
    def __init__(self, tools: Iterable[Tool]) -> None:
        backends = defaultdict(list)
        for tool in tools:
            backends[tool.backend].append(tool)
        self.backends: dict[str, list[Tool]] = dict(backends)
        self._shared: dict[str, frozenset[str]] = {}

    @classmethod
    def of(cls, view: View) -> "Inventory":
        """Callers with the same rights share one. One with personal tools is too rarely reused to keep."""
        return cls(view.tools()) if view.personal() else view.memo("inventory", lambda: cls(view.tools()))

    def shared_parameters(self, backend: str) -> frozenset[str]:
        """The parameters that say little about any one tool, such as a format or an API version."""
        if backend not in self._shared:
            tools = self.backends.get(backend, [])
            sample = tools[:: len(tools) // SAMPLED_TOOLS + 1]
            counts = Counter(name for tool in sample for name in _parameters(tool))
            least = max(MIN_SHARING_TOOLS, len(sample) / 3)
            self._shared[backend] = frozenset(name for name, count in counts.items() if count >= least)
        return self._shared[backend]

    def backend_meant(self, name: str) -> str:
        """The sentence that suggests a backend in the place of an unknown one, or nothing."""
        name = name[:MAX_NAME_CHARS]
        return nearest(name, _most_alike(name, self.backends, least=0))

    def tool_meant(self, name: str) -> str:
        """The sentence that suggests a tool, for a name that is misspelt or lacks its backend, or nothing."""
        backend, joint, own = name[:MAX_NAME_CHARS].partition("__")
        own = own if joint else backend
        known = self.backends.get(backend) if joint else None
        listed = {tool.name.lower(): tool.listed for tool in known} if known else self._by_own_name
        close = [own.lower()] if own.lower() in listed else _most_alike(own, listed, MIN_LIKENESS)
        return f" Did you mean {listed[close[0]]!r}?" if close else ""

    @cached_property
    def _by_own_name(self) -> dict[str, str]:
        return {tool.name.lower(): tool.listed for tools in self.backends.values() for tool in tools}


def _most_alike(word: str, names: Iterable[str], least: float) -> list[str]:
    """The few names that share the most letter triples with a word. Comparing them all closely is slow."""
    padded = f" {word.lower()} "
    triples = {padded[at : at + 3] for at in range(len(padded) - 2)}

    def likeness(name: str) -> float:
        return 2 * sum(map(f" {name} ".__contains__, triples)) / (len(triples) + len(name))

    scored = heapq.nlargest(8, ((likeness(name), name) for name in islice(names, MAX_NAMES_COMPARED)))
    return [name for score, name in scored if score >= least]


def _parameters(tool: Tool) -> Collection[str]:
    try:
        return msgspec.json.decode(tool.definition, type=_Definition).input_schema.properties
    except msgspec.ValidationError:
        return ()

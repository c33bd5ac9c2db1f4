"""What a backend offers, for a model that does not know which words to search for."""

import re
from collections import Counter
from collections.abc import Sequence

import msgspec

from dataplane.builtins.search.briefs import LONGER_DESCRIPTION_CHARS, brief_of
from dataplane.builtins.search.reply import Entry
from toolway.catalog import Outline, Tool
from toolway.catalog.sentences import opening, sentences_of

# These keep an overview to about a thousand tokens. A backend with no more tools than this lists them too.
MAX_GROUPS = 80
MAX_GROUP_CHARS = 40
MAX_LISTED_TOOLS = 20
OTHER = "(other)"

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z0-9]+")
# A fixed segment of a path that is neither a version nor a date.
_SEGMENT = re.compile(r"(?<=/)(?!v?\d|apis?/)[^/{}.]+")


def overview(backend: str, about: str, tools: Sequence[Tool], shared: frozenset[str]) -> bytes:
    counts = Counter(_groups(tools))
    groups = dict(sorted(counts.most_common(MAX_GROUPS)))
    if rest := len(tools) - sum(groups.values()):
        groups[OTHER] = groups.get(OTHER, 0) + rest
    briefs = [(tool, brief_of(tool.definition, shared)) for tool in tools if len(tools) <= MAX_LISTED_TOOLS]
    reply = {
        "backend": backend,
        "description": opening(sentences_of(about), LONGER_DESCRIPTION_CHARS),
        "count": len(tools),
        "groups": groups,
        "tools": [Entry(tool.listed, brief.description, brief.longer_arguments) for tool, brief in briefs],
    }
    return msgspec.json.encode(reply)


def _groups(tools: Sequence[Tool]) -> list[str]:
    """Each tool's group is its first label that not all the tools have."""
    labels = [_labels(tool) for tool in tools]
    universal = set(labels[0]).intersection(*labels) if len(labels) > 1 else set()
    groups = [next((one[:MAX_GROUP_CHARS] for one in own if one not in universal), OTHER) for own in labels]
    # "Issue" and "issues" are one group.
    names = set(groups)
    return [f"{group}s" if f"{group}s" in names else group for group in groups]


def _labels(tool: Tool) -> list[str]:
    """An operation's tags and then its path. For an MCP tool, the words of its name from the last."""
    if not tool.outline:
        return [word.lower() for word in reversed(_WORD.findall(tool.name))]
    outline = msgspec.msgpack.decode(tool.outline, type=Outline)
    return [*outline.tags, *_SEGMENT.findall(outline.path)]

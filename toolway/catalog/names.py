"""The names that tools have on /mcp."""

import hashlib
import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from toolway.catalog import Tool

# The longest name that every model API takes.
MAX_NAME_CHARACTERS = 64
HASH_CHARACTERS = 6

_UNFIT = re.compile(r"[^A-Za-z0-9_-]")


def assign_names(
    tools: Sequence[Tool], given: Mapping[str, str] | None = None, renamed: Collection[str] = ()
) -> dict[str, str]:
    """Set `listed` on the tools of one backend. Gives every name assigned so far, with its tool's source.

    `given` is the last call's result. A name in it never moves to another tool, even once its own is gone,
    unless an admin asks for just that name: `renamed` holds the names that overrides set.
    """
    owners = dict(given or {})
    held: dict[str, set[str]] = {}
    for name, source in owners.items():
        held.setdefault(source, set()).add(name)
    waiting = []
    for tool in tools:
        mine = held.get(tool.source, ())
        candidates = itertools.islice(_candidates(tool), 4) if mine else ()
        tool.listed = next((name for name in candidates if name in mine), "")
        if not tool.listed:
            waiting.append(tool)
    in_use = {tool.listed for tool in tools}
    # Among newcomers, a name that fits as it stands goes before one that only comes out the same.
    for tool in sorted(waiting, key=lambda tool: (bool(_UNFIT.search(tool.name)), tool.name)):
        taken = in_use if tool.name in renamed else owners
        tool.listed = next(name for name in _candidates(tool) if name not in taken)
        owners[tool.listed] = tool.source
        in_use.add(tool.listed)
    return owners


def _candidates(tool: Tool) -> Iterator[str]:
    plain = _UNFIT.sub("_", f"{tool.backend}__{tool.name}")
    if len(plain) <= MAX_NAME_CHARACTERS:
        yield plain
    for attempt in itertools.count():
        digest = hashlib.sha256(f"{attempt}/{tool.name}".encode(errors="replace")).hexdigest()
        yield f"{plain[: MAX_NAME_CHARACTERS - HASH_CHARACTERS - 1]}_{digest[:HASH_CHARACTERS]}"

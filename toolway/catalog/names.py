"""The names that tools have on /mcp."""

import hashlib
import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from anyascii import anyascii

from toolway.catalog import Tool

# The longest name that every model API takes.
MAX_NAME_CHARACTERS = 64
# Clients put their own prefix before a name, such as `mcp__toolway__`, and the limit above counts that too.
LISTED_CHARACTERS = 48
HASH_CHARACTERS = 6
# The gateway's own tools, which a policy may name.
BUILT_IN_NAMES = (
    "search_tools",
    "describe_tool",
    "call_tool",
    "call_read_only_tool",
    "read_result",
    "run_code",
)

_UNFIT = re.compile(r"[^A-Za-z0-9_-]")
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")
# So many spellings of one name are tried when a tool's stored name is looked for.
_SPELLINGS = 4


def in_ascii(name: str) -> str:
    """Spells the letters of other scripts in Latin ones, so that 订单 is DingDan and счёт is schet."""
    return _NOT_ASCII.sub(lambda run: anyascii(run[0]).replace("'", "").replace("`", ""), name)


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
        candidates = _stored_spellings(tool) if mine else ()
        tool.listed = next((name for name in candidates if name in mine), "")
        if not tool.listed:
            waiting.append(tool)
    in_use = {tool.listed for tool in tools}
    # Among newcomers, a name that fits as it stands goes before one that only comes out the same.
    for tool in sorted(waiting, key=lambda tool: (bool(_UNFIT.search(tool.name)), tool.name)):
        taken, limit = (in_use, MAX_NAME_CHARACTERS) if tool.name in renamed else (owners, LISTED_CHARACTERS)
        tool.listed = next(
            name for name in _candidates(tool, in_ascii(tool.name), limit) if name not in taken
        )
        owners[tool.listed] = tool.source
        in_use.add(tool.listed)
    return owners


def _stored_spellings(tool: Tool) -> Iterator[str]:
    """A store may also hold names of the full length, with an underscore for each letter outside ASCII."""
    for spelling, limit in ((tool.name, MAX_NAME_CHARACTERS), (in_ascii(tool.name), LISTED_CHARACTERS)):
        yield from itertools.islice(_candidates(tool, spelling, limit), _SPELLINGS)


def _candidates(tool: Tool, spelling: str, limit: int) -> Iterator[str]:
    plain = _UNFIT.sub("_", f"{tool.backend}__{spelling}")
    if len(plain) <= limit:
        yield plain
    for attempt in itertools.count():
        digest = hashlib.sha256(f"{attempt}/{tool.name}".encode(errors="replace")).hexdigest()
        yield f"{plain[: limit - HASH_CHARACTERS - 1]}_{digest[:HASH_CHARACTERS]}"

"""Chooses the arguments or properties to list, where a schema has more than its budget can hold."""

import re
from collections import Counter
from collections.abc import Collection, Mapping

from controlplane.openapi.schemas.graph import Use

# What one listed name is taken to cost beside its own length: its quotes and its type.
_STUB_BYTES = 24
# The names by which APIs search, sort and page. A list is of little use without them.
_STEERING = re.compile(
    r"q|query|search|filter|sort|order(ing|by)?|limit|offset|cursor|page|(per|max)?page(size|token)?|fields"
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+|[^\W\d_A-Za-z]+")


def most_useful(members: Mapping[str, Use], required: Collection[str], budget: int) -> set[str]:
    """Every required name, and as many others as `budget` bytes can list.

    Wide schemas are mostly generated, with a dozen variants of each field: `state`, `state__in`,
    `owner__state__in`. So the names with the fewest words go first, and among those the least repeated.
    """
    words = {name: _WORD.findall(name) or [name] for name in members}
    relatives = Counter(each[0] for each in words.values())

    def rank(name: str) -> tuple[bool, bool, bool, int, int]:
        steers = _STEERING.fullmatch("".join(words[name]).lower())
        return (
            name not in required,
            members[name].deprecated,
            not steers,
            len(words[name]),
            relatives[words[name][0]],
        )

    kept = set()
    for name in sorted(members, key=rank):
        budget -= len(name.encode()) + _STUB_BYTES
        if budget < 0 and name not in required:
            break
        kept.add(name)
    return kept

"""The names under which arguments are listed whose own names model APIs refuse, such as `$filter`."""

import hashlib
import re
from collections.abc import Collection

from toolway.catalog.names import MAX_NAME_CHARACTERS, in_ascii

# Dropping these would give `DateSent<` and `DateSent>` one alias.
_SIGNS = {"<=": "_lte", ">=": "_gte", "<": "_lt", ">": "_gt", "!": "_not"}
_FITS = re.compile(rf"[A-Za-z0-9_.-]{{1,{MAX_NAME_CHARACTERS}}}")


def with_hash(name: str, of: str) -> str:
    return f"{name[: MAX_NAME_CHARACTERS - 9]}_{hashlib.sha256(of.encode()).hexdigest()[:8]}"


def aliases_of(names: Collection[str]) -> dict[str, str]:
    """Each alias, with the argument's own name."""
    aliases: dict[str, str] = {}
    for name in names:
        if not _FITS.fullmatch(name):
            alias = _alias(name)
            aliases[with_hash(alias, name) if alias in names or alias in aliases else alias] = name
    return aliases


def _alias(name: str) -> str:
    spelled = re.sub(r"[<>]=?|!", lambda sign: _SIGNS[sign[0]], name)
    safe = re.sub(r"[^A-Za-z0-9.-]+", "_", in_ascii(spelled)).strip("_")
    return safe if _FITS.fullmatch(safe) else with_hash(safe or "argument", name)

"""Writes the shape of a JSON value in few tokens, such as `{id: integer, tags: [string], owner: {…}}`.

Objects are spelled out from the top down for as long as there is room, and the rest stay `{…}`.
An object with the fields of an earlier one is written as `like owner`.
"""

import re
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec

# Objects with fewer fields than this may share their names by chance, so each is spelled out.
MIN_FIELDS_ALIKE = 4
# Bounds the work on a schema that is a list of itself.
MAX_NESTED_LISTS = 4
# Objects further down stay `{…}`, which bounds the recursion that joins the text.
MAX_DEPTH = 32
MAX_EXAMPLE_CHARACTERS = 80

_PLAIN_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class ListOf(Generic[T]):
    items: T
    # Such as `50` or `0-3`. It is empty where the length is not known.
    length: str = ""


@dataclass(frozen=True, slots=True)
class MapOf(Generic[T]):
    """An object whose keys are data, such as ids."""

    values: T
    size: int
    example: str


# What a node is: the name of a type, a list, a map, or an object by its fields.
Node = str | ListOf[T] | MapOf[T] | Mapping[str, T]
# Text in pieces. An inner list is one object, whose pieces are replaced once it is spelled out.
_Pieces = list["str | _Pieces"]


def write_shape(root: T, inspect: Callable[[T], Node[T]], room: int) -> str:
    """The shape, in about `room` bytes at most."""
    waiting: deque[tuple[str, Mapping[str, T], _Pieces]] = deque()
    # The path of the first object with each set of fields.
    first_with: dict[tuple[str, ...], str] = {}

    def briefly(path: str, node: T, lists: int = 0) -> _Pieces:
        found = inspect(node)
        if isinstance(found, str):
            return [found]
        if isinstance(found, ListOf):
            inner = briefly(f"{path}[]", found.items, lists + 1) if lists < MAX_NESTED_LISTS else "…"
            return [f"[{found.length} of " if found.length else "[", inner, "]"]
        if isinstance(found, MapOf):
            inner = (
                briefly(f"{path}.*".lstrip("."), found.values, lists + 1) if lists < MAX_NESTED_LISTS else "…"
            )
            example = msgspec.json.encode(found.example[:MAX_EXAMPLE_CHARACTERS]).decode()
            return [f"{{{found.size} keys such as {example}, each ", inner, "}"]
        if len(found) >= MIN_FIELDS_ALIKE and (first := first_with.setdefault(tuple(found), path)) != path:
            return [f"like {first or 'the whole'}"]
        pieces: _Pieces = ["{…}"]
        if path.count(".") < MAX_DEPTH:
            waiting.append((path, found, pieces))
        return pieces

    whole = briefly("", root)
    while waiting and room > 0:
        path, fields, pieces = waiting.popleft()
        members: _Pieces = []
        for count, (name, node) in enumerate(fields.items()):
            # JMESPath needs the same quotes.
            key = name if _PLAIN_NAME.fullmatch(name) else msgspec.json.encode(name).decode()
            member: _Pieces = [", " * bool(count), key, ": ", briefly(f"{path}.{key}".lstrip("."), node)]
            room -= len(_joined(member).encode())
            if room < 0:
                members.append(f"{', ' * bool(count)}+{len(fields) - count} more")
                break
            members.append(member)
        pieces[:] = ["{", members, "}"]
    return _joined(whole)


def _joined(pieces: _Pieces) -> str:
    return "".join(piece if isinstance(piece, str) else _joined(piece) for piece in pieces)

"""Reads an OpenAPI Overlay. The command line does so to name a faulty file, and the compiler to apply it."""

from typing import Any, NamedTuple

import jsonpath

from toolway.documents import line_of, parse
from toolway.errors import UserError, nearest

_ACTION_KEYS = ("target", "description", "update", "copy", "remove")


class Action(NamedTuple):
    # A JSONPath query.
    target: str
    update: Any
    # A JSONPath query for the value that takes the place of `update`.
    copy: str
    remove: bool
    # From version 1.1 on, merging values of different kinds is an error. Before, the new value wins.
    is_strict: bool


def read_overlay(data: bytes, name: str) -> list[Action]:
    """Raises UserError, with the line, for an overlay that could not be applied to any document."""
    tree = parse(data, name)
    if type(tree) is not dict or "overlay" not in tree:
        raise UserError(
            f"{name} is not an OpenAPI Overlay: it has no `overlay` key, such as `overlay: 1.1.0`"
        )
    version = str(tree["overlay"]).strip().split(".")
    if version[0] != "1":
        raise UserError(f"{name} has version {tree['overlay']}; toolway reads overlays of 1.0 and 1.1")
    if type(tree.get("actions")) is not list:
        raise UserError(f"{name}:{line_of(data, ['actions'])}: an overlay needs a list of `actions`")
    actions = []
    for index, entry in enumerate(tree["actions"]):
        try:
            actions.append(_action(entry, is_strict=version[1:2] not in ([], ["0"])))
        except ValueError as error:
            raise UserError(f"{name}:{line_of(data, ['actions', index])}: {error}") from None
    return actions


def _action(entry: Any, is_strict: bool) -> Action:
    if type(entry) is not dict:
        raise ValueError("an action has a `target`, and one of `update`, `copy` and `remove`")
    for key in entry:
        if key not in _ACTION_KEYS and not key.startswith("x-"):
            raise ValueError(f"an action has no key {key!r}.{nearest(key, _ACTION_KEYS, or_all=True)}")
    remove = entry.get("remove", False)
    if type(remove) is not bool:
        raise ValueError("`remove` is true or false")
    if not remove and ("update" in entry) == ("copy" in entry):
        raise ValueError("an action needs one of `update`, `copy` and `remove: true`")
    source = _query(entry, "copy") if "copy" in entry else ""
    return Action(_query(entry, "target"), entry.get("update"), source, remove, is_strict)


def _query(entry: dict[str, Any], key: str) -> str:
    query = entry.get(key)
    if type(query) is not str or not (query := query.strip()).startswith("$"):
        raise ValueError(f"`{key}` must be a JSONPath query, such as $.paths['/pets'].get")
    try:
        jsonpath.compile(query)
    except (jsonpath.JSONPathError, RecursionError) as error:
        advice = "Quote a key that is not a plain word, as in $.paths['/pets']"
        raise ValueError(f"{query} is not a JSONPath query: {str(error).splitlines()[0]}. {advice}") from None
    return query

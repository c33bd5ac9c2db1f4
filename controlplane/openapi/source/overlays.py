"""Applies OpenAPI Overlays (1.0 and 1.1), by which an admin mends a document without keeping a copy of it."""

from collections.abc import Callable, Sequence
from typing import Any

import jsonpath
import msgspec

from toolway.documents.overlays import Action, read_overlay
from toolway.errors import UserError

# Takes the bytes that an action is about to add, and raises once the document has grown too much.
Grow = Callable[[int], None]


def overlaid(root: dict[str, Any], overlays: Sequence[str], grow: Grow) -> tuple[dict[str, Any], list[str]]:
    """The document after every action, and a remark on each action that found nothing to change."""
    # YAML aliases share one value among several places, of which an action may mean only one.
    root = _copy(root)
    idle = []
    for index, overlay in enumerate(overlays):
        name = f"overlays[{index}]"
        for number, action in enumerate(read_overlay(overlay.encode(), name), 1):
            label = f"{name}, action {number}"
            try:
                if not _apply(action, root, grow):
                    idle.append(f"{label}: the target {action.target} matches nothing")
            except (jsonpath.JSONPathError, _Unfit) as error:
                raise UserError(f"{label}: {str(error).splitlines()[0]}") from None
            except RecursionError:
                raise UserError(f"{label}: the document is nested too deeply for it") from None
    return root, idle


class _Unfit(Exception):
    """An action cannot be applied to what its target selects."""


def _apply(action: Action, root: dict[str, Any], grow: Grow) -> bool:
    matches = list({match.parts: match for match in jsonpath.finditer(action.target, root)}.values())
    if action.remove:
        # Later items go first, so that no removal moves an item that is still to be removed.
        for match in sorted(matches, key=_position, reverse=True):
            holder, key = _place(match)
            del holder[key]
        return bool(matches)
    value = _copied(action.copy, root) if action.copy else action.update
    grow(len(msgspec.json.encode(value)) * len(matches))
    for match in matches:
        if type(match.obj) is list and type(value) is not list:
            match.obj.append(_copy(value))
        elif (merged := _merged(match.obj, _copy(value), match.path, action.is_strict)) is not match.obj:
            holder, key = _place(match)
            holder[key] = merged
    return bool(matches)


def _copied(source: str, root: dict[str, Any]) -> Any:
    found = jsonpath.findall(source, root)
    if len(found) != 1:
        raise _Unfit(f"`copy` must select one value, and {source} selects {len(found)}")
    return _copy(found[0])


def _merged(old: Any, new: Any, path: str, is_strict: bool) -> Any:
    """Objects and arrays are changed in place."""
    if type(old) is dict and type(new) is dict:
        for key, value in new.items():
            old[key] = _merged(old[key], value, f"{path}[{key!r}]", is_strict) if key in old else value
        return old
    if type(old) is list and type(new) is list:
        old += new
        return old
    if new is None and _is_container(old):
        return old
    if is_strict and old is not None and (_is_container(old) or _is_container(new)):
        advice = "Remove it in an action before this one"
        raise _Unfit(f"{path} is {_kind(old)}, so it cannot be merged with {_kind(new)}. {advice}")
    return new


def _place(match: jsonpath.JSONPathMatch) -> tuple[Any, str | int]:
    if match.parent is None:
        raise _Unfit("the whole document can be neither removed nor replaced")
    return match.parent.obj, match.parts[-1]


def _position(match: jsonpath.JSONPathMatch) -> int:
    return next((step for step in match.parts[-1:] if type(step) is int), 0)


def _is_container(value: Any) -> bool:
    return type(value) in (dict, list)


def _kind(value: Any) -> str:
    return "an object" if type(value) is dict else "an array" if type(value) is list else "a plain value"


def _copy(value: Any) -> Any:
    return msgspec.to_builtins(value)

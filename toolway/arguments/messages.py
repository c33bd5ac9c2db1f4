"""Tells a model which of its arguments to change."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import jsonschema_rs
import msgspec

# What one refusal tells the model. More would crowd its context and help no further.
MAX_FAULTS = 8
MAX_FAULT_CHARACTERS = 300


def explain(errors: Iterator[jsonschema_rs.ValidationError]) -> str:
    faults = islice((fault for error in errors for fault in _faults(error)), MAX_FAULTS)
    return "The call was not made. Change these arguments:\n" + "\n".join(dict.fromkeys(faults))


def _faults(error: jsonschema_rs.ValidationError) -> Iterator[str]:
    """Of alternatives that all fail, the one that the value comes closest to says the most."""
    kind: Any = error.kind
    place = "".join(f"[{step}]" if type(step) is int else f".{step}" for step in error.instance_path)[1:]
    message = error.message
    if kind.name == "anyOf" or (kind.name == "oneOf" and all(kind.context)):
        depth = len(error.instance_path)
        of_its_type = [
            errors
            for errors in kind.context
            if not any(each.kind.name == "type" and len(each.instance_path) == depth for each in errors)
        ]
        for inner in min(of_its_type or kind.context, key=_distance):
            yield from _faults(inner)
        return
    if kind.name == "enum":
        message = "must be one of " + ", ".join(
            msgspec.json.encode(value).decode() for value in kind.options[:40]
        )
    if len(message) > MAX_FAULT_CHARACTERS:
        message = f"{message[: MAX_FAULT_CHARACTERS // 2]} … {message[-MAX_FAULT_CHARACTERS // 2 :]}"
    yield f"- {place[:MAX_FAULT_CHARACTERS]}: {message}" if place else f"- {message}"


def _distance(errors: list[jsonschema_rs.ValidationError]) -> tuple[bool, int]:
    """A wrong constant usually means that another alternative was meant."""
    return any(error.kind.name in ("enum", "not") for error in errors), len(errors)

"""Parses a call's arguments, and refuses JSON that two parsers could read differently."""

import json
from collections import Counter
from typing import Any

import msgspec

from toolway.errors import Refused
from toolway.numbers import decode, encode

# Protects the stack of the validator and the serialisers.
MAX_NESTING = 100

Json = dict[str, Any]


def read(raw: bytes) -> tuple[Json, bytes]:
    """The arguments, and their JSON in msgspec's own spelling."""
    try:
        value, text = parse(raw)
        if type(value) is str:
            value, text = parse(value.encode() or b"{}")
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Refused(f"The arguments are not valid JSON: {error}.") from None
    if type(value) is not dict and value is not None:
        raise Refused("The arguments must be a JSON object.")
    return value or {}, text


def parse(raw: bytes) -> tuple[Any, bytes]:
    try:
        value = decode(raw)
        text = encode(value)
        if len(text) > 2 * MAX_NESTING and text.count(b"[") + text.count(b"{") > MAX_NESTING:
            _check_nesting(value)
    except RecursionError:
        raise Refused(f"The arguments are nested more than {MAX_NESTING} levels deep.") from None
    # A repeated key loses its colon in the decoding, unless an escaped colon makes up for it.
    if text != raw and (text.count(b":") != raw.count(b":") or b"\\u003" in raw):
        json.loads(raw, object_pairs_hook=_refuse_repeats)
    return value, text


def _check_nesting(value: Any) -> None:
    level = [value] if type(value) in (dict, list) else []
    for _ in range(MAX_NESTING):
        members = (each.values() if type(each) is dict else each for each in level)
        level = [inner for each in members for inner in each if type(inner) is dict or type(inner) is list]
        if not level:
            return
    raise RecursionError


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> None:
    if len(dict(pairs)) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise Refused(f"The key {key[:64]!r} appears twice in the arguments; give it once.")

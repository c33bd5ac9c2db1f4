"""What an apply refuses in a guard."""

from collections.abc import Iterable, Sequence

import re2

from toolway.errors import UserError, nearest
from toolway.guards import detectors
from toolway.guards.scanner import Scanner, Wanted
from toolway.guards.sieve import Sieve, Uncompilable
from toolway.v1.oversight_pb2 import Guard

PARTS = ("arguments", "results", "definitions")
# These bound the time that compiling a guard takes, in the control plane and in every worker.
MAX_ENTRIES = 200
MAX_ENTRY_CHARACTERS = 500
MAX_TIMEOUT_SECONDS = 60


def check_guard(guard: Guard) -> None:
    if not guard.inspect:
        raise UserError(f"a guard needs `inspect`, with one or more of {', '.join(PARTS)}")
    _check_choices("inspect", guard.inspect, PARTS)
    _check_choices("find", guard.find, detectors.KINDS)
    if guard.url:
        _check_checker(guard)
        return
    if not (guard.find or guard.patterns or guard.fields):
        raise UserError("a guard needs `find`, `patterns` or `fields`, or else the `url` of a checker")
    if guard.HasField("token") or guard.HasField("timeout"):
        raise UserError("`token` and `timeout` are for a checker, and this guard has no `url`")
    for field, entries in (("patterns", guard.patterns), ("fields", guard.fields)):
        if len(entries) > MAX_ENTRIES or not all(0 < len(one) <= MAX_ENTRY_CHARACTERS for one in entries):
            raise UserError(f"{field}: give at most {MAX_ENTRIES}, of 1 to {MAX_ENTRY_CHARACTERS} characters")
    for place, pattern in enumerate(guard.patterns):
        _check_pattern(f"patterns[{place}]", pattern)
    try:
        Scanner(Wanted(patterns=tuple(guard.patterns), fields=tuple(guard.fields)))
    except Uncompilable as error:
        raise UserError(f"its `patterns` and `fields` cannot be used together: {error}") from None


def _check_choices(field: str, values: Iterable[str], choices: Sequence[str]) -> None:
    for value in values:
        if value not in choices:
            raise UserError(
                f"{field}: {value!r} is not one of {', '.join(choices)}.{nearest(value, choices)}"
            )


def _check_checker(guard: Guard) -> None:
    if guard.find or guard.patterns or guard.fields or guard.action:
        raise UserError(
            "a checker decides by itself; put `find`, `patterns`, `fields` and `action` in another guard"
        )
    if "definitions" in guard.inspect:
        raise UserError("inspect: a checker takes arguments and results, but not definitions")
    if guard.HasField("timeout") and not 0 < guard.timeout.ToNanoseconds() <= MAX_TIMEOUT_SECONDS * 1e9:
        raise UserError(f"timeout: it must be more than 0, and at most {MAX_TIMEOUT_SECONDS} seconds")
    if guard.token.HasField("value") and not re2.fullmatch("[!-~]+", guard.token.value):
        raise UserError("token: it must be ASCII without spaces or line breaks")


def _check_pattern(where: str, pattern: str) -> None:
    """No message quotes the pattern, which may spell out a secret."""
    if "\b" in pattern or "\0" in pattern:
        raise UserError(f"{where}: it holds a control character. In YAML, put a pattern in single quotes")
    if re2.fullmatch("/.+/[gimsu]*", pattern):
        raise UserError(f"{where}: write it without slashes around it. If it starts with a slash, write [/]")
    try:
        detectors.custom(pattern)
        Sieve([pattern])
    except re2.error as error:
        why = error.args[0].decode().partition(":")[0]
        raise UserError(
            f"{where}: {why}. Patterns are RE2's, without look-around or back-references"
        ) from None
    except Uncompilable as error:
        why = "it also matches an empty text" if "empty buffer" in str(error) else str(error)
        raise UserError(f"{where}: {why}") from None

"""What one tool's definition states outright: abbreviations that it spells out, and the shapes of its ids."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from retrieval_svc.chains.profile import Profile
from retrieval_svc.text.grammar import FILLERS, Words, singular, words_of

# Bounds the work on one tool.
MAX_NODES = 1000
MAX_LONG_CHARS = 80

_SHORT_IN_BRACKETS = re.compile(r" \(([A-Z][A-Za-z0-9]{1,7})\)")
_LONG_IN_BRACKETS = re.compile(r" \(([A-Za-z]+(?:[ -][A-Za-z]+){1,5})\)")
_PLAIN_WORD = re.compile(r"[A-Za-z0-9]+")
# An example id: a prefix, then a long run of digits mixed with letters, or of placeholders.
_EXAMPLE = re.compile(
    r"(?<![\w.-])([a-z]{1,12}(?:[-_][a-z]{1,12}){0,2}[-_]|[A-Z]{1,4}(?=(?:[A-Z]*\d){4}))"
    r"(x{6,40}|X{6,40}|(?=[A-Za-z]{0,24}\d|[a-z]*(?:[A-Z]+[a-z]+){3})[A-Za-z0-9]{8,64})(?![\w-])"
)
_PATTERN = re.compile(r"\^?\(?([A-Za-z]{1,12}(?:\\?[-_][a-z]{1,12}){0,2}(?:\\?[-_])?)\)?(?:\[|\\[dw])")
_PATTERN_LENGTH = re.compile(r"\{(\d{1,3})[,}]")


class IdShape(msgspec.Struct, frozen=True):
    prefix: str
    # How long a whole id is. Only a prefix that no separator ends needs it, to be told from a word.
    length: int
    field: Words


def abbreviations(text: str) -> Iterator[tuple[str, str]]:
    """The pairs in "dead-letter queue (DLQ)" and "DLQ (dead-letter queue)", short form first."""
    for match in _SHORT_IN_BRACKETS.finditer(text):
        short = match[1][:-1] if match[1].endswith("s") and match[1][:-1].isupper() else match[1]
        before = _PLAIN_WORD.findall(text[max(0, match.start() - MAX_LONG_CHARS) : match.start()])
        if short[1:] != short[1:].lower():
            for count in range(1, min(len(before), len(short) + 2) + 1):
                if _spells(short, before[-count:]):
                    long = " ".join(before[-count:]).lower()
                    yield short.lower(), long if short == match[1] else singular(long)
                    break
    for match in _LONG_IN_BRACKETS.finditer(text):
        short = text[max(0, match.start() - 9) : match.start()].rpartition(" ")[2]
        words = _PLAIN_WORD.findall(match[1])
        if (
            2 <= len(short) <= 8
            and short.isalnum()
            and short.lower() not in FILLERS
            and _spells(short, words)
        ):
            yield short.lower(), " ".join(words).lower()


def _spells(short: str, words: list[str]) -> bool:
    """The short form's letters come in order in the words, and among them is each word's first."""
    letters = short.lower()
    initials = [word[0].lower() for word in words if word.lower() not in FILLERS]
    long, unused = iter("".join(words).lower()), iter(letters)
    return (
        words[0][0].lower() == letters[0]
        and words[0].lower() not in FILLERS
        and all(word.lower() != letters for word in words)
        and all(letter in long for letter in letters)
        and all(initial in unused for initial in initials)
    )


def shapes(profile: Profile) -> Iterator[IdShape]:
    """Id prefixes from each field's pattern, examples and description, with the noun that the field names."""
    definition = msgspec.json.decode(profile.tool.definition)
    pending: list[tuple[Any, Words]] = [(definition.get(key), ()) for key in ("inputSchema", "outputSchema")]
    for _ in range(MAX_NODES):
        if not pending:
            return
        schema, name = pending.pop()
        if not isinstance(schema, dict):
            continue
        if isinstance(properties := schema.get("properties"), dict):
            pending += ((field, words_of(key[:MAX_LONG_CHARS])) for key, field in properties.items())
        elif "items" in schema:
            pending.append((schema["items"], name))
        if name:
            for prefix, length in _prefixes(schema):
                yield IdShape(prefix, length, name)


def _prefixes(schema: dict[str, Any]) -> Iterator[tuple[str, int]]:
    if isinstance(pattern := schema.get("pattern"), str) and (match := _PATTERN.match(pattern)):
        prefix, tail = match[1].replace("\\", ""), _PATTERN_LENGTH.search(pattern)
        if not prefix.isalpha():
            yield prefix, 0
        elif tail:
            yield prefix, len(prefix) + int(tail[1])
    examples = schema.get("examples")
    texts = [
        schema.get("description"),
        schema.get("example"),
        *(examples if isinstance(examples, list) else ()),
    ]
    for text in texts[:8]:
        if isinstance(text, str) and (match := _EXAMPLE.search(text, 0, 1000)):
            yield match[1], len(match[0]) if match[1].isalpha() else 0

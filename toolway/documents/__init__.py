"""Reads JSON and YAML 1.2: the config file, OpenAPI documents and the files that their `$ref`s name.

libyaml only splits the text into events. Values are built here, so that scalars follow YAML 1.2
(`on`, `no` and dates are strings), every key is a string, and the limits hold before memory is spent.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
import yaml

from toolway.errors import UserError

# A document with all its files. The largest public ones, such as Microsoft Graph's, have about 70 MB.
MAX_DOCUMENT_BYTES = 128 * 1024 * 1024
# Bounds the reads and requests that one document causes. DigitalOcean's has about 3,000 files.
MAX_FILES = 10_000
# Protects the stack of whatever walks a value. Real documents stay under 50.
MAX_NESTING = 200
# What aliases may add to a file, a value counting as its text plus `_VALUE_WEIGHT`. Stops a "billion laughs".
MAX_ALIAS_BYTES = 64 * 1024 * 1024
_VALUE_WEIGHT = 16

_WORDS: dict[str, Any] = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
# Digits after a leading zero are no number in JSON. They stay text: a postal code or an id.
_NUMBER = re.compile(
    r"(?P<integer>[-+]?(?:0|[1-9][0-9]{0,999})|0x[0-9a-fA-F]{1,99}|0o[0-7]{1,99})"
    r"|[-+]?(?:\.[0-9]+|(?:0|[1-9][0-9]{0,99})(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]{1,2})?"
)
_STANDARD_TAG = "tag:yaml.org,2002:"
_TYPED_TAGS = {_STANDARD_TAG + name for name in ("int", "float", "bool", "null")}
_TAGGED = "YAML reads a leading ! as a tag, and would drop it. Put the whole value in single quotes"

# libyaml scans by YAML 1.1, which refuses or misreads three things that 1.2 and real documents allow.
# Each is moved to a private-use plane for the scan, and back afterwards.
_PRIVATE = 0x100000
_MISREAD = re.compile("[\x7f-\x9f\u2028\u2029\ufffe\uffff]")
_TAB_OPENING_BLOCK = re.compile(r"(\s[|>][-+]?[ ]*\r?\n(?:[ ]*\r?\n)*[ ]+)\t")
_ESCAPES = re.compile(r"\\\\|\\(?=u[dD][89a-fA-F][0-9a-fA-F]{2})")
_MOVED_ESCAPE = re.compile(chr(_PRIVATE + ord("\\")) + "u(....)")
_MOVED_BACK = {_PRIVATE + code: code for code in (9, 92, *range(0x7F, 0xA0), 0x2028, 0x2029, 0xFFFE, 0xFFFF)}

# What a pasted file often holds, and libyaml's message does not name.
_SLIPS = {
    r"^\s*```": "is a Markdown fence; remove it",
    r"^\s*/[/*]": "is a comment of a kind that JSON and YAML lack",
    "\xa0": "holds a non-breaking space; type a plain one",
    r"^ *\t": "is indented with a tab; YAML takes only spaces",
    r"(?:\[ *|[,:-] +)\*(?!\w)": "has a value that starts with *; put it in quotes",
    r'[\[,:-] *"(?:[^"\\]|\\\\)*\\[dswDSW.(\[]': "has a backslash in double quotes; use single quotes",
    r"""\bwhen: +(?:!|(?:"[^"]*"|'[^']*'|\[[^]]*]) *[^\s#,}'"])""": (
        "has a condition that YAML cannot read bare; put all of it in single quotes"
    ),
}


def parse(data: bytes, name: str, *, last_key_wins: bool = False, as_text: bool = False) -> Any:
    """The value that a file holds, or None for an empty one. `name` is for messages.

    With `as_text` every scalar stays as it was typed, so that 1.10 is not 1.1. `last_key_wins` is for
    documents that others wrote, and also lets them have tags of their own.
    """
    text = decode(data, name)
    if last_key_wins and not as_text:
        # JSON is YAML too. This is only faster, and what it cannot read gets its line number below.
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(text)
    try:
        return _build(text, name, last_key_wins, as_text)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        start = f" ({error.context}, line {error.context_mark.line + 1})" if error.context_mark else ""
        raise UserError(f"{name}:{line}: {error.problem}{start}{_likely_cause(text, line)}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, text.find(chr(error.character))) + 1
        raise UserError(
            f"{name}:{line}: the control character U+{error.character:04X} is not allowed"
        ) from None


def line_of(data: bytes, path: Sequence[str | int]) -> int:
    """The line of the key or item at `path` in a file that parses, or of the nearest one above it."""
    return lines_of(data, [path])[0]


def lines_of(data: bytes, paths: Sequence[Sequence[str | int]]) -> list[int]:
    """Reads the file once for all paths, since a large one takes a second."""
    root = yaml.compose(_for_libyaml(decode(data, "")), yaml.CBaseLoader) if paths else None
    return [_line_under(root, path) for path in paths]


def _line_under(node: Any, path: Sequence[str | int]) -> int:
    line = 0
    for step in path:
        if isinstance(node, yaml.MappingNode):
            found = [(key, value) for key, value in node.value if key.value == str(step)]
        elif isinstance(node, yaml.SequenceNode) and isinstance(step, int):
            found = [(item, item) for item in node.value[step : step + 1]]
        else:
            break
        if not found:
            break
        line, node = found[0][0].start_mark.line, found[0][1]
    return line + 1


def check_size(name: str, size: int, files: int = 1) -> None:
    if size > MAX_DOCUMENT_BYTES:
        raise UserError(f"{name} is larger than the limit of {MAX_DOCUMENT_BYTES >> 20} MiB")
    if files > MAX_FILES:
        raise UserError(f"{name} refers to more than the limit of {MAX_FILES:,} files")


def is_url(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))


def decode(data: bytes, name: str) -> str:
    check_size(name, len(data))
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{name}:{line}: this is not UTF-8 text; save the file as UTF-8") from None


def _likely_cause(text: str, line: int) -> str:
    """A scanner notices some slips only a line or two later."""
    near = list(enumerate(text.split("\n", line)[:line], 1))[-3:]
    for slip, cause in _SLIPS.items():
        for number, content in near:
            if re.search(slip, content) and not ("tab" in cause and text.lstrip()[:1] == "{"):
                return f". Line {number} {cause}"
    return ""


def _for_libyaml(text: str) -> str:
    if "\t" in text:
        text = _TAB_OPENING_BLOCK.sub(lambda found: found[1] + chr(_PRIVATE + 9), text)
    text = _ESCAPES.sub(lambda found: chr(_PRIVATE + 92) if found[0] == "\\" else found[0], text)
    return _MISREAD.sub(lambda found: chr(_PRIVATE + ord(found[0])), text)


def _from_libyaml(text: str, style: str) -> str:
    if style == '"':
        halves = _MOVED_ESCAPE.sub(lambda found: chr(int(found[1], 16)), text)
        text = halves.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text.translate(_MOVED_BACK)


def _plain(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    if text[0] in "0123456789-+." and (number := _NUMBER.fullmatch(text)):
        return int(text, 0) if number["integer"] else float(text)
    return text


def _build(text: str, name: str, last_key_wins: bool, as_text: bool) -> Any:
    scanned = _for_libyaml(text)
    moved = scanned != text
    next_event = yaml.CBaseLoader(scanned).get_event
    # An anchor's value and weight. It is entered when the value ends, so no value can hold itself.
    anchors: dict[str, tuple[Any, int]] = {}
    keys: dict[str, str] = {}
    weight = added = 0

    def fault(event: Any, problem: str) -> UserError:
        return UserError(f"{name}:{event.start_mark.line + 1}: {problem}")

    def value_of(event: Any, depth: int, is_key: bool = False) -> Any:
        nonlocal weight, added
        kind, before = type(event), weight
        value: Any
        # Without its tag, `when: !tool.destructive` would be no condition, and `!env NAME` the text NAME.
        if not last_key_wins and (tag := getattr(event, "tag", None)) and not tag.startswith(_STANDARD_TAG):
            raise fault(event, _TAGGED)
        if kind is yaml.ScalarEvent:
            value = event.value
            weight += len(value)
            if moved and not value.isascii():
                value = _from_libyaml(value, event.style)
            if is_key:
                value = keys.setdefault(value, value)
            elif (not event.style and event.tag is None) or event.tag in _TYPED_TAGS:
                value = value if as_text and depth else _plain(value)
        elif kind is yaml.AliasEvent:
            if event.anchor not in anchors:
                raise fault(event, f"*{event.anchor} names no anchor above it; quote text that starts with *")
            value, size = anchors[event.anchor]
            weight, added = weight + size, added + size
            if added > MAX_ALIAS_BYTES:
                raise fault(event, f"aliases expand past the limit of {MAX_ALIAS_BYTES >> 20} MiB")
            return value
        elif depth >= MAX_NESTING:
            raise fault(event, f"values are nested deeper than the limit of {MAX_NESTING}")
        elif kind is yaml.MappingStartEvent:
            value = mapping(depth + 1)
        else:
            value = []
            while type(item := next_event()) is not yaml.SequenceEndEvent:
                value.append(value_of(item, depth + 1))
        weight += _VALUE_WEIGHT
        if event.anchor:
            anchors[event.anchor] = value, weight - before
        return value

    def mapping(depth: int) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        merged: list[Any] = []
        event: Any
        while type(event := next_event()) is not yaml.MappingEndEvent:
            key = value_of(event, depth, True)
            if type(key) is not str:
                if isinstance(key, dict | list) and not last_key_wins:
                    raise fault(event, "a key must be text; quote a value that starts with { or [")
                key = msgspec.json.encode(key).decode()
            value = value_of(next_event(), depth)
            if key == "<<" and not getattr(event, "style", None):
                merged += value if isinstance(value, list) else [value]
                if not all(isinstance(other, dict) for other in merged):
                    raise fault(event, "<< merges only mappings")
            elif key in entries and not last_key_wins:
                raise fault(event, f"the key {key!r} appears twice")
            else:
                entries[key] = value
        if merged:
            return {key: value for other in (*reversed(merged), entries) for key, value in other.items()}
        return entries

    document = None
    while (start := next_event()) is not None:
        if type(start) is yaml.DocumentStartEvent and (value := value_of(next_event(), 0)) is not None:
            if document is not None:
                raise fault(start, "a second YAML document starts here; a file holds one")
            document = value
    return document

"""Masks what a guard looks for in JSON, and leaves every other byte as it was.

The scanner goes through a document's members, and writes anew only a string or number that it masks. A string
is a document too: JSON in it is treated in the same way, and other text is searched as a whole.
"""

import enum
import re
from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Iterator
from typing import AnyStr, NamedTuple

import msgspec
import re2
from msgspec import Raw

from toolway import numbers
from toolway.guards import detectors, secret_rules
from toolway.guards.secret_rules import SecretRule
from toolway.guards.sieve import Sieve

# Each level of JSON within a string costs a pass. A hit that lies deeper has its whole string masked.
MAX_LEVELS = 8
# Members are sifted in runs of about this size, and one by one only where that hits.
RUN_BYTES = 512
FIELD = "field"


class Wanted(NamedTuple):
    kinds: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()
    fields: tuple[str, ...] = ()
    secrets: tuple[SecretRule, ...] = ()


class Form(enum.Enum):
    # Any JSON: every key, string and number is inspected.
    DATA = enum.auto()
    # An object of MCP's. Its own keys, numbers and keywords stay, so that it remains valid.
    MESSAGE = enum.auto()


class Masked(NamedTuple):
    json: bytes
    # The number of distinct values, by kind. For `fields` the kind is `field NAME`.
    found: dict[str, int]


# These members of a message hold a backend's or a caller's own data.
_DATA_KEYS = frozenset(("structuredContent", "_meta", "data", "arguments"))
# These hold further objects of MCP's, each of which may have `_meta`.
_NESTING_KEYS = frozenset(
    (
        "content",
        "contents",
        "error",
        "messages",
        "resource",
        "resources",
        "resourceTemplates",
        "result",
        "task",
    )
)
# A client needs the values of these keys as they are.
_KEYWORDS = frozenset(
    ("type", "mimeType", "role", "level", "method", "mode", "action", "resultType", "cacheScope", "$schema")
) | {"requestState", "nextCursor"}
# The other keys of MCP's messages, and of the gateway's own. Under a key that is in no list lies data.
_MCP_KEYS = {
    *("annotations", "blob", "capabilities", "completion", "createdAt", "data", "description"),
    *("elicitationId", "execution", "icons", "id", "includeContext", "inputRequests", "inputResponses"),
    *("inputSchema", "instructions", "isError", "lastUpdatedAt", "logger", "maxTokens", "message", "model"),
    *("modelPreferences", "name", "notes", "outputSchema", "params", "pollInterval", "pollIntervalMs"),
    *("progress", "progressToken", "prompts", "ref", "requestedSchema", "roots", "size", "status"),
    *("statusMessage", "stopReason", "stopSequences", "systemPrompt", "taskId", "temperature", "text"),
    *("title", "toolChoice", "toolUseId", "tools", "total", "ttl", "ttlMs", "uri", "uriTemplate", "url"),
}
_OWN_KEY = re.compile(r"[$_A-Za-z]{1,32}")
_BASE64 = re.compile(rb'"[A-Za-z0-9+/\\]*+={0,2}"')

_NUMBER = rb"-?\d[\d.eE+-]*+"


class _Syntax:
    """It reads text in which the escapes of quotes and backslashes have been blanked out."""

    def __init__(self, string: bytes) -> None:
        self.member = re.compile(
            rb"(?:(%b)\s*+:\s*+)?(%b|%b|true|false|null|[\[{])" % (string, string, _NUMBER)
        )
        self.bracket = re.compile(rb"%b|([\[{])|([\]}])" % string)
        self._up_to_comma = re.compile(rb'(?:[^",]++|%b)*+,?' % string)

    def end_of_run(self, bare: bytes, start: int) -> int:
        """A place between two members, as `start` is. Counting quotes finds it quickly."""
        at = start + RUN_BYTES
        line = max(start, bare.rfind(b"\n", start, at))
        if bare.count(b'"', line, at) % 2:
            at = bare.rfind(b'"', line, at)
        return found.end() if (found := self._up_to_comma.match(bare, at)) else len(bare)


# In prose a string ends with its line. One that is never closed matches too, so no quote restarts the search.
_JSON, _PROSE = _Syntax(rb'"[^"]*+"?'), _Syntax(rb'"[^"\n]*+"?')
# These read a field in text that is not JSON. A value's last group is what a mask replaces.
_LOOSE_VALUE = re.compile(
    r"""(\\*+["'])((?:(?!\1)(?:\\.|.))*+)|(?P<opening>[\[{(])|(\w++\([^()\n]*+\)?|[\w.+-]++)"""
)
_LOOSE_BRACKET = re.compile(r"""'[^'\n]*+'?|"[^"\n]*+"?|([\[{(])|([\]})])""")

_encode = msgspec.json.encode
_string = msgspec.json.Decoder(str).decode
_members = msgspec.json.Decoder(dict[str, Raw]).decode
_items = msgspec.json.Decoder(list[Raw]).decode


class Scanner:
    def __init__(self, wanted: Wanted, sieve: Sieve | None = None) -> None:
        """Without its `sieve`, a process's first one that looks for secrets takes over a second to build."""
        self.wanted = wanted
        # A name with dots may be one key or a path, and a guard must miss neither.
        names = {name for field in wanted.fields for name in (field, field.rpartition(".")[2]) if name}
        self.fields = {name.lower(): name for name in sorted(names)}
        self.detectors = [
            *map(secret_rules.detector, wanted.secrets),
            *(detector for detector in detectors.DETECTORS if detector.kind in wanted.kinds),
            *map(detectors.custom, wanted.patterns),
            *map(_quoted_field, self.fields.values()),
        ]
        rough, secrets = tuple(each.rough for each in self.detectors), len(wanted.secrets)
        # A file may be text, which shows only when its Base64 is decoded.
        self.sieve = sieve or Sieve([*rough[secrets:], r'"blob"\s*:'], shared=rough[:secrets])

    def __reduce__(self) -> tuple[object, ...]:
        return Scanner, (self.wanted, self.sieve)

    def mask(self, json: bytes, form: Form) -> Masked:
        if not self.sieve.may_match(json):
            return Masked(json, {})
        # A client reads past a byte that is not UTF-8, so one must not hide the string that holds it.
        masking, valid = _Masking(self), json.decode(errors="replace").encode()
        masked = masking.message(valid) if form is Form.MESSAGE else masking.members(valid)
        found = {kind: len(values) for kind, values in masking.found.items()}
        return Masked(masked if found else json, found)


class _Masking:
    """The work on one payload."""

    def __init__(self, scanner: Scanner) -> None:
        self._detectors, self._fields, self._sieve = scanner.detectors, scanner.fields, scanner.sieve
        self.found: defaultdict[str, set[str]] = defaultdict(set)
        self._key_numbers: dict[str, int] = {}

    def message(self, json: bytes, depth: int = 0) -> bytes:
        members = _members(json)
        # Only the answer to a form has an `action`, and its `content` is what the user filled in.
        data_keys = _DATA_KEYS | {"content"} if "action" in members else _DATA_KEYS
        if "mimeType" in members:
            # The `data` of an image or a sound is Base64.
            data_keys -= {"data"}
        masked: dict[str, Raw] = {}
        for key, raw in members.items():
            value = bytes(raw)
            if key in data_keys:
                masked[key] = Raw(self.members(value))
            elif key in _NESTING_KEYS and depth < MAX_LEVELS:
                masked[key] = self._objects(value, depth + 1)
            else:
                form = Form.MESSAGE if key in _MCP_KEYS or key in _KEYWORDS else Form.DATA
                masked |= _members(self.members(_encode({key: raw}), form))
        return _encode(masked)

    def _objects(self, json: bytes, depth: int) -> Raw:
        """One object of MCP's, or a list of them."""
        if not self._sieve.may_match(json):
            return Raw(json)
        if json.startswith(b"[") and depth < MAX_LEVELS:
            return Raw(_encode([self._objects(bytes(item), depth + 1) for item in _items(json)]))
        return Raw(self.message(json, depth) if json.startswith(b"{") else self.members(json))

    def members(self, json: bytes, form: Form = Form.DATA, level: int = 0, prose: bool = False) -> bytes:
        """With `prose` the text is not JSON, but may quote some."""
        parts: list[bytes] = []
        done = at = suspect = 0
        syntax = _PROSE if prose else _JSON
        bare = json.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        while at < len(json):
            if at >= suspect:
                suspect = syntax.end_of_run(bare, at)
                if not self._sieve.may_match(json[at:suspect]):
                    at = suspect
                    continue
            if not (member := syntax.member.search(bare, at)):
                break
            at = member.end()
            if not self._sieve.may_match(json[member.start() : at]):
                continue
            key = json[member.start() : member.end(1)] if member[1] else b""
            value = json[member.start(2) : at]
            name = _text_of(key) or ""
            if member[1] and not (form is Form.MESSAGE and _OWN_KEY.fullmatch(name)):
                key = self._key(key, name)
            if form is Form.MESSAGE:
                value = self._in_message(name, value)
            elif name.lower() in self._fields and value != b"null":
                at = _end_of_container(bare, at, syntax.bracket) if value in b"[{" else at
                value = self._field(name, json[member.start(2) : at])
            elif value.startswith(b'"') or (value[-1:].isdigit() and (key or not prose)):
                value = self._scalar(name, value, level)
            if member[1]:
                parts += json[done : member.start()], key
                done = member.end(1)
            parts += json[done : member.start(2)], value
            done = at
        return b"".join((*parts, json[done:]))

    def _key(self, key: bytes, name: str) -> bytes:
        masked = self._plain("", name)
        if masked == name:
            return key
        # Without a number, two keys would become one, and a parser would drop a member.
        return _encode(f"{masked} #{self._key_numbers.setdefault(name, len(self._key_numbers) + 1)}")

    def _field(self, name: str, value: bytes) -> bytes:
        self.found[f"{FIELD} {self._fields[name.lower()]}"].add("".join(value.decode().split()))
        return _encode(_mask(FIELD))

    def _in_message(self, name: str, value: bytes) -> bytes:
        if name in _KEYWORDS or not value.startswith(b'"') or (name == "data" and _BASE64.fullmatch(value)):
            return value
        if name != "blob":
            return self._scalar("", value, 0)
        try:
            text = b64decode(_string(value)).decode()
        except ValueError:
            return value
        masked = self._text("", text, 0)
        return value if masked == text else _encode(b64encode(masked.encode()).decode())

    def _scalar(self, name: str, value: bytes, level: int) -> bytes:
        text = _text_of(value) if value.startswith(b'"') else value.decode()
        if text is None:
            return value
        masked = self._text(name, text, level)
        return value if masked == text else _encode(masked)

    def _text(self, name: str, text: str, level: int) -> str:
        if '"' not in text and not text.lstrip().startswith("["):
            return self._plain(name, text)
        if level == MAX_LEVELS:
            self.found["nested text"].add(text)
            return _mask("nested text")
        is_json = numbers.is_json(encoded := text.encode())
        text = self.members(encoded, level=level + 1, prose=not is_json).decode()
        return text if is_json else self._plain(name, text)

    def _plain(self, name: str, text: str) -> str:
        opening = f'"{name}":"' if name else ""
        hits, spans = self._sieve.hits(f'{opening}{text}"'.encode()), []
        for detector in (self._detectors[hit] for hit in hits if hit < len(self._detectors)):
            shift = len(opening) if detector.reads_key else 0
            for start, end in detector.spans(f'{opening}{text}"' if shift else text):
                spans.append((max(start - shift, 0), -min(end - shift, len(text)), detector.kind))
        parts: list[str] = []
        done = 0
        # The longest span at a place comes first, and those that overlap it join its mask.
        for start, negative_end, kind in sorted(spans):
            if done <= start < -negative_end:
                parts += text[done:start], _mask(kind)
                self.found[kind].add(text[start:-negative_end])
            if start < -negative_end:
                done = max(done, -negative_end)
        return "".join((*parts, text[done:]))


def _quoted_field(name: str) -> detectors.Detector:
    """A field in text that does not parse as JSON, such as a Python dict or a line with escaped quotes."""
    key = re.compile(rf"""["']{re.escape(name)}\\*+["']\s*+:\s*+""", re.IGNORECASE)

    def spans(text: str) -> Iterator[detectors.Span]:
        at = 0
        while found := key.search(text, at):
            at = found.end()
            if value := _LOOSE_VALUE.match(text, at):
                start, at = value.span(value.lastindex or 0)
                if value["opening"]:
                    at = _end_of_container(text, at, _LOOSE_BRACKET)
                if text[start:at] not in ("null", "None", _mask(FIELD)):
                    yield start, at

    return detectors.Detector(f"{FIELD} {name}", rf"""(?i)["']{re2.escape(name)}\\*["']\s*:""", spans, False)


def _mask(kind: str) -> str:
    return f"[masked {FIELD if kind.startswith(FIELD) else kind}]"


def _text_of(string: bytes) -> str | None:
    """None for quoted prose that is no JSON string."""
    try:
        return _string(string)
    except msgspec.DecodeError:
        return None


def _end_of_container(json: AnyStr, inside: int, brackets: re.Pattern[AnyStr]) -> int:
    depth = 1
    for found in brackets.finditer(json, inside):
        depth += bool(found[1]) - bool(found[2])
        if not depth:
            return found.end()
    return len(json)

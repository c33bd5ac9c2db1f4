"""Keeps a backend's secrets out of its replies. Backends echo them in errors, links and debug output."""

import base64
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from urllib.parse import quote, quote_plus, unquote

# Replacing anything shorter would damage replies that merely hold the same few characters. Such a weak secret
# is replaced only where the text calls it a credential.
MIN_SECRET_CHARACTERS = 8
REDACTED = b"[redacted]"

# A configured value such as an API version is no secret, and replies are full of it. So a name must at least
# hint at a secret. Some names leave no doubt, and under the others a value may still be a setting.
_HINTING_HEADER = re.compile(r"auth|key|token|secret|passw|cookie|session|signature|credential|assertion")
_SURE_NAME = re.compile(
    r"((API|ACCESS|SECRET|PRIVATE|AUTH|SIGNING|ENCRYPTION|MASTER|LICEN[CS]E|SUBSCRIPTION)[-_]?KEY"
    r"|TOKEN|SECRET|PASSW(OR)?D|(^|[-_])(PASS|PAT|PWD))$",
    re.IGNORECASE,
)
_SURE_HEADER = re.compile(r"(auth|authorization|signature|credentials?|assertion|x-toolway-identity)$")
# Words, small numbers and the likes of `v2`. Random text soon mixes its cases or digits.
_WORD = r"([A-Z]?[a-z]{1,14}([A-Z][a-z]{2,14}){0,3}|[A-Z]{1,15}|[A-Za-z]?[0-9]{1,4})"
_WORDS = re.compile(rf"{_WORD}([-_./:# ]{{1,2}}{_WORD}){{0,8}}/?")
# Such a name mostly holds a short id or a file's name. A secret under it, as Azure and PostHog have, is long.
_SETTING_NAME = re.compile(
    r"(PROJECT|SPACE|ISSUE|BOARD|TEAM|PRIMARY|FOREIGN|SORT|RANGE|PARTITION|ROUTING|CACHE|OBJECT|S3)[-_]?KEY$",
    re.IGNORECASE,
)
_ID_OR_FILE = re.compile(r"[\w:./-]{1,19}|[\w ./=-]+\.[a-z]{2,7}")
_SECRET_WORD = re.compile(r"secret|key|token|passw|^[a-z]k[-_]", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")
_PLAIN = re.compile(r"[A-Za-z][a-z]{0,14}|[0-9]{1,15}")
# Switches such as `USE_TOKEN=true`, and fillers such as the password `x`.
_NO_SECRET = re.compile(r".{0,3}|true|false|none|null", re.IGNORECASE)

# What stands before and after a weak secret. A quoted name needs a quoted value, so JSON stays valid.
# Go and Gson write `&`, `=` and `'` as Unicode escapes in JSON.
_LABEL = (
    r"(?i:passw(?:or)?d|pwd|_pass|secret|token|credentials?|(?:api|access|secret)[-_ ]?key"
    r"|(?:[?&]|\\u0026)key)(?: provided)?"
)
_QUOTE = r"""(?:\\*["'`]|\\+u002[27])"""
_IS = r" *(?:[:=]|\\+u003d) *"
_ASSIGNED = rf"{_LABEL}(?:{_QUOTE}{_IS}{_QUOTE}|{_IS}{_QUOTE}?| {_QUOTE})|[Bb]earer "
_VALUE_END = r"""\.?(?:["'`\\\s&,;)\]}<]|: |$)"""
_URL_USER = r"""/[^/:@\s"]*:"""


class Redactor:
    __slots__ = ("_spellings", "_weak")

    def __init__(self, secrets: Iterable[str], is_weak: Callable[[str], object] = lambda text: False) -> None:
        given = {text for text in secrets if not _NO_SECRET.fullmatch(text)}
        weak = {text for text in given if len(text) < MIN_SECRET_CHARACTERS or is_weak(text)}
        spellings = {each for text in given - weak for each in _spellings(text)}
        self._spellings = sorted(spellings, key=len, reverse=True)
        self._weak = sorted({each for text in weak for each in _spellings(text)}, key=len, reverse=True)

    @classmethod
    def for_messages(cls, secrets: Iterable[str]) -> "Redactor":
        """A word or number such as `postgres` is weak: removing it everywhere would break names and JSON."""
        return cls(secrets, _PLAIN.fullmatch)

    def redact(self, data: bytes) -> bytes:
        for secret in self._spellings:
            if secret in data:
                data = data.replace(secret, REDACTED)
        for secret in self._weak:
            if secret in data:
                data = _without_weak(secret, data)
        return data


def _without_weak(secret: bytes, data: bytes) -> bytes:
    """RE2 keeps this quick for a large reply that is full of the word. Few workers ever need it."""
    import re2

    # Only a word is likely to follow "token" in a sentence by chance.
    assigned = _ASSIGNED if secret.isalpha() else f"{_ASSIGNED}|{_LABEL} "
    for before, after in ((assigned, _VALUE_END), (_URL_USER, "@")):
        pattern = b"(%b)%b(%b)" % (before.encode(), re2.escape(secret), after.encode())
        data = re2.sub(pattern, lambda found: found[1] + REDACTED + found[2], data)
    return data


def secrets_in_headers(headers: Mapping[str, str], credential_header: str) -> Iterator[str]:
    for name, value in headers.items():
        if name == "cookie":
            yield from (pair.partition("=")[2] for pair in value.split(";"))
        elif name == credential_header or _is_secret_header(name, value):
            yield (token := value.rpartition(" ")[2])
            if name != "authorization":
                yield value
            if value.startswith("Basic "):
                with suppress(ValueError):
                    user, _, password = base64.b64decode(token).decode().partition(":")
                    yield password
                    # Some APIs take their key as the user, with no password or a filler.
                    if not password or password.lower() in ("x", "x-oauth-basic", "api_token"):
                        yield user


def secrets_in_environment(env: Mapping[str, str]) -> Iterator[str]:
    for name, value in env.items():
        is_secret = _SURE_NAME.search(name) or (name.upper().endswith("KEY") and not _is_setting(name, value))
        if is_secret and not value.startswith(("/", "~/", "./")):
            yield value
        for password in _URL_PASSWORD.findall(value):
            yield from (password, unquote(password))


def _is_secret_header(name: str, value: str) -> bool:
    if _SURE_NAME.search(name) or _SURE_HEADER.search(name):
        return True
    return bool(_HINTING_HEADER.search(name)) and not _is_setting(name, value)


def _is_setting(name: str, value: str) -> bool:
    """Whether a value reads as words or a file name, which a key such as ABCD-1234-EFGH does not."""
    if _SETTING_NAME.search(name) and _ID_OR_FILE.fullmatch(value):
        return True
    lengths = [len(part) for part in re.split("[-_ ]", value)]
    is_grouped = len(lengths) > 2 and len(set(lengths)) == 1
    return bool(_WORDS.fullmatch(value)) and not is_grouped and not _SECRET_WORD.search(value)


def _spellings(secret: str) -> set[bytes]:
    """As it stands in a URL, in JSON as different encoders escape it, and in JSON within a JSON string."""
    escaped = quote(secret, "")
    lower_case = re.sub("%..", lambda found: found[0].lower(), escaped)
    in_json = _in_json(secret)
    for_html = (
        re.sub(f"[{signs}]", lambda found: f"\\u{ord(found[0]):{digits}}", in_json)  # noqa: B023
        for signs, digits in (("<>&", "04x"), ("<>&='", "04x"), ("<>&+'", "04X"))
    )
    once = (in_json, in_json.replace("/", "\\/"), json.dumps(secret)[1:-1], *for_html)
    in_url = (escaped, lower_case, quote(secret), quote_plus(secret))
    return {text.encode() for text in (secret, *in_url, *once, *map(_in_json, once))}


def _in_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]

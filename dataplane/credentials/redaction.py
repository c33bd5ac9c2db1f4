"""Keeps a backend's secrets out of its replies. Backends echo them in errors, links and debug output."""

import base64
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from urllib.parse import quote, quote_plus, unquote

# Replacing anything shorter would damage replies that merely hold the same few characters.
MIN_SECRET_CHARACTERS = 8
REDACTED = b"[redacted]"

# A configured value such as an API version is no secret, and replies are full of it.
_SECRET_HEADER = re.compile(
    r"auth|key|token|secret|passw|cookie|session|signature|credential|assertion|x-toolway-identity"
)
_SECRET_VARIABLE = re.compile(r"(KEY|TOKEN|SECRET|PASSW(OR)?D|(^|_)(PASS|PAT|PWD))$", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")
_PLAIN = re.compile(r"[A-Za-z][a-z]{0,14}|[0-9]{1,15}")


class Redactor:
    __slots__ = ("_spellings",)

    def __init__(self, secrets: Iterable[str]) -> None:
        long_enough = (text for text in secrets if len(text) >= MIN_SECRET_CHARACTERS)
        spellings = {each for text in long_enough for each in _spellings(text)}
        self._spellings = sorted(spellings, key=len, reverse=True)

    @classmethod
    def for_messages(cls, secrets: Iterable[str]) -> "Redactor":
        """Spares a word or number such as `postgres`, whose removal would break names, schemas and JSON."""
        return cls(text for text in secrets if not _PLAIN.fullmatch(text))

    def redact(self, data: bytes) -> bytes:
        for secret in self._spellings:
            if secret in data:
                data = data.replace(secret, REDACTED)
        return data


def secrets_in_headers(headers: Mapping[str, str], credential_header: str) -> Iterator[str]:
    for name, value in headers.items():
        if name == "cookie":
            yield from (pair.partition("=")[2] for pair in value.split(";"))
        elif name == credential_header or _SECRET_HEADER.search(name):
            yield (token := value.rpartition(" ")[2])
            if name != "authorization":
                yield value
            if value.startswith("Basic "):
                with suppress(ValueError):
                    user, _, password = base64.b64decode(token).decode().partition(":")
                    yield password or user


def secrets_in_environment(env: Mapping[str, str]) -> Iterator[str]:
    for name, value in env.items():
        if _SECRET_VARIABLE.search(name) and not value.startswith(("/", "~/", "./")):
            yield value
        for password in _URL_PASSWORD.findall(value):
            yield from (password, unquote(password))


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

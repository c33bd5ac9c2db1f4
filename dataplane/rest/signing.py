"""Puts a backend's credential on a request, and keeps it out of the reply."""

import base64
import re
from contextlib import suppress
from urllib.parse import quote, quote_plus

import msgspec

from dataplane.credentials import Proof
from dataplane.rest.request import add_cookie
from dataplane.rest.styles import escape
from toolway.plan import KeyPlace

# Replacing anything shorter would damage replies that merely hold the same few characters.
MIN_SECRET_CHARACTERS = 8
REDACTED = b"[redacted]"

# A configured header such as an API version is no secret, and replies are full of its value.
_SECRET_HEADER = re.compile(r"auth|key|token|secret|passw|cookie|session|signature|credential|assertion")


class Signature:
    """One proof in one operation's place for it."""

    def __init__(self, proof: Proof, key: KeyPlace | None, credential_header: str) -> None:
        self.proof = proof
        self._headers, self._query = dict(proof.headers), ""
        if proof.api_key is not None and key:
            self._place(proof.api_key, key)
        secrets = [proof.api_key or ""]
        for name, value in self._headers.items():
            if name == credential_header or _SECRET_HEADER.search(name):
                secrets += _secrets_in(name, value)
        spellings = {
            each for text in secrets if len(text) >= MIN_SECRET_CHARACTERS for each in _spellings(text)
        }
        self._secrets = sorted(spellings, key=len, reverse=True)
        self._cookie = self._headers.pop("cookie", "")

    def _place(self, secret: str, key: KeyPlace) -> None:
        if key.place == "query":
            self._query = f"{escape(key.name)}={escape(secret)}"
        elif key.place == "cookie":
            add_cookie(self._headers, f"{key.name}={secret}")
        elif key.place == "header":
            self._headers[key.name.lower()] = secret
        elif key.place == "bearer":
            self._headers["authorization"] = f"Bearer {secret}"
        else:
            pair = secret if ":" in secret else f"{secret}:"
            self._headers["authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"

    def sign(self, target: str, headers: dict[str, str]) -> tuple[str, dict[str, str]]:
        if self._headers or self._cookie:
            headers = headers | self._headers
            if self._cookie:
                add_cookie(headers, self._cookie)
        return f"{target}{'&' if '?' in target else '?'}{self._query}" if self._query else target, headers

    def redact(self, data: bytes) -> bytes:
        """Backends echo a key in errors, in links to the next page and in debug output."""
        for secret in self._secrets:
            if secret in data:
                data = data.replace(secret, REDACTED)
        return data


def _secrets_in(name: str, value: str) -> list[str]:
    if name == "cookie":
        return [pair.partition("=")[2] for pair in value.split(";")]
    secrets = [token := value.rpartition(" ")[2]]
    if value.startswith("Basic "):
        with suppress(ValueError):
            user, _, password = base64.b64decode(token).decode().partition(":")
            secrets.append(password or user)
    return secrets if name == "authorization" else [value, *secrets]


def _spellings(secret: str) -> set[bytes]:
    """As it stands in a URL, and in JSON as different encoders escape it."""
    escaped = quote(secret, "")
    lower_case = re.sub("%..", lambda found: found[0].lower(), escaped)
    in_json = msgspec.json.encode(secret).decode()[1:-1]
    for_html = (
        re.sub(f"[{signs}]", lambda found: f"\\u{ord(found[0]):{digits}}", in_json)  # noqa: B023
        for signs, digits in (("<>&", "04x"), ("<>&='", "04x"), ("<>&+'", "04X"))
    )
    texts = (
        secret,
        escaped,
        lower_case,
        quote(secret),
        quote_plus(secret),
        in_json,
        in_json.replace("/", "\\/"),
    )
    return {text.encode() for text in (*texts, *for_html)}

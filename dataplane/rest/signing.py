"""Puts a backend's credential on a request, and keeps it out of the reply."""

import base64

from dataplane.credentials import Proof
from dataplane.credentials.redaction import Redactor, secrets_in_headers
from dataplane.rest.request import add_cookie
from dataplane.rest.styles import escape
from toolway.plan import KeyPlace


class Signature:
    """One proof in one operation's place for it."""

    def __init__(self, proof: Proof, key: KeyPlace | None) -> None:
        self.proof = proof
        self._headers, self._query = dict(proof.headers), ""
        if proof.api_key is not None and key:
            self._place(proof.api_key, key)
        secrets = secrets_in_headers(self._headers, proof.secret_header)
        self.redact = Redactor([proof.api_key or "", *secrets]).redact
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

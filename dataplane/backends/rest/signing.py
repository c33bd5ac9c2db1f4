"""Puts a backend's credential on a request, and keeps it out of the reply."""

import base64
from collections.abc import Mapping

from dataplane.backends.rest.request import add_cookie
from dataplane.backends.rest.styles import escape
from dataplane.credentials import AuthHeaders
from dataplane.credentials.redaction import Redactor, secrets_in_headers
from toolway.catalog.plan import KeyPlace, Plan
from toolway.v1.common_pb2 import Secret


class Signature:
    """One proof, and the backend's `api_keys`, in one operation's places for them."""

    def __init__(self, proof: AuthHeaders, plan: Plan, api_keys: Mapping[str, Secret]) -> None:
        self._headers, self._query = dict(proof.headers), ""
        if proof.api_key is not None and plan.key:
            self._place(proof.api_key, plan.key)
        for name, key in plan.named_keys.items():
            if name in api_keys:
                self._place(api_keys[name].value, key)
        keys = [proof.api_key or "", *(secret.value for secret in api_keys.values())]
        self.redact = Redactor([*keys, *secrets_in_headers(self._headers, proof.secret_header)]).redact
        self._cookie = self._headers.pop("cookie", "")

    def _place(self, secret: str, key: KeyPlace) -> None:
        """A header keeps its first value, so that a shared key never replaces a caller's own credential."""
        if key.place == "query":
            self._query += f"{'&' if self._query else ''}{escape(key.name)}={escape(secret)}"
        elif key.place == "cookie":
            add_cookie(self._headers, f"{key.name}={secret}")
        elif key.place == "header":
            self._headers.setdefault(key.name.lower(), secret)
        elif key.place == "bearer":
            self._headers.setdefault("authorization", f"Bearer {secret}")
        else:
            pair = secret if ":" in secret else f"{secret}:"
            self._headers.setdefault("authorization", f"Basic {base64.b64encode(pair.encode()).decode()}")

    def sign(self, target: str, headers: dict[str, str]) -> tuple[str, dict[str, str]]:
        if self._headers or self._cookie:
            headers = headers | self._headers
            if self._cookie:
                add_cookie(headers, self._cookie)
        return f"{target}{'&' if '?' in target else '?'}{self._query}" if self._query else target, headers

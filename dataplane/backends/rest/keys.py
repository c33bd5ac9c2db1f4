"""Puts a backend's credential where an operation wants it, and keeps it out of the reply."""

from collections.abc import Mapping

from dataplane.backends.rest.decoding import Redact
from dataplane.backends.rest.request import add_cookie
from dataplane.backends.rest.styles import escape
from dataplane.credentials import Authorization
from dataplane.credentials.redaction import Redactor, secrets_in_headers
from toolway.caching import remember
from toolway.catalog.plan import KeyPlace, Plan
from toolway.net.headers import basic_authorization
from toolway.v1.common_pb2 import Secret

# The authorizations kept in place for a backend whose credential differs by user. Others are placed again.
MAX_PLACED = 4_096


class KeyPlaces:
    """The `Placement` of the operations that share one set of security schemes."""

    def __init__(self, plan: Plan, api_keys: Mapping[str, Secret]) -> None:
        self._plan, self._api_keys = plan, api_keys
        self._placed: dict[Authorization, _Placed] = {}

    def place(
        self, authorization: Authorization, url: str, headers: dict[str, str]
    ) -> tuple[str, dict[str, str], Redact]:
        placed = self._placed.get(authorization) or remember(
            self._placed, authorization, _Placed(authorization, self._plan, self._api_keys), MAX_PLACED
        )
        if placed.headers or placed.cookie:
            headers = headers | placed.headers
            if placed.cookie:
                add_cookie(headers, placed.cookie)
        if placed.query:
            url = f"{url}{'&' if '?' in url else '?'}{placed.query}"
        return url, headers, placed.redact


class _Placed:
    """One authorization, and the backend's `api_keys`, in one operation's places for them."""

    def __init__(self, authorization: Authorization, plan: Plan, api_keys: Mapping[str, Secret]) -> None:
        self.headers, self.query = dict(authorization.headers), ""
        if authorization.api_key is not None and plan.key:
            self._place(authorization.api_key, plan.key)
        for name, key in plan.named_keys.items():
            if name in api_keys:
                self._place(api_keys[name].value, key)
        keys = [authorization.api_key or "", *(secret.value for secret in api_keys.values())]
        self.redact = Redactor([*keys, *secrets_in_headers(self.headers, authorization.secret_header)]).redact
        self.cookie = self.headers.pop("cookie", "")

    def _place(self, secret: str, key: KeyPlace) -> None:
        """A header keeps its first value, so that a shared key never replaces a caller's own credential."""
        if key.place == "query":
            self.query += f"{'&' if self.query else ''}{escape(key.name)}={escape(secret)}"
        elif key.place == "cookie":
            add_cookie(self.headers, f"{key.name}={secret}")
        elif key.place == "header":
            self.headers.setdefault(key.name.lower(), secret)
        elif key.place == "bearer":
            self.headers.setdefault("authorization", f"Bearer {secret}")
        else:
            pair = secret if ":" in secret else f"{secret}:"
            self.headers.setdefault("authorization", basic_authorization(pair))

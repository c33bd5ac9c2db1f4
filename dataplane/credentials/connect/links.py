"""The links that users open to connect an account, and the OAuth `state` that continues one."""

import secrets
from collections.abc import Callable, Sequence
from typing import TypeVar

import msgspec

from dataplane.credentials.base import NeedsConnection
from dataplane.credentials.grants import Key
from toolway.identity import Caller
from toolway.oauth.client import Client
from toolway.oauth.per_user import CONNECT_SECONDS
from toolway.secrets.sealing import BadSeal, KeyRing, open_token, seal_token

LINKS, CLIENT_DOCUMENTS, ACCOUNTS = "/connect/", "/oauth/client/", "/accounts"


class Link(msgspec.Struct, array_like=True):
    backend: str
    subject: str
    expires: int
    id: str
    # Whether the subject proves itself by a sign-in at the browser, and so needs no code.
    by_sign_in: bool
    # To ask for on top of the configured ones.
    scopes: list[str]

    @property
    def key(self) -> Key:
        return self.backend, self.subject


class State(msgspec.Struct, array_like=True):
    """One trip to the authorization server."""

    link: Link
    expires: int
    server: str
    verifier: str
    # Empty for the configured client.
    client: Client
    scopes: list[str]


T = TypeVar("T", Link, State)


class Links:
    def __init__(self, base_url: str, clock: Callable[[], float]) -> None:
        self.base_url, self.clock = base_url, clock
        self.ring = KeyRing([])

    def deadline(self) -> int:
        return int(self.clock()) + CONNECT_SECONDS

    def new(self, backend: str, caller: Caller, scopes: Sequence[str] = ()) -> str:
        link_id = secrets.token_urlsafe(9)
        return self.url(
            Link(backend, caller.subject, self.deadline(), link_id, bool(caller.sign_in), [*scopes])
        )

    def url(self, link: Link) -> str:
        return self.base_url + LINKS + self.seal(link, LINKS)

    def invite(
        self, backend: str, tool: str, caller: Caller, reason: str, scopes: Sequence[str] = ()
    ) -> NeedsConnection:
        """`reason` is a whole sentence."""
        url = self.new(backend, caller, scopes)
        then = (
            "When they have finished there, try again."
            if caller.sign_in
            else f"There they will be given a code. Call {tool} with it as `code`, then try again."
        )
        life = f"which works once, for {CONNECT_SECONDS // 60} minutes"
        return NeedsConnection(f"{reason} Ask them to open this link, {life}:\n{url}\n{then}", url)

    def seal(self, value: Link | State, path: str) -> str:
        """The value opens only at `path`, so one backend's server cannot answer for another's."""
        return seal_token(self.ring, value, path.encode())

    def open(self, text: str, path: str, kind: type[T]) -> T | None:
        """None if it has expired or is not valid."""
        try:
            value = open_token(self.ring, text.encode(errors="replace"), path.encode(), kind)
        except (BadSeal, msgspec.DecodeError):
            return None
        return value if self.clock() < value.expires else None

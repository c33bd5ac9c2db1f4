"""What the outbound client asks of a credential.

Before each HTTP request the client asks the backend's `CredentialSource` for an `Authorization`. That step
may wait, such as for a token, and its result is kept for as long as it holds. A credential that depends on
the request itself gives its `Authorization` a `sign` function, which sees each request as it will be sent.
"""

import asyncio
from collections.abc import Callable, Coroutine, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, Protocol, TypeVar

from dataplane.credentials.redaction import Redactor, secrets_in_headers
from dataplane.errors import Refused
from toolway.identity import Caller
from toolway.net.headers import Sign, basic_authorization
from toolway.oauth.discovery import ServerFinder
from toolway.v1.backend_pb2 import Backend
from toolway.v1.credential_pb2 import Credential

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Authorization:
    """Never changed, and the same object for as long as it holds, so what is built from it can be cached."""

    # With lower-case names.
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    # For the OpenAPI document's security scheme to place.
    api_key: str | None = field(default=None, repr=False)
    # The header that holds the secret, where an admin chose its name.
    secret_header: str = field(default="", repr=False)
    # Called last, when `headers` and the API keys are in place, for every attempt and redirect.
    sign: Sign | None = field(default=None, repr=False)
    # For the process of a `command`, which has no headers.
    env: dict[str, str] = field(default_factory=dict, repr=False)
    # Told the caller, status and headers of each final reply. It raises `Refused` if the user must act.
    on_reply: Callable[[Caller | None, int, Mapping[str, str]], None] | None = field(default=None, repr=False)

    @cached_property
    def redactor(self) -> Redactor:
        """For what an MCP server sends back."""
        return Redactor.for_messages(secrets_in_headers(self.headers, self.secret_header))


class CredentialSource(Protocol):
    # Whether the backend tells callers apart, so that they must share nothing of it.
    per_user: bool

    async def authorization(self, caller: Caller | None) -> Authorization:
        """None asks for discovery's. Raises `Refused` or `BackendError`."""

    def rejected(self, caller: Caller | None, authorization: Authorization) -> bool:
        """The backend answered 401. True if a second try may have a better one."""


@dataclass(frozen=True)
class SourceConfig:
    """All that a kind of credential is given to build its source."""

    backend: Backend
    # The backend's `credential` or its `discovery_credential`.
    credential: Credential
    # The backend's `headers`, with lower-case names. They belong in every `Authorization`.
    headers: dict[str, str]
    # Seconds since the epoch.
    clock: Callable[[], float]
    # Makes a source from what users have stored: tokens of the given server, or else their own secrets.
    stored_accounts: Callable[[ServerFinder | None], CredentialSource]

    @property
    def resource(self) -> str:
        """An MCP server's first URL is the resource that its tokens are asked for."""
        backend = self.backend
        return backend.urls[0] if backend.urls and not backend.openapi else ""


class NeedsConnection(Refused):
    """The caller has yet to connect an account. The message tells the model how."""

    def __init__(self, message: str, url: str) -> None:
        super().__init__(message)
        self.url = url


def in_form(form: str, secret: str, headers: dict[str, str]) -> Authorization:
    """`form` is `bearer`, `basic` (the secret is `user:password`) or `api_key`."""
    if form == "api_key":
        return Authorization(headers, secret)
    value = basic_authorization(secret) if form == "basic" else f"Bearer {secret}"
    return Authorization(headers | {"authorization": value})


def in_header(name: str, secret: str, headers: dict[str, str]) -> Authorization:
    return Authorization(headers | {name.lower(): secret}, secret_header=name.lower())


class Flights(Generic[T]):
    """Runs one task for all who want the same thing. It finishes even if they all leave."""

    def __init__(self) -> None:
        self.running: dict[Hashable, asyncio.Task[T]] = {}

    def start(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, T]]) -> asyncio.Task[T]:
        def finish(task: asyncio.Task[T]) -> None:
            if self.running.get(key) is task:
                del self.running[key]
            if not task.cancelled():
                task.exception()

        if key not in self.running or self.running[key].done():
            self.running[key] = asyncio.create_task(work())
            self.running[key].add_done_callback(finish)
        return self.running[key]

    async def join(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        return await asyncio.shield(self.start(key, work))

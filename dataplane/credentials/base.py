"""What a backend client asks of a credential."""

import asyncio
import base64
from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, Protocol, TypeVar

from dataplane.credentials.redaction import Redactor, secrets_in_headers
from dataplane.errors import Refused
from toolway.identity import Caller

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class AuthHeaders:
    """Never changed, and the same object for as long as it holds, so what is built from it can be cached."""

    # With lower-case names.
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    # For the OpenAPI document's security scheme to place.
    api_key: str | None = field(default=None, repr=False)
    # The header that holds the secret, where an admin chose its name.
    secret_header: str = field(default="", repr=False)

    @cached_property
    def redactor(self) -> Redactor:
        """For what an MCP server sends back."""
        return Redactor.for_messages(secrets_in_headers(self.headers, self.secret_header))


class CredentialSource(Protocol):
    # Whether the backend tells callers apart, so that they must share nothing of it.
    per_user: bool

    async def proof(self, caller: Caller | None) -> AuthHeaders:
        """None asks for discovery's. Raises `Refused` or `BackendError`."""

    def rejected(self, caller: Caller | None, proof: AuthHeaders) -> bool:
        """The backend answered 401. True if a second try may have a better proof."""


class NeedsConnection(Refused):
    """The caller has yet to connect an account. The message tells the model how."""

    def __init__(self, message: str, url: str) -> None:
        super().__init__(message)
        self.url = url


def proof_of(form: str, secret: str, headers: dict[str, str]) -> AuthHeaders:
    """`form` is `bearer`, `basic` (the secret is `user:password`) or `api_key`."""
    if form == "api_key":
        return AuthHeaders(headers, secret)
    value = f"Basic {base64.b64encode(secret.encode()).decode()}" if form == "basic" else f"Bearer {secret}"
    return AuthHeaders(headers | {"authorization": value})


def proof_in_header(name: str, secret: str, headers: dict[str, str]) -> AuthHeaders:
    return AuthHeaders(headers | {name.lower(): secret}, secret_header=name.lower())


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

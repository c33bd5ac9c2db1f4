"""The inner form of MCP: what the client side and the backend side know of each other.

Each side converts its own revision to and from this form, so neither knows the other's.

- Params are a dict without the per-hop `_meta` keys (revision, capabilities, client info, log
  level, progress token). Values may be `msgspec.Raw`, and unknown fields stay.
- A result is the backend's JSON, untouched.
- A backend asks its caller a question in the way of its own era: by `Exchange.ask`, or by an
  `input_required` result. The client side turns either into the way of the caller's era.
- A request is cancelled by cancelling the task that awaits it.
"""

from collections.abc import Mapping
from typing import Any, Protocol

import msgspec

from dataplane.fairness.memory import Hold
from toolway.identity import Caller

Params = dict[str, Any]


class ClientProfile(msgspec.Struct, frozen=True):
    """What a client declared, in its handshake or on a modern request."""

    revision: str
    capabilities: dict[str, Any] = {}
    info: dict[str, Any] | None = None


class Exchange(Protocol):
    """One request in flight, as the backend side sees its caller."""

    caller: Caller
    client: ClientProfile
    # The lowest level of log message that the caller asked for, if it asked.
    log_level: str | None
    wants_progress: bool
    # For the backend: the caller's allow-listed headers, and trace context.
    headers: Mapping[str, str]
    # What its replies count towards. None for a request of the gateway's own.
    memory: Hold | None

    async def notify(self, method: str, params: Params) -> None:
        """Pass on progress (without its token) or a log message. Waits while the client is slow."""

    async def ask(self, method: str, params: Params) -> Any:
        """Put an elicitation, sampling or roots request to the caller. Raises `RpcError` for a refusal."""

    def give_way(self) -> None:
        """Another call waits for this one. End it if it only waits for a client that may never return."""


class Binding(msgspec.Struct, frozen=True):
    """What another worker needs to carry on a backend session."""

    replica: str
    revision: str = ""
    session_id: str = ""
    # False where the state ends with this worker: stdio and HTTP+SSE.
    movable: bool = True
    # The `Cookie` header by which a balancer finds the session.
    cookies: str = ""


# Stands for a backend session whose state is gone, until its caller has been told so.
STATE_LOST = Binding("", movable=False)


class Listener(Protocol):
    """The owner of a backend session, which hears what belongs to no request."""

    def notify(self, method: str, params: Params) -> None:
        """A change event, a resource update or a log message. Never waits."""

    async def ask(self, method: str, params: Params) -> Any:
        """A question outside any call. Raises `RpcError` where the caller cannot be asked."""

    async def bound(self, binding: Binding | None) -> None:
        """The session was opened, or is gone. Awaited before its first request is sent."""

"""One request of a client, from its arrival to its reply. To a backend it is the `Exchange`."""

import asyncio
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Raw

from dataplane.backends.mount import Mount
from dataplane.backends.transport.concurrency import ConcurrencyLimit
from dataplane.background import spawn
from dataplane.calls.tracing import Trace
from dataplane.errors import RpcError
from dataplane.http.asgi import Request
from dataplane.protocol.envelope import Envelope
from dataplane.protocol.exchange import ClientProfile, Params
from dataplane.protocol.jsonrpc import Json, RequestId, notification, read
from dataplane.protocol.notifications import LOG, PROGRESS
from dataplane.protocol.results import Rename, Shape, fit, shape_of
from dataplane.protocol.revisions import LOG_LEVELS, MODERN
from dataplane.routing.view import View
from toolway.policy import Decision, Rights

if TYPE_CHECKING:
    from dataplane.questions.modern import Parked
    from dataplane.sessions.session import Session

# Balancers commonly cut a response that is silent for this long, which is four rounds of keep-alives.
BALANCER_SECONDS = 60
PLAIN_TICKS = 3
_NO_HEADERS: Mapping[str, str] = {}


class Outlet(Protocol):
    """Where a request's messages go: its HTTP response, its place in a batch, or a session's stream."""

    async def emit(self, message: bytes) -> bool:
        """Send a message ahead of the reply. False if this outlet cannot. An empty one is a keep-alive."""

    async def finish(self, reply: bytes | None, status: int = 200) -> None:
        """A cancelled request has no reply."""


class Asker(Protocol):
    async def ask(self, call: "Call", method: str, params: Params) -> Any: ...


def is_loud_enough(params: Params, level: str | None) -> bool:
    said = read(params.get("level"), Any)
    return level is None or said not in LOG_LEVELS or LOG_LEVELS.index(said) >= LOG_LEVELS.index(level)


class Call:
    __slots__ = (
        "_asker",
        "arguments",
        "caller",
        "client",
        "gate",
        "headers",
        "id",
        "log_level",
        "method",
        "mount",
        "name",
        "outcome",
        "outlet",
        "params",
        "parked",
        "permit",
        "policy",
        "progress_token",
        "request",
        "session",
        "stopped",
        "streams",
        "task",
        "ticks",
        "trace",
        "trial",
        "view",
        "wants_progress",
    )

    def __init__(
        self,
        request_id: RequestId,
        method: str,
        envelope: Envelope,
        request: Request,
        outlet: Outlet,
        view: View,
        client: ClientProfile,
        asker: Asker,
        session: "Session | None",
        log_level: str | None,
    ) -> None:
        self.id, self.method, self.params = request_id, method, envelope.params
        self.request, self.view, self.caller, self.client = request, view, view.caller, client
        self.session, self.log_level = session, log_level
        self.progress_token: Raw | None = envelope.progress_token
        self.wants_progress = envelope.progress_token is not None
        self.headers = _NO_HEADERS
        # None while the call is parked.
        self.outlet: Outlet | None = outlet
        self.parked: Parked | None = None
        # Decides again whether the call is allowed, when the config changes under it.
        self.permit: Callable[[Rights], Decision] | None = None
        # Set while the call can be stopped.
        self.task: asyncio.Task[Any] | None = None
        # True once it was stopped without a reply, or the error that it was stopped with.
        self.stopped: RpcError | bool = False
        self._asker = asker
        # The backend's queue, while the call holds a slot in it.
        self.gate: ConcurrencyLimit | None = None
        # Whether anything was sent ahead of the reply, and how many keep-alive rounds it has lasted.
        self.streams, self.ticks = False, 0
        # For the audit log and the meters: what was asked for, which rule decided, and how it ended.
        self.name = self.policy = ""
        self.arguments: Any = None
        self.mount: Mount | None = None
        self.outcome = "ok"
        self.trace: Trace | None = None
        # An admin makes it, in the caller's name.
        self.trial = False

    @property
    def modern(self) -> bool:
        return self.client.revision >= MODERN

    def fit(self, result: Json, shape: Shape | None = None, rename: Rename | None = None) -> Json:
        """A result as this client takes it."""
        shape = shape or shape_of(result)
        if shape.is_error and self.outcome == "ok":
            self.outcome = "error"
        return fit(result, shape, self.method, self.client.revision, rename)

    async def notify(self, method: str, params: Params) -> None:
        if self.outlet is None:
            assert self.parked
            return self.parked.hold(method, params)
        if method == PROGRESS:
            if self.progress_token is None:
                return None
            params = params | {"progressToken": self.progress_token}
        elif method == LOG:
            if (self.modern and self.log_level is None) or not is_loud_enough(params, self.log_level):
                return None
        elif self.modern:
            return None
        self.streams = True
        await self.outlet.emit(notification(method, params))
        return None

    async def ask(self, method: str, params: Params) -> Any:
        """A person can take minutes, so others may use the call's slot in the meantime."""
        gate, self.gate, self.streams = self.gate, None, not self.modern
        if gate is None:
            return await self._asker.ask(self, method, params)
        with gate.lent():
            try:
                return await self._asker.ask(self, method, params)
            finally:
                self.gate = gate if self.task else None

    def give_way(self) -> None:
        if self.outlet is None:
            self.stop()

    def keep_alive(self) -> None:
        """Called every few seconds. A plain reply becomes a stream only if it may outlast a balancer."""
        self.ticks += 1
        outlasts = self.mount and self.mount.config.timeout.seconds > BALANCER_SECONDS
        if self.outlet and (self.streams or (outlasts and self.ticks >= PLAIN_TICKS)):
            spawn(self.outlet.emit(b""))

    def stop(self, error: RpcError | None = None) -> None:
        """Cancel the work, the backend's included. The client gets `error`, or no reply."""
        if self.task and not self.stopped:
            self.stopped = error or True
            self.task.cancel()

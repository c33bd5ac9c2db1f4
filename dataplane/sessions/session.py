"""A session on the worker that owns it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Protocol

import msgspec

from dataplane.backends.mcp.handle import SessionHandle
from dataplane.backends.mount import Upstream
from dataplane.background import spawn
from dataplane.http.asgi import Outlet
from dataplane.protocol.exchange import Binding, ClientProfile, Params
from dataplane.protocol.jsonrpc import RequestId
from dataplane.protocol.notifications import LOG, is_loud_enough
from dataplane.protocol.questions import answer_for_nobody
from dataplane.protocol.revisions import is_modern
from dataplane.routing.view import View
from dataplane.sessions.feed import Feed, Stream
from toolway.identity import Caller


class SessionState(msgspec.Struct, omit_defaults=True):
    """What the next owner needs. Part of the stored format: add fields with defaults."""

    bindings: dict[str, Binding] = {}
    subscriptions: set[tuple[str, str]] = set()
    log_level: str | None = None


class RunningCall(Protocol):
    """A call, as far as its session needs to know it."""

    view: View
    task: asyncio.Task[Any] | None

    @property
    def outlet(self) -> Outlet | None: ...

    def stop(self) -> None: ...


# Puts a question to a session's client, through a function that sends it a message.
AskClient = Callable[["Session", Callable[[bytes], Awaitable[bool]], str, Params], Awaitable[Any]]


class SessionOwner(Protocol):
    """The worker's table of sessions."""

    ask: AskClient

    async def save(self, session: "Session") -> None: ...


class Session:
    """A client's running calls, its event stream, and its handle on a session at each MCP backend."""

    __slots__ = (
        "_owner",
        "caller",
        "calls",
        "client",
        "closed",
        "connection",
        "epoch",
        "feed",
        "handles",
        "id",
        "listens",
        "opened",
        "restarted",
        "revision",
        "state",
        "used",
    )

    def __init__(
        self, session_id: str, caller: Caller, client: ClientProfile, owner: SessionOwner, state: SessionState
    ) -> None:
        self.id, self.caller, self.client, self.state = session_id, caller, client, state
        self.handles: dict[str, SessionHandle] = {}
        self.calls: dict[RequestId, RunningCall] = {}
        self.feed: Feed | None = None
        # A modern caller's streams that use its handles.
        self.listens: dict[int, Stream] = {}
        self.opened = self.used = time.monotonic()
        self.closed = False
        # The backends whose state was ended by a change of the caller's account, until the caller is told.
        self.restarted: tuple[str, ...] = ()
        # It is an HTTP+SSE connection, and ends with it.
        self.connection = False
        # Of its record. The revision is 0 while it has none.
        self.epoch = self.revision = 0
        self._owner = owner

    @property
    def busy(self) -> bool:
        return bool(self.calls or self.listens or (self.feed and self.feed.stream))

    def handle(self, upstream: Upstream, client: ClientProfile | None = None) -> SessionHandle:
        """A handle opens lazily. If the backend's config changed, a new one carries on from its binding.

        A new handle tells its backend of `client`, which may offer less than the session's own does.
        """
        handle = self.handles.get(upstream.name)
        if handle is None or handle.mcp is not upstream.mcp:
            if handle:
                handle.disown()
            binding = self.state.bindings.get(upstream.name)
            handle = self.handles[upstream.name] = upstream.handle(
                self.id, self.caller, client or self.client, self, binding
            )
            if self.feed and self.feed.stream:
                spawn(self.feed.follow(handle))
        return handle

    def restart(self, backend: str) -> None:
        """End what is open at a backend, also if a former worker opened it."""
        if handle := self.handles.pop(backend, None):
            spawn(handle.end())
        if backend in self.state.bindings:
            self.restarted += (backend,)
            spawn(self.bound(backend, None))

    def own_feed(self) -> Feed:
        if self.feed is None:
            self.feed = Feed()
            self.feed.subscriptions = self.state.subscriptions
        return self.feed

    async def save(self) -> None:
        await self._owner.save(self)

    async def bound(self, backend: str, binding: Binding | None) -> None:
        if binding and binding.movable and not binding.session_id:
            binding = None
        if binding != self.state.bindings.get(backend):
            if binding:
                self.state.bindings[backend] = binding
            else:
                del self.state.bindings[backend]
            await self.save()

    def hear(self, backend: str, method: str, params: Params) -> None:
        if self.feed and (method != LOG or is_loud_enough(params, self.state.log_level)):
            self.feed.hear(backend, method, params)

    async def ask(self, backend: str, method: str, params: Params) -> Any:
        """On the session's stream, or else on that of any call."""
        ways: list[tuple[View, Outlet | None]] = [(call.view, call.outlet) for call in self.calls.values()]
        if self.feed and self.feed.stream:
            ways.append((self.feed.view, self.feed.stream.response))
        view, outlet = ways[-1] if ways else (None, None)
        allowed = view and backend in view.config.mounts and view.rights.reaches(backend)
        if not (allowed and outlet) or is_modern(self.client.revision):
            return answer_for_nobody(method)
        ask = partial(self._owner.ask, self, outlet.emit, method)
        inspection = view and view.inspection_at(backend)
        return await (inspection.asking(ask, params) if inspection else ask(params))

    async def end(self, *, keep_state: bool) -> None:
        """With `keep_state` its calls finish first, and its backend sessions stay for the next owner."""
        if self.feed and self.feed.stream:
            self.feed.stream.end()
        for stream in self.listens.values():
            stream.end()
        if not keep_state:
            for call in list(self.calls.values()):
                call.stop()
        if running := [call.task for call in self.calls.values() if call.task]:
            await asyncio.wait(running)
        await asyncio.gather(*(handle.end(keep_state=keep_state) for handle in self.handles.values()))
        if self.feed:
            await self.feed.leave()

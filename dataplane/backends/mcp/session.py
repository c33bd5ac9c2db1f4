"""What one client session, or a group of callers, has open at one MCP backend.

While the backend keeps no state there is a connection to each replica, and every request goes to the
least loaded. Once a replica gives a session id, or is a child or an HTTP+SSE stream, its connection is
the session's home and takes every request. A home that ends is opened again by the next request;
if tools had run in it, the next tool call fails once to say that their state is gone.
"""

# Otherwise each request would evaluate the annotations of the functions that it defines.
from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, TypeVar

import msgspec

from dataplane.backends.mcp.connections.base import Connection, best_effort
from dataplane.backends.mcp.connections.negotiation import takes_questions
from dataplane.backends.mcp.connections.pending import OwnExchange
from dataplane.backends.mcp.connections.process_pool import wait_out
from dataplane.backends.mcp.sender import Sender
from dataplane.backends.mcp.shared import Shared
from dataplane.backends.mcp.watch import Watch
from dataplane.backends.transport.deadline import Deadline
from dataplane.backends.transport.errors import SessionGone, StateLost, TurnedAway, Unreachable
from dataplane.backends.transport.replicas import Replica
from dataplane.background import spawn
from dataplane.errors import BackendError
from dataplane.protocol import jsonrpc
from dataplane.protocol.exchange import Binding, ClientProfile, Exchange, Listener, Params
from dataplane.protocol.notifications import LOG, PROMPTS_CHANGED, TOOLS_CHANGED
from toolway.backoff import Backoff
from toolway.catalog import Tool
from toolway.identity import Caller

T = TypeVar("T")

_CATALOG_CHANGES = (TOOLS_CHANGED, PROMPTS_CHANGED)
_EXPIRED = {
    "level": "warning",
    "data": "The backend's session was ended while idle, so this call starts a new one",
}
# These change nothing at the backend, so they may be sent twice.
_SAFE = frozenset(
    {
        "tools/list",
        "prompts/list",
        "resources/list",
        "resources/templates/list",
        "completion/complete",
        "ping",
    }
)


class Reply(msgspec.Struct, gc=False):
    result: msgspec.Raw
    replica: str


class BackendSession:
    def __init__(
        self,
        shared: Shared,
        key: str,
        caller: Caller | None,
        client: ClientProfile,
        listener: Listener | None,
        binding: Binding | None = None,
    ) -> None:
        self._shared, self._key, self._listener = shared, key, listener
        self.caller, self.client = caller, client
        self.is_shared = shared.config.isolation == "shared"
        # Made for a backend that kept no state, so strangers may be sharing it.
        self._pooled = listener is not None and shared.connector.stateful(client) is False and not binding
        self._home: Connection | None = None
        self._connections: dict[str, Connection] = {}
        self._opening: dict[str, asyncio.Lock] = {}
        self._sender = Sender(shared, client)
        self._has_state = self._state_lost = self._state_expired = self._closed = False
        self._crashes = Backoff()
        self._busy, self._used = 0, monotonic()
        self._idle_timer: asyncio.TimerHandle | None = None
        self._watch: Watch | None = None
        if binding and binding.movable and binding.session_id and binding.replica in shared.replicas.by_url:
            self._home, self._has_state = shared.connector.reattach(self, binding), True
            self._keep()
        elif binding:
            self._state_lost = True

    async def request(
        self,
        method: str,
        params: Params,
        exchange: Exchange,
        *,
        tool: Tool | None = None,
        replica: str | None = None,
    ) -> Reply:
        async def send(connection: Connection, deadline: Deadline) -> Reply:
            runs_tool = method == "tools/call"
            if runs_tool and self._state_lost:
                self._state_lost = False
                raise StateLost
            if runs_tool and self._state_expired:
                self._state_expired = False
                await exchange.notify(LOG, _EXPIRED)
            # State that cannot move is recorded to report its loss, and there is none until a tool runs.
            if runs_tool and not (self._has_state or connection.movable) and connection is self._home:
                await self._bind(connection)
            try:
                result = await self._sender.send(connection, method, params, exchange, tool, deadline)
            finally:
                self._has_state |= runs_tool and connection is self._home
            return Reply(result, connection.replica)

        self.caller = exchange.caller
        safe = method in _SAFE or (tool is not None and tool.trusted_read_only)
        return await self.on_connection(send, safe=safe, replica=replica)

    async def on_connection(
        self, work: Callable[[Connection, Deadline], Awaitable[T]], *, safe: bool, replica: str | None = None
    ) -> T:
        """Run `work` on a connection within the timeouts, on a new one if the old one is gone."""
        shared, replicas = self._shared, self._shared.replicas

        async def attempt(chosen: Replica | None = None) -> T:
            url, connection = chosen.url if chosen else "", None
            try:
                with Deadline(shared.timeouts) as deadline:
                    connection = self._home or self._connections.get(url) or await self._open(url, deadline)
                    try:
                        return await work(connection, deadline)
                    finally:
                        if self._pooled and connection.stateful:
                            spawn(connection.close())
            except BackendError as error:
                error.sent = error.sent and connection is not None
                if isinstance(error, TurnedAway) and connection and not connection.stateful:
                    self._connections.pop(url, None)
                    shared.connector.forget(url)
                    spawn(connection.close())
                raise

        self._busy += 1
        try:
            for last in (False, True):
                home, had_state = self._home, self._has_state
                wanted = home.replica if home else replica
                only = replicas.by_url.get(wanted) if wanted else None
                key = None if self._pooled else self._key
                try:
                    if shared.connector.children:
                        return await attempt()
                    return await replicas.call(attempt, safe=safe, key=key, only=only)
                except (SessionGone, TurnedAway) as refusal:
                    self._state_lost |= had_state and isinstance(refusal, SessionGone)
                    if last or (home and isinstance(refusal, TurnedAway)):
                        raise
                except Unreachable as error:
                    if not only:
                        replicas.note(str(error))
                    # A session leaves its replica only for one that works, since its state stays behind.
                    if last or not only or not replicas.healthy or (error.sent and not only.down):
                        raise
                    if home:
                        home.lose(error)
                    if error.sent and not safe:
                        self._state_lost = False
                        raise
                    replica = None
            raise AssertionError("the last attempt returns or raises")
        finally:
            self._busy -= 1
            self._used = monotonic()

    async def _open(self, url: str, deadline: Deadline) -> Connection:
        connector = self._shared.connector
        async with self._opening.setdefault(url if self._pooled else "", asyncio.Lock()):
            if connection := self._home or self._connections.get(url):
                return connection
            if self._closed:
                raise BackendError("The backend's session is closed", sent=False)
            if connector.children:
                await wait_out(self._crashes, "The backend's process has exited")
            connection = await connector.open(self, url)
            try:
                await self._settle(connection)
            except BaseException:
                spawn(connection.close())
                raise
            deadline.extend()
            return connection

    async def _settle(self, connection: Connection) -> None:
        # Servers send questions on the GET stream unless their authors took care to name the call.
        if connection.stateful and self._listener and takes_questions(self.client):
            await connection.hear_all()
        if self._pooled and connection.stateful:
            # The backend now keeps state, which strangers must not share: this connection serves one request.
            return
        if self._watch:
            await self._watch.replay(connection)
        if connection.stateful and connection.movable:
            await self._bind(connection)
        if self._closed or connection.ended.is_set():
            raise BackendError("The backend's session ended as soon as it was opened", sent=False)
        if connection.stateful:
            self._home = connection
        else:
            self._connections[connection.replica] = connection
        self._keep()
        if self._watch:
            self._watch.resume()

    async def _bind(self, connection: Connection) -> None:
        if self._listener:
            await self._listener.bound(
                Binding(
                    connection.replica,
                    connection.greeting.revision,
                    connection.session_id,
                    connection.movable,
                )
            )

    # What a connection tells its owner.

    def heard(self, method: str, params: Params) -> None:
        if self._listener:
            if method in _CATALOG_CHANGES:
                self._shared.stale()
            self._listener.notify(method, params)

    async def ask(self, method: str, params: Params) -> Any:
        if self._listener:
            return await self._listener.ask(method, params)
        return (
            {"roots": []}
            if method == "roots/list"
            else await OwnExchange(None, self.client).ask(method, params)
        )

    def lost(self, connection: Connection) -> None:
        if connection is self._home:
            # A tool call that is cut off tells its caller by itself.
            told = any(call.method == "tools/call" and call.reply for call in connection.calls.values())
            self._state_lost |= self._has_state and not told
            self._crashes.fail()
            self._leave_home()
            if self._listener:
                self._shared.stale()

    def _leave_home(self) -> None:
        self._home, self._has_state = None, False
        if self._listener:
            spawn(self._listener.bound(None))

    # Change events.

    def _watching(self) -> Watch:
        self._watch = self._watch or Watch(self, lazy=self._shared.connector.children is not None)
        self._keep()
        return self._watch

    async def listen(self) -> None:
        """Start feeding the listener. It never fails, and keeps trying while the backend is down."""
        await self._watching().start()

    def unlisten(self) -> None:
        """Nobody is listening any more, so the session may go idle."""
        if self._watch and not self._watch.uris:
            self._watch.stop()
            self._watch = None

    async def subscribe(self, uri: str, *, insist: bool = False) -> None:
        await self._watching().subscribe(uri, insist=insist)

    async def unsubscribe(self, uri: str) -> None:
        await self._watching().unsubscribe(uri)

    async def notify(self, method: str, params: Params) -> None:
        """Only a legacy server with a session has a use for a client's notification."""
        if self._home and not self._home.modern:
            await best_effort(self._home.send(jsonrpc.notification(method, params or None), self.caller))

    # The end of a session.

    @property
    def is_open(self) -> bool:
        return self._home is not None

    @property
    def idle_since(self) -> float | None:
        return None if self._busy else self._used

    def _keep(self) -> None:
        self._shared.sessions.add(self)
        if self._idle_timer is None:
            self._idle_timer = asyncio.get_running_loop().call_later(
                self._shared.idle_timeout, self._check_idle
            )

    def _check_idle(self) -> None:
        if self._shared.retired:
            return
        held = self._busy or (self._watch and self._watch.holds_open)
        left = self._shared.idle_timeout - (0 if held else monotonic() - self._used)
        if left > 0:
            self._idle_timer = asyncio.get_running_loop().call_later(left, self._check_idle)
        else:
            self._state_expired |= self._has_state
            self._rest()

    def evict(self) -> None:
        self._state_lost |= self._has_state
        self._rest()

    def _rest(self) -> None:
        had_home = self._home is not None
        for connection in self._let_go():
            spawn(connection.close())
        if had_home:
            self._leave_home()

    def _let_go(self) -> list[Connection]:
        connections = [*self._connections.values(), *filter(None, [self._home])]
        self._home, self._connections = None, {}
        self._shared.sessions.discard(self)
        if self._idle_timer:
            self._idle_timer.cancel()
            self._idle_timer = None
        if self._watch:
            self._watch.stop()
        return connections

    async def close(self, *, end_state: bool = True) -> None:
        self._closed = True
        await asyncio.gather(*(spawn(connection.close(end_state=end_state)) for connection in self._let_go()))

    async def detach(self) -> None:
        await self.close(end_state=False)

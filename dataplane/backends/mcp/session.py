"""What one client session, or a group of callers, has open at one MCP backend.

While the backend keeps no state there is a connection to each replica, and every request goes to the
least loaded. Once a replica gives a session id, or is a child or an HTTP+SSE stream, its connection is
the session's home and takes every request. A home that ends is opened again by the next request.
`states.py` says what the caller is then told of the state that tools had left in the old one.

A request passes three methods. `run` hands it to the outbound client, which owns the deadline and every
repeat. For each attempt, `_SessionOperation.attempt` finds or opens a connection. `_send` then sends it.
"""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec

from dataplane.backends.clock import Timer
from dataplane.backends.mcp.connections.base import Connection, best_effort
from dataplane.backends.mcp.connections.negotiation import takes_questions
from dataplane.backends.mcp.connections.pending import OwnExchange
from dataplane.backends.mcp.group import SessionGroup
from dataplane.backends.mcp.legacy import LegacyCalls
from dataplane.backends.mcp.listing import read_list
from dataplane.backends.mcp.states import (
    CLOSE,
    CLOSED,
    EMPTY,
    ENDED,
    HOLDING,
    LOST,
    TOLD,
    TOOL_RAN,
    SessionEvent,
    after,
)
from dataplane.backends.mcp.watch import Watch
from dataplane.backends.outbound import Operation
from dataplane.backends.transport.deadline import Deadline
from dataplane.backends.transport.errors import SessionGone, StateLost, TurnedAway, Unreachable
from dataplane.backends.transport.replicas import Replica
from dataplane.background import spawn
from dataplane.errors import BackendError
from dataplane.protocol import jsonrpc
from dataplane.protocol.exchange import STATE_LOST, Binding, ClientProfile, Exchange, Listener, Params
from dataplane.protocol.methods import RUNS_TOOL, SAFE, WAITING
from dataplane.protocol.notifications import PROMPTS_CHANGED, TOOLS_CHANGED
from dataplane.protocol.questions import answer_for_nobody
from toolway.backoff import Backoff
from toolway.catalog import Tool
from toolway.identity import Caller
from toolway.v1.status_pb2 import ERROR_KIND_EXITED, ERROR_KIND_SESSION_GONE

T = TypeVar("T")

_CATALOG_CHANGES = (TOOLS_CHANGED, PROMPTS_CHANGED)
# Stands for the replica of a backend that is a child process.
_CHILD = Replica("")


class Reply(msgspec.Struct, gc=False):
    result: msgspec.Raw
    # A further round of the same call goes to this replica, under this deadline.
    replica: str
    deadline: Deadline


class _SessionOperation(Operation[T]):
    """Some work on a connection of a session, as the outbound client runs it."""

    # The session's home when the present attempt began.
    _home: Connection | None = None

    def __init__(
        self,
        session: "BackendSession",
        work: Callable[[Connection, Deadline], Awaitable[T]],
        safe: bool,
        replica: str | None,
    ) -> None:
        self._session, self._work, self.safe, self._replica = session, work, safe, replica
        self.key = session._key

    def pinned(self) -> Replica | None:
        group = self._session._group
        home = self._home = self._session._home
        if group.connector.children:
            return _CHILD
        url = home.replica if home else self._replica
        return group.outbound.replicas.by_url.get(url) if url else None

    async def attempt(self, url: str, deadline: Deadline) -> T:
        session, self.sent = self._session, False
        connection = session._home or session._connections.get(url) or await session._open(url, deadline)
        self.sent = True
        try:
            return await self._work(connection, deadline)
        except TurnedAway:
            if not connection.stateful:
                session._forget(connection)
            raise
        finally:
            if session._pooled and connection.stateful:
                spawn(connection.close())

    def unpin(self, error: Unreachable) -> None:
        self._replica = None
        if self._home:
            self._home.lose(error)
        if error.sent and not self.safe:
            self._session._on(TOLD)

    def can_reopen(self, error: BackendError) -> bool:
        return isinstance(error, SessionGone) or (isinstance(error, TurnedAway) and self._home is None)


async def _patiently(
    work: Callable[[Connection, Deadline], Awaitable[T]], connection: Connection, deadline: Deadline
) -> T:
    with deadline.paused():
        return await work(connection, deadline)


class BackendSession:
    def __init__(
        self,
        group: SessionGroup,
        key: str,
        caller: Caller | None,
        client: ClientProfile,
        listener: Listener | None,
        binding: Binding | None = None,
    ) -> None:
        self._group, self._listener, self._now = group, listener, group.clock.now
        self.caller, self.client, self.is_shared = caller, client, group.is_shared
        # Made for a backend that kept no state, so strangers may be sharing it.
        self._pooled = listener is not None and group.connector.stateful(client) is False and not binding
        self._key = None if self._pooled else key
        self._state = LOST if binding else EMPTY
        self._home: Connection | None = None
        self._connections: dict[str, Connection] = {}
        self._opening: dict[str, asyncio.Lock] = {}
        self._legacy = LegacyCalls(group.outbound, client)
        self._crashes = Backoff(self._now)
        self._busy, self._used = 0, self._now()
        self._idle_timer: Timer | None = None
        self._watch: Watch | None = None
        # How often the server has announced a change of its lists, and how often a tool has run.
        self._announcements = self._runs = 0
        urls = group.outbound.replicas.by_url
        if binding and binding.movable and binding.session_id and binding.replica in urls:
            self._home, self._state = group.connector.reattach(self, binding), HOLDING
            # The session's former worker may have heard one.
            self._announcements = 1
            self._keep()

    def _on(self, event: SessionEvent) -> None:
        self._state = after(self._state, event)

    def request(
        self,
        method: str,
        params: Params,
        exchange: Exchange,
        *,
        tool: Tool | None = None,
        replica: str | None = None,
        deadline: Deadline | None = None,
    ) -> Awaitable[Reply]:
        """A later round of a call names the `replica` and `deadline` of the round before."""
        self.caller = exchange.caller
        safe = method in SAFE or (tool is not None and tool.trusted_read_only)
        send = functools.partial(self._send, method, params, exchange, tool)
        if safe and method in WAITING:
            send = functools.partial(_patiently, send)
        return self.run(send, safe=safe, replica=replica, deadline=deadline)

    async def run(
        self,
        work: Callable[[Connection, Deadline], Awaitable[T]],
        *,
        safe: bool,
        replica: str | None = None,
        deadline: Deadline | None = None,
    ) -> T:
        """Run `work` on a connection within the timeouts, on a new one if the old one is gone."""
        outbound = self._group.outbound
        self._busy += 1
        try:
            return await outbound.call(
                _SessionOperation(self, work, safe, replica), outbound.replicas, deadline
            )
        finally:
            self._busy -= 1
            self._used = self._now()

    async def _send(
        self,
        method: str,
        params: Params,
        exchange: Exchange,
        tool: Tool | None,
        connection: Connection,
        deadline: Deadline,
    ) -> Reply:
        runs_tool, had_state = method in RUNS_TOOL, self._state is HOLDING
        if runs_tool and not had_state and (self._state is not EMPTY or not connection.movable):
            await self._before_first_tool(connection)
        try:
            if connection.modern and connection.has_headers:
                mirroring = self._group.mirroring
                result = await mirroring.request(connection, method, params, exchange, tool, deadline)
            elif not connection.modern and (
                exchange.log_level or exchange.wants_progress or self._legacy.take_turns
            ):
                result = await self._legacy.request(connection, method, params, exchange, deadline)
            else:
                result = await connection.request(method, params, exchange, deadline)
        except SessionGone:
            if runs_tool and had_state:
                self._on(TOLD)
                raise StateLost from None
            raise
        finally:
            if runs_tool and connection is self._home:
                self._runs += 1
                if self._state is not HOLDING:
                    self._on(TOOL_RAN)
        return Reply(result, connection.replica, deadline)

    async def _before_first_tool(self, connection: Connection) -> None:
        state = self._state
        self._on(TOLD)
        if state is LOST:
            raise StateLost
        # State that cannot move is recorded to report its loss, and there is none until a tool runs.
        if connection is self._home and not connection.movable:
            await self._bind(connection)

    # The session's own lists.

    def list_changes(self, *, may_be_unheard: bool) -> int:
        """A number that changes when this session's lists may have, or 0 while they are those of any other.

        With `may_be_unheard`, any tool may have changed them unless the session's own stream is open.
        """
        if self._home is None:
            return 0
        return self._announcements + (self._runs if may_be_unheard and not self._home.hears_all else 0)

    async def read_list(self, kind: str) -> list[msgspec.Raw]:
        async def read(connection: Connection, deadline: Deadline) -> list[msgspec.Raw]:
            own = OwnExchange(self.caller, self.client)
            return await read_list(functools.partial(connection.request, exchange=own), kind)

        return await self.run(read, safe=True)

    # Opening a connection.

    async def _open(self, url: str, deadline: Deadline) -> Connection:
        connector = self._group.connector
        async with self._opening.setdefault(url if self._pooled else "", asyncio.Lock()):
            if connection := self._home or self._connections.get(url):
                return connection
            if self._state is CLOSED:
                raise BackendError("The backend's session is closed", sent=False)
            if connector.children:
                cause = BackendError("The backend's process has exited", sent=False, kind=ERROR_KIND_EXITED)
                await connector.children.wait_out(self._crashes, cause)
            connection = await connector.open(self, url, deadline)
            try:
                await self._settle(connection)
            except BaseException:
                spawn(connection.close())
                raise
            deadline.extend()
            return connection

    def _forget(self, connection: Connection) -> None:
        """The replica may now speak another revision or transport, which the next connection finds out."""
        self._connections.pop(connection.replica, None)
        self._group.connector.forget(connection.replica)
        spawn(connection.close())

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
        if self._state is CLOSED or connection.ended.is_set():
            raise BackendError(
                "The backend's session ended as soon as it was opened",
                sent=False,
                kind=ERROR_KIND_SESSION_GONE,
            )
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
                    connection.cookies.header if connection.cookies and connection.movable else "",
                )
            )

    # What a connection tells its owner.

    def heard(self, method: str, params: Params) -> None:
        if self._listener:
            if method in _CATALOG_CHANGES:
                self._announcements += 1
                self._group.stale()
            self._listener.notify(method, params)

    async def ask(self, method: str, params: Params) -> Any:
        return await self._listener.ask(method, params) if self._listener else answer_for_nobody(method)

    def lost(self, connection: Connection) -> None:
        if connection is self._home:
            # A child that ends whenever it is left alone must not be started again and again to be listed.
            is_news = self._state is not EMPTY or not self._group.connector.children
            self._on(ENDED)
            # A tool call that is cut off tells its caller by itself.
            if any(call.method in RUNS_TOOL and call.reply for call in connection.calls.values()):
                self._on(TOLD)
            self._crashes.fail()
            self._leave_home()
            if self._listener and is_news:
                self._group.stale()

    def _leave_home(self) -> None:
        self._home = None
        self._announcements += bool(self._announcements)
        if self._listener:
            # A new handle, here or on another worker, must still report a loss that this one has not.
            spawn(self._listener.bound(STATE_LOST if self._state is LOST else None))

    # Change events.

    def _watching(self) -> Watch:
        self._watch = self._watch or Watch(
            self, self._group.clock, lazy=self._group.connector.children is not None
        )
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
    def is_modern(self) -> bool:
        """Whether what it has open speaks the modern era."""
        return any(each.modern for each in ([self._home] if self._home else self._connections.values()))

    @property
    def idle_since(self) -> float | None:
        return None if self._busy else self._used

    def _keep(self) -> None:
        self._group.sessions.add(self)
        if self._idle_timer is None:
            self._idle_timer = self._group.clock.call_later(self._group.idle_timeout, self.check_idle)

    def check_idle(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        if self._group.retired:
            return
        held = self._busy or (self._watch and self._watch.holds_open)
        left = self._group.idle_timeout - (0 if held else self._now() - self._used)
        if left > 0:
            self._idle_timer = self._group.clock.call_later(left, self.check_idle)
        else:
            self.evict()

    def evict(self) -> None:
        self._on(ENDED)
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
        self._group.sessions.discard(self)
        if self._idle_timer:
            self._idle_timer.cancel()
            self._idle_timer = None
        if self._watch:
            self._watch.stop()
        return connections

    async def close(self, *, end_state: bool = True) -> None:
        self._on(CLOSE)
        await asyncio.gather(*(spawn(connection.close(end_state=end_state)) for connection in self._let_go()))

    async def detach(self) -> None:
        await self.close(end_state=False)

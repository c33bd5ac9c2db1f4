"""An edge worker's stand-ins for a central worker's calls and backend sessions."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Any

import msgspec

from dataplane.backends.mcp.connections.base import best_effort
from dataplane.backends.mcp.handle import SessionHandle
from dataplane.backends.mount import Upstream
from dataplane.background import spawn
from dataplane.edge import messages
from dataplane.edge.link import Link
from dataplane.edge.messages import Answer, SessionName, SessionWork, Standing, params_of
from dataplane.errors import INTERNAL_ERROR, BackendError, RpcError
from dataplane.fairness.memory import Hold
from dataplane.protocol.exchange import Binding, ClientProfile, Params
from dataplane.protocol.jsonrpc import encode, read
from toolway.catalog import Tool
from toolway.identity import Caller


async def _ask(link: Link, order: int, session: int, method: str, params: Params) -> Any:
    try:
        answer = await link.request(
            messages.Question(messages.next_id(), order, session, method, encode(params))
        )
    except BackendError as error:
        raise RpcError(INTERNAL_ERROR, str(error)) from None
    return msgspec.Raw(answer.json)


class OrderExchange(msgspec.Struct, eq=False):
    """The `Exchange` of an order, whose caller is at the other end of the link."""

    link: Link
    order: int
    caller: Caller
    client: ClientProfile
    log_level: str | None
    wants_progress: bool
    headers: Mapping[str, str]
    memory: Hold | None

    async def notify(self, method: str, params: Params) -> None:
        await self.link.send(messages.Notice(self.order, 0, method, encode(params)))

    async def ask(self, method: str, params: Params) -> Any:
        return await _ask(self.link, self.order, 0, method, params)

    def give_way(self) -> None:
        self.link.post(messages.GiveWay(self.order))


class Twin:
    """Holds the real backend session for a `RemoteSession`, and is its handle's owner and audience."""

    def __init__(self, link: Link, name: SessionName, upstream: Upstream, caller: Caller) -> None:
        self._link, self._name, self.upstream, self.caller = link, name, upstream, caller
        self._client: ClientProfile = read(name.client, ClientProfile)
        # Every central worker's twin, and the edge worker's own callers, use the one shared session.
        self.is_shared = upstream.isolation == "shared" and not name.pooled
        self.is_personal = not (self.is_shared or name.pooled)
        self._handle: SessionHandle | None = None
        self._uris: set[str] = set()
        self._calls: set[Any] = set()
        self._has_ended = False

    async def run(self, work: SessionWork, exchange: OrderExchange, tools: Mapping[str, Tool]) -> Answer:
        self._calls.add(task := asyncio.current_task())
        try:
            return await self._run_on_handle(work, exchange, tools)
        finally:
            self._calls.remove(task)

    async def _run_on_handle(
        self, work: SessionWork, exchange: OrderExchange, tools: Mapping[str, Tool]
    ) -> Answer:
        mcp = self.upstream.mcp
        if self._name.pooled and await mcp.stateful(self._client, exchange.caller):
            # The backend has begun to keep state, which strangers must not share.
            passing = self.upstream.passing_handle(exchange.caller, self._client)
            try:
                answer = await self._run(passing, work, exchange, tools)
            finally:
                spawn(passing.end())
        else:
            answer = await self._run(self._open(), work, exchange, tools)
        answer.stateful, answer.standing = mcp.known_stateful(self._client), self._standing()
        return answer

    async def _run(
        self, handle: SessionHandle, work: SessionWork, exchange: OrderExchange, tools: Mapping[str, Tool]
    ) -> Answer:
        session = handle.session
        match work:
            case messages.McpRequest():
                params, tool = params_of(work.params), tools.get(work.tool or "")
                reply = await session.request(work.method, params, exchange, tool=tool, replica=work.replica)
                return Answer(bytes(reply.result), reply.replica)
            case messages.ReadList():
                return Answer(encode(await session.read_list(work.kind)))
            case messages.McpNotification():
                await session.notify(work.method, params_of(work.params))
            case messages.Listen():
                handle.audience.add(self)
                await session.listen()
            case messages.Subscribe():
                self._uris.add(work.uri)
                await handle.subscribe(work.uri, self, insist=work.insist)
            case messages.Unsubscribe():
                self._uris.discard(work.uri)
                await handle.unsubscribe(work.uri, self)
        return Answer()

    def _open(self) -> SessionHandle:
        if self._has_ended:
            raise BackendError("The backend's session is closed", sent=False)
        if self._handle is None:
            name, upstream = self._name, self.upstream
            self._handle = (
                upstream.shared_handle(self.caller)
                if self.is_shared
                else upstream.handle(name.key, self.caller, self._client, self, name.binding)
            )
        return self._handle

    def _standing(self) -> Standing:
        if self._handle is None:
            return Standing()
        session = self._handle.session
        changes = session.list_changes(may_be_unheard=False), session.list_changes(may_be_unheard=True)
        return Standing(session.is_open, changes, session.is_modern)

    def unlisten(self) -> None:
        if self._handle:
            self._handle.unlisten(self)

    def disown(self) -> None:
        """The backend was replaced. Its old connections close once their calls have ended."""
        if self._handle:
            self._handle.disown()

    async def end(self, *, keep_state: bool) -> None:
        """With `keep_state` its calls finish first, and the backend's session stays for the next twin."""
        if keep_state and self._calls:
            await asyncio.wait(self._calls)
        self._has_ended = True
        if self._handle and self.is_shared:
            for uri in self._uris:
                await best_effort(self._handle.unsubscribe(uri, self))
            self.unlisten()
        elif self._handle:
            await self._handle.end(keep_state=keep_state)

    # What the handle tells its owner.

    def hear(self, backend: str, method: str, params: Params) -> None:
        self._link.post(messages.Notice(0, self._name.number, method, encode(params), self._standing()))

    async def ask(self, backend: str, method: str, params: Params) -> Any:
        return await _ask(self._link, 0, self._name.number, method, params)

    async def bound(self, backend: str, binding: Binding | None) -> None:
        # Without a link there is nobody to tell, and the calls that wait for this have been cancelled.
        with contextlib.suppress(BackendError):
            await self._link.request(
                messages.Bound(messages.next_id(), self._name.number, binding, self._standing())
            )

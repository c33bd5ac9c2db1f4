"""An edge worker's end of one link. It runs orders, which have passed the central worker's pipeline."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from dataplane.backends.mount import Mount
from dataplane.background import spawn
from dataplane.credentials import Credentials
from dataplane.edge import messages
from dataplane.edge.link import Link
from dataplane.edge.messages import Answer, News, Order, Request, caller_of
from dataplane.edge.site import MAX_IDENTITIES
from dataplane.edge.twins import OrderExchange, Twin
from dataplane.errors import BackendError
from dataplane.fairness.memory import Memory
from dataplane.protocol.exchange import ClientProfile
from dataplane.protocol.jsonrpc import encode, read
from dataplane.routing.state import ServingState
from toolway.caching import remember
from toolway.identity import Caller
from toolway.numbers import decode


class CentreLink(Link):
    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        state: ServingState,
        credentials: Credentials,
        memory: Memory,
    ) -> None:
        super().__init__(reader, writer)
        self._state, self._credentials, self._memory = state, credentials, memory
        self._twins: dict[int, Twin] = {}
        # The same identity gives the same object, by which credentials keep their tokens.
        self._callers: dict[bytes, Caller] = {}

    def answer(self, request: Request) -> Coroutine[Any, Any, Answer]:
        if not isinstance(request, Order):
            raise ConnectionError("a central worker only gives orders")
        who = request.caller
        caller = self._callers.get(who) or remember(self._callers, who, caller_of(who), MAX_IDENTITIES)
        mount = self._state.config.mounts.get(request.backend) if self._state.config else None
        if mount is None or not mount.config.relay:
            return _not_here()
        # The twin is made at once, so that a `Close` which follows finds it.
        twin = self._twins.get(name.number) if (name := request.session) else None
        if name and twin is None:
            twin = self._twins[name.number] = Twin(self, name, mount.upstream, caller)
        return self._run(request, caller, mount, twin)

    async def _run(self, order: Order, caller: Caller, mount: Mount, twin: Twin | None) -> Answer:
        client, hold = read(order.client, ClientProfile), self._memory.hold(caller.subject)
        exchange = OrderExchange(
            self, order.id, caller, client, order.log_level, order.wants_progress, order.headers, hold
        )
        mount.upstream.relayed_calls += 1
        try:
            return await self._work(order.work, exchange, mount, twin)
        finally:
            mount.upstream.relayed_calls -= 1
            hold.release()

    async def _work(
        self, work: messages.Work, exchange: OrderExchange, mount: Mount, twin: Twin | None
    ) -> Answer:
        caller, mcp = exchange.caller, mount.upstream.mcp
        if isinstance(work, messages.RestCall):
            if not (mount.rest and (tool := mount.tools.get(work.tool))):
                return await _not_here()
            arguments = decode(work.arguments) if isinstance(work.arguments, bytes) else work.arguments
            result = await mount.rest.call(tool, arguments, exchange)
            return Answer(bytes(result.json), notes=result.notes, status=result.status)
        if isinstance(work, messages.Probe):
            await mcp.stateful(exchange.client, caller)
            return Answer(stateful=mcp.known_stateful(exchange.client))
        if isinstance(work, messages.Discover):
            return Answer(encode(await mcp.discover(caller)))
        if isinstance(work, messages.Connect):
            return Answer(
                encode(await self._credentials.connect(mount.config, caller, decode(work.arguments)))
            )
        assert twin
        return await twin.run(work, exchange, mount.tools)

    def hear(self, news: News) -> None:
        if isinstance(news, messages.Close) and (twin := self._twins.pop(news.session, None)):
            spawn(twin.end(keep_state=news.keep_state))
        elif isinstance(news, messages.Unlisten) and (twin := self._twins.get(news.session)):
            # A `Listen` that came just before has yet to start.
            asyncio.get_running_loop().call_soon(twin.unlisten)

    def drop_replaced(self) -> None:
        """Let go of the sessions at backends that the latest config has replaced."""
        mounts = self._state.config.mounts if self._state.config else {}

        def is_replaced(twin: Twin) -> bool:
            mount = mounts.get(twin.upstream.name)
            return mount is None or mount.upstream is not twin.upstream

        for twin in self._drop(is_replaced, keep_state=True):
            twin.disown()

    def forget_user(self, backend: str, subject: str) -> None:
        """A user's credential has changed, so what was opened under the old one ends."""

        def is_theirs(twin: Twin) -> bool:
            return twin.is_personal and (twin.upstream.name, twin.caller.subject) == (backend, subject)

        # This goes first, so that the central worker still knows which sessions had state to lose.
        self.post(messages.AccountChanged(backend, subject, is_gone=True))
        for twin in self._drop(is_theirs, keep_state=False):
            spawn(twin.end(keep_state=False))

    def _drop(self, matches: Callable[[Twin], bool], *, keep_state: bool) -> list[Twin]:
        numbers = [number for number, twin in self._twins.items() if matches(twin)]
        for number in numbers:
            self.post(messages.Dropped(number, keep_state))
        return [self._twins.pop(number) for number in numbers]

    def close(self) -> None:
        super().close()
        while self._twins:
            spawn(self._twins.popitem()[1].end(keep_state=True))


async def _not_here() -> Answer:
    raise BackendError("The backend's site has yet to take up the latest config", sent=False)

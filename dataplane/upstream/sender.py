"""What a request needs beside itself on an open link: mirrored headers, a log level, or its turn."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable

import msgspec

from dataplane.errors import HEADER_MISMATCH, Overloaded, RpcError
from dataplane.exchange import ClientProfile, Exchange, Params
from dataplane.protocol.revisions import LOG_LEVELS, is_modern
from dataplane.upstream.calls import ASKING, OwnExchange
from dataplane.upstream.deadline import Deadline
from dataplane.upstream.link import Link
from dataplane.upstream.listing import read_list
from dataplane.upstream.negotiation import takes_questions
from dataplane.upstream.shared import Shared
from toolway.catalog import Tool

# The longest that a call waits behind one whose question is still unanswered.
GIVE_WAY_SECONDS = 30


class Sender:
    def __init__(self, shared: Shared, client: ClientProfile) -> None:
        self._shared = shared
        self._turn = asyncio.Lock()
        self._holder: Exchange | None = None
        # A legacy client can take a question on the stream of any of its calls.
        self._takes_turns = takes_questions(client) and is_modern(client.revision)

    def send(
        self,
        link: Link,
        method: str,
        params: Params,
        exchange: Exchange,
        tool: Tool | None,
        deadline: Deadline,
    ) -> Awaitable[msgspec.Raw]:
        if link.modern and link.has_headers:
            return self._mirrored(link, method, params, exchange, tool, deadline)
        if not link.modern and (exchange.log_level or exchange.wants_progress or self._takes_turns):
            return self._to_legacy(link, method, params, exchange, deadline)
        return link.request(method, params, exchange, deadline)

    async def _mirrored(
        self,
        link: Link,
        method: str,
        params: Params,
        exchange: Exchange,
        tool: Tool | None,
        deadline: Deadline,
    ) -> msgspec.Raw:
        mirroring = self._shared.mirroring
        try:
            return await link.request(
                method, params, exchange, deadline, mirroring.headers(method, params, tool)
            )
        except RpcError as error:
            if error.code != HEADER_MISMATCH or method != "tools/call":
                raise
        # The tool's schema is not the one that the gateway holds, and the call did not run.
        own = OwnExchange(exchange.caller, exchange.client)
        await mirroring.learn(await read_list(functools.partial(link.request, exchange=own), "tools"))
        self._shared.stale()
        return await link.request(method, params, exchange, deadline, mirroring.headers(method, params, tool))

    async def _prepare(self, link: Link, exchange: Exchange) -> None:
        """Let a legacy server's logs and progress arrive. Many send them on the GET stream."""
        if link.stateful:
            await link.hear_all()
        level = exchange.log_level
        if level not in LOG_LEVELS or level == link.log_level or "logging" not in link.greeting.capabilities:
            return
        # The level is the whole session's, so it must not rise while another call may want more.
        if link.log_level and link.calls and LOG_LEVELS.index(level) > LOG_LEVELS.index(link.log_level):
            return
        with contextlib.suppress(RpcError):
            await link.request(
                "logging/setLevel", {"level": level}, OwnExchange(exchange.caller, exchange.client)
            )
        link.log_level = level

    async def _to_legacy(
        self, link: Link, method: str, params: Params, exchange: Exchange, deadline: Deadline
    ) -> msgspec.Raw:
        if exchange.log_level or exchange.wants_progress:
            await self._prepare(link, exchange)
        if not (self._takes_turns and link.untied and method in ASKING):
            return await link.request(method, params, exchange, deadline)
        # One call at a time, so that a question which names no call can only be this one's.
        if self._turn.locked():
            with deadline.paused():
                await self._wait_for_turn()
        else:
            await self._turn.acquire()
        self._holder = exchange
        try:
            return await link.request(method, params, exchange, deadline)
        finally:
            self._holder = None
            self._turn.release()

    async def _wait_for_turn(self) -> None:
        """A modern client refuses a question by never returning, so halfway its call is told to give way."""
        patience = self._shared.timeouts.silence
        nudge = asyncio.get_running_loop().call_later(min(patience / 2, GIVE_WAY_SECONDS), self._nudge)
        try:
            async with asyncio.timeout(patience):
                await self._turn.acquire()
        except TimeoutError:
            raise Overloaded("An earlier call to this backend is still running", 1) from None
        finally:
            nudge.cancel()

    def _nudge(self) -> None:
        if self._holder:
            self._holder.give_way()

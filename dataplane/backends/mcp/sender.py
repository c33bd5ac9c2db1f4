"""What a request needs beside itself on an open connection: mirrored headers, a log level, or its turn."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable

import msgspec

from dataplane.backends.mcp.connections.base import Connection
from dataplane.backends.mcp.connections.negotiation import takes_questions
from dataplane.backends.mcp.connections.pending import ASKING, OwnExchange
from dataplane.backends.mcp.listing import read_list
from dataplane.backends.mcp.shared import Shared
from dataplane.backends.transport.deadline import Deadline
from dataplane.errors import HEADER_MISMATCH, Overloaded, RpcError
from dataplane.protocol.exchange import ClientProfile, Exchange, Params
from dataplane.protocol.revisions import LOG_LEVELS, is_modern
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
        connection: Connection,
        method: str,
        params: Params,
        exchange: Exchange,
        tool: Tool | None,
        deadline: Deadline,
    ) -> Awaitable[msgspec.Raw]:
        if connection.modern and connection.has_headers:
            return self._mirrored(connection, method, params, exchange, tool, deadline)
        if not connection.modern and (exchange.log_level or exchange.wants_progress or self._takes_turns):
            return self._to_legacy(connection, method, params, exchange, deadline)
        return connection.request(method, params, exchange, deadline)

    async def _mirrored(
        self,
        connection: Connection,
        method: str,
        params: Params,
        exchange: Exchange,
        tool: Tool | None,
        deadline: Deadline,
    ) -> msgspec.Raw:
        mirroring = self._shared.mirroring
        try:
            return await connection.request(
                method, params, exchange, deadline, mirroring.headers(method, params, tool)
            )
        except RpcError as error:
            if error.code != HEADER_MISMATCH or method != "tools/call":
                raise
        # The tool's schema is not the one that the gateway holds, and the call did not run.
        own = OwnExchange(exchange.caller, exchange.client)
        await mirroring.learn(await read_list(functools.partial(connection.request, exchange=own), "tools"))
        self._shared.stale()
        return await connection.request(
            method, params, exchange, deadline, mirroring.headers(method, params, tool)
        )

    async def _prepare(self, connection: Connection, exchange: Exchange) -> None:
        """Let a legacy server's logs and progress arrive. Many send them on the GET stream."""
        if connection.stateful:
            await connection.hear_all()
        level = exchange.log_level
        if (
            level not in LOG_LEVELS
            or level == connection.log_level
            or "logging" not in connection.greeting.capabilities
        ):
            return
        # The level is the whole session's, so it must not rise while another call may want more.
        if (
            connection.log_level
            and connection.calls
            and LOG_LEVELS.index(level) > LOG_LEVELS.index(connection.log_level)
        ):
            return
        with contextlib.suppress(RpcError):
            await connection.request(
                "logging/setLevel", {"level": level}, OwnExchange(exchange.caller, exchange.client)
            )
        connection.log_level = level

    async def _to_legacy(
        self, connection: Connection, method: str, params: Params, exchange: Exchange, deadline: Deadline
    ) -> msgspec.Raw:
        if exchange.log_level or exchange.wants_progress:
            await self._prepare(connection, exchange)
        if not (self._takes_turns and connection.untied and method in ASKING):
            return await connection.request(method, params, exchange, deadline)
        # One call at a time, so that a question which names no call can only be this one's.
        if self._turn.locked():
            with deadline.paused():
                await self._wait_for_turn()
        else:
            await self._turn.acquire()
        self._holder = exchange
        try:
            return await connection.request(method, params, exchange, deadline)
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

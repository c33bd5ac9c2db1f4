"""What a call to a legacy server needs beside itself, because such a server ties little to a request.

Its log level is the whole session's, and is set by a request of its own. Its logs, progress and questions
may come on the session's stream, with nothing to say which call they belong to. A modern client can take
a question only within the call that caused it, so that client's calls take turns.
"""

import asyncio

import msgspec

from dataplane.backends.mcp.connections.base import Connection
from dataplane.backends.mcp.connections.negotiation import takes_questions
from dataplane.backends.mcp.connections.pending import OwnExchange
from dataplane.backends.outbound import OutboundClient
from dataplane.backends.transport.deadline import Deadline
from dataplane.errors import BackendError, Overloaded, RpcError
from dataplane.protocol.exchange import ClientProfile, Exchange, Params
from dataplane.protocol.methods import ASKING
from dataplane.protocol.revisions import LOG_LEVELS, is_modern

# The longest that a call waits behind one whose question is still unanswered.
GIVE_WAY_SECONDS = 30


class LegacyCalls:
    """The calls of one session to a legacy server."""

    def __init__(self, outbound: OutboundClient, client: ClientProfile) -> None:
        self._timeouts, self._clock = outbound.timeouts, outbound.clock
        self._turn = asyncio.Lock()
        self._holder: Exchange | None = None
        # A legacy client can take a question on the stream of any of its calls.
        self.take_turns = takes_questions(client) and is_modern(client.revision)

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
        try:
            await connection.request(
                "logging/setLevel", {"level": level}, OwnExchange(exchange.caller, exchange.client)
            )
        except (RpcError, BackendError):
            # The call is worth more than its log messages.
            if connection.ended.is_set():
                raise
        connection.log_level = level

    async def request(
        self, connection: Connection, method: str, params: Params, exchange: Exchange, deadline: Deadline
    ) -> msgspec.Raw:
        if exchange.log_level or exchange.wants_progress:
            await self._prepare(connection, exchange)
        if not (self.take_turns and connection.untied and method in ASKING):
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
        patience = self._timeouts.silence
        nudge = self._clock.call_later(min(patience / 2, GIVE_WAY_SECONDS), self._nudge)
        try:
            async with self._clock.timeout(patience):
                await self._turn.acquire()
        except TimeoutError:
            raise Overloaded("An earlier call to this backend is still running", 1) from None
        finally:
            nudge.cancel()

    def _nudge(self) -> None:
        if self._holder:
            self._holder.give_way()

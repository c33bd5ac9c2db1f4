"""A legacy server's question, from its arrival until it is answered or no call is left that needs it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from dataplane.backends.mcp.connections.pending import PendingRequest, likely_cause
from dataplane.background import spawn
from dataplane.errors import HEADER_MISMATCH, INTERNAL_ERROR, METHOD_NOT_FOUND, UNSUPPORTED_VERSION, RpcError
from dataplane.protocol.exchange import Params
from dataplane.protocol.methods import ASKING
from dataplane.protocol.revisions import is_modern


class PendingQuestion:
    """It is put through `call`. Unless it is `tied` to that call, any other in flight may have caused it."""

    def __init__(
        self,
        method: str,
        params: Params,
        calls: Mapping[Any, PendingRequest],
        call: PendingRequest | None,
        tied: bool,
    ) -> None:
        self._method, self._params, self._calls, self.call = method, params, calls, call
        self._suspects = [other for other in calls.values() if other.method in ASKING] if call else []
        if tied:
            self._suspects = [other for other in self._suspects if other is call]
        self._pauses = contextlib.ExitStack()
        for suspect in self._suspects:
            suspect.questions += (self._call_ended,)
            if suspect.deadline:
                self._pauses.enter_context(suspect.deadline.paused())
        # At once, so that the question goes out before the call's result can.
        self._asking = spawn(self._ask(call)) if call else None

    async def _ask(self, call: PendingRequest) -> Any:
        if call.relay:
            await asyncio.wait([call.relay])
        return await _outcome(call.exchange.ask(self._method, self._params))

    def _call_ended(self) -> None:
        if self._asking is None or self._asking.done() or self.call is None:
            return
        left = {call.id: call for call in self._suspects if call.id in self._calls}
        if not left:
            self._asking.cancel()
        elif self.call.id not in left and is_modern(self.call.exchange.client.revision):
            # A modern client can answer only within a call that is still open.
            self._asking.cancel()
            self.call = likely_cause(left)
            self._asking = spawn(self._ask(self.call)) if self.call else None

    async def answer(self, ask_owner: Callable[[str, Params], Awaitable[Any]]) -> Any:
        """The result for the server, or an `RpcError`."""
        if self._method == "ping":
            return {}
        while self._asking and not self._asking.done():
            await asyncio.wait([self._asking])
        if self._asking and not self._asking.cancelled():
            return self._asking.result()
        # Servers ask for roots right after the handshake, when some call may just happen to be running.
        if self.call is None or self._method == "roots/list":
            return await _outcome(ask_owner(self._method, self._params))
        return RpcError(INTERNAL_ERROR, "The call ended before its caller answered")

    def withdraw(self) -> None:
        if self._asking:
            self._asking.cancel()
        self._pauses.close()
        for suspect in self._suspects:
            suspect.questions = tuple(other for other in suspect.questions if other != self._call_ended)


async def _outcome(asking: Awaitable[Any]) -> Any:
    try:
        return await asking
    except RpcError as error:
        # The codes of 2026-07-28 mean nothing to a server that asks by request.
        modern_only = UNSUPPORTED_VERSION <= error.code <= HEADER_MISMATCH
        return RpcError(METHOD_NOT_FOUND, error.message) if modern_only else error

"""Finds the call that a reply without an id answers, on a channel that several calls share.

Any call that was waiting when the reply came is a suspect. A suspect is cleared by a reply of its own. Once
there are as many replies as suspects, none of those calls has anything more to wait for.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from dataplane.backends.mcp.connections.damaged import GRACE_SECONDS, unreadable
from dataplane.backends.mcp.connections.pending import PendingRequest
from dataplane.background import spawn
from dataplane.protocol.jsonrpc import Message
from dataplane.protocol.methods import ENDLESS

# The notifications that a server is sent to learn whether it answers them. Calls seldom fail so many at once.
PROBES = 4


class NamelessReplies:
    """`probe` sends so many notifications, and returns once the server has read them."""

    def __init__(self, calls: Mapping[Any, PendingRequest], probe: Callable[[int], Awaitable[None]]) -> None:
        self._calls, self._probe = calls, probe
        # None stands for a reply that cannot be read, or that may be another call's.
        self._replies: list[Message | None] = []
        self._suspects: set[PendingRequest] = set()
        # Once a call was given up, any later reply may be that call's.
        self._has_given_up = False
        self._doubted = 0
        self._answers_notifications: asyncio.Task[bool] | None = None

    def take(self, reply: Message | None, *, after_notification: bool = False) -> None:
        """Some servers answer each notification with an error or an empty result, which is no call's."""
        waiting = {call for call in self._calls.values() if _waits(call) and call.method not in ENDLESS}
        if reply and after_notification and (reply.error or len(reply.result) <= len(b"null")):
            self._doubted += 1
            if waiting:
                spawn(self._add_unless_habit(reply, waiting))
        else:
            self._add(reply, waiting)

    def ended(self, call: PendingRequest, *, given_up: bool) -> None:
        self._has_given_up |= given_up
        if call in self._suspects:
            if given_up:
                self._replies, self._suspects = [], set()
            self._settle()

    async def _add_unless_habit(self, reply: Message, waiting: set[PendingRequest]) -> None:
        self._answers_notifications = self._answers_notifications or spawn(self._test())
        if not await self._answers_notifications:
            self._add(reply, waiting)

    async def _test(self) -> bool:
        before = self._doubted
        await self._probe(PROBES)
        await asyncio.sleep(GRACE_SECONDS)
        return self._doubted - before >= PROBES

    def _add(self, reply: Message | None, waiting: set[PendingRequest]) -> None:
        self._suspects |= waiting
        if waiting and len(self._replies) < len(self._suspects):
            callers = {call.exchange.caller and call.exchange.caller.subject for call in waiting}
            self._replies.append(None if self._has_given_up or len(callers) > 1 else reply)
            asyncio.get_running_loop().call_later(GRACE_SECONDS, self._settle)

    def _settle(self) -> None:
        self._suspects = set(filter(_waits, self._suspects))
        if len(self._suspects) > len(self._replies):
            return
        reply = self._replies[0] if len(self._replies) == 1 else None
        for call in self._suspects:
            if reply and call.reply:
                call.reply.set_result(reply)
            else:
                call.fail(unreadable())
        self._replies, self._suspects = [], set()


def _waits(call: PendingRequest) -> bool:
    return call.reply is not None and not call.reply.done()

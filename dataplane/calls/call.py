"""One request of a client, from its arrival to its reply.

A `Call` is what the client asked, and the handle by which the request is stopped. Its `channel` leads back to
the client, and its `record` is what audit and metrics will say of it. A backend never sees the call itself,
but a `CallExchange` on it.
"""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

import msgspec

from dataplane.calls.channel import Channel
from dataplane.calls.record import Record
from dataplane.calls.request_state import RequestState, seal_state
from dataplane.errors import RpcError
from dataplane.http.asgi import Outlet, Request
from dataplane.protocol.exchange import ClientProfile, Params
from dataplane.protocol.notifications import PROGRESS, Backlog
from dataplane.protocol.revisions import MODERN
from dataplane.routing.view import View
from dataplane.sessions.session import Session
from toolway.policy import Decision, Rights

# Balancers commonly cut a response that is silent for this long, which is four rounds of keep-alives.
BALANCER_SECONDS = 60
# Progress and log messages wait for the retry of a parked call. Past this many the oldest are dropped.
MAX_BACKLOG = 100

Permit = Callable[[Rights], Decision]


class Asker(Protocol):
    """Puts a question to the client of a call, in the way of that client's era."""

    async def ask(self, call: "Call", method: str, params: Params) -> Any: ...


class ScriptTally(msgspec.Struct):
    """What the calls of a script have done so far."""

    argument_bytes: int = 0
    # One of them may have changed something.
    has_written: bool = False


class Call(msgspec.Struct, eq=False):
    method: str
    params: Params
    request: Request
    view: View
    client: ClientProfile
    asker: Asker
    # None while the call is parked, and after a retry has lent its channel to a parked call.
    channel: Channel | None
    record: Record
    session: Session | None = None
    # What the `requestState` of a retry held.
    state: RequestState | None = None
    # Each decides again whether the call is allowed, when the config changes under it.
    permits: tuple[Permit, ...] = ()
    # The task that runs the call, for as long as the call can be stopped.
    task: asyncio.Task[Any] | None = None
    stopped: bool = False
    # The reply to a call that was stopped. Without one, its client gets no reply.
    stop_error: RpcError | None = None
    # None unless the call has been parked.
    backlog: Backlog | None = None
    # None unless the call runs a script.
    script: ScriptTally | None = None
    # The call has spent an approval, which a second start would not have.
    approved: bool = False
    # The caller's view under the latest config, if that has changed during the call.
    renewed_view: View | None = None

    @property
    def modern(self) -> bool:
        return self.client.revision >= MODERN

    @property
    def outlet(self) -> Outlet | None:
        return self.channel.outlet if self.channel else None

    @property
    def may_start_again(self) -> bool:
        """Whether a question may end the request, so that the client's retry runs it from its start."""
        return self.modern and self.backlog is None and self.script is None and not self.approved

    def seal(self, state: RequestState) -> str:
        """A `requestState` that only a retry of this request can open."""
        return seal_state(self.view, self.method, self.params, state)

    async def notify(self, method: str, params: Params) -> None:
        # Progress must only increase, and each call of a script would count from zero.
        if self.script and method == PROGRESS:
            return
        if self.channel:
            await self.channel.notify(method, params)
        elif self.backlog is not None:
            self.backlog.add(method, params)

    def park(self) -> Channel | None:
        """Give up the channel, if the call still has one. The call goes on until a retry brings another."""
        if self.backlog is None:
            self.backlog = Backlog(MAX_BACKLOG)
        channel, self.channel = self.channel, None
        return channel

    async def resume(self, retry: "Call") -> None:
        """Take over the channel of a retry, which first gets the messages that came meanwhile."""
        while self.backlog:
            await retry.notify(*self.backlog.take())
        self.channel, retry.channel = retry.channel, None

    def keep_alive(self) -> None:
        if self.channel:
            mount = self.record.mount
            is_slow = mount is not None and mount.config.timeout.seconds > BALANCER_SECONDS
            self.channel.keep_alive(may_outlast_balancer=is_slow or self.script is not None)

    def stop(self, error: RpcError | None = None) -> None:
        """Cancel the work, the backend's included. The client gets `error`, or no reply."""
        if self.task and not self.stopped:
            self.stopped, self.stop_error = True, error
            self.task.cancel()

"""Holds running calls and open streams to the current config, and to the expiry of their tokens."""

import asyncio
import logging
import time
from collections.abc import Callable

from dataplane.calls.call import Call
from dataplane.errors import INVALID_REQUEST, RpcError
from dataplane.routing.state import ServingState
from dataplane.routing.view import View
from dataplane.sessions.feed import Feed
from dataplane.sessions.streams import Streams
from toolway.cooperative import paced
from toolway.identity import ANONYMOUS, IssuerUnavailable, Unauthenticated

log = logging.getLogger(__name__)

# How often open streams and calls are checked for a token that has expired.
EXPIRY_SECONDS = 1
REVOKED = RpcError(INVALID_REQUEST, "The caller's access was revoked during the call, which may have run")


class Revocation:
    def __init__(
        self, state: ServingState, calls: set[Call], streams: Streams, clock: Callable[[], float] = time.time
    ) -> None:
        self._state, self._calls, self._streams, self._clock = state, calls, streams, clock

    async def run(self) -> None:
        while True:
            try:
                await asyncio.wait_for(self._state.changed.wait(), EXPIRY_SECONDS)
            except TimeoutError:
                await self.review(only_expired=True)
            else:
                self._state.changed.clear()
                await self.review(only_expired=False)

    async def review(self, *, only_expired: bool) -> None:
        """A call or stream whose check fails is ended, and the others are still checked."""
        feeds, now = self._streams.feeds, self._clock()
        open_work: list[Call | Feed] = [*self._calls, *feeds]
        if only_expired:
            open_work = [work for work in open_work if work.view.caller.expires < now]
        async for work in paced(open_work):
            if not (work in self._calls or work in feeds):
                continue
            try:
                may_go_on = await (
                    self._check_call(work) if isinstance(work, Call) else self._check_feed(work)
                )
            except Exception:
                log.exception("A caller's rights could not be checked again")
                may_go_on = False
            if may_go_on:
                pass
            elif isinstance(work, Call):
                work.stop(REVOKED)
            elif work.stream:
                work.stream.end()

    async def _check_call(self, call: Call) -> bool:
        view = await self._renewed(call.view)
        # A token need only be valid when its call begins, but the policy must hold throughout.
        if view is None and call.view.caller.expires <= self._clock():
            config = self._state.config
            assert config
            caller = config.authenticator.after_expiry(call.view.caller)
            view = View(config, caller, call.view.endpoint) if caller else None
        call.renewed_view = view
        return view is not None and all(permit(view.rights).allowed for permit in call.permits)

    async def _check_feed(self, feed: Feed) -> bool:
        view = await self._renewed(feed.view)
        if not (feed.stream and view and view.exists()):
            return False
        self._streams.show(feed, view)
        return True

    async def _renewed(self, view: View) -> View | None:
        """The same caller and endpoint under the current config, or None if the token no longer holds."""
        assert self._state.config
        caller = view.caller
        # An admin's trial call has no token to check again.
        if caller.token is not None or caller is ANONYMOUS:
            try:
                caller = await self._state.config.authenticator.authenticate(caller.token)
            except IssuerUnavailable:
                pass
            except Unauthenticated:
                return None
        return View(self._state.config, caller, view.endpoint)

"""The way back to the client of one request."""

import msgspec

from dataplane.background import spawn
from dataplane.http.asgi import Outlet
from dataplane.protocol.exchange import Params
from dataplane.protocol.jsonrpc import RequestId, notification
from dataplane.protocol.notifications import LOG, PROGRESS, is_loud_enough

# A plain reply becomes a stream after this many rounds of keep-alives, which is before a balancer cuts it.
PLAIN_ROUNDS = 3


class Channel(msgspec.Struct, gc=False):
    """Carries a request's progress, log messages and reply, as far as its client asked for them."""

    id: RequestId
    outlet: Outlet
    modern: bool
    progress_token: msgspec.Raw | None = None
    log_level: str | None = None
    # Whether anything was sent ahead of the reply, which makes the response an event stream.
    streams: bool = False
    rounds: int = 0

    async def notify(self, method: str, params: Params) -> None:
        if method == PROGRESS:
            if self.progress_token is None:
                return
            params = params | {"progressToken": self.progress_token}
        elif method == LOG:
            if (self.modern and self.log_level is None) or not is_loud_enough(params, self.log_level):
                return
        elif self.modern:
            return
        self.streams = True
        await self.outlet.emit(notification(method, params))

    def keep_alive(self, *, may_outlast_balancer: bool) -> None:
        self.rounds += 1
        if self.streams or (may_outlast_balancer and self.rounds >= PLAIN_ROUNDS):
            spawn(self.outlet.emit(b""))

"""One worker's part in signing users in. It does nothing until an issuer has a `login`."""

import asyncio
import importlib
import time
from collections.abc import Callable

from dataplane.http.asgi import Request
from dataplane.http.oauth_resource import SERVER_METADATA
from dataplane.http.pages import Page, PageHandler
from dataplane.http.sign_in.browsers import Browsers
from dataplane.http.sign_in.control import Control
from toolway.cluster.link import ControlLink
from toolway.cluster.snapshot import Snapshot
from toolway.identity import Authenticator
from toolway.identity.ended_sign_ins import EndedSignIns
from toolway.oauth.http import base_url


class SignIn:
    """`on_ended` is told when a sign-in ends, so that its open calls and streams can be stopped."""

    def __init__(
        self,
        link: ControlLink,
        public_url: str,
        on_ended: Callable[[], None],
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._link, self._control, self._clock = link, Control(link), clock
        self.browsers = Browsers(base_url(public_url), self._control, clock)
        self._ended = EndedSignIns(on_ended, clock)
        self._serve: PageHandler | None = None

    def apply(self, snapshot: Snapshot, authenticator: Authenticator) -> None:
        self._ended.apply(snapshot, authenticator)
        self.browsers.apply(snapshot, authenticator)

    async def run(self) -> None:
        await self._ended.follow(self._link)

    async def serve(self, request: Request) -> Page | None:
        if not (self.browsers.available and request.path.startswith(("/oauth/", SERVER_METADATA))):
            return None
        if self._serve is None:
            await asyncio.to_thread(importlib.import_module, "dataplane.http.sign_in.server")
            from dataplane.http.sign_in.server import AuthorizationServer

            self._serve = self._serve or AuthorizationServer(self.browsers, self._control, self._clock).serve
        return await self._serve(request)

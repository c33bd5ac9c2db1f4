"""One worker's part in signing users in. It does nothing until an issuer has a `login`."""

import asyncio
import importlib
import time
from collections.abc import Callable, Mapping

from dataplane.http.asgi import Request
from dataplane.http.oauth_resource import SERVER_METADATA
from dataplane.http.pages import Page, PageHandler
from dataplane.http.sign_in.browsers import Browsers
from dataplane.http.sign_in.control import Control
from toolway.cluster.link import ControlLink
from toolway.cluster.snapshot import Snapshot
from toolway.identity import Authenticator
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
        self._control, self._on_ended, self._clock = Control(link), on_ended, clock
        self.browsers = Browsers(base_url(public_url), self._control, clock)
        # For each ended sign-in, when its last token expires.
        self._ended: dict[str, int] = {}
        self._serve: PageHandler | None = None
        self._needed = asyncio.Event()

    def apply(self, snapshot: Snapshot, authenticator: Authenticator) -> None:
        authenticator.ended = self._ended
        self.browsers.apply(snapshot, authenticator)
        if self.browsers.available:
            self._needed.set()

    async def run(self) -> None:
        await self._needed.wait()
        await self._control.watch_ended(self._heard)

    async def serve(self, request: Request) -> Page | None:
        if not (self.browsers.available and request.path.startswith(("/oauth/", SERVER_METADATA))):
            return None
        if self._serve is None:
            await asyncio.to_thread(importlib.import_module, "dataplane.http.sign_in.server")
            from dataplane.http.sign_in.server import AuthorizationServer

            self._serve = self._serve or AuthorizationServer(self.browsers, self._control, self._clock).serve
        return await self._serve(request)

    def _heard(self, ended: Mapping[str, int]) -> None:
        now = self._clock()
        for sign_in in [sign_in for sign_in, until in self._ended.items() if until < now]:
            del self._ended[sign_in]
        self._ended.update(ended)
        self._on_ended()

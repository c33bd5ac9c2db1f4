"""The ASGI app. A request passes its steps in this order, the cheapest refusals first:

1. its path, `Host` and `Origin`;
2. who is calling, before any of the body is read;
3. the worker's own limits, and the body;
4. the transport, which may find that another worker must serve it.
"""

import asyncio
import contextlib
import functools
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import parse_qs

from msgspec import Raw

from dataplane.calls.record import Outcome, add_origin
from dataplane.errors import BACKEND_FAILED, OVERLOADED, Overloaded, RpcError
from dataplane.front.origins import Origins
from dataplane.http.asgi import (
    ADMITTED,
    CLOSE,
    Event,
    HttpError,
    Receive,
    Request,
    Response,
    Send,
    unavailable,
)
from dataplane.http.bodies import Bodies
from dataplane.http.oauth_resource import OAuthResource
from dataplane.http.pages import PageError, PageHandler
from dataplane.peers import Elsewhere
from dataplane.peers.client import PeerLost, Peers
from dataplane.peers.frames import DECLINED
from dataplane.protocol.jsonrpc import Message, failure, parse
from dataplane.protocol.methods import RUNS_TOOL
from dataplane.routing.config import Config
from dataplane.routing.state import ServingState
from dataplane.routing.view import Endpoint, View
from dataplane.sessions.streams import Streams
from toolway.audit import Audit, CallLine
from toolway.identity import IssuerUnavailable, Unauthenticated
from toolway.options import WorkerOptions
from toolway.telemetry.metrics import reading

# Room for a 20 MB upload in base64. Past it a request gets 413.
MAX_BODY_BYTES = 32 * 1024 * 1024
# For the forms of pages and of OAuth endpoints, which take no token.
MAX_FORM_BYTES = 64 * 1024
# A worker that has just started holds requests this long for its config. Then they get 503.
FIRST_CONFIG_SECONDS = 10
# A session moves at most once in a request's time, unless several workers fail together.
MAX_FORWARDS = 6

# The share of memory that requests without a caller count towards.
_NOBODY = ""
_TEXT = [(b"content-type", b"text/plain; charset=utf-8")]
_PREFLIGHT = [
    (b"access-control-allow-methods", b"GET, POST, DELETE"),
    (b"access-control-max-age", b"600"),
]
_WORKER_LOST = RpcError(BACKEND_FAILED, "The worker that held the call failed. The call may have run.")


Transport = Callable[[View, Request, Response], Awaitable[None]]


class _Route(NamedTuple):
    serve: Transport
    endpoint: Endpoint


class App:
    """`transports` are by the first segment of their paths. `pages` take no token, and are asked in turn."""

    def __init__(
        self,
        options: WorkerOptions,
        state: ServingState,
        transports: Mapping[str, Transport],
        bodies: Bodies,
        streams: Streams,
        peers: Peers,
        pages: Sequence[PageHandler],
        audit: Audit,
        has_started: Callable[[], bool],
    ) -> None:
        self._has_started = has_started
        self._options, self._state, self._transports = options, state, transports
        self._bodies, self._streams, self._peers = bodies, streams, peers
        self._pages, self._audit = pages, audit
        self._origins = Origins(options)
        self._known_route = functools.lru_cache(maxsize=512)(self._route)
        self._refused: Counter[str] = Counter()
        self._forwarded = 0
        reading(
            "toolway.worker.refused",
            "Requests refused before they reached a method.",
            lambda: self._refused,
            "http.response.status_code",
            total=True,
        )
        reading(
            "toolway.worker.forwarded",
            "Requests passed to a session's owner.",
            lambda: self._forwarded,
            total=True,
        )

    def __call__(self, scope: Event, receive: Receive, send: Send) -> Awaitable[None]:
        address = scope["client"][0] if scope["client"] else ""
        request = Request(
            scope["method"], scope["path"], scope["query_string"], dict(scope["headers"]), address
        )
        return self.handle(request, Response(receive, send), scope["state"][ADMITTED])

    async def handle(
        self, request: Request, response: Response, admitted: Callable[[str], None] | None = None
    ) -> None:
        # Only a caller who is admitted keeps their connection.
        response.headers = CLOSE
        try:
            route = self._known_route(request.path, request.query)
            if route is None:
                return await self._other_page(request, response)
            if cors := self._origins.check(request.headers):
                response.headers += cors
            if request.method == "OPTIONS" and cors:
                wanted = request.headers.get(b"access-control-request-headers", b"")
                return await response.whole(
                    200, b"", [*_PREFLIGHT, (b"access-control-allow-headers", wanted)]
                )
            view = await self._view(request, route.endpoint)
            response.headers, subject = cors, view.caller.subject
            if admitted:
                admitted(subject)
            if request.method == "POST" and request.forwarded:
                self._bodies.admit(request, subject)
            elif request.method == "POST":
                if request.headers.get(b"content-type", b"")[:16].lower() != b"application/json":
                    raise HttpError(415, "The Content-Type must be application/json")
                await self._bodies.read(request, response.receive, MAX_BODY_BYTES, subject)
            elif request.method == "GET":
                self._streams.check_room()
            while True:
                # A body can be sent slowly, and a worker be slow to fail. The config in force now decides.
                if view.config is not self._state.config:
                    view = await self._view(request, route.endpoint)
                try:
                    return await route.serve(view, request, response)
                except Elsewhere as elsewhere:
                    if await self._forward(elsewhere, request, response):
                        return None
        except RpcError as error:
            await self._refuse(response, HttpError(400, error))
        except RecursionError:
            await self._refuse(response, HttpError(400, "The JSON is nested too deeply"))
        except Overloaded as error:
            wait = [(b"retry-after", b"%d" % math.ceil(error.retry_after))]
            await self._refuse(response, HttpError(429, RpcError(OVERLOADED, str(error)), wait))
        except HttpError as error:
            await self._refuse(response, error)
        finally:
            request.release()

    def _route(self, path: str, query: bytes) -> _Route | None:
        transport, _, name = path.strip("/").partition("/")
        if transport not in self._transports:
            return None
        options = parse_qs(query.decode("latin-1"))
        mode, results = (options.get(key, [""])[-1] for key in ("tools", "results"))
        if mode not in ("", "all", "search"):
            raise HttpError(400, "?tools= takes all or search")
        if results not in ("", "held", "whole"):
            raise HttpError(400, "?results= takes held or whole")
        return _Route(self._transports[transport], Endpoint(name, mode, results))

    async def _refuse(self, response: Response, error: HttpError) -> None:
        self._refused[str(error.status)] += 1
        await response.refuse(error)

    async def _first_config(self) -> Config:
        """A balancer without health checks sends requests to a worker as soon as it listens."""
        deadline = time.monotonic() + FIRST_CONFIG_SECONDS
        while not (config := self._state.config):
            if time.monotonic() > deadline:
                raise unavailable("This worker has no config yet")
            await asyncio.sleep(0.05)
        return config

    async def _view(self, request: Request, endpoint: Endpoint) -> View:
        config = self._state.config or await self._first_config()
        try:
            view = View(config, await config.authenticator.authenticate(request.token), endpoint)
        except Unauthenticated as refusal:
            raise self._challenge(config, request, refusal) from None
        if endpoint.name and not view.exists():
            if view.mount:
                reason = "The caller may use nothing of this backend."
                self._record_refusal(request, view.caller.subject, Outcome.DENIED, 404, reason)
            raise HttpError(404, f"There is no backend or toolset named {endpoint.name[:100]!r}")
        return view

    def _challenge(self, config: Config, request: Request, refusal: Unauthenticated) -> HttpError:
        if isinstance(refusal, IssuerUnavailable):
            self._record_refusal(request, None, "unauthenticated", 503, str(refusal))
            return unavailable(str(refusal).rstrip("."))
        reason = "No token was sent." if request.token is None else str(refusal)
        self._record_refusal(request, None, "unauthenticated", 401, reason)
        resource = OAuthResource(config.snapshot, self._options.base_url)
        challenge = resource.challenge(request, None if request.token is None else refusal)
        return HttpError(401, str(refusal), [(b"www-authenticate", challenge.encode())])

    def _record_refusal(
        self, request: Request, subject: str | None, outcome: str, status: int, reason: str
    ) -> None:
        if self._audit.is_on:
            line = CallLine(
                subject, request.method, request.path, None, outcome, 0, status=status, reason=reason
            )
            add_origin(line, request)
            self._audit.call(line)

    async def _forward(self, elsewhere: Elsewhere, request: Request, response: Response) -> bool:
        """False if the request had no effect there, and its owner must be looked for again."""
        if request.forwarded:
            await response.whole(DECLINED)
            return True
        if len(request.avoid) >= MAX_FORWARDS:
            raise unavailable("No worker took the session")
        self._forwarded += 1
        request.avoid += (elsewhere.owner.id,)
        try:
            return await self._peers.forward(elsewhere.owner, request, response)
        except PeerLost:
            return await _after_loss(request, response)

    async def _other_page(self, request: Request, response: Response) -> None:
        path = request.path
        if path == "/healthz":
            return await response.whole(200, b"alive\n", _TEXT)
        if path == "/readyz":
            reason = self._why_not_ready()
            return await response.whole(503 if reason else 200, f"{reason or 'ready'}\n".encode(), _TEXT)
        self._origins.check({b"host": request.headers.get(b"host", b"")})
        config = await self._first_config()
        if document := OAuthResource(config.snapshot, self._options.base_url).document(request):
            anyone = [(b"content-type", b"application/json"), (b"access-control-allow-origin", b"*")]
            return await response.whole(200, document, anyone)
        await self._bodies.read(request, response.receive, MAX_FORM_BYTES, _NOBODY)
        for serve in self._pages:
            try:
                page = await serve(request)
            except PageError as error:
                page = error.page
            if page:
                return await response.whole(page.status, page.body, page.headers)
        raise HttpError(404, "Nothing is here. MCP is served at /mcp.")

    def _why_not_ready(self) -> str:
        if self._state.draining:
            return "draining"
        return "" if self._state.config and self._has_started() else "starting"


async def _after_loss(request: Request, response: Response) -> bool:
    """The owner failed with the request in hand. False if it is safe to send it to the next owner."""
    body = parse(request.body) if request.method == "POST" else Message()
    if isinstance(body, Message) and body.method not in RUNS_TOOL and not response.streaming:
        return response.left
    replies = []
    for member in body if isinstance(body, list) else [body]:
        with contextlib.suppress(RpcError):
            message = parse(member) if isinstance(member, Raw) else member
            if isinstance(message, Message) and message.method and isinstance(message.id, str | int):
                replies.append(failure(message.id, _WORKER_LOST))
    for reply in replies[:-1]:
        await response.emit(reply)
    await response.finish(replies[-1] if replies else None)
    return True

"""The console's port: its files, and `POST /api/<Method>` for each unary method of Admin."""

import asyncio
import contextlib
import dataclasses
import gzip
import json
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, MutableMapping
from importlib import resources
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import anyio
import grpc

from controlplane.console import bridge
from controlplane.console.connections import Connections
from controlplane.console.sign_in import SignIn
from toolway.config_keys.schema import json_schema
from toolway.errors import UserError
from toolway.identity.sign_ins import SIGNED_IN_PATH
from toolway.net.addresses import origin_of
from toolway.net.asgi_server import EmbeddedServer
from toolway.net.hosts import OwnHosts
from toolway.net.ports import STRANGER_SECONDS, Address, bind, is_loopback, require_tls
from toolway.options import ControlOptions

Event = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Event]]

STATIC = Path(__file__).parent / "static"
# Twice the largest trial call, for JSON's escapes. Larger documents to mount go by gRPC.
MAX_BODY_BYTES = 2 * 1024 * 1024
# A stranger may send this much to sign in or out. It leaves room for a token with many groups.
MAX_SIGN_IN_BYTES = 64 * 1024
# A head is read before its token. This leaves room for a JWT and for the cookies of a proxy.
MAX_HEAD_BYTES = 64 * 1024
# A longer reply is compressed. An open tab asks for the overview every 2 s, and each backend adds 1 KB to it.
COMPRESS_BYTES = 32 * 1024
# Lets a request that is under way send its reply.
STOP_SECONDS = 1

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_JSON = "application/json"
# With trusted types required and no policy allowed, the browser itself refuses to parse a string as markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]


class ConsoleApp:
    def __init__(
        self,
        admin: grpc.GenericRpcHandler,
        sign_in: SignIn,
        options: ControlOptions,
        connections: Connections,
    ) -> None:
        self._admin, self._has_tls, self._connections = admin, bool(options.tls.cert), connections
        self._sign_in = sign_in
        try:
            self._public = options.console_url and origin_of(options.console_url)
        except ValueError:
            raise UserError(
                f"--console-url takes an http or https URL, not {options.console_url!r}."
            ) from None
        self._hosts = OwnHosts(options.console_listen or "", self._public)
        self._files = {
            f"/{path.relative_to(STATIC).as_posix()}": (_TYPES[path.suffix], path.read_bytes())
            for path in STATIC.rglob("*")
            if path.suffix in _TYPES
        }
        self._files["/"] = self._files[SIGNED_IN_PATH] = self._files.pop("/index.html")
        self._files["/vue.js"] = _TYPES[".js"], _vue_module()
        self._files["/schema.json"] = _JSON, json.dumps(json_schema()).encode()

    async def __call__(
        self, scope: Event, receive: Receive, send: Callable[[Event], Awaitable[None]]
    ) -> None:
        try:
            status, (kind, body) = 200, await self._answer(scope, receive)
        except bridge.Failed as failure:
            status, kind, body = failure.status, _JSON, failure.body
        headers = [(b"content-type", f"{kind}; charset=utf-8".encode())]
        if len(body) > COMPRESS_BYTES and b"gzip" in dict(scope["headers"]).get(b"accept-encoding", b""):
            body = await asyncio.to_thread(gzip.compress, body, 1)
            headers.append((b"content-encoding", b"gzip"))
        headers.append((b"content-length", b"%d" % len(body)))
        await send({"type": "http.response.start", "status": status, "headers": headers + _HEADERS})
        await send({"type": "http.response.body", "body": body})

    async def _answer(self, scope: Event, receive: Receive) -> tuple[str, bytes]:
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        if refusal := self._refusal(headers.get("host", ""), headers.get("origin")):
            raise bridge.Failed(grpc.StatusCode.PERMISSION_DENIED, refusal)
        method, path = scope["method"], scope["path"]
        if method in ("GET", "HEAD") and path in self._files:
            return self._files[path]
        if (method, path) == ("GET", "/sign-in"):
            return _JSON, json.dumps({"authorizeUrl": self._sign_in.authorize_url()}).encode()
        if method == "POST" and path in ("/sign-in", "/sign-out"):
            try:
                body = await _body(receive, MAX_SIGN_IN_BYTES)
            except UserError as error:
                raise bridge.Failed(grpc.StatusCode.INVALID_ARGUMENT, str(error)) from None
            return _JSON, await self._sign_in.answer(path, body)
        if method != "POST" or not path.startswith("/api/"):
            raise bridge.Failed(grpc.StatusCode.NOT_FOUND, "The console is at /, and methods at POST /api/.")
        peer = ":".join(map(str, scope["client"] or ()))
        name, token = path.removeprefix("/api/"), headers.get("authorization", "")

        def read_once_admitted() -> Awaitable[bytes]:
            self._connections.keep(scope["client"])
            return _body(receive, MAX_BODY_BYTES)

        as_in_file = scope["query_string"] == b"form=file"
        return _JSON, await bridge.call(self._admin, name, token, peer, read_once_admitted, as_in_file)

    def _refusal(self, host: str, origin: str | None) -> str:
        """Under TLS any host will do, since a page that rebinds a name has no certificate for it."""
        try:
            own = origin_of(f"{'https' if self._has_tls else 'http'}://{host}")
            name = urlsplit(own).hostname or ""
            if not (self._has_tls or name in self._hosts):
                return f"This console does not serve the host {name[:100]!r}. Name it in --console-url."
            if origin is None or origin_of(origin) in (own, self._public):
                return ""
        except ValueError:
            pass
        return "Only the console's own pages may use it. Behind a proxy, give --console-url."


def _vue_module() -> bytes:
    """Vue comes from a Python package, so that installing toolway takes no npm and no build step."""
    script = resources.files("trame_client") / "module" / "vue3-www" / "vue.global.js"
    return script.read_bytes() + b"\nexport default Vue;\n"


async def _body(receive: Receive, limit: int) -> bytes:
    body = bytearray()
    while len(body) <= limit:
        event = await receive()
        if event["type"] == "http.disconnect":
            raise UserError("The request was cut short.")
        body += event["body"]
        if not event.get("more_body") and len(body) <= limit:
            return bytes(body)
    raise UserError(f"A request to the console may have {limit:,} bytes. Use gRPC for larger ones.")


@contextlib.asynccontextmanager
async def serving(
    admin: grpc.GenericRpcHandler,
    sign_in: SignIn,
    options: ControlOptions,
    stranger_seconds: float = STRANGER_SECONDS,
) -> AsyncIterator[None]:
    """Serve on `options.console_listen` while the block lasts."""
    address = Address.parse(options.console_listen or "")
    # This port opens the whole admin API, so other machines need the certificate that the gRPC port demands.
    tls = dataclasses.replace(options.tls, ca=None) if is_loopback(address.host) else options.tls
    connections = Connections(stranger_seconds)
    app = ConsoleApp(admin, sign_in, options, connections)
    server = EmbeddedServer(
        app,
        tls,
        http=connections.protocol,
        h11_max_incomplete_event_size=MAX_HEAD_BYTES,
        timeout_graceful_shutdown=STOP_SECONDS,
    )
    with _bind(address, options) as listener:
        task = asyncio.create_task(server.serve([listener]))
        try:
            yield
        finally:
            server.should_exit = True
            with anyio.CancelScope(shield=True):
                await task


def _bind(address: Address, options: ControlOptions) -> socket.socket:
    require_tls(address, options.tls, "the console")
    return bind(address, "the console")

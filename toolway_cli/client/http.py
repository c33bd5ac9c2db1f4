"""The commands' one MCP client. It sends encoded messages to a Streamable HTTP endpoint, unchanged.

It adds what HTTP needs beside them: the key or a sign-in's token, a legacy session's id and GET stream, and
a modern request's mirrored headers.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dataplane.backends.mcp.connections.framing import Events
from dataplane.backends.mcp.mirroring import Mirroring
from dataplane.backends.transport.http import BackendResponse, HttpClient
from dataplane.background import spawn
from dataplane.errors import HEADER_MISMATCH, BackendError, RpcError
from dataplane.protocol import jsonrpc
from dataplane.protocol.jsonrpc import Message, read
from dataplane.protocol.revisions import VERSION_KEY
from toolway.backoff import Backoff
from toolway.v1 import status_pb2
from toolway.v1.backend_pb2 import Backend
from toolway_cli.client.sign_in import EndpointSignIn, read_ca
from toolway_cli.exits import Exit, Failure
from toolway_cli.output import note

# A gateway that is restarting gets about ten seconds to come back before a message fails.
MAX_ATTEMPTS = 7
INITIALIZED = "notifications/initialized"

_ACCEPT = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
_CAUSES = {
    status_pb2.ERROR_KIND_DNS: "its host name does not resolve",
    status_pb2.ERROR_KIND_CONNECT: "no connection can be made",
    status_pb2.ERROR_KIND_TLS: "TLS failed; if its authority is a private one, give --ca",
    status_pb2.ERROR_KIND_PROXY: "the HTTP proxy refuses to connect",
    status_pb2.ERROR_KIND_CUT_OFF: "the connection broke",
    status_pb2.ERROR_KIND_TIMEOUT: "it is silent",
}
_EXITS = {401: Exit.DENIED, 403: Exit.DENIED, 404: Exit.NOT_FOUND}


def parsed(data: bytes) -> Message | None:
    """None for a batch, and for what is not JSON-RPC."""
    with contextlib.suppress(RpcError):
        if isinstance(message := jsonrpc.parse(data), Message):
            return message
    return None


def _is_stream(response: BackendResponse) -> bool:
    return response.headers.get("content-type", "").startswith("text/event-stream")


class McpClient:
    """`receive` gets each message that is not a reply. Without a `key`, `sign_in` gives the tokens."""

    def __init__(
        self,
        url: str,
        key: str | None,
        ca: Path | None,
        sign_in: EndpointSignIn,
        receive: Callable[[bytes], None],
        *,
        listens: bool,
    ) -> None:
        config = Backend()
        if ca:
            config.tls.ca.value = read_ca(ca)
        self._http, self._url, self._key, self._sign_in = HttpClient(config), url, key, sign_in
        self._shown = url.partition("?")[0]
        self._receive, self._listens = receive, listens
        self._mirroring = Mirroring()
        self._session: dict[str, str] = {}
        # The `initialize` request of a legacy client.
        self.handshake = b""
        self._reopening = asyncio.Lock()
        self._stream: asyncio.Task[None] | None = None

    async def send(self, line: bytes, message: Message) -> bytes:
        """The reply, which is empty for a notification. Raises Failure."""
        with self._failures():
            if message.method == "initialize":
                self.handshake, self._session = line, {}
            reply = await self._post(line, message)
            answer = parsed(reply) if message.method == "tools/call" else None
            if answer and answer.error and answer.error.code == HEADER_MISMATCH:
                await self._learn_tools(message)
                reply = await self._post(line, message)
        if not reply and message.method and isinstance(message.id, str | int):
            raise Failure(
                f"{self._shown} did not answer {message.method}. The call may have run.", Exit.UNREACHABLE
            )
        return reply

    async def close(self) -> None:
        if self._stream:
            self._stream.cancel()
        if "Mcp-Session-Id" in self._session:
            with contextlib.suppress(BackendError, Failure, TimeoutError):
                async with asyncio.timeout(5):
                    headers = _bearer(await self._token()) | self._session
                    await self._http.request("DELETE", self._url, headers)
        await self._http.close()

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except RpcError as error:
            raise Failure(f"{self._shown}: {error}", Exit.FAILED) from None
        except BackendError as error:
            cause = _CAUSES.get(error.kind) or str(error)
            if error.sent:
                text = f"Lost {self._shown} ({cause}). The call may have run."
            else:
                text = f"No gateway answers at {self._shown} ({cause}). Start `toolway up`, or give --url."
            raise Failure(text, Exit.UNREACHABLE) from None

    async def _token(self) -> str | None:
        return self._key or await self._sign_in.token()

    async def _learn_tools(self, call: Message) -> None:
        """A client on stdio need not list a tool before it calls it, but its headers take the schema."""
        tools: list[Any] = []
        params: dict[str, Any] = {"_meta": (call.params or {}).get("_meta")}
        while True:
            line = jsonrpc.request("toolway-connect", "tools/list", params)
            reply = parsed(await self._post(line, parsed(line) or Message()))
            page = read(reply.result if reply and reply.result else {}, dict[str, Any])
            tools += page.get("tools", ())
            if page.get("nextCursor") is None:
                await self._mirroring.learn(tools)
                return
            params["cursor"] = page["nextCursor"]

    def _headers_for(self, message: Message) -> dict[str, str]:
        params = message.params or {}
        revision = (read(params.get("_meta"), dict[str, Any] | None, "_meta") or {}).get(VERSION_KEY)
        if message.method == "initialize":
            return _ACCEPT
        if not isinstance(revision, str):
            return _ACCEPT | self._session
        mirrored = self._mirroring.headers(message.method, params, None)
        return _ACCEPT | {"MCP-Protocol-Version": revision, "Mcp-Method": message.method} | mirrored

    async def _post(self, line: bytes, message: Message) -> bytes:
        """Send a message, pass on what comes before its reply, and give the reply."""
        session = self._session
        response = await self._authorized(line, message)
        if response.status == 404 and "Mcp-Session-Id" in session and message.method != INITIALIZED:
            response.discard()
            await self._reopen(session)
            response = await self._authorized(line, message)
        reply = await (self._pass_on(response, message) if _is_stream(response) else response.read())
        answer = parsed(reply) if message.method == "initialize" or response.status >= 300 else None
        is_answer = answer and answer.id == message.id and response.status != 401
        if (response.status >= 300 and not is_answer) or (message.method == "initialize" and not answer):
            detail = answer.error.message if answer and answer.error else reply[:200].decode(errors="replace")
            raise Failure(
                self._refusal(response.status, detail), _EXITS.get(response.status, Exit.UNREACHABLE)
            )
        if answer and answer.result:
            revision = str(read(answer.result, dict[str, Any]).get("protocolVersion"))
            session_id = response.headers.get("mcp-session-id")
            self._session = {"MCP-Protocol-Version": revision}
            self._session |= {"Mcp-Session-Id": session_id} if session_id else {}
        if message.method == INITIALIZED and self._listens:
            if self._stream:
                self._stream.cancel()
            self._stream = spawn(self._keep_stream())
        return reply.strip() if response.status != 202 else b""

    def _refusal(self, status: int, detail: str) -> str:
        if status != 401:
            return f"{self._shown} answered {status}: {detail.strip()}"
        if self._sign_in.is_offered:
            return f"The gateway does not accept your sign-in. {detail}"
        cause = "does not accept this key" if self._key else "needs a key"
        advice = "Give --key or TOOLWAY_KEY or, in the folder of `toolway up`, --as IDENTITY."
        return f"The gateway {cause}. {advice}"

    async def _authorized(self, line: bytes, message: Message) -> BackendResponse:
        """A request that got 401 did not run, so it can be sent again under a new token."""
        token = await self._token()
        response = await self._send(line, self._headers_for(message) | _bearer(token))
        if response.status == 401 and not self._key:
            await response.read()
            if token := await self._sign_in.replace(token):
                return await self._send(line, self._headers_for(message) | _bearer(token))
        return response

    async def _send(self, line: bytes, headers: dict[str, str]) -> BackendResponse:
        backoff = Backoff()
        for _ in range(MAX_ATTEMPTS - 1 if self._session else 0):
            try:
                return await self._http.stream("POST", self._url, headers, line)
            except BackendError as error:
                if error.sent:
                    raise
            await asyncio.sleep(backoff.fail())
        return await self._http.stream("POST", self._url, headers, line)

    async def _reopen(self, expired: dict[str, str]) -> None:
        """A stdio client cannot know that its session has expired, so its handshake is made again."""
        async with self._reopening:
            if self._session is expired:
                note(f"{self._shown}: The session has expired; starting a new one")
                self._session = {}
                try:
                    await self._post(self.handshake, Message(method="initialize"))
                except (BackendError, Failure):
                    self._session = expired
                    raise
                await self._post(jsonrpc.notification(INITIALIZED), Message(method=INITIALIZED))

    async def _pass_on(self, response: BackendResponse, request: Message | None) -> bytes:
        events = Events()
        try:
            while chunk := await response.chunk():
                for event in events.feed(chunk):
                    message = parsed(event.data)
                    if request and message and not message.method and message.id == request.id:
                        response.discard()
                        return event.data
                    self._receive(event.data)
        except BaseException:
            response.close()
            raise
        return b""

    async def _keep_stream(self) -> None:
        """The gateway ends a stream when its token expires. The next one gets a fresh token."""
        backoff = Backoff()
        while True:
            with contextlib.suppress(BackendError, Failure):
                headers = _bearer(await self._token()) | self._session | {"Accept": "text/event-stream"}
                response = await self._http.stream("GET", self._url, headers)
                if _is_stream(response):
                    await self._pass_on(response, None)
                response.discard()
                if response.status in (400, 403, 404, 405) or (response.status == 401 and self._key):
                    return
            await asyncio.sleep(backoff.fail())


def _bearer(token: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}"} if token else {}

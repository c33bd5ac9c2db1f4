"""Carries a stdio client's messages to a Streamable HTTP endpoint and back, unchanged.

It adds what HTTP needs beside them: the key, a legacy session's id and GET stream, and a modern
request's mirrored headers.
"""

import asyncio
import contextlib
import sys
import threading
from typing import Any

from dataplane.backends.mcp.connections.framing import Events
from dataplane.backends.mcp.mirroring import Mirroring
from dataplane.backends.transport.http import BackendResponse, HttpClient
from dataplane.background import spawn
from dataplane.errors import BACKEND_FAILED, HEADER_MISMATCH, BackendError, RpcError
from dataplane.protocol import jsonrpc
from dataplane.protocol.jsonrpc import Message, read
from dataplane.protocol.revisions import VERSION_KEY
from toolway.backoff import Backoff

# After the end of its input, how long requests in flight have to finish.
LINGER_SECONDS = 30.0
# A gateway that is restarting gets about ten seconds to come back before a message fails.
MAX_ATTEMPTS = 7

_ACCEPT = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
_INITIALIZED = "notifications/initialized"


def _write(message: bytes) -> None:
    with contextlib.suppress(BrokenPipeError):
        sys.stdout.buffer.write(jsonrpc.one_line(message) + b"\n")
        sys.stdout.buffer.flush()


def _parsed(data: bytes) -> Message | None:
    """None for a batch, and for what is not JSON-RPC."""
    with contextlib.suppress(RpcError):
        if isinstance(message := jsonrpc.parse(data), Message):
            return message
    return None


def _is_stream(response: BackendResponse) -> bool:
    return response.headers.get("content-type", "").startswith("text/event-stream")


class Relay:
    def __init__(self, http: HttpClient, url: str, key: str | None) -> None:
        self._http, self._url = http, url
        self._headers = _ACCEPT | ({"Authorization": f"Bearer {key}"} if key else {})
        self._mirroring = Mirroring()
        self._session: dict[str, str] = {}
        self._handshake = b""
        self._reopening = asyncio.Lock()
        self._stream: asyncio.Task[None] | None = None
        self._running: dict[asyncio.Task[None], Message] = {}

    async def run(self) -> None:
        lines: asyncio.Queue[bytes] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def read_input() -> None:
            with open(sys.stdin.fileno(), "rb", closefd=False) as stdin:
                for line in stdin:
                    loop.call_soon_threadsafe(lines.put_nowait, line)
            loop.call_soon_threadsafe(lines.put_nowait, b"")

        threading.Thread(target=read_input, daemon=True).start()
        while line := await lines.get():
            if line := line.removeprefix(b"\xef\xbb\xbf").strip():
                await self._take(line)
        if finite := [task for task, sent in self._running.items() if sent.method != "subscriptions/listen"]:
            await asyncio.wait(finite, timeout=LINGER_SECONDS)
        if self._stream:
            self._stream.cancel()
        if "Mcp-Session-Id" in self._session:
            with contextlib.suppress(BackendError, TimeoutError):
                async with asyncio.timeout(5):
                    await self._http.request("DELETE", self._url, self._headers | self._session)
        await self._http.close()

    async def _take(self, line: bytes) -> None:
        try:
            parsed = jsonrpc.parse(line)
        except RpcError as error:
            return _write(jsonrpc.failure(None, error))
        message = parsed if isinstance(parsed, Message) else Message()
        if message.method == "notifications/cancelled" and not self._handshake:
            # To a modern server, closing the response is the cancellation.
            cancelled = read((message.params or {}).get("requestId"), Any)
            for task, sent in self._running.items():
                if sent.id == cancelled:
                    task.cancel()
        elif message.method in ("initialize", _INITIALIZED):
            await self._relay(line, message)
        else:
            task = spawn(self._relay(line, message))
            self._running[task] = message
            task.add_done_callback(self._running.pop)
        return None

    async def _relay(self, line: bytes, message: Message) -> None:
        is_request = bool(message.method) and isinstance(message.id, str | int)
        try:
            if message.method == "initialize":
                self._handshake, self._session = line, {}
            reply = await self._post(line, message)
            answer = _parsed(reply) if message.method == "tools/call" else None
            if answer and answer.error and answer.error.code == HEADER_MISMATCH:
                await self._learn_tools(message)
                reply = await self._post(line, message)
            if reply:
                _write(reply)
            elif is_request:
                raise BackendError(
                    "It ended its response before the result; the call may have run", sent=True
                )
        except (BackendError, RpcError) as error:
            text = f"{self._url}: {str(error).replace('The backend', 'The gateway')}"
            print(text, file=sys.stderr)
            if is_request and isinstance(message.id, str | int):
                _write(jsonrpc.failure(message.id, RpcError(BACKEND_FAILED, text)))

    async def _learn_tools(self, call: Message) -> None:
        """A client on stdio need not list a tool before it calls it, but its headers take the schema."""
        tools: list[Any] = []
        params: dict[str, Any] = {"_meta": (call.params or {}).get("_meta")}
        while True:
            line = jsonrpc.request("toolway-connect", "tools/list", params)
            reply = _parsed(await self._post(line, _parsed(line) or Message()))
            page = read(reply.result if reply and reply.result else {}, dict[str, Any])
            tools += page.get("tools", ())
            if page.get("nextCursor") is None:
                await self._mirroring.learn(tools)
                return
            params["cursor"] = page["nextCursor"]

    def _headers_for(self, message: Message) -> dict[str, str]:
        params = message.params or {}
        revision = (read(params.get("_meta"), dict[str, Any] | None, "_meta") or {}).get(VERSION_KEY)
        if not isinstance(revision, str):
            return self._headers | self._session
        mirrored = self._mirroring.headers(message.method, params, None)
        return self._headers | {"MCP-Protocol-Version": revision, "Mcp-Method": message.method} | mirrored

    async def _post(self, line: bytes, message: Message) -> bytes:
        """Send a message, pass on what comes before its reply, and give the reply."""
        session = self._session
        response = await self._send(line, message)
        if response.status == 404 and "Mcp-Session-Id" in session and message.method != _INITIALIZED:
            response.discard()
            await self._reopen(session)
            response = await self._send(line, message)
        if _is_stream(response):
            reply = await self._pass_on(response, Events(), message)
        else:
            reply = await response.read()
        answer = _parsed(reply) if message.method == "initialize" or response.status >= 300 else None
        if response.status == 401:
            raise BackendError("It needs a valid key. Set TOOLWAY_KEY, or give --key", sent=False)
        if response.status >= 300 and not (answer and answer.id == message.id):
            detail = answer.error.message if answer and answer.error else reply[:200].decode(errors="replace")
            raise BackendError(f"HTTP status {response.status}: {detail}", sent=True)
        if answer and answer.result:
            revision = str(read(answer.result, dict[str, Any]).get("protocolVersion"))
            session_id = response.headers.get("mcp-session-id")
            self._session = {"MCP-Protocol-Version": revision}
            self._session |= {"Mcp-Session-Id": session_id} if session_id else {}
        if message.method == _INITIALIZED:
            if self._stream:
                self._stream.cancel()
            self._stream = spawn(self._keep_stream())
        return reply.strip() if response.status != 202 else b""

    async def _send(self, line: bytes, message: Message) -> BackendResponse:
        backoff = Backoff()
        headers = self._headers if message.method == "initialize" else self._headers_for(message)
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
                print(f"{self._url}: The session has expired; starting a new one", file=sys.stderr)
                self._session = {}
                try:
                    await self._post(self._handshake, Message(method="initialize"))
                except BackendError:
                    self._session = expired
                    raise
                await self._post(jsonrpc.notification(_INITIALIZED), Message(method=_INITIALIZED))

    @staticmethod
    async def _pass_on(response: BackendResponse, events: Events, request: Message | None) -> bytes:
        try:
            while chunk := await response.chunk():
                for event in events.feed(chunk):
                    message = _parsed(event.data)
                    if request and message and not message.method and message.id == request.id:
                        response.discard()
                        return event.data
                    _write(event.data)
        except BaseException:
            response.close()
            raise
        return b""

    async def _keep_stream(self) -> None:
        backoff = Backoff()
        while True:
            with contextlib.suppress(BackendError):
                headers = self._headers | self._session | {"Accept": "text/event-stream"}
                response = await self._http.stream("GET", self._url, headers)
                if _is_stream(response):
                    await self._pass_on(response, Events(), None)
                response.discard()
                if response.status in (400, 401, 403, 404, 405):
                    return
            await asyncio.sleep(backoff.fail())

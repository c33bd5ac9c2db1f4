"""Carries a stdio client's messages to a Streamable HTTP endpoint and back, unchanged."""

import asyncio
import contextlib
import sys
import threading
from typing import Any

from dataplane.background import spawn
from dataplane.errors import BACKEND_FAILED, RpcError
from dataplane.protocol import jsonrpc
from dataplane.protocol.jsonrpc import Message, read
from toolway.errors import UserError
from toolway_cli.client.caller import GatewayAccess
from toolway_cli.client.http import INITIALIZED, McpClient
from toolway_cli.client.sign_in import EndpointSignIn
from toolway_cli.output import note

# After the end of its input, how long requests in flight have to finish.
LINGER_SECONDS = 30.0


def _write(message: bytes) -> None:
    with contextlib.suppress(BrokenPipeError):
        sys.stdout.buffer.write(jsonrpc.one_line(message) + b"\n")
        sys.stdout.buffer.flush()


class Relay:
    def __init__(self, who: GatewayAccess) -> None:
        sign_in = EndpointSignIn(who.url, who.ca, may_ask=True)
        self._client = McpClient(who.url, who.key, who.ca, sign_in, _write, listens=True)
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
        await self._client.close()

    async def _take(self, line: bytes) -> None:
        try:
            parsed = jsonrpc.parse(line)
        except RpcError as error:
            return _write(jsonrpc.failure(None, error))
        message = parsed if isinstance(parsed, Message) else Message()
        if message.method == "notifications/cancelled" and not self._client.handshake:
            # To a modern server, closing the response is the cancellation.
            cancelled = read((message.params or {}).get("requestId"), Any)
            for task, sent in self._running.items():
                if sent.id == cancelled:
                    task.cancel()
        elif message.method in ("initialize", INITIALIZED):
            await self._relay(line, message)
        else:
            task = spawn(self._relay(line, message))
            self._running[task] = message
            task.add_done_callback(self._running.pop)
        return None

    async def _relay(self, line: bytes, message: Message) -> None:
        try:
            if reply := await self._client.send(line, message):
                _write(reply)
        except UserError as error:
            note(str(error))
            if message.method and isinstance(message.id, str | int):
                _write(jsonrpc.failure(message.id, RpcError(BACKEND_FAILED, str(error))))

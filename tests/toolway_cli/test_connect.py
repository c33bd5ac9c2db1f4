"""`toolway connect`, as a stdio client sees it. tests/interop runs the SDKs' own clients through it."""

import asyncio
import contextlib
import json

import pytest

from tests.support.gateway import TOOLWAY, environment, free_port
from tests.support.servers.raw_http import until
from tests.support.servers.small_mcp import MODERN, PREFIX, SmallServer, encode

pytestmark = pytest.mark.anyio

HANDSHAKE = {"id": 0, "method": "initialize", "params": {"protocolVersion": "2025-06-18"}}
META = {"_meta": {f"{PREFIX}protocolVersion": MODERN, f"{PREFIX}clientCapabilities": {}}}


class Client:
    def __init__(self, process):
        self.process = process

    def send(self, *messages):
        self.process.stdin.write(b"".join(encode(message) + b"\r\n" for message in messages))

    async def receive(self):
        return json.loads(await self.process.stdout.readline())

    async def text(self):
        return (await self.receive())["result"]["content"][0]["text"]


def call(name, more=None, **arguments):
    return {
        "id": name,
        "method": "tools/call",
        "params": {"name": name, "arguments": arguments} | (more or {}),
    }


@contextlib.asynccontextmanager
async def connected(url, folder):
    pipe, env = asyncio.subprocess.PIPE, environment(folder, {"TOOLWAY_KEY": "the-key"})
    process = await asyncio.create_subprocess_exec(
        *TOOLWAY, "connect", url, stdin=pipe, stdout=pipe, cwd=folder, env=env, limit=1 << 26
    )
    try:
        yield Client(process)
        process.stdin.close()
        assert await process.wait() == 0
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()


async def test_a_legacy_client_keeps_a_session_which_is_renewed_and_then_deleted(tmp_path):
    async with SmallServer("sessions") as server:
        async with connected(server.url, tmp_path) as client:
            client.process.stdin.write(b"not json\n")
            assert (await client.receive())["error"]["code"] == -32700
            client.send(HANDSHAKE, {"method": "notifications/initialized"}, call("big", size=20_000_000))
            assert (await client.receive())["id"] == 0
            assert len(await client.text()) == 20_000_000

            await until(lambda: all(session.push for session in server.sessions.values()))
            client.send(call("ask", untied=True))
            client.send({"id": (await client.receive())["id"], "result": {"action": "decline"}})
            assert "decline" in await client.text()

            server.sessions.clear()
            client.send(call("count"))
            client.process.stdin.close()
            assert await client.text() == "1"
        assert not server.sessions
    assert {request.headers["authorization"] for request in server.requests} == {"Bearer the-key"}


async def test_a_modern_clients_headers_are_mirrored_and_its_cancellation_closes_the_response(tmp_path):
    tool = {
        "name": "echo",
        "inputSchema": {"properties": {"text": {"type": "string", "x-mcp-header": "Zone"}}},
    }
    async with SmallServer("modern", tools=[tool]) as server, connected(server.url, tmp_path) as client:

        async def strict(request):
            if request.headers.get("mcp-name") == "echo" and request.headers.get("mcp-param-zone") != "eu":
                return request.reply(400, encode({"id": "echo", "error": {"code": -32020, "message": "No"}}))
            return await server.answer(request)

        server.handle = strict
        client.send(call("echo", META, text="eu"))
        assert await client.text() == "eu"

        client.send(call("hang", META))
        await until(lambda: len(server.seen("tools/call")) == 2)
        client.send({"method": "notifications/cancelled", "params": {"requestId": "hang"}})
        await until(lambda: server.seen("(stopped)"))


async def test_a_gateway_that_is_down_or_wants_a_key_is_named_in_the_reply(tmp_path):
    async def refuse(request):
        request.reply(401)

    port = free_port()
    async with connected(f"http://127.0.0.1:{port}/mcp", tmp_path) as client:
        client.send(HANDSHAKE)
        assert "No gateway answers" in (await client.receive())["error"]["message"]
        async with SmallServer("sessions", port) as server:
            server.handle = refuse
            client.send(HANDSHAKE)
            assert "TOOLWAY_KEY" in (await client.receive())["error"]["message"]

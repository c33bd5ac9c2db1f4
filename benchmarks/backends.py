"""CPU per call on a worker's backend side.

    python -m benchmarks.backends [http] [stdio]

http   One JSON-answered POST in this process: the worker's client with kept connections and with one
       connection per call, and aiohttp's ClientSession.
stdio  A tools/call to a stdio server through the gateway and through mcp-proxy, which `uvx` fetches.
       Both counts include the child.
"""

import asyncio
import contextlib
import json
import statistics
import sys
import tempfile
import time

import aiohttp
import psutil
import uvloop

from dataplane.upstream.http import HttpClient
from tests.support.gateway import OPEN_TO_ALL, Gateway, Process, free_port, is_listening
from toolway.v1.backend_pb2 import Backend

ROUNDS, CALLS, CONNECTIONS = 7, 3200, 16
REVISION = "2025-11-25"
HEADERS = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
MCP_PROXY = ["uvx", "--quiet", "mcp-proxy==0.13.*"]

HTTP_SERVER = r"""
import asyncio, sys, uvloop
BODY = b'{"jsonrpc":"2.0","id":1,"result":{"content":[{"type":"text","text":"hello"}]}}'
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n" % len(BODY)

class Answer(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        if data.endswith(b"}"):
            self.transport.write(HEAD + b"Connection: close\r\n" * (b"/once" in data) + b"\r\n" + BODY)

async def main():
    await asyncio.get_running_loop().create_server(Answer, "127.0.0.1", int(sys.argv[1]))
    await asyncio.Future()

uvloop.run(main())
"""
STDIO_SERVER = """
import json, sys
for line in sys.stdin.buffer:
    request = json.loads(line)
    if request["method"] == "tools/call":
        result = {"content": [{"type": "text", "text": request["params"]["arguments"]["text"]}]}
    elif request["method"] == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "echo", "version": "1"}}
        result = about | {"protocolVersion": request["params"]["protocolVersion"]}
    else:
        result = {"tools": [{"name": "echo", "inputSchema": {"type": "object"}}]}
    if "id" in request:
        sys.stdout.write(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}) + "\\n")
        sys.stdout.flush()
"""


def message(method, params, number=None):
    body = {"jsonrpc": "2.0", "method": method, "params": params}
    return json.dumps(body if number is None else body | {"id": number}).encode()


async def compare(cases):
    """Each case is a function for each connection, and a CPU clock. The cases take turns."""

    async def repeat(call):
        for number in range(CALLS // CONNECTIONS):
            await call(number + 1)

    samples = {name: [] for name in cases}
    for _ in range(ROUNDS):
        for name, (calls, clock) in cases.items():
            before = clock()
            await asyncio.gather(*map(repeat, calls))
            samples[name].append((clock() - before) / CALLS * 1e6)
    first, *_ = costs = [statistics.median(values) for values in samples.values()]
    for name, cost in zip(samples, costs, strict=True):
        print(f"{name:34}{cost:6.0f} µs{cost / first:6.1f}x")


async def http(folder):
    port, body, ours = free_port(), message("tools/call", {"name": "echo"}, 1), HttpClient(Backend())
    url = f"http://127.0.0.1:{port}"

    async def by_session(_):
        async with session.post(url, data=body, headers=HEADERS, allow_redirects=False) as response:
            await response.read()

    cases = {
        "toolway, kept connections": lambda _: ours.request("POST", url, HEADERS, body),
        "toolway, a connection per call": lambda _: ours.request("POST", f"{url}/once", HEADERS, body),
        "aiohttp.ClientSession": by_session,
    }
    lean = {"cookie_jar": aiohttp.DummyCookieJar(), "timeout": aiohttp.ClientTimeout()}
    with Process([sys.executable, "-c", HTTP_SERVER, port], folder) as server:
        server.expect(lambda: is_listening(port))
        async with aiohttp.ClientSession(**lean) as session:
            await compare({name: ([call] * CONNECTIONS, time.process_time) for name, call in cases.items()})
    await ours.close()


async def caller(client, url):
    """Opens a session, and gives a function that makes one checked call in it."""
    hello = {"protocolVersion": REVISION, "capabilities": {}, "clientInfo": {"name": "load", "version": "1"}}
    opened = await client.request("POST", url, HEADERS, message("initialize", hello, 0))
    headers = HEADERS | {"MCP-Protocol-Version": REVISION, "Mcp-Session-Id": opened.headers["mcp-session-id"]}
    await client.request("POST", url, headers, message("notifications/initialized", {}))

    async def call(number):
        params = {"name": "echo", "arguments": {"text": f"t{number}"}}
        reply = await client.request("POST", url, headers, message("tools/call", params, number))
        assert f'"t{number}"'.encode() in reply.body, reply.body

    return call


def clock_of(process):
    def cpu_seconds():
        total = 0
        for member in [psutil.Process(process.child.pid), *process.descendants()]:
            with contextlib.suppress(psutil.Error):
                total += sum(member.cpu_times()[:2])
        return total

    return cpu_seconds


async def stdio(folder):
    port, command, client = free_port(), [sys.executable, "-c", STDIO_SERVER], HttpClient(Backend())
    # mcp-proxy has one child for all its clients.
    backend = {"name": "echo", "command": command, "isolation": "shared"}
    with (
        Gateway({"backends": [backend], "policies": OPEN_TO_ALL}) as gateway,
        Process([*MCP_PROXY, "--port", port, "--log-level", "ERROR", "--", *command], folder) as peer,
    ):
        peer.expect(lambda: is_listening(port))
        cases = {}
        for name, process, url in [
            ("toolway", gateway.process, f"{gateway.url}/echo"),
            ("mcp-proxy", peer, f"http://127.0.0.1:{port}/mcp"),
        ]:
            cases[name] = [await caller(client, url) for _ in range(CONNECTIONS)], clock_of(process)
        await compare(cases)
    await client.close()


if __name__ == "__main__":
    for part in sys.argv[1:] or ["http", "stdio"]:
        with tempfile.TemporaryDirectory() as scratch:
            uvloop.run({"http": http, "stdio": stdio}[part](scratch))

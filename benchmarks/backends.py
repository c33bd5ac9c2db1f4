"""CPU per call on a worker's backend side.

    python -m benchmarks.backends

One JSON-answered POST in this process: the worker's client with kept connections and with one
connection per call, and aiohttp's ClientSession.
"""

import asyncio
import statistics
import sys
import tempfile
import time

import aiohttp
import uvloop

from dataplane.backends.transport.http import HttpClient
from tests.support.gateway import Process, free_port, is_listening
from toolway.v1.backend_pb2 import Backend

ROUNDS, CALLS, CONNECTIONS = 7, 3200, 16
BODY = b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"echo"}}'
HEADERS = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}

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


async def compare(cases):
    """The cases take turns."""

    async def repeat(call):
        for _ in range(CALLS // CONNECTIONS):
            await call()

    samples = {name: [] for name in cases}
    for _ in range(ROUNDS):
        for name, call in cases.items():
            before = time.process_time()
            await asyncio.gather(*(repeat(call) for _ in range(CONNECTIONS)))
            samples[name].append((time.process_time() - before) / CALLS * 1e6)
    first, *_ = costs = [statistics.median(values) for values in samples.values()]
    for name, cost in zip(samples, costs, strict=True):
        print(f"{name:34}{cost:6.0f} µs{cost / first:6.1f}x")


async def measure(folder):
    port, ours = free_port(), HttpClient(Backend())
    url = f"http://127.0.0.1:{port}"

    async def by_session():
        async with session.post(url, data=BODY, headers=HEADERS, allow_redirects=False) as response:
            await response.read()

    cases = {
        "toolway, kept connections": lambda: ours.request("POST", url, HEADERS, BODY),
        "toolway, a connection per call": lambda: ours.request("POST", f"{url}/once", HEADERS, BODY),
        "aiohttp.ClientSession": by_session,
    }
    lean = {"cookie_jar": aiohttp.DummyCookieJar(), "timeout": aiohttp.ClientTimeout()}
    with Process([sys.executable, "-c", HTTP_SERVER, port], folder) as server:
        server.expect(lambda: is_listening(port))
        async with aiohttp.ClientSession(**lean) as session:
            await compare(cases)
    await ours.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        uvloop.run(measure(scratch))

"""Clients that check every answer, and the two ways to drive them."""

import asyncio
import contextlib
import itertools
import statistics
import time
from dataclasses import dataclass, field

import httptools
import psutil
from msgspec.json import encode

LEGACY, MODERN = "2025-11-25", "2026-07-28"
CONNECTIONS = 16
_numbers = itertools.count(1)


@dataclass
class Target:
    """A request to repeat, and the processes whose CPU it costs."""

    port: int
    path: str
    processes: list
    tool: str = "echo"
    arguments: dict = field(default_factory=dict)
    revision: str = LEGACY
    token: str | None = None
    tls: object = None
    method: str = "tools/call"
    # What a right answer holds. A call of `echo` must give back its own text instead.
    expect: bytes = b""
    connections: int = CONNECTIONS
    # Sessions are opened here, where that is another worker than the one that is called.
    home: int | None = None

    def cpu_seconds(self):
        total = 0
        for process in family(self.processes):
            with contextlib.suppress(psutil.Error):
                total += sum(process.cpu_times()[:2])
        return total


def family(processes):
    return [one for process in processes for one in (process, *process.children(recursive=True))]


def megabytes(processes):
    return sum(process.memory_full_info().pss for process in family(processes)) / 1e6


class Client(asyncio.Protocol):
    def __init__(self, target):
        self.target, self._parser, self._answer = target, httptools.HttpResponseParser(self), None
        self.session = ""

    @classmethod
    async def connect(cls, target, port=None):
        loop = asyncio.get_running_loop()
        _, client = await loop.create_connection(
            lambda: cls(target), "127.0.0.1", port or target.port, ssl=target.tls
        )
        return client

    @classmethod
    async def open(cls, target):
        client = await cls.connect(target)
        if target.revision == LEGACY and target.method != "initialize":
            first = await cls.connect(target, target.home) if target.home else client
            await first.initialize()
            client.session = first.session
            if first is not client:
                first.close()
        return client

    async def initialize(self):
        self.session = ""
        about = {"capabilities": {}, "clientInfo": {"name": "load", "version": "1"}}
        answer = await self.post(
            {"id": 0, "method": "initialize", "params": about | {"protocolVersion": LEGACY}}
        )
        assert b"protocolVersion" in answer, answer[:300]
        await self.post({"method": "notifications/initialized"})

    async def once(self):
        target, number = self.target, next(_numbers)
        if target.method == "initialize":
            return await self.initialize()
        text, params, headers = f"t{number}-", {}, f"Mcp-Method: {target.method}\r\n"
        if target.method == "tools/call":
            arguments = {
                name: value(number) if callable(value) else value for name, value in target.arguments.items()
            }
            params = {
                "name": target.tool,
                "arguments": arguments if target.expect else arguments | {"text": text},
            }
            params |= {"_meta": {"progressToken": number}} if "steps" in arguments else {}
            headers += f"Mcp-Name: {target.tool}\r\n"
        if target.revision == MODERN:
            stamp = {"protocolVersion": MODERN, "clientCapabilities": {}}
            params["_meta"] = params.get("_meta", {}) | {
                f"io.modelcontextprotocol/{k}": v for k, v in stamp.items()
            }
        message = {"id": number, "method": target.method, "params": params}
        answer = await self.post(message, headers if target.revision == MODERN else "")
        assert (target.expect or text.encode()) in answer and b'"isError":true' not in answer[-300:], answer[
            :300
        ]
        assert len(answer) > target.arguments.get("size", 0)
        return answer

    def post(self, message, headers=""):
        target, body = self.target, encode({"jsonrpc": "2.0"} | message)
        headers += f"Authorization: Bearer {target.token}\r\n" if target.token else ""
        headers += f"Mcp-Session-Id: {self.session}\r\n" if self.session else ""
        head = (
            f"POST {target.path} HTTP/1.1\r\nHost: 127.0.0.1:{target.port}\r\nContent-Type: application/json\r\n"
            f"Accept: application/json, text/event-stream\r\nMCP-Protocol-Version: {target.revision}\r\n"
            f"{headers}Content-Length: {len(body)}\r\n\r\n"
        )
        self._answer, self._parts = asyncio.get_running_loop().create_future(), []
        self.transport.write(head.encode() + body)
        return self._answer

    def close(self):
        self.transport.close()

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        if self._answer:
            self._parser.feed_data(data)

    def connection_lost(self, error):
        if self._answer and not self._answer.done():
            self._answer.set_exception(error or ConnectionError("closed before the answer"))

    def on_header(self, name, value):
        if name.lower() == b"mcp-session-id":
            self.session = value.decode()

    def on_body(self, body):
        self._parts.append(body)

    def on_message_complete(self):
        answer, self._answer = self._answer, None
        answer.set_result(b"".join(self._parts))


@contextlib.asynccontextmanager
async def clients_of(target):
    """Each has made one request, which opens whatever is opened lazily."""
    clients = [await Client.open(target) for _ in range(target.connections)]
    await asyncio.gather(*(client.once() for client in clients))
    try:
        yield clients
    finally:
        for client in clients:
            client.close()


async def _flat_out(clients, seconds):
    end = time.monotonic() + seconds

    async def drive(client):
        for count in itertools.count(1):
            await client.once()
            if time.monotonic() > end:
                return count

    return sum(await asyncio.gather(*map(drive, clients)))


async def cpu_per_call(targets, seconds=1.0, rounds=3):
    """Microseconds for each target, with every connection busy: the median of rounds in which they take turns."""
    samples = {name: [] for name in targets}
    for _, (name, target) in itertools.product(range(rounds), targets.items()):
        async with clients_of(target) as clients:
            await _flat_out(clients, seconds / 5)
            before = target.cpu_seconds()
            calls = await _flat_out(clients, seconds)
            samples[name].append((target.cpu_seconds() - before) / calls * 1e6)
    return {name: statistics.median(values) for name, values in samples.items()}


async def latencies(target, rate, seconds=None, until=None):
    """Sorted milliseconds at a fixed arrival rate. A call that finds no free connection counts its wait."""
    took, free = [], asyncio.Queue()

    async def one():
        started = time.perf_counter()
        client = await free.get()
        await client.once()
        took.append((time.perf_counter() - started) * 1e3)
        free.put_nowait(client)

    async with clients_of(target) as clients, asyncio.TaskGroup() as tasks:
        for client in clients:
            free.put_nowait(client)
        start = time.monotonic()
        for number in itertools.count():
            if until.done() if until else number >= rate * seconds:
                break
            await asyncio.sleep(max(start + number / rate - time.monotonic(), 0))
            tasks.create_task(one())
    return sorted(took)


def percentile(ordered, share):
    return ordered[int(len(ordered) * share)]


def table(head, rows):
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)

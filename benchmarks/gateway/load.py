"""Clients that check every answer, and the two ways to drive them."""

import asyncio
import contextlib
import itertools
import re
import statistics
import time
from dataclasses import dataclass, field

import httptools
from msgspec import Raw, Struct
from msgspec.json import decode, encode

from benchmarks.gateway.echo import MODERN, padded

LEGACY = "2025-11-25"
CONNECTIONS = 16
_STAMP = {"io.modelcontextprotocol/protocolVersion": MODERN, "io.modelcontextprotocol/clientCapabilities": {}}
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
    # The name of the tool that `call_tool` is to call.
    inner: str = ""
    # How many tools a whole list must hold.
    tools: int = 0
    connections: int = CONNECTIONS
    # Sessions are opened here, where that is another worker than the one that is called.
    home: int | None = None


class _Text(Struct):
    text: str


class _Named(Struct):
    name: str


class _Result(Struct, rename="camel"):
    content: list[_Text] = []
    is_error: bool = False
    tools: list[_Named] = []
    next_cursor: str | None = None
    protocol_version: str = ""


class _Reply(Struct):
    id: int
    result: _Result | None = None
    error: Raw = Raw()


def family(processes):
    return [one for process in processes for one in (process, *process.children(recursive=True))]


def cpu_seconds(processes):
    """From Linux's CPU clock for each process, since /proc counts in steps of 10 ms."""
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)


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
        result = await self._request("initialize", about | {"protocolVersion": LEGACY})
        assert result.protocol_version == LEGACY
        await self.post({"method": "notifications/initialized"})

    def once(self):
        work = {"initialize": self.initialize, "tools/list": self._list, "tools/call": self._call}
        return work[self.target.method]()

    async def _list(self):
        names, params = set(), {}
        while True:
            page = await self._request("tools/list", params)
            names.update(tool.name for tool in page.tools)
            if not page.next_cursor:
                break
            params = {"cursor": page.next_cursor}
        assert len(names) == self.target.tools, len(names)

    async def _call(self):
        target = self.target
        arguments = target.arguments | {"text": f"t{next(_numbers)}-"}
        wrapped = {"name": target.inner, "arguments": arguments} if target.inner else arguments
        params = {"name": target.tool, "arguments": wrapped}
        params |= {"_meta": {"progressToken": arguments["text"]}} if "steps" in arguments else {}
        result = await self._request("tools/call", params, arguments.get("steps", 0))
        text = result.content[0].text
        # A REST backend's answer is the JSON of an object.
        text = decode(text, type=_Text).text if text[:1] == "{" else text
        text = (
            text.replace("[masked email]", f"{arguments['owner']}@example.com")
            if "owner" in arguments
            else text
        )
        assert text == padded(arguments) and not result.is_error, text[:300]

    async def _request(self, method, params, ahead=0):
        """Its result, after as many other messages as `ahead` says."""
        number, headers = next(_numbers), ""
        if self.target.revision == MODERN:
            params["_meta"] = params.get("_meta", {}) | _STAMP
            headers = f"Mcp-Method: {method}\r\nMcp-Name: {params['name']}\r\n"
        body = await self.post({"id": number, "method": method, "params": params}, headers)
        events = [body] if body[:1] == b"{" else re.findall(rb"(?m)^data: ?(\{.*)", body)
        assert len(events) == ahead + 1, body[:300]
        reply = decode(events[-1], type=_Reply)
        assert reply.id == number and reply.result, body[:300]
        return reply.result

    async def listen(self, session=None):
        """Opens a session's GET stream on a connection of its own, and gives that."""
        target = self.target
        reader, writer = await asyncio.open_connection("127.0.0.1", target.port)
        headers = f"Authorization: Bearer {target.token}\r\nMcp-Session-Id: {session or self.session}\r\n"
        writer.write(f"GET {target.path} HTTP/1.1\r\nHost: 127.0.0.1\r\n{headers}\r\n".encode())
        assert b" 200 " in await reader.readline()
        return writer

    def post(self, message, headers=""):
        target, body = self.target, encode({"jsonrpc": "2.0"} | message)
        headers += f"Authorization: Bearer {target.token}\r\n" if target.token else ""
        headers += f"Mcp-Session-Id: {self.session}\r\n" if self.session else ""
        head = (
            f"POST {target.path} HTTP/1.1\r\nHost: 127.0.0.1:{target.port}\r\n"
            "Content-Type: application/json\r\nAccept: application/json, text/event-stream\r\n"
            f"MCP-Protocol-Version: {target.revision}\r\n{headers}Content-Length: {len(body)}\r\n\r\n"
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
        count = 0
        while not count or time.monotonic() < end:
            await client.once()
            count += 1
        return count

    return sum(await asyncio.gather(*map(drive, clients)))


async def cpu_per_call(targets, seconds=0.5, rounds=3):
    """Microseconds for each target with every connection busy: the median of alternating rounds."""
    samples = {name: [] for name in targets}
    for _, (name, target) in itertools.product(range(rounds), targets.items()):
        async with clients_of(target) as clients:
            if target.method == "tools/call":
                await _flat_out(clients, seconds / 5)
            processes = family(target.processes)
            before = cpu_seconds(processes)
            calls = await _flat_out(clients, seconds)
            samples[name].append((cpu_seconds(processes) - before) / calls * 1e6)
    return {name: statistics.median(values) for name, values in samples.items()}


async def side_by_side(ours, theirs, rounds=11, seconds=0.4):
    """A table's cells for the CPU per call of two targets, and for its ratio.

    Both are driven at the same moment, so whatever else the machine does weighs on both alike.
    """
    costs = []
    for _ in range(rounds):
        pair = await asyncio.gather(*(cpu_per_call({"": target}, seconds, 1) for target in (ours, theirs)))
        costs.append([cost[""] for cost in pair])
    low, middle, high = statistics.quantiles(first / second for first, second in costs)
    medians = (f"{statistics.median(side):,.0f}" for side in zip(*costs, strict=True))
    return [*medians, f"{middle:.2f} ({low:.2f} to {high:.2f})"]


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

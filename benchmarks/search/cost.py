"""CPU for one uncached `search_tools` call over HTTP, in every process of the server, and memory.

    python -m benchmarks.search.cost DATA_FOLDER [CASE ...]

The cases are fastmcp, 3616, phrases (six in each search of 3,616 tools), 20838, 100000 and engines (3,616
tools on Milvus Lite and Lucene). All that are chosen run together, and take turns at the same queries. `uv`
fetches FastMCP. The catalog of 100,000 holds each of the 20,838 tools five times, under names that embed
alike.
"""

import contextlib
import http.client
import json
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import msgspec
import psutil

from benchmarks.search.datasets import CACHE, load
from tests.support.gateway import OPEN_TO_ALL, Gateway, Process, free_port, is_listening
from toolway.catalog import Tool

CASES = ("fastmcp", "3616", "phrases", "20838", "100000", "engines")
ROUNDS = 5
# FastMCP takes so long that fewer give as steady a figure.
QUERIES, FASTMCP_QUERIES = 200, 20
PHRASES = 6
REVISION = "2025-11-25"

FASTMCP = """
import json, os, sys
os.environ.update(FASTMCP_CHECK_FOR_UPDATES="off", FASTMCP_TELEMETRY_MODE="off", FASTMCP_LOG_ENABLED="false")
import uvicorn
from fastmcp import FastMCP
from fastmcp.server.transforms.search import BM25SearchTransform
from fastmcp.tools import Tool

server = FastMCP("catalog", transforms=[BM25SearchTransform(max_results=15)])
for tool in map(json.loads, open("tools.jsonl")):
    server.add_tool(Tool(name=tool["name"], description=tool["description"], parameters=tool["inputSchema"]))
app = server.http_app("/mcp", stateless_http=True, json_response=True)
uvicorn.run(app, port=int(sys.argv[1]), log_level="error", access_log=False)
"""


class Client:
    def __init__(self, port: int, process: Process) -> None:
        self._port, self._process = port, process
        self._headers = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
        self.reconnect()
        about = {"capabilities": {}, "clientInfo": {"name": "cost", "version": "1"}}
        self._post("initialize", {"protocolVersion": REVISION} | about)

    def reconnect(self) -> None:
        self._link = http.client.HTTPConnection("127.0.0.1", self._port, timeout=300)

    def search(self, query: str | list[str]) -> dict:
        arguments = {"query" if isinstance(query, str) else "queries": query}
        result = self._post("tools/call", {"name": "search_tools", "arguments": arguments})
        assert not result.get("isError"), result
        return result

    def _post(self, method: str, params: dict) -> dict:
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        self._link.request("POST", "/mcp?tools=search", json.dumps(message), self._headers)
        reply = self._link.getresponse()
        if session := reply.getheader("mcp-session-id"):
            self._headers["mcp-session-id"] = session
        return json.load(reply)["result"]

    def processes(self) -> list[psutil.Process]:
        return [psutil.Process(self._process.child.pid), *self._process.descendants()]

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.processes())


@contextlib.contextmanager
def serving(tools: list[Tool]) -> Iterator[dict]:
    """Lists the tools as MCP servers do, and gives the config that mounts them."""
    listed: dict[str, list[msgspec.Raw]] = {}
    for tool in tools:
        listed.setdefault(tool.backend, []).append(msgspec.Raw(tool.named(tool.name)))

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            about = {"protocolVersion": REVISION, "capabilities": {"tools": {}}, "serverInfo": {"name": ""}}
            result = {"tools": listed[self.path[1:]]} if request["method"] == "tools/list" else about
            body = msgspec.json.encode({"jsonrpc": "2.0", "id": request.get("id"), "result": result})
            self.send_response(200 if "id" in request else 202)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(body if "id" in request else b"")

        def log_message(self, *_: object) -> None:
            pass

    ThreadingHTTPServer.request_queue_size = 1024
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        backends = [{"name": name, "urls": [f"{url}/{name}"], "revision": REVISION} for name in listed]
        yield {"backends": backends, "policies": OPEN_TO_ALL}
        server.shutdown()


def indexed(gateway: Gateway) -> int:
    members = json.loads(gateway.run("status", "--json").stdout)["members"]
    return max(member.get("report", {}).get("index", {}).get("tools", 0) for member in members)


def start(case: str, root: Path, stack: contextlib.ExitStack) -> Client:
    tools = load(root / ("aws-all" if case in ("20838", "100000") else "aws-3616")).tools
    if case == "fastmcp":
        folder, port = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_port()
        (folder / "tools.jsonl").write_bytes(b"\n".join(tool.named(tool.listed) for tool in tools))
        packages = ["--with", "fastmcp==4.2.12", "--with", "uvicorn[standard]"]
        command = ["uv", "run", "--quiet", "--no-project", *packages, "python", "-c", FASTMCP, port]
        process = stack.enter_context(Process(command, folder))
        process.expect(lambda: is_listening(port))
        client = Client(port, process)
        client.search("warm up")
        return client
    if case == "100000":
        copies = [msgspec.structs.replace(t, name=f"{t.name}_{n:06}") for n in range(5) for t in tools]
        tools = copies[:100_000]
    flags = ["--milvus", "tools.db", "--lucene", "pyserini"] if case == "engines" else []
    gateway = Gateway(stack.enter_context(serving(tools)), {"TOOLWAY_MODEL": ""}, flags)
    CACHE.mkdir(parents=True, exist_ok=True)
    gateway.data.mkdir(mode=0o700)
    (gateway.data / "embeddings").symlink_to(CACHE.resolve())
    began = time.monotonic()
    client = Client(stack.enter_context(gateway).port, gateway.process)
    while "degraded" in client.search("warm up")["structuredContent"] or indexed(gateway) < len(tools):
        time.sleep(0.5)
    (retrieval,) = gateway.services("retrieval")
    print(
        f"{case}: indexed {time.monotonic() - began:.0f} s after the start; the retrieval service took "
        f"{sum(retrieval.cpu_times()[:2]):.0f} s of CPU and holds {retrieval.memory_info().rss >> 20} MB",
        flush=True,
    )
    return client


def main(root: Path, cases: list[str]) -> None:
    queries = list(dict.fromkeys(row["query"] for row in load(root / "aws-3616").queries))
    with contextlib.ExitStack() as stack:
        clients = {case: start(case, root, stack) for case in cases}
        costs: dict[str, list[float]] = {case: [] for case in cases}
        waits: dict[str, list[float]] = {case: [] for case in cases}
        for turn in range(ROUNDS):
            for case, client in clients.items():
                asked = queries[turn::ROUNDS][: FASTMCP_QUERIES if case == "fastmcp" else QUERIES]
                if case == "phrases":
                    asked = [asked[at : at + PHRASES] for at in range(0, len(asked) - PHRASES, PHRASES)]
                client.reconnect()
                before = client.cpu_seconds()
                for query in asked:
                    began = time.perf_counter()
                    client.search(query)
                    waits[case].append(time.perf_counter() - began)
                costs[case].append((client.cpu_seconds() - before) / len(asked))
        print("| Case | CPU ms | Range of rounds | Median wait, ms | Memory, MB |\n" + "| --- " * 5 + "|")
        for case, cost in costs.items():
            memory = sum(process.memory_info().rss for process in clients[case].processes()) >> 20
            spread, wait = f"{min(cost) * 1e3:.1f}-{max(cost) * 1e3:.1f}", statistics.median(waits[case])
            print(
                f"| {case} | {statistics.median(cost) * 1e3:.1f} | {spread} | {wait * 1e3:.1f} | {memory:,} |"
            )


if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(CASES):
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2:] or list(CASES))

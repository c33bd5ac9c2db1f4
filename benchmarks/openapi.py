"""What OpenAPI support costs, in CPU time: compiling a document, and turning a call into a request.

python benchmarks/openapi.py [DOCUMENT] [--fastmcp]
"""

import argparse
import gzip
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import msgspec

from controlplane.openapi import compile_document
from dataplane.backends.rest.reply import result_of
from dataplane.backends.rest.request import Requests
from toolway.arguments import Arguments
from toolway.catalog.plan import decode_plan
from toolway.v1.backend_pb2 import Backend

BACKEND = Backend(name="api", urls=["http://127.0.0.1:9"])

# Each runs in a process of its own, from the file's bytes to the list of tools, after its imports.
TOOLWAY = """
from controlplane.openapi import compile_document
from toolway.v1.backend_pb2 import Backend
def tools(data):
    backend = Backend(name="api", urls=["http://127.0.0.1:9"])
    return [tool.named(tool.name) for tool in compile_document(backend, "d", {"d": data}).tools]
"""
FASTMCP = """
import asyncio, json, os
os.environ.update(FASTMCP_CHECK_FOR_UPDATES="off", FASTMCP_TELEMETRY_MODE="off", FASTMCP_LOG_ENABLED="false")
import httpx2, yaml
from fastmcp import FastMCP
def tools(data):
    document = json.loads(data) if data.lstrip()[:1] == b"{" else yaml.load(data, yaml.CSafeLoader)
    server = FastMCP.from_openapi(document, client=httpx2.AsyncClient(base_url="http://127.0.0.1:9"))
    listed = asyncio.run(server.list_tools())
    return [tool.to_mcp_tool().model_dump_json(exclude_none=True) for tool in listed]
"""
MEASURE = """
import resource, sys, time
data = open(sys.argv[1], "rb").read()
start = time.process_time()
listed = tools(data)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
print(time.process_time() - start, peak, len(listed), sum(map(len, listed)) / 1e6)
"""


def compile_cost(name, python, program, file):
    done = subprocess.run([*python, "-c", program + MEASURE, file], stdout=subprocess.PIPE, check=True)
    seconds, peak, count, size = map(float, done.stdout.split())
    print(f"{name}: {count:.0f} tools in {seconds:.2f} s, {peak:.0f} MB at the peak, {size:.1f} MB listed")
    return seconds


def synthetic(resources):
    """Four operations for each resource, whose schemas refer to each other in cycles of five.

    No definition reaches the size budget, so each operation is the same work at either size.
    """
    paths, schemas = {}, {}
    for number in range(resources):
        fields = {
            f"field{n}": {"type": "string", "description": f"Field {n} of {number}."} for n in range(12)
        }
        related = {
            f"link{n}": {"$ref": f"#/components/schemas/R{number - number % 5 + (number + n) % 5}"}
            for n in (1, 2)
        }
        schemas[f"R{number}"] = {"type": "object", "required": ["field0"], "properties": fields | related}
        content = {"content": {"application/json": {"schema": {"$ref": f"#/components/schemas/R{number}"}}}}
        replies = {"responses": {"200": content}}
        query = [{"name": name, "in": "query", "schema": {"type": "string"}} for name in ("fields", "locale")]
        paths[f"/r{number}"] = {"post": {"operationId": f"create{number}", "requestBody": content, **replies}}
        paths[f"/r{number}/{{id}}"] = {
            "parameters": [{"name": "id", "in": "path", "schema": {"type": "integer"}}],
            "get": {"operationId": f"get{number}", "parameters": query, **replies},
            "put": {"operationId": f"put{number}", "parameters": query, "requestBody": content, **replies},
            "delete": {"operationId": f"delete{number}"},
        }
    return json.dumps({"openapi": "3.1.0", "paths": paths, "components": {"schemas": schemas}}).encode()


def growth(folder):
    seconds = []
    for resources in (300, 3000):
        file = Path(folder, f"{resources}.json")
        file.write_bytes(synthetic(resources))
        seconds.append(compile_cost("generated", [sys.executable], TOOLWAY, file))
    print(f"ten times the operations cost {seconds[1] / seconds[0]:.1f} times the time")


def median_microseconds(work):
    batches = []
    for _ in range(200):
        start = time.process_time()
        for _ in range(100):
            work()
        batches.append((time.process_time() - start) * 1e4)
    return statistics.median(batches)


def call_cost():
    tools = {tool.name: tool for tool in compile_document(BACKEND, "d", {"d": synthetic(20)}).tools}
    body = {f"field{n}": f"value number {n}" for n in range(8)}
    calls = {"get0": {"id": 42, "fields": "name"}, "put0": {"id": 42, "locale": "en GB", "body": body}}
    headers = {"content-type": "application/json", "content-length": "217", "date": "today"}
    response = SimpleNamespace(status=200, headers=headers, body=msgspec.json.encode(body))
    for name, values in calls.items():
        arguments, requests = Arguments(tools[name]), Requests(decode_plan(tools[name].plan))
        raw = msgspec.json.encode(values)
        cost = median_microseconds(lambda a=arguments, r=requests, raw=raw: r.build(a.canonical(raw)))
        print(f"{requests.plan.method}: {cost:.1f} µs from a call's JSON to a validated request")
    print(
        f"reply: {median_microseconds(lambda: result_of(response, 'GET', (), bytes, '')):.1f} µs to a result"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("document", type=Path, nargs="?", help="a real document, which may be gzipped")
    parser.add_argument("--fastmcp", action="store_true", help="compile it in FastMCP too (minutes, 2 GB)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.document:
            data, file = options.document.read_bytes(), Path(folder, "document")
            file.write_bytes(gzip.decompress(data) if options.document.suffix == ".gz" else data)
            ours = compile_cost("toolway", [sys.executable], TOOLWAY, file)
            if options.fastmcp:
                python = [
                    "uv",
                    "run",
                    "-q",
                    "--no-project",
                    "--isolated",
                    "--with",
                    "fastmcp==4.2.12",
                    "python",
                ]
                print(f"toolway is {compile_cost('FastMCP', python, FASTMCP, file) / ours:.0f} times as fast")
        growth(folder)
    call_cost()


if __name__ == "__main__":
    main()

"""The processes that the gateway benchmarks measure."""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import psutil

from benchmarks.gateway.echo import PROPERTIES
from benchmarks.gateway.load import Target
from tests.support.certificates import authority
from tests.support.gateway import Cluster, Gateway, Process, free_port, is_listening
from tests.support.servers.balancer import Balancer

HERE = Path(__file__).parent
KEY = "k" * 43
STDIO = [sys.executable, str(HERE / "echo.py")]
# The peers run on toolway's own interpreter, with uvloop and httptools at hand.
UV = ["uv", "run", "--quiet", "--no-project", "--isolated", "--python", sys.executable]
UV += ["--with", "uvicorn[standard]", "--with"]
FASTMCP = [*UV, "fastmcp==4.2.12", "python", "-P", HERE / "fastmcp_gateway.py"]
MCP_PROXY = [*UV, "mcp-proxy==0.13.*", "mcp-proxy", "--log-level", "ERROR"]
FASTMCP_ENV = {
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "FASTMCP_TELEMETRY_MODE": "off",
    "FASTMCP_LOG_ENABLED": "false",
}


def document(tools=()):
    """An OpenAPI document with `echo`, and an operation for each of these MCP tools."""

    def operation(name, description, properties):
        parameters = [{"name": key, "in": "query", "schema": schema} for key, schema in properties.items()]
        return {
            "get": {
                "operationId": name,
                "summary": description,
                "parameters": parameters,
                "responses": {"200": {"description": "Done"}},
            }
        }

    paths = {
        f"/{t['name']}": operation(t["name"], t["description"], t["inputSchema"]["properties"]) for t in tools
    }
    paths["/echo"] = operation("echo", "Echo.", PROPERTIES)
    return {"openapi": "3.0.3", "info": {"title": "Echo", "version": "1"}, "paths": paths}


def access(*policies, **more):
    """The rest of a config: a key, a policy with a deny, and a rate limit."""
    rule = {"name": "agent", "subjects": ["authenticated"], "allow": ["*"], "deny": ["*__drop*"]}
    return {
        "identities": [{"name": "agent", "api_key": {"value": KEY}}],
        "policies": [rule, *policies],
        "limits": [{"name": "ample", "rate": "1000000/second"}],
    } | more


class Stand(contextlib.ExitStack):
    """The echo backend, and whatever is put before it until the `with` block ends."""

    def __enter__(self):
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.pem = authority(self.folder, "server")
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._start([*STDIO, self.port, self.pem.cert, self.pem.key], self.port)
        return self

    def _start(self, command, port, env=None):
        process = self.enter_context(Process(command, self.folder, env))
        process.expect(lambda: is_listening(port))
        return psutil.Process(process.child.pid)

    def file(self, name, value):
        (self.folder / name).write_text(json.dumps(value))
        return str(self.folder / name)

    def mcp(self, name, kind="legacy", tools=0):
        return {"name": name, "urls": [f"{self.url}/{kind}/{tools}"]}

    def rest(self, name, tools=()):
        return {"name": name, "openapi": self.file(f"{name}.json", document(tools)), "urls": [self.url]}

    def toolway(self, backends, rest=None, flags=(), env=None, kind=Gateway):
        """With authentication, policy, limits, validation, metrics and the audit log on."""
        watched = ["--metrics-listen", f"127.0.0.1:{free_port()}", "--audit-log", "audit.jsonl", *flags]
        gateway = self.enter_context(kind({"backends": backends} | (rest or access()), env, watched))
        gateway.target = lambda tool="", **more: Target(
            gateway.port, "/mcp", [psutil.Process(gateway.process.child.pid)], tool, **{"token": KEY} | more
        )
        return gateway

    def workers(self, backends, count=1):
        """A target for each worker of a cluster that has no retrieval service. Each counts the CPU of all."""
        config, flags = {"backends": backends} | access(), ["--audit-log", "audit.jsonl"]
        cluster = self.enter_context(Cluster(config, workers=count, retrievals=0, worker_flags=flags))
        processes = [psutil.Process(process.child.pid) for process in cluster.workers.values()]
        return [Target(port, "/mcp", processes, "b__echo", token=KEY) for port in cluster.workers]

    def fastmcp(self, backend):
        port, kind = free_port(), "rest" if "openapi" in backend else "mcp"
        words = [port, kind, backend["urls"][0], *([backend["openapi"]] if kind == "rest" else [])]
        uv = self._start([*FASTMCP, *words], port, FASTMCP_ENV)
        return Target(port, "/mcp", uv.children())

    def mcp_proxy(self):
        port = free_port()
        uv = self._start([*MCP_PROXY, "--port", port, "--", *STDIO], port)
        return Target(port, "/mcp", uv.children())

    def nginx(self):
        nginx = self.enter_context(Balancer([self.port], self.folder))
        return Target(nginx.port, "/legacy/0", [psutil.Process(nginx.child.pid)])

    def direct(self):
        return Target(self.port, "/legacy/0", [])

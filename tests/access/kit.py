"""A backend that records what reaches it, and plain clients of the gateway."""

import itertools
import json
import threading

import grpc
import httpx
from google.protobuf.json_format import ParseDict

from tests.support.policies import TOOLS
from tests.support.servers.authority import JsonServer
from toolway.net.rpc import bearer
from toolway.v1 import admin_pb2
from toolway.v1.admin_pb2_grpc import AdminStub

REVISION = "2025-06-18"


class Backends(JsonServer):
    """An MCP server at /<name>, with that backend's tools of TOOLS. `hold` waits until `release` is set."""

    def __init__(self):
        super().__init__()
        self.calls, self.heads = [], []
        self.release = threading.Event()

    def config(self, name, **fields):
        return {"name": name, "urls": [f"{self.url}/{name}"], "revision": REVISION} | fields

    def admits(self, headers):
        """Who is calling, or None for a 401."""
        return "anyone"

    def tools(self, backend):
        return [
            {
                "name": name.partition("__")[2],
                "description": "Works on the ledger.",
                "inputSchema": {"type": "object"},
                "annotations": {"destructiveHint": destructive},
            }
            for name, destructive in TOOLS.items()
            if name.startswith(backend)
        ]

    def answer(self, method, path, headers, body):
        self.heads.append(f"{path} {headers} {body}")
        if (user := self.admits(headers)) is None:
            return 401, {"error": f"Not accepted: {headers}"}
        if method != "POST":
            return 405, None
        message, backend = json.loads(body), path[1:]
        if "id" not in message:
            return 202, None
        result, params = {}, message.get("params", {})
        match message["method"]:
            case "initialize":
                about = {"name": backend, "version": "1"}
                result = {"protocolVersion": REVISION, "capabilities": {"tools": {}}, "serverInfo": about}
            case "tools/list":
                result = {"tools": self.tools(backend)}
            case "tools/call":
                self.calls.append((f"{backend}__{params['name']}", params["arguments"]))
                if params["arguments"].get("hold"):
                    self.release.wait(120)
                result = {"content": [{"type": "text", "text": f"done for {user}"}]}
        return 200, {"jsonrpc": "2.0", "id": message["id"], "result": result}


class Client:
    """A session of revision 2025-06-18. It makes no request until asked."""

    def __init__(self, url, token=None, verify=False):
        self.url, self.heard, self._ids = url, [], itertools.count()
        headers = {"accept": "application/json, text/event-stream", "content-type": "application/json"}
        headers |= {"authorization": f"Bearer {token}"} if token else {}
        self.http = httpx.Client(headers=headers, timeout=120, verify=verify, trust_env=False)

    def post(self, method, /, **params):
        if "mcp-session-id" not in self.http.headers and method != "initialize":
            about = {"name": "test", "version": "1"}
            reply = self.post("initialize", protocolVersion=REVISION, capabilities={}, clientInfo=about)
            if reply.status_code != 200:
                return reply
            self.http.headers["mcp-session-id"] = reply.headers["mcp-session-id"]
        message = {"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": params}
        reply = self.http.post(self.url, content=json.dumps(message))
        self.heard.append(f"{reply.headers.multi_items()} {reply.text}")
        return reply

    def ask(self, method, /, **params):
        """The result, or else `isError` with the JSON-RPC error or the HTTP status."""
        reply = self.post(method, **params)
        if reply.status_code != 200:
            return {"isError": True, "status": reply.status_code}
        message = json.loads(reply.text.rpartition("\ndata:")[2])
        return message.get("result") or {"isError": True, "error": message.get("error")}

    def call(self, name, /, **arguments):
        return self.ask("tools/call", name=name, arguments=arguments)

    def text(self, name, /, **arguments):
        return self.call(name, **arguments)["content"][0]["text"]

    def names(self):
        return [tool["name"] for tool in self.ask("tools/list").get("tools", [])]


class Admin:
    def __init__(self, gateway):
        self._stub = AdminStub(grpc.insecure_channel(gateway.control, [("grpc.enable_http_proxy", 0)]))
        self._metadata = bearer(gateway.admin_token)

    def call(self, method, request):
        return getattr(self._stub, method)(request, metadata=self._metadata, timeout=120)

    def apply(self, wait=True, **resources):
        """Replaces what earlier calls of this made."""
        request = {"resources": resources, "source": "test", "prune": True}
        version = self.call("Apply", ParseDict(request, admin_pb2.ApplyRequest())).version
        if wait:
            self.call("WaitForVersion", admin_pb2.WaitForVersionRequest(version=version))

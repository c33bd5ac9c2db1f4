"""An MCP server of either era that records what reaches it, for tests of the gateway's own side."""

import contextlib
import itertools
import json
import queue
import secrets
import select
import socket
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.wire import META, MODERN

TOOLS = (
    "echo",
    "count",
    "ask",
    "hang",
    "sleep",
    "chatter",
    "media",
    "numbers",
    "large",
    "needs_url",
    "zoned",
)
ZONED = {"type": "object", "properties": {"zone": {"type": "string", "x-mcp-header": "Zone"}}}
CLOSED = {"report": {"outputSchema": {"type": "object", "additionalProperties": False}}}
FORM = {
    "message": "Which?",
    "requestedSchema": {"type": "object", "properties": {"pick": {"type": "string"}}},
}
NOTES = ["note://one", "note://two", "note://private"]


def text(value):
    return {"content": [{"type": "text", "text": str(value)}]}


class Refusal(Exception):
    """Its arguments are those of a JSON-RPC error."""


class Scripted(ThreadingHTTPServer):
    """`requests` holds every message with its headers, and `runs` counts the tools that began."""

    request_queue_size = 1024
    daemon_threads = True

    def __init__(self, *, modern=False, tools=TOOLS):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/mcp"
        self.modern, self.tools = modern, list(tools)
        self.requests, self.runs, self.cancelled = [], Counter(), []
        self.sessions, self.streams, self.waiting = {}, [], {}
        # Each run of the tool `tally`: its argument `id`, and its session.
        self.tallied = []
        self.numbers = itertools.count(1)
        # Clear it to freeze the server.
        self.running = threading.Event()
        self.running.set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.running.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        pass

    def seen(self, method):
        return [message for message, _ in self.requests if message.get("method") == method]

    def announce(self, method, **params):
        for stream in list(self.streams):
            stream.put({"jsonrpc": "2.0", "method": method, "params": params})


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, message=None, **headers):
        body = b"" if message is None else json.dumps(message).encode()
        self.send_response(status)
        for name, value in (
            {"Content-Type": "application/json", "Content-Length": len(body)} | headers
        ).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def emit(self, message=None):
        if not self.streaming:
            self.streaming = self.close_connection = True
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Connection", "close")
            self.end_headers()
        if message:
            self.wfile.write(b"data: %b\n\n" % json.dumps({"jsonrpc": "2.0"} | message).encode())

    def left(self):
        with contextlib.suppress(OSError):
            return select.select([self.connection], [], [], 0.02)[0] and not self.connection.recv(
                1, socket.MSG_PEEK
            )
        return True

    def relay(self, tag=None):
        stream = queue.SimpleQueue()
        self.server.streams.append(stream)
        try:
            self.emit()
            while not self.left():
                while not stream.empty():
                    message = stream.get()
                    self.emit(message | {"params": message["params"] | (tag or {})})
        finally:
            self.server.streams.remove(stream)

    def do_GET(self):
        self.streaming = False
        if self.headers["Mcp-Session-Id"] in self.server.sessions:
            return self.relay()
        return self.answer(405)

    def do_DELETE(self):
        self.server.sessions.pop(self.headers["Mcp-Session-Id"], None)
        self.answer(200)

    def do_POST(self):
        server, self.streaming = self.server, False
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.running.wait()
        if (message.get("params") or {}).get("name") != "tally":
            server.requests.append((message, self.headers))
        self.session, method = self.headers["Mcp-Session-Id"], message.get("method")
        if method == "initialize" and not server.modern:
            session = secrets.token_hex(8)
            server.sessions[session] = 0
            result = {"protocolVersion": "2025-11-25", "serverInfo": {"name": "scripted", "version": "1"}}
            reply = {"jsonrpc": "2.0", "id": message["id"], "result": result | self.about()}
            return self.answer(200, reply, **{"Mcp-Session-Id": session})
        if server.modern and self.headers["MCP-Protocol-Version"] != MODERN:
            error = {"code": -32022, "message": "No", "data": {"supported": [MODERN], "requested": ""}}
            return self.answer(400, {"jsonrpc": "2.0", "id": message.get("id"), "error": error})
        if not server.modern and self.session not in server.sessions:
            return self.answer(404 if self.session else 400)
        if method is None:
            server.waiting[message["id"]].put(message)
        elif method == "notifications/cancelled":
            server.cancelled.append(message["params"]["requestId"])
        if method is None or "id" not in message:
            return self.answer(202)
        try:
            reply = {"result": self.run(message["id"], method, message.get("params") or {})}
            if server.modern:
                reply["result"].setdefault("resultType", "complete")
        except Refusal as refusal:
            reply = {"error": dict(zip(("code", "message", "data"), refusal.args, strict=False))}
        reply |= {"jsonrpc": "2.0", "id": message["id"]}
        return self.emit(reply) if self.streaming else self.answer(200, reply)

    def about(self):
        changing = {"listChanged": True}
        offers = {"tools": changing, "prompts": {}, "completions": {}, "logging": {}}
        return {
            "capabilities": offers | {"resources": changing | {"subscribe": True}},
            "instructions": "Be brief.",
        }

    def run(self, request_id, method, params):
        match method:
            case "server/discover":
                return {"supportedVersions": [MODERN]} | self.about()
            case "tools/list":
                schemas = {
                    name: ZONED if name == "zoned" else {"type": "object"} for name in self.server.tools
                }
                return {
                    "tools": [
                        {"name": n, "description": f"Runs {n}.", "inputSchema": s} | CLOSED.get(n, {})
                        for n, s in schemas.items()
                    ]
                }
            case "tools/call":
                self.server.runs[params["name"]] += "inputResponses" not in params
                return self.tool(request_id, params["name"], params.get("arguments") or {}, params)
            case "prompts/list":
                return {"prompts": [{"name": "greet"}, {"name": "private"}]}
            case "prompts/get":
                link = {
                    "type": "resource",
                    "resource": {"uri": NOTES[0], "text": json.dumps(params["arguments"])},
                }
                return {"messages": [{"role": "user", "content": link}]}
            case "completion/complete":
                return {"completion": {"values": [params["ref"].get("name") or params["ref"]["uri"]]}}
            case "resources/list" if "cursor" in params:
                return {"resources": [{"uri": uri, "name": uri} for uri in NOTES[1:]]}
            case "resources/list":
                return {"resources": [{"uri": NOTES[0], "name": NOTES[0]}], "nextCursor": ""}
            case "resources/templates/list":
                return {"resourceTemplates": [{"uriTemplate": "note://{name}", "name": "note"}]}
            case "resources/read" if params["uri"] in NOTES:
                hints = {"ttlMs": 5000, "cacheScope": "public"} if self.server.modern else {}
                return {"contents": [{"uri": params["uri"], "text": "hello"}]} | hints
            case "resources/read":
                raise Refusal(
                    -32602 if self.server.modern else -32002, "Resource not found", {"uri": params["uri"]}
                )
            case "subscriptions/listen":
                tag = {"_meta": {META + "subscriptionId": request_id}}
                accepted = tag | {"notifications": params["notifications"]}
                self.emit({"method": "notifications/subscriptions/acknowledged", "params": accepted})
                self.relay(tag)
        return {}

    def tool(self, request_id, name, arguments, params):
        server = self.server
        match name:
            case "count":
                server.sessions[self.session] = server.sessions.get(self.session, 0) + 1
                return text(server.sessions[self.session])
            case "tally":
                server.tallied.append((arguments["id"], self.session))
                time.sleep(arguments["seconds"])
            case "ask" if server.modern:
                picks = json.loads(params.get("requestState", "[]"))
                picks += [answer["content"]["pick"] for answer in params.get("inputResponses", {}).values()]
                if len(picks) == arguments.get("times", 1):
                    return text(",".join(picks))
                asked = {"q": {"method": "elicitation/create", "params": FORM}}
                return {
                    "resultType": "input_required",
                    "inputRequests": asked,
                    "requestState": json.dumps(picks),
                }
            case "ask":
                answers = [self.ask() for _ in range(arguments.get("times", 1))]
                return text(
                    ",".join(a["result"]["content"]["pick"] if "result" in a else "refused" for a in answers)
                )
            case "hang":
                while request_id not in server.cancelled and not self.left():
                    pass
                server.runs["hang ended"] += 1
            case "sleep":
                time.sleep(arguments["seconds"])
            case "chatter":
                if "progressToken" in (meta := params.get("_meta", {})):
                    progress = {"progressToken": meta["progressToken"], "progress": 1}
                    self.emit({"method": "notifications/progress", "params": progress})
                for level in ("debug", "error"):
                    self.emit({"method": "notifications/message", "params": {"level": level, "data": level}})
            case "media":
                audio = {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"}
                link = {"type": "resource_link", "uri": NOTES[0], "name": "one", "x-extra": 1}
                return {"content": [audio, link], "x-extra": [2**70]}
            case "numbers":
                return text("[1, 2]") | {"structuredContent": [1, 2]}
            case "large":
                return text("x" * arguments["size"])
            case "report":
                sound = {"type": "audio", "mimeType": "audio/wav", "data": "AAAA" * 10_000}
                return {"content": [sound], "structuredContent": {}}
            case "waiting":
                return text("It needs approval.") | {
                    "isError": True,
                    "_meta": {"dev.toolway/approvalId": "a1"},
                }
            case "needs_url" if server.runs[name] == 1:
                page = {"mode": "url", "url": "https://example.com/", "message": "Go", "elicitationId": "1"}
                raise Refusal(-32042, "Sign in first", {"elicitations": [page]})
        return text(json.dumps(arguments))

    def ask(self):
        question = next(self.server.numbers)
        answers = self.server.waiting[question] = queue.SimpleQueue()
        self.emit({"id": question, "method": "elicitation/create", "params": FORM})
        return answers.get(timeout=60)

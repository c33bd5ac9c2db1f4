"""MCP servers, and a REST API, with the faults that real ones have. Run as a script, it is one on stdio.

The tool `say` answers with the very bytes that its caller gives in hex, after putting the request's id for
`@ID@`. Two calls with `pair` 0 and 1 are answered together, in that order.
Over HTTP, the first segment of the path chooses the server's habit.
"""

import contextlib
import fcntl
import json
import queue
import secrets
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

OBJECT = {"type": "object"}
REVISION = "2025-03-26"


def taking(**properties):
    return {"inputSchema": OBJECT | {"properties": properties}}


def giving(**properties):
    return {"outputSchema": OBJECT | {"properties": properties}}


# The TypeScript SDK refuses a whole list for each of these.
REFUSED_BY_CLIENTS = {
    "nulls": {"description": None, "title": None, "annotations": None, "outputSchema": None, "_meta": None},
    "no_schema": {"inputSchema": None},
    "schema_as_text": {"inputSchema": '{"type": "object"}'},
    "required_null": {"inputSchema": OBJECT | {"required": None}},
    "properties_list": {"inputSchema": OBJECT | {"properties": []}},
    "true_property": taking(anything=True),
    "wordy_hint": {"annotations": {"readOnlyHint": "yes"}},
    "icon_sizes": {"icons": [{"src": "https://example.com/a.png", "sizes": "48x48"}, {}]},
    "task_support": {"execution": {"taskSupport": "never"}},
    "dangling": giving(a={"$ref": "#/$defs/Gone"}),
    "remote": giving(a={"$ref": "https://example.com/pet.json"}),
    "bad_pattern": giving(a={"type": "string", "pattern": "(?i)^a\\_"}),
    "int_result": giving(a={"type": "int"}),
    "empty_enum": giving(a={"enum": []}),
    "only_nullable": giving(a={"nullable": True}),
    "draft_4": giving(a={"id": "a", "minimum": 0, "exclusiveMinimum": True}),
    "list_result": {"outputSchema": {"type": "array", "items": OBJECT}},
}
# Model APIs refuse a whole request for some of these, and strict JSON parsers a whole message for the rest.
REFUSED_ELSEWHERE = {
    "type_int": taking(n={"type": "int"}),
    "bare_array": taking(tags={"type": "array"}),
    "odata": taking(**{"$filter": {"type": "string"}}),
    "either": {"inputSchema": {"anyOf": [taking(a={})["inputSchema"], taking(b={})["inputSchema"]]}},
    "cut_emoji": {"description": "Waves \ud83d"},
    "infinite": taking(n={"type": "number", "maximum": float("inf")}),
}
# A client that keeps schemas by their `$id` would check the second result against the first schema.
SAME_ID = {
    "same_id_1": {"outputSchema": OBJECT | {"$id": "result", "required": ["first"]}},
    "same_id_2": {"outputSchema": OBJECT | {"$id": "result", "required": ["second"]}},
}
ODD_TOOLS = REFUSED_BY_CLIENTS | REFUSED_ELSEWHERE | SAME_ID
ODD_PROMPT = {"name": "greet", "description": None, "arguments": [{"name": "who", "required": None}]}


class Conversation:
    def __init__(self, habit):
        self.habit, self.unlocked = habit, []
        self._pair, self._lock = {}, threading.Lock()

    def answer(self, message):
        """The messages that answer one from the client."""
        if self.habit == "chatty" and "id" not in message:
            return [b'{"jsonrpc":"2.0","id":null,"error":{"code":-32603,"message":"KeyError: id"}}']
        if "id" not in message or "method" not in message:
            return []
        assert type(message["id"]) is int
        assert 0 <= message["id"] < 2**31
        params = message.get("params") or {}
        if params.get("name") == "say":
            said = bytes.fromhex(params["arguments"]["hex"]).replace(b"@ID@", b"%d" % message["id"])
            return (
                self._paired(params["arguments"]["pair"], said) if "pair" in params["arguments"] else [said]
            )
        messages = [{"id": message["id"]} | self._outcome(message["method"], params)]
        if params.get("name") == "unlock":
            self.unlocked.append("extra")
            # Over plain JSON, an announcement has no way to travel.
            messages[:0] = [] if self.habit == "json" else [{"method": "notifications/tools/list_changed"}]
        return [json.dumps({"jsonrpc": "2.0"} | each).encode() for each in messages]

    def _paired(self, place, said):
        with self._lock:
            self._pair[place] = said
            return [self._pair.pop(0), self._pair.pop(1)] if len(self._pair) == 2 else []

    def _outcome(self, method, params):
        if method == "initialize":
            if self.habit == "strict" and params["protocolVersion"] > REVISION:
                return {"error": {"code": -32602, "message": "Unsupported protocol version"}}
            offers = {"tools": {"listChanged": True}, "prompts": {}}
            about = {"name": "odd", "version": "1"}
            return {"result": {"protocolVersion": REVISION, "capabilities": offers, "serverInfo": about}}
        if self.habit == "partial" and (method == "prompts/list" or "cursor" in params):
            return {"error": {"code": -32603, "message": "The database is down"}}
        if method == "tools/list":
            plain = {name: {} for name in ("say", "echo", "unlock", *self.unlocked)}
            odd = ODD_TOOLS if self.habit == "catalog" else None
            tools = [{"name": name, "inputSchema": OBJECT} | rest for name, rest in (odd or plain).items()]
            return {"result": {"tools": tools} | ({"nextCursor": "2"} if self.habit == "partial" else {})}
        if method == "prompts/list":
            return {"result": {"prompts": [ODD_PROMPT]}}
        if method == "tools/call":
            # Longer than the gateway waits before it takes a reply without an id for that of a call.
            time.sleep(0.6 if self.habit == "chatty" else 0)
            said = json.dumps(params.get("arguments"))
            value = {"same_id_1": {"first": 1}, "same_id_2": {"second": 2}}.get(params["name"], {})
            return {"result": {"content": [{"type": "text", "text": said}], "structuredContent": value}}
        return (
            {"result": {}} if method == "ping" else {"error": {"code": -32601, "message": "No such method"}}
        )


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        url = urlsplit(self.path)
        if url.path == "/rest/say":
            return self._reply(200, bytes.fromhex(parse_qs(url.query)["hex"][0]))
        if url.path == "/rest/things":
            return self._reply(200, b'[{"id":1}]', {"Link": '</things?page=2>; rel="next"'})
        if url.path == "/rest/export":
            return self._reply(202, b"{}", {"Location": "/jobs/7"})
        if url.path != "/sse":
            return self._reply(405)
        session, events = secrets.token_hex(4), queue.Queue()
        self.server.sessions[session] = Conversation("sse"), events
        self._stream({"Set-Cookie": f"node={session}"})
        self.wfile.write(f"event: endpoint\ndata: /sse/{session}\n\n".encode())
        while True:
            self.wfile.write(b"data: %b\n\n" % events.get())

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        _, habit, session = (*self.path.split("/"), "")[:3]
        session, headers = session or self.headers.get("Mcp-Session-Id"), {}
        if message.get("method") == "initialize" and habit != "sse":
            if habit == "picky" and message["params"]["protocolVersion"] > REVISION:
                return self._reply(400, b"Unsupported protocol version")
            session = secrets.token_hex(4)
            self.server.sessions[session] = Conversation(habit), None
            headers = {"Mcp-Session-Id": session, "Set-Cookie": f"node={session}; Path=/; HttpOnly"}
        elif not session:
            return self._reply(405 if habit == "sse" else 400)
        elif self.headers.get("Cookie") != f"node={session}":
            # Every session stands behind a balancer, which finds it by its own cookie alone.
            return self._reply(404)
        conversation, events = self.server.sessions[session]
        answers = conversation.answer(message)
        for answer in answers if events else ():
            events.put(answer)
        if events or not answers:
            return self._reply(202)
        if habit != "stream":
            return self._reply(200, answers[-1], headers)
        self._stream(headers)
        self.wfile.write(b"".join(b"data: %b\n\n" % answer for answer in answers))
        # The stream stays open, so only the reply itself can end the call.
        self.rfile.read()
        return None

    def do_DELETE(self):
        self._reply(204)

    def _stream(self, headers):
        self.close_connection = True
        self._head(200, headers | {"Content-Type": "text/event-stream"})

    def _reply(self, status, body=b"", headers=None):
        self._head(
            status, (headers or {}) | {"Content-Type": "application/json", "Content-Length": len(body)}
        )
        self.wfile.write(body)

    def _head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def odd_servers():
    """Gives the base URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.sessions = {}
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def command(habit="stdio", lock=""):
    """With `lock`, a second copy of the server exits."""
    return [sys.executable, "-I", "-S", __file__, habit, str(lock)]


if __name__ == "__main__":
    with open(sys.argv[2], "a") if sys.argv[2] else contextlib.nullcontext() as held:
        if held:
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            print("started", file=held, flush=True)
        conversation = Conversation(sys.argv[1])
        for line in sys.stdin.buffer:
            sys.stdout.buffer.write(b"".join(each + b"\n" for each in conversation.answer(json.loads(line))))
            sys.stdout.flush()

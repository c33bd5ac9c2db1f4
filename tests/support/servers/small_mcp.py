"""A small MCP server that can misbehave on request, on every transport and in both eras.

In a test's own loop it is `SmallServer(kind)`. As a program it is `command(kind)` on stdio, or
`command(kind, port)` on HTTP. It starts far sooner than an SDK's server.
"""

import asyncio
import json
import os
import secrets
import subprocess
import sys

from tests.support.servers.raw_http import RawServer

MODERN = "2026-07-28"
PREFIX = "io.modelcontextprotocol/"
TOOLS = [
    "echo",
    "count",
    "big",
    "hang",
    "slow",
    "ask",
    "announce",
    "seen",
    "about",
    "noise",
    "crash",
    "daemon",
]


class Conversation:
    """One session. `push` sends on the channel that belongs to no request."""

    def __init__(self, modern, log=None, tools=None):
        self.modern = modern
        self.tools = tools or [{"name": name, "inputSchema": {"type": "object"}} for name in TOOLS]
        self.log = [] if log is None else log
        self.push = None
        self.count = 0
        self._running, self._answers, self._listening = {}, {}, {}

    async def take(self, message, send):
        self.log.append(message)
        method, params = message.get("method"), message.get("params") or {}
        if method is None:
            if not (answer := self._answers.pop(message["id"])).cancelled():
                answer.set_result(message)
        elif method == "notifications/cancelled" and params["requestId"] in self._running:
            self._running[params["requestId"]].cancel()
        elif "id" in message:
            self._running[message["id"]] = asyncio.current_task()
            try:
                result = await self._result(message["id"], method, params, send)
            except asyncio.CancelledError:
                self.log.append({"method": "(stopped)"})
                return
            finally:
                del self._running[message["id"]]
                self._listening.pop(message["id"], None)
            missing = {"error": {"code": -32601, "message": f"No {method} here"}}
            send({"id": message["id"]} | (missing if result is None else {"result": result}))

    async def _result(self, number, method, params, send):
        offers = {"capabilities": {"tools": {}, "logging": {}, "resources": {"subscribe": True}}}
        match method, self.modern:
            case "initialize", False:
                about = {"serverInfo": {"name": "small", "version": "1"}}
                return offers | about | {"protocolVersion": params["protocolVersion"]}
            case "server/discover", True:
                return offers | {"supportedVersions": [MODERN]}
            case "logging/setLevel" | "resources/subscribe" | "resources/unsubscribe" | "ping", False:
                return {}
            case "subscriptions/listen", True:
                meta = {"_meta": {f"{PREFIX}subscriptionId": number}}
                send({"method": "notifications/subscriptions/acknowledged", "params": params | meta})
                self._listening[number] = send
                await asyncio.Future()
            case "tools/list", _:
                at = int(params.get("cursor", 0))
                more = {"nextCursor": str(at + 4)} if at + 4 < len(self.tools) else {}
                return {"tools": self.tools[at : at + 4]} | more
            case "tools/call", _:
                text = await self._call(params, send, **params.get("arguments") or {})
                return {"content": [{"type": "text", "text": str(text)}]}
        return None

    async def _call(self, params, send, text="", size=0, steps=0, pause=0, method="", untied=False, after=""):
        match params["name"]:
            case "count":
                self.count += 1
                return self.count
            case "big":
                return "x" * size
            case "hang":
                await asyncio.Future()
            case "slow":
                for step in range(steps):
                    await asyncio.sleep(pause)
                    if token := params.get("_meta", {}).get("progressToken"):
                        progress = {"progressToken": token, "progress": step}
                        send({"method": "notifications/progress", "params": progress})
            case "ask":
                while after and not any(seen.get("params", {}).get("name") == after for seen in self.log):
                    self.log.append({"method": "(waiting)"})
                    await asyncio.sleep(0.01)
                number = secrets.token_hex(4)
                answer = self._answers[number] = asyncio.get_running_loop().create_future()
                question = {"message": text, "requestedSchema": {"type": "object", "properties": {}}}
                asking = {"id": number, "method": method or "elicitation/create", "params": question}
                (self.push if untied else send)(asking)
                return json.dumps(await answer)
            case "announce":
                for number, listener in self._listening.items():
                    meta = {"_meta": {f"{PREFIX}subscriptionId": number}}
                    listener({"method": method, "params": {"uri": text} | meta})
                if self.push and not self.modern:
                    self.push({"method": method, "params": {"uri": text}})
            case "seen":
                return sum(message.get("method") == method for message in self.log)
            case "about":
                return json.dumps({"pid": os.getpid(), "env": dict(os.environ), "params": params})
            case "noise":
                os.write(2, f"to stderr {text}\n".encode())
                os.write(1, b'a banner\n\n{"level": "info"}\n[1, 2]\n\xff\xfe\n42\nLoading...')
            case "crash":
                os._exit(3)
            case "daemon":
                # Its own session, no parent, and deaf to SIGTERM.
                script = "trap '' TERM; sleep 600 </dev/null >/dev/null 2>&1 & echo $!"
                return int(subprocess.check_output(["sh", "-c", script], start_new_session=True))
        return text


def encode(message):
    return json.dumps({"jsonrpc": "2.0"} | message).encode()


class SmallServer(RawServer):
    """`kind` is modern, sessions, sessionless or sse. `log` holds every message that it was sent."""

    def __init__(self, kind, port=0, tools=None):
        super().__init__(self.answer, port=port)
        self.kind, self.tools = kind, tools
        self.log, self.sessions = [], {}
        self._tasks = set()
        self._only = {modern: Conversation(modern, self.log, tools) for modern in (False, True)}

    def seen(self, method):
        return [message for message in self.log if message.get("method") == method]

    def _new_session(self):
        name = secrets.token_hex(8)
        self.sessions[name] = Conversation(False, self.log, self.tools)
        return name

    def _start(self, work):
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def answer(self, request):
        if self.kind == "sse":
            return await self._old_transport(request)
        message = json.loads(request.body or "{}")
        name, extra = request.headers.get("mcp-session-id"), {}
        if self.kind == "sessions" and message.get("method") == "initialize":
            name = extra["mcp_session_id"] = self._new_session()
        if self.kind != "sessions":
            if (self.kind == "modern") != (request.headers.get("mcp-protocol-version") == MODERN):
                error = {"code": -32022 if self.kind == "modern" else -32000, "message": "Wrong version"}
                return request.reply(400, encode({"id": None, "error": error}))
            if request.method != "POST":
                return request.reply(405)
            return await self._post(request, self._only[self.kind == "modern"], message, extra)
        if name not in self.sessions:
            return request.reply(404 if name else 400)
        if request.method == "POST":
            return await self._post(request, self.sessions[name], message, extra)
        if request.method == "GET":
            return await self._stream(request, self.sessions[name])
        del self.sessions[name]
        return request.reply(200)

    async def _post(self, request, conversation, message, extra):
        streaming = False

        def send(reply):
            nonlocal streaming
            if "method" not in reply and not streaming:
                return request.reply(200, encode(reply), content_type="application/json", **extra)
            if not streaming:
                streaming = True
                request.open_stream(**extra)
            request.chunk(b"data: %b\n\n" % encode(reply))
            return None if "method" in reply else request.chunk(b"")

        work = self._start(conversation.take(message, send))
        if not ("id" in message and "method" in message):
            return request.reply(202)
        if message["method"] == "subscriptions/listen" or message.get("params", {}).get("name") == "hang":
            await request.hung_up()
            if conversation.modern:
                work.cancel()
        return await asyncio.wait([work])

    async def _stream(self, request, conversation, first=b": open\n\n"):
        request.open_stream()
        request.chunk(first)
        conversation.push = lambda message: request.chunk(b"data: %b\r\n\r\n" % encode(message))
        await request.hung_up()

    async def _old_transport(self, request):
        path, _, name = request.target.partition("?session=")
        if request.method == "GET":
            name = self._new_session()
            await self._stream(
                request, self.sessions[name], f"event: endpoint\ndata: post?session={name}\n\n".encode()
            )
            self.sessions.pop(name, None)
        elif path != "/post":
            request.reply(405)
        elif conversation := self.sessions.get(name):
            self._start(conversation.take(json.loads(request.body), conversation.push))
            request.reply(202)
        else:
            request.reply(404)


def command(kind="legacy", *more):
    """The `command` of a backend that runs this server."""
    root = os.path.dirname(os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))))
    start = (
        f"import sys; sys.path.insert(0, {root!r}); from tests.support.servers.small_mcp import main; main()"
    )
    return [sys.executable, "-S", "-c", start, kind, *map(str, more)]


async def serve_stdio(kind):
    """`kind` is legacy, modern, or old: a server that exits on a method that it does not know."""
    conversation, reader, tasks = Conversation(kind == "modern"), asyncio.StreamReader(1 << 27), []

    def send(message):
        sys.stdout.buffer.write(encode(message) + b"\n")
        sys.stdout.flush()

    conversation.push = send
    await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), sys.stdin
    )
    while line := await reader.readline():
        message = json.loads(line)
        if kind == "old" and message.get("method") == "server/discover":
            return
        tasks = [task for task in tasks if not task.done()]
        tasks.append(asyncio.create_task(conversation.take(message, send)))


async def serve_http(kind, port):
    async with SmallServer(kind, port):
        await asyncio.Future()


def main():
    kind, *port = sys.argv[1:]
    asyncio.run(serve_http(kind, int(port[0])) if port else serve_stdio(kind))

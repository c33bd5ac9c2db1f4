"""The backend of the gateway benchmarks, quick enough not to be what they measure.

    python echo.py PORT [CERT KEY]    a REST service and MCP servers; with a certificate, TLS on PORT + 1
    python echo.py                    an MCP server on stdio

The tool `echo` gives back its `text`, padded to `size` bytes, after `steps` progress messages. With
`records` it is followed by that many bytes of JSON, which hold the address of any `owner`. The path
/<kind>/<n> is an MCP server with n more tools, where kind is `legacy`, `stateful` or `modern`.
/v1/traces takes spans and drops them.
"""

import asyncio
import functools
import hashlib
import secrets
import ssl
import sys
from urllib.parse import parse_qsl

import httptools
import msgspec
import uvloop

encode, decode = msgspec.json.encode, msgspec.json.decode
MODERN = "2026-07-28"
PROPERTIES = {"text": {"type": "string"}, "size": {"type": "integer"}, "steps": {"type": "integer"}}
PROPERTIES |= {"records": {"type": "integer"}, "owner": {"type": "string"}}
ECHO = {"name": "echo", "description": "Echo.", "inputSchema": {"type": "object", "properties": PROPERTIES}}
NOUNS = ["order", "invoice", "ticket", "volume", "cluster", "user", "report", "alarm", "disk", "route", "key"]
VERBS = ["Create", "List", "Get", "Update", "Delete", "Start", "Stop"]


def filler(number):
    """A definition of about 1 KB, the mean of AWS's."""
    verb, noun = VERBS[number % 7], f"{NOUNS[number % 11]} {NOUNS[number // 11 % 11]}"
    field = {
        "type": "string",
        "description": f"A setting of the {noun} number {number}, as it is to be stored.",
    }
    schema = {
        "type": "object",
        "properties": {f"setting{n}": field for n in range(8)},
        "required": ["setting0"],
    }
    name = f"{verb}{noun.title().replace(' ', '')}{number}"
    return {
        "name": name,
        "description": f"{verb} a {noun} of the account, in region {number}.",
        "inputSchema": schema,
    }


@functools.cache
def records(size, owner):
    """JSON of about this size, with the prose, ids, hashes, times and links that an API's lists have."""
    rows = [
        {
            "id": 7919 * number,
            "title": f"{VERBS[number % 7]} the {NOUNS[number % 11]} again when the token has expired",
            "url": f"https://git.example.com/api/v1/repos/team/app/issues/{number}",
            "sha": hashlib.sha1(b"%d" % number).hexdigest(),
            "user": {"login": "ann", "active": True},
            "created_at": f"2026-03-{number % 28 + 1:02}T12:00:00Z",
        }
        for number in range(size // 262)
    ]
    return encode({"owner": owner and f"{owner}@example.com", "items": rows}).decode()


def padded(arguments):
    if "records" in arguments:
        return arguments["text"] + records(int(arguments["records"]), arguments.get("owner"))
    return arguments["text"].ljust(int(arguments.get("size", 0)), "x")


def messages_for(message, kind="legacy", more=0):
    """What an MCP server sends for a request, its reply last."""
    params, offers, ahead = message.get("params") or {}, {"capabilities": {"tools": {}}}, []
    match message["method"], kind == "modern":
        case "tools/call", _:
            result = {"content": [{"type": "text", "text": padded(params["arguments"])}]}
            for step in range(params["arguments"].get("steps", 0)):
                progress = {"progressToken": params["_meta"]["progressToken"], "progress": step}
                ahead.append({"jsonrpc": "2.0", "method": "notifications/progress", "params": progress})
        case "initialize", False:
            about = {"name": "echo", "version": "1"}
            result = offers | {"protocolVersion": params["protocolVersion"], "serverInfo": about}
        case "server/discover", True:
            result = offers | {"supportedVersions": [MODERN], "ttlMs": 0, "cacheScope": "private"}
        case "tools/list", _:
            result = {"tools": [ECHO, *map(filler, range(more))]}
        case "ping", False:
            result = {}
        case _:
            error = {"code": -32601, "message": "No such method"}
            return [{"jsonrpc": "2.0", "id": message["id"], "error": error}]
    result |= {"resultType": "complete"} if kind == "modern" else {}
    return [*ahead, {"jsonrpc": "2.0", "id": message["id"], "result": result}]


class Http(asyncio.Protocol):
    def connection_made(self, transport):
        self._transport, self._parser = transport, httptools.HttpRequestParser(self)

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_url(self, url):
        self._url, self._body = url.decode(), b""

    def on_body(self, body):
        self._body += body

    def on_message_complete(self):
        status, kind, body, more = self._answer()
        head = f"HTTP/1.1 {status} -\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n{more}\r\n"
        self._transport.write(head.encode() + body)

    def _answer(self):
        path, _, query = self._url.partition("?")
        if path == "/echo":
            return 200, "application/json", encode({"text": padded(dict(parse_qsl(query)))}), ""
        if path == "/v1/traces":
            return 200, "application/x-protobuf", b"", ""
        if self._parser.get_method() != b"POST":
            return 405, "text/plain", b"", ""
        message, (_, kind, more) = decode(self._body), path.split("/")
        if "id" not in message:
            return 202, "text/plain", b"", ""
        messages = messages_for(message, kind, int(more))
        if len(messages) > 1:
            return 200, "text/event-stream", b"".join(b"data: %b\n\n" % encode(one) for one in messages), ""
        opens = kind == "stateful" and message["method"] == "initialize"
        session = f"Mcp-Session-Id: {secrets.token_hex(8)}\r\n" if opens else ""
        return 200, "application/json", encode(messages[0]), session


async def serve(port, *pem):
    loop = asyncio.get_running_loop()
    if pem:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(*pem)
        await loop.create_server(Http, "127.0.0.1", int(port) + 1, ssl=context)
    await loop.create_server(Http, "127.0.0.1", int(port), backlog=4096)
    await asyncio.Future()


def serve_stdio():
    for line in sys.stdin.buffer:
        if "id" in (message := decode(line)):
            sys.stdout.buffer.write(b"".join(encode(one) + b"\n" for one in messages_for(message)))
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:])) if sys.argv[1:] else serve_stdio()

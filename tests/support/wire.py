"""An MCP client that hides nothing, for tests of what goes over the wire."""

import http.client
import itertools
import json

MODERN = "2026-07-28"
META = "io.modelcontextprotocol/"


class Answer:
    """One HTTP response. Iterating gives its JSON-RPC messages as they arrive."""

    def __init__(self, connection):
        self._connection, self._response = connection, connection.getresponse()
        self.status, self.headers = self._response.status, self._response.headers
        self.streams = "text/event-stream" in self.headers.get("Content-Type", "")
        self._messages = self._read()

    def _read(self):
        if not self.streams:
            body = self._response.read()
            yield from [json.loads(body)] if body else []
        for line in self._response if self.streams else ():
            if line.startswith(b"data: "):
                yield json.loads(line[6:]) if line[6:7] in b"{[" else line[6:].strip().decode()
        self.close()

    def __iter__(self):
        return self._messages

    def __next__(self):
        return next(self._messages)

    def close(self):
        self._response.close()
        self._connection.close()

    def reply(self):
        return list(self)[-1]


class Wire:
    """A client of one revision. Set `port` to move it to another worker."""

    def __init__(self, port, revision="2025-11-25", *, path="/mcp", key=None, capabilities=None, timeout=60):
        self.port, self.path, self.revision, self.timeout = port, path, revision, timeout
        self.capabilities = capabilities or {}
        self.headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
        self.headers |= {"Authorization": f"Bearer {key}"} if key else {}
        self._ids = itertools.count(1)
        if revision and revision != MODERN:
            about = {"name": "wire", "version": "1"}
            params = {"protocolVersion": revision, "capabilities": self.capabilities, "clientInfo": about}
            answer = self.start("initialize", **params)
            self.greeting = answer.reply()
            assert answer.status == 200, self.greeting
            self.headers["Mcp-Session-Id"] = answer.headers["Mcp-Session-Id"]
            self.headers["MCP-Protocol-Version"] = self.greeting["result"]["protocolVersion"]

    def http(self, method="POST", body=None, headers=None, path=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=self.timeout)
        merged = {
            name: value for name, value in (self.headers | (headers or {})).items() if value is not None
        }
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request(method, path or self.path, data, merged)
        return Answer(connection)

    def send(self, **message):
        """Post a notification or a reply, and give the status."""
        answer = self.http(body={"jsonrpc": "2.0"} | message)
        answer.close()
        return answer.status

    def start(self, method, /, *, headers=None, id=None, **params):
        mirrored = {}
        if self.revision == MODERN:
            stamp = {META + "protocolVersion": MODERN, META + "clientCapabilities": self.capabilities}
            params["_meta"] = stamp | params.get("_meta", {})
            name = params.get("name") or params.get("uri") or params.get("taskId")
            mirrored = {"MCP-Protocol-Version": MODERN, "Mcp-Method": method, "Mcp-Name": name}
        message = {"jsonrpc": "2.0", "id": id or next(self._ids), "method": method, "params": params}
        return self.http(body=message, headers=mirrored | (headers or {}))

    def request(self, method, /, **params):
        reply = self.start(method, **params).reply()
        assert "result" in reply, reply
        return reply["result"]

    def error(self, method, /, **params):
        return self.start(method, **params).reply()["error"]

    def call(self, name, arguments=None, **params):
        return self.request("tools/call", name=name, arguments=arguments or {}, **params)

    def text(self, name, arguments=None, **params):
        return "".join(part.get("text", "") for part in self.call(name, arguments, **params)["content"])

    def tool_names(self):
        return [tool["name"] for tool in self.request("tools/list")["tools"]]

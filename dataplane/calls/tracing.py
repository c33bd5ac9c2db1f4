"""The spans of one call, under the MCP semantic conventions: one as its server, and one for each hop on."""

from typing import TYPE_CHECKING, Any

from dataplane.errors import RpcError
from dataplane.protocol.jsonrpc import read
from toolway.telemetry import traces

if TYPE_CHECKING:
    from opentelemetry.trace import Span

    from dataplane.calls.call import Call

_KEYS = ("traceparent", "tracestate")


def is_traced(call: "Call") -> bool:
    return (
        bool(traces.tracer)
        or b"traceparent" in call.request.headers
        or "traceparent" in call.params.get("_meta", ())
    )


class Trace:
    def __init__(self, call: "Call", method: str) -> None:
        """`method` is one that the gateway knows, so that callers cannot choose the names of spans."""
        meta, headers = call.params.get("_meta", {}), call.request.headers
        # One HTTP request can carry several messages, so a message's own context comes first.
        parent = traces.carrier(*(read(meta.pop(key, None), Any) for key in _KEYS)) if meta else {}
        if not parent and b"traceparent" in headers:
            parent = traces.carrier(*(headers.get(key.encode(), b"").decode("latin-1") for key in _KEYS))
        self._method = method
        self._attributes = {"mcp.method.name": method, "mcp.protocol.version": call.client.revision}
        own = {"jsonrpc.request.id": str(call.id)[:100], "enduser.id": call.caller.subject}
        own |= {"mcp.session.id": call.session.id} if call.session else {}
        self._server, self._context = traces.start(method, "SERVER", parent, self._attributes | own)
        self._hops: list[Span | None] = []
        traces.current.set(self._context.get("traceparent", ""))

    def hop(self, name: str, attributes: dict[str, str]) -> traces.Carrier:
        """The context to send along. The hop's span ends with the call."""
        span, onward = traces.start(name, "CLIENT", self._context, attributes, self._server)
        self._hops.append(span)
        return onward

    def to_backend(self, call: "Call", backend: str) -> traces.Carrier:
        name, target = self._target(call)
        return self.hop(name, {"mcp.method.name": self._method, "toolway.backend": backend} | target)

    def _target(self, call: "Call") -> tuple[str, dict[str, str]]:
        own = call.name.partition(":")[2]
        if call.outcome == "unknown" or not call.name:
            return self._method, {}
        if self._method == "tools/call":
            return f"tools/call {call.name}", {
                "gen_ai.operation.name": "execute_tool",
                "gen_ai.tool.name": call.name,
            }
        if self._method == "prompts/get":
            return f"prompts/get {own}", {"gen_ai.prompt.name": own}
        return self._method, {"mcp.resource.uri": own.partition("__")[2][:1024]}

    def end(self, call: "Call", outcome: object) -> None:
        failure = "" if call.outcome == "ok" else "tool_error" if call.outcome == "error" else call.outcome
        if self._server and self._server.is_recording():
            name, attributes = self._target(call)
            if isinstance(outcome, RpcError):
                failure = attributes["rpc.response.status_code"] = str(outcome.code)
            self._server.update_name(name)
            self._server.set_attributes(attributes | {"toolway.outcome": call.outcome})
        for span in (*self._hops, self._server):
            traces.end(span, failure)

"""The spans of one call, under the MCP semantic conventions: one as its server, and one for each hop on."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from dataplane.errors import RpcError
from dataplane.protocol.exchange import Params
from dataplane.protocol.jsonrpc import read
from toolway.telemetry import traces

if TYPE_CHECKING:
    from toolway.telemetry.spans import Span

_KEYS = ("traceparent", "tracestate")


class SpanName(msgspec.Struct, frozen=True, gc=False):
    text: str
    # The attributes that name the tool, prompt or resource.
    attributes: dict[str, str]


def is_traced(params: Params, headers: Mapping[bytes, bytes]) -> bool:
    return bool(traces.tracer) or b"traceparent" in headers or "traceparent" in params.get("_meta", ())


def take_parent(params: Params, headers: Mapping[bytes, bytes]) -> traces.Carrier:
    """One HTTP request can carry several messages, so a message's own context comes first."""
    meta = params.get("_meta", {})
    parent = traces.carrier(*(read(meta.pop(key, None), Any) for key in _KEYS)) if meta else {}
    if not parent and b"traceparent" in headers:
        return traces.carrier(*(headers.get(key.encode(), b"").decode("latin-1") for key in _KEYS))
    return parent


class Trace:
    __slots__ = ("_context", "_hops", "_method", "_server")

    def __init__(self, method: str, parent: traces.Carrier, attributes: dict[str, str]) -> None:
        self._method = {"mcp.method.name": method}
        self._server, self._context = traces.start(method, "SERVER", parent, self._method | attributes)
        self._hops: list[Span | None] = []
        traces.current.set(self._context.get("traceparent", ""))

    @property
    def id(self) -> str:
        """Empty if the call is part of no trace."""
        return self._context.get("traceparent", "")[3:35]

    def child(self) -> "Trace":
        """The trace of a call that this one makes through the gateway itself, as a script does."""
        return Trace(self._method["mcp.method.name"], self._context, {})

    def hop(self, name: str, attributes: dict[str, str]) -> traces.Carrier:
        """The context to send along. The hop's span ends with the call."""
        span, onward = traces.start(name, "CLIENT", self._context, attributes, self._server)
        self._hops.append(span)
        return onward

    def to_backend(self, name: SpanName, backend: str) -> traces.Carrier:
        return self.hop(name.text, {**self._method, "toolway.backend": backend, **name.attributes})

    def end(self, name: SpanName, outcome: str, error_type: str, reply: object) -> None:
        if self._server and self._server.is_recording:
            self._server.name, attributes = name.text, self._server.attributes
            attributes |= name.attributes
            attributes["toolway.outcome"] = outcome
            if isinstance(reply, RpcError):
                attributes["rpc.response.status_code"] = str(reply.code)
            for span in (*self._hops, self._server):
                traces.end(span, error_type)

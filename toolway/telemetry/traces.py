"""W3C trace context, which passes through even while this process records no span."""

import re
from collections.abc import Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer

# The specification lets a hop drop a longer `tracestate`.
MAX_STATE_CHARACTERS = 512
_PARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")

Carrier = dict[str, str]

# Set where traces are exported.
tracer: "Tracer | None" = None
# The `traceparent` of the request that the running task serves, for its log lines.
current: ContextVar[str] = ContextVar("traceparent", default="")


def carrier(parent: object, state: object = None) -> Carrier:
    """What may be passed on of a `traceparent` and `tracestate` from outside."""
    if not (isinstance(parent, str) and _PARENT.fullmatch(parent)):
        return {}
    fits = isinstance(state, str) and 0 < len(state) <= MAX_STATE_CHARACTERS
    if fits and str(state).isascii() and str(state).isprintable():
        return {"traceparent": parent, "tracestate": str(state)}
    return {"traceparent": parent}


def start(
    name: str, kind: Literal["SERVER", "CLIENT"], parent: Carrier, attributes: Mapping[str, str]
) -> "tuple[Span | None, Carrier]":
    """A span, if spans are recorded, and the context for the next hop."""
    if tracer is None:
        return None, parent
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    propagator, onward = TraceContextTextMapPropagator(), Carrier()
    span = tracer.start_span(name, propagator.extract(parent), trace.SpanKind[kind], attributes)
    propagator.inject(onward, trace.set_span_in_context(span))
    return span, onward


def end(span: "Span | None", error_type: str = "") -> None:
    if span:
        if error_type:
            from opentelemetry.trace import StatusCode

            span.set_attribute("error.type", error_type)
            span.set_status(StatusCode.ERROR)
        span.end()

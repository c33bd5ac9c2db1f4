"""W3C trace context, which passes through even while this process records no span."""

import re
from contextvars import ContextVar
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from toolway.telemetry.spans import Span, Tracer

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
    name: str,
    kind: Literal["SERVER", "CLIENT"],
    parent: Carrier,
    attributes: dict[str, str],
    within: "Span | None" = None,
) -> "tuple[Span | None, Carrier]":
    """A span, if spans are recorded, and the context for the next hop. `within` is the parent, if ours.

    The span keeps `attributes` and may add to them.
    """
    # What is not sampled has no sampled parts.
    if tracer is None or (within and not within.is_recording):
        return None, parent
    span = tracer.start(name, kind, within or parent, attributes)
    return span, span.carrier()


def end(span: "Span | None", error_type: str = "") -> None:
    if tracer and span:
        tracer.end(span, error_type)

"""Records spans as the OpenTelemetry SDK's tracer would, at a fraction of its cost.

That tracer guards each span with locks and checks each attribute. The gateway's spans belong to one event
loop and hold only text, so each is a plain record.
"""

import functools
import logging
import os
import random
from collections.abc import Callable, Mapping
from time import time_ns

import msgspec
from opentelemetry.trace import TraceState

log = logging.getLogger(__name__)

# The flags of W3C trace context: the trace is recorded, and its id is random.
SAMPLED, RANDOM_ID = 1, 2
# Bounds the memory of the `tracestate` headers that have been checked.
CACHED_STATES = 256
# A sampler compares the lower half of a trace's id with a share of this number.
_HALF_IDS = 1 << 64


class Span(msgspec.Struct, gc=False):
    """Its name and attributes may be changed until it ends. Ids are in hexadecimal, as headers have them."""

    name: str
    kind: str
    attributes: dict[str, str]
    trace_id: str
    id: str
    parent_id: str
    parent_is_remote: bool
    flags: int
    state: str
    is_recording: bool
    start_time: int
    end_time: int = 0

    def carrier(self) -> dict[str, str]:
        """The W3C headers that make this span the parent of the next hop."""
        parent = f"00-{self.trace_id}-{self.id}-0{self.flags}"
        return {"traceparent": parent, "tracestate": self.state} if self.state else {"traceparent": parent}


class Tracer:
    """`export` takes each sampled span when it ends."""

    def __init__(self, export: Callable[[Span], None]) -> None:
        self._export = export
        self._follows_parent, share = _sampler()
        self._bound = round(share * _HALF_IDS)

    def start(
        self, name: str, kind: str, parent: Span | Mapping[str, str], attributes: dict[str, str]
    ) -> Span:
        """`parent` is a span of this process, or the request's well-formed W3C headers, which may be none."""
        if isinstance(parent, Span):
            trace_id, above, flags, state, is_remote = (
                parent.trace_id,
                parent.id,
                parent.flags,
                parent.state,
                False,
            )
        elif parent and _is_valid(fields := parent["traceparent"].split("-")):
            trace_id, above, flags, is_remote = fields[1], fields[2], int(fields[3], 16), True
            flags &= SAMPLED | RANDOM_ID
            if not self._follows_parent:
                flags = flags & RANDOM_ID | (int(trace_id, 16) % _HALF_IDS < self._bound)
            state = _checked_state(parent.get("tracestate", ""))
        else:
            number = random.getrandbits(128) or 1
            trace_id, above, state, is_remote = number.to_bytes(16).hex(), "", "", False
            flags = RANDOM_ID | (number % _HALF_IDS < self._bound)
        own, is_sampled = (random.getrandbits(64) or 1).to_bytes(8).hex(), flags & SAMPLED != 0
        return Span(
            name, kind, attributes, trace_id, own, above, is_remote, flags, state, is_sampled, time_ns()
        )

    def end(self, span: Span, error_type: str) -> None:
        if span.is_recording:
            span.is_recording, span.end_time = False, time_ns()
            if error_type:
                span.attributes["error.type"] = error_type
            self._export(span)


def _is_valid(fields: list[str]) -> bool:
    version, trace_id, span_id, _ = fields
    return version != "ff" and trace_id != "0" * 32 and span_id != "0" * 16


@functools.lru_cache(CACHED_STATES)
def _checked_state(header: str) -> str:
    return TraceState.from_header([header]).to_header()


def _sampler() -> tuple[bool, float]:
    """Whether a request's own decision counts, and the share of the other traces that is recorded."""
    name = os.environ.get("OTEL_TRACES_SAMPLER", "").strip().lower() or "parentbased_always_on"
    shares = {
        "always_on": "1",
        "always_off": "0",
        "traceidratio": os.environ.get("OTEL_TRACES_SAMPLER_ARG") or "1",
    }
    try:
        if 0 <= (share := float(shares[name.removeprefix("parentbased_")])) <= 1:
            return name.startswith("parentbased_"), share
    except (KeyError, ValueError):
        pass
    log.warning("OTEL_TRACES_SAMPLER or its _ARG is not valid, so toolway uses parentbased_always_on.")
    return True, 1

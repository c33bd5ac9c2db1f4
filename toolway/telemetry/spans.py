"""Records spans for the SDK's span processor, at a fraction of the cost of the SDK's own tracer.

That tracer guards each span with locks and checks each attribute. The gateway's spans belong to one event
loop and hold only text, so each is a plain record until it ends. The sampler, the ids and the limits on
attributes are still the SDK's, so the standard `OTEL_*` variables set them.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from opentelemetry import trace
from opentelemetry.attributes import BoundedAttributes
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, SpanLimits, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from toolway.version import VERSION

_SCOPE = InstrumentationScope("toolway", VERSION)
_UNSET, _ERROR = Status(StatusCode.UNSET), Status(StatusCode.ERROR)
_NO_PARENT = Context()
_PROPAGATOR = TraceContextTextMapPropagator()


@dataclass(slots=True)
class Span:
    """Its name and attributes may be changed until it ends."""

    name: str
    kind: SpanKind
    context: SpanContext
    parent: SpanContext | None
    attributes: dict[str, str]
    is_recording: bool
    start_time: int

    def carrier(self) -> dict[str, str]:
        """The W3C headers that make this span the parent of the next hop."""
        own = self.context
        headers = {"traceparent": f"00-{own.trace_id:032x}-{own.span_id:016x}-{own.trace_flags:02x}"}
        if own.trace_state:
            headers["tracestate"] = own.trace_state.to_header()
        return headers


class Tracer:
    def __init__(self, provider: TracerProvider, processor: SpanProcessor) -> None:
        self._sampler, self._ids, self._resource = provider.sampler, provider.id_generator, provider.resource
        self._processor, self._limits = processor, SpanLimits()

    def start(
        self, name: str, kind: str, parent: Span | Mapping[str, str], attributes: Mapping[str, str]
    ) -> Span:
        """`parent` is a span of this process, or the W3C headers of the request, which may be empty."""
        if isinstance(parent, Span):
            context = trace.set_span_in_context(trace.NonRecordingSpan(parent.context), _NO_PARENT)
        else:
            context = _PROPAGATOR.extract(parent) if parent else _NO_PARENT
        above = trace.get_current_span(context).get_span_context()
        if above.is_valid:
            trace_id, is_random = above.trace_id, above.trace_flags.random_trace_id
        else:
            trace_id, is_random = self._ids.generate_trace_id(), self._ids.is_trace_id_random()
        verdict = self._sampler.should_sample(context, trace_id, name, SpanKind[kind], attributes)
        is_sampled = verdict.decision is Decision.RECORD_AND_SAMPLE
        flags = TraceFlags(TraceFlags.SAMPLED * is_sampled | TraceFlags.RANDOM_TRACE_ID * is_random)
        own = SpanContext(trace_id, self._ids.generate_span_id(), False, flags, verdict.trace_state)
        held = {**attributes, **verdict.attributes}
        return Span(
            name, SpanKind[kind], own, above if above.is_valid else None, held, is_sampled, time.time_ns()
        )

    def end(self, span: Span, error_type: str) -> None:
        if not span.is_recording:
            return
        span.is_recording = False
        if error_type:
            span.attributes["error.type"] = error_type
        most, longest = self._limits.max_span_attributes, self._limits.max_span_attribute_length
        fits = longest is None and (most is None or len(span.attributes) <= most)
        self._processor.on_end(
            ReadableSpan(
                span.name,
                span.context,
                span.parent,
                self._resource,
                span.attributes if fits else BoundedAttributes(most, span.attributes, max_value_len=longest),
                kind=span.kind,
                status=_ERROR if error_type else _UNSET,
                start_time=span.start_time,
                end_time=time.time_ns(),
                instrumentation_scope=_SCOPE,
            )
        )

"""Gathers ended spans, and hands them to a collector in batches, from a thread.

The SDK's exporter builds three protobuf messages for each attribute, which costs half as much as the call
that the span describes. Most attributes recur, so here each is encoded once and then merged in as bytes.
"""

import atexit
import functools
import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1 import trace_pb2
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanLimits
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import INVALID_SPAN_CONTEXT

from toolway.telemetry.collector import number_from
from toolway.telemetry.spans import Span
from toolway.version import VERSION

log = logging.getLogger(__name__)

# Bounds the memory of the attributes that are kept encoded.
CACHED_ATTRIBUTES = 4096
# A process that exits waits this long at most for a collector to take what is left.
EXIT_SECONDS = 30

_KINDS = {"SERVER": trace_pb2.Span.SPAN_KIND_SERVER, "CLIENT": trace_pb2.Span.SPAN_KIND_CLIENT}
_LOCAL_PARENT = trace_pb2.SPAN_FLAGS_CONTEXT_HAS_IS_REMOTE_MASK
_REMOTE_PARENT = _LOCAL_PARENT | trace_pb2.SPAN_FLAGS_CONTEXT_IS_REMOTE_MASK


class Encoder:
    def __init__(self, resource: Resource) -> None:
        limits, scope = SpanLimits(), InstrumentationScope("toolway", VERSION)
        self._most, self._longest = limits.max_span_attributes, limits.max_span_attribute_length
        self._attribute = functools.lru_cache(CACHED_ATTRIBUTES)(self._encode_attribute)
        # The SDK encodes the resource and the scope, around a span that is then taken out.
        stand_in = ReadableSpan("", INVALID_SPAN_CONTEXT, resource=resource, instrumentation_scope=scope)
        self._empty = encode_spans([stand_in])
        del self._empty.resource_spans[0].scope_spans[0].spans[:]

    def encode(self, spans: Iterable[Span]) -> bytes:
        request = ExportTraceServiceRequest()
        request.CopyFrom(self._empty)
        add, unhex = request.resource_spans[0].scope_spans[0].spans.add, bytes.fromhex
        for span in spans:
            message, attributes = add(), [*itertools.starmap(self._attribute, span.attributes.items())]
            if self._most is not None and (excess := len(attributes) - self._most) > 0:
                message.dropped_attributes_count = excess
                del attributes[self._most :]
            message.MergeFromString(b"".join(attributes))
            message.name, message.kind, message.trace_state = span.name, _KINDS[span.kind], span.state
            message.trace_id, message.span_id = unhex(span.trace_id), unhex(span.id)
            message.parent_span_id = unhex(span.parent_id)
            message.flags = _REMOTE_PARENT if span.parent_is_remote else _LOCAL_PARENT
            message.start_time_unix_nano, message.end_time_unix_nano = span.start_time, span.end_time
            if "error.type" in span.attributes:
                message.status.code = trace_pb2.Status.STATUS_CODE_ERROR
        return request.SerializeToString()

    def _encode_attribute(self, key: str, value: str) -> bytes:
        """A span with this attribute alone. Protobuf reads several such spans in a row as one."""
        span = trace_pb2.Span()
        attribute = span.attributes.add()
        attribute.key, attribute.value.string_value = (
            key,
            value[: self._longest].encode(errors="replace").decode(),
        )
        return span.SerializeToString()


class Batches:
    """Follows the standard `OTEL_BSP_*` variables. What is left is sent when the process exits."""

    def __init__(self, encoder: Encoder, send: Callable[[bytes], None]) -> None:
        self._encoder, self._send = encoder, send
        self._room = max(int(number_from(2048, "OTEL_BSP_MAX_QUEUE_SIZE")), 1)
        self._size = min(max(int(number_from(512, "OTEL_BSP_MAX_EXPORT_BATCH_SIZE")), 1), self._room)
        self._seconds = max(number_from(5000, "OTEL_BSP_SCHEDULE_DELAY"), 1) / 1000
        self._waiting: deque[Span] = deque()
        self._dropped, self._is_closing = 0, False
        self._due = threading.Event()
        self._thread = threading.Thread(target=self._run, name="spans", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def add(self, span: Span) -> None:
        if (count := len(self._waiting) + 1) > self._room:
            self._dropped += 1
            return
        self._waiting.append(span)
        if count == self._size:
            self._due.set()

    def close(self) -> None:
        self._is_closing = True
        self._due.set()
        self._thread.join(EXIT_SECONDS)

    def _run(self) -> None:
        waiting, reported = self._waiting, 0
        while waiting or not self._is_closing:
            self._due.clear()
            if len(waiting) < self._size and not self._is_closing:
                self._due.wait(self._seconds)
            if batch := [waiting.popleft() for _ in range(min(len(waiting), self._size))]:
                try:
                    self._send(self._encoder.encode(batch))
                except Exception as error:
                    log.error("%d spans were not exported: %s", len(batch), error)
                    if self._is_closing:
                        return
            if (dropped := self._dropped) > reported:
                log.warning(
                    "%d spans were dropped, since OTEL_BSP_MAX_QUEUE_SIZE were waiting.", dropped - reported
                )
                reported = dropped

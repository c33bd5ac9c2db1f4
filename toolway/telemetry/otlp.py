"""Exports traces, and metrics through the OpenTelemetry SDK, as the standard `OTEL_*` variables say."""

import importlib
import logging
import os
import time
from collections.abc import Iterator
from typing import Any

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics import export as data
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from toolway.telemetry import traces
from toolway.telemetry.collector import Collector
from toolway.telemetry.metrics import BOUNDS, REGISTRY, Durations
from toolway.telemetry.span_batches import Batches, Encoder
from toolway.telemetry.spans import Tracer
from toolway.version import VERSION

log = logging.getLogger(__name__)

_DEFAULT_PROTOCOL = "http/protobuf"
_PACKAGES = {_DEFAULT_PROTOCOL: "http", "grpc": "grpc"}
_CUMULATIVE = data.AggregationTemporality.CUMULATIVE


class _Own(data.MetricProducer):
    def __init__(self) -> None:
        self._start = time.time_ns()

    def produce(self, timeout_millis: float = 0) -> list[data.ScopeMetrics]:
        return [data.ScopeMetrics(InstrumentationScope("toolway", VERSION), list(self._metrics()), "")]

    def _metrics(self) -> Iterator[data.Metric]:
        times = self._start, time.time_ns()
        for one in list(REGISTRY.values()):
            if not isinstance(one, Durations):
                points = [data.NumberDataPoint(labels, *times, value) for labels, value in one.points()]
                kind = data.Sum(points, _CUMULATIVE, True) if one.total else data.Gauge(points)
                yield data.Metric(one.name, one.description, "", kind)
            elif one.series:
                spreads = [self._spread(one, values, times) for values in list(one.series)]
                yield data.Metric(one.name, one.description, "s", data.Histogram(spreads, _CUMULATIVE))

    @staticmethod
    def _spread(one: Durations, values: tuple[str, ...], times: tuple[int, int]) -> data.HistogramDataPoint:
        *cells, total = one.series[values]
        counts, labels = list(map(int, cells)), dict(zip(one.labels, values, strict=True))
        # The conventions give `error.type` only to a failure.
        if labels.get("error.type") == "":
            del labels["error.type"]
        unknown: Any = None
        return data.HistogramDataPoint(labels, *times, sum(counts), total, counts, BOUNDS, unknown, unknown)


def _protocol(signal: str) -> str:
    variables = f"OTEL_EXPORTER_OTLP_{signal}_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"
    protocol = next(filter(None, map(os.environ.get, variables)), _DEFAULT_PROTOCOL).strip().lower()
    if protocol not in _PACKAGES:
        # A collector takes `http/json`, the third standard value, at the same port and paths.
        log.warning("%s: toolway cannot send %s, and uses %s.", variables[1], protocol, _DEFAULT_PROTOCOL)
        return _DEFAULT_PROTOCOL
    return protocol


def export(role: str, signals: set[str]) -> None:
    """What is left is sent when the process exits."""
    own = {
        "service.name": f"toolway-{role}",
        "service.version": VERSION,
        "service.instance.id": os.urandom(8).hex(),
    }
    resource = Resource.create(own).merge(OTELResourceDetector().detect())
    if "TRACES" in signals:
        collector = Collector(by_grpc=_protocol("TRACES") == "grpc")
        traces.tracer = Tracer(Batches(Encoder(resource), collector.send).add)
    if "METRICS" in signals:
        module = f"opentelemetry.exporter.otlp.proto.{_PACKAGES[_protocol('METRICS')]}.metric_exporter"
        exporter = importlib.import_module(module).OTLPMetricExporter()
        MeterProvider([data.PeriodicExportingMetricReader(exporter, metric_producers=[_Own()])], resource)

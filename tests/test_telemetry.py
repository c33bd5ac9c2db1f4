"""A gateway with two workers, exporting to an OTLP receiver and to Prometheus."""

import json
import random
import re
import secrets
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from prometheus_client.parser import text_string_to_metric_families

from tests.support.gateway import OPEN_TO_ALL, Gateway, free_port, wait_until
from tests.support.needs import ROOT
from tests.support.servers.scripted import Scripted
from tests.support.wire import MODERN, Wire
from toolway.telemetry import traces
from toolway.telemetry.span_batches import Encoder
from toolway.telemetry.spans import Tracer
from toolway.version import VERSION

CLIENT_SPAN = "00f067aa0ba902b7"
CALLS = "mcp_server_operation_duration_seconds_count"


class Receiver:
    def __init__(self):
        self.spans, self.metrics = [], {}

    def Export(self, request, context):
        for batch in getattr(request, "resource_spans", ()):
            self.spans += [
                (attributes(batch.resource), s) for scope in batch.scope_spans for s in scope.spans
            ]
        for batch in getattr(request, "resource_metrics", ()):
            instance = attributes(batch.resource)["service.instance.id"]
            self.metrics |= {(instance, m.name): m for scope in batch.scope_metrics for m in scope.metrics}
        if hasattr(request, "resource_spans"):
            return trace_service_pb2.ExportTraceServiceResponse()
        return metrics_service_pb2.ExportMetricsServiceResponse()

    def trace(self, trace_id, size):
        """Its spans from the root down, each with its service. They must form one chain."""
        wait_until(lambda: sum(span.trace_id.hex() == trace_id for _, span in self.spans) >= size)
        by_parent = {s.parent_span_id.hex(): (r, s) for r, s in self.spans if s.trace_id.hex() == trace_id}
        chain, parent = [], CLIENT_SPAN
        while by_parent:
            resource, span = by_parent.pop(parent)
            chain.append((resource["service.name"], span))
            parent = span.span_id.hex()
        return chain


def attributes(holder):
    return {one.key: one.value.string_value for one in holder.attributes}


@pytest.fixture(scope="module")
def site():
    receiver, server, metrics_port = Receiver(), grpc.server(ThreadPoolExecutor(2)), free_port()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(receiver, server)
    metrics_service_pb2_grpc.add_MetricsServiceServicer_to_server(receiver, server)
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
        "OTEL_BSP_SCHEDULE_DELAY": "100",
        "OTEL_METRIC_EXPORT_INTERVAL": "500",
        "TOOLWAY_LOG_LEVEL": "info",
    }
    server.start()

    def scrape():
        with urllib.request.urlopen(f"http://127.0.0.1:{metrics_port}/metrics") as page:
            return list(text_string_to_metric_families(page.read().decode()))

    with Scripted(modern=True) as backend:
        backends = [{"name": name, "urls": [backend.url], "timeout": "1s"} for name in ("traced", "counted")]
        flags = ["--workers", "2", "--metrics-listen", f"127.0.0.1:{metrics_port}"]
        with Gateway({"backends": backends, "policies": OPEN_TO_ALL}, env, flags) as gateway:
            yield SimpleNamespace(gateway=gateway, backend=backend, receiver=receiver, scrape=scrape)
    server.stop(0)


def new_trace():
    trace_id = secrets.token_hex(16)
    return trace_id, {"traceparent": f"00-{trace_id}-{CLIENT_SPAN}-01", "tracestate": "a=b"}


@pytest.mark.parametrize("way", ["headers", "_meta"])
def test_one_trace_runs_from_the_client_to_the_backend(site, way):
    trace_id, context = new_trace()
    Wire(site.gateway.port).call("traced__echo", {"private": "value"}, **{way: context})
    (_, served), (_, sent) = site.receiver.trace(trace_id, 2)
    assert [(span.name, span.kind) for span in (served, sent)] == [
        ("tools/call traced__echo", served.SPAN_KIND_SERVER),
        ("tools/call traced__echo", served.SPAN_KIND_CLIENT),
    ]
    assert (
        attributes(served).items()
        >= {"mcp.method.name": "tools/call", "gen_ai.tool.name": "traced__echo"}.items()
    )
    assert "private" not in str(served) + str(sent)
    message, headers = site.backend.requests[-1]
    onward = f"00-{trace_id}-{sent.span_id.hex()}-01"
    assert (headers["traceparent"], message["params"]["_meta"]["traceparent"]) == (onward, onward)
    assert headers["tracestate"] == "a=b"


def test_a_search_is_traced_into_the_retrieval_service(site):
    trace_id, context = new_trace()
    Wire(site.gateway.port, MODERN).call("search_tools", {"query": "echo"}, _meta=context)
    assert [(service, span.name) for service, span in site.receiver.trace(trace_id, 3)] == [
        ("toolway-worker", "tools/call search_tools"),
        ("toolway-worker", "toolway.v1.Retrieval/Search"),
        ("toolway-retrieval", "toolway.v1.Retrieval/Search"),
    ]


def test_a_failure_marks_its_span_and_its_log_line_names_the_trace(site):
    trace_id, context = new_trace()
    assert Wire(site.gateway.port, MODERN).call("traced__hang", headers=context)["isError"]
    (_, span), _ = site.receiver.trace(trace_id, 2)
    assert (attributes(span)["error.type"], span.status.code) == ("failed", span.status.STATUS_CODE_ERROR)
    [line] = [json.loads(line) for line in site.gateway.output().splitlines() if trace_id in line]
    assert (line["span_id"], line["level"]) == (span.span_id.hex(), "info")


def test_totals_are_right_across_workers_and_labels_hold_no_callers_text(site):
    client = Wire(site.gateway.port, MODERN)
    for number in range(60):
        client.call("counted__echo")
        client.error(f"made-up/{number}")
        client.error("tools/call", name=f"made-up-{number}")
    samples = [sample for family in site.scrape() for sample in family.samples]
    counted = [one for one in samples if one.name == CALLS and one.labels["toolway_backend"] == "counted"]
    assert (sum(one.value for one in counted), len({one.labels["process"] for one in counted})) == (60, 2)
    assert "made-up" not in str(samples)
    assert {"", "-32601", "-32602"} <= {one.labels["error_type"] for one in samples if one.name == CALLS}

    def exported():
        histograms = [
            m.histogram for (_, name), m in site.receiver.metrics.copy().items() if name.startswith("mcp.")
        ]
        points = (point for histogram in histograms for point in histogram.data_points)
        return sum(point.count for point in points if attributes(point)["toolway.backend"] == "counted")

    wait_until(lambda: exported() == 60)


def test_standard_values_that_are_meant_for_other_programs_stop_no_service():
    env = {"OTEL_TRACES_EXPORTER": "console, OTLP", "OTEL_METRICS_EXPORTER": "prometheus"}
    start = "from toolway.telemetry import exporting, traces; exporting.start_exporting('worker', None)"
    command = [sys.executable, "-c", f"{start}; assert traces.tracer"]
    env["OTEL_EXPORTER_OTLP_PROTOCOL"] = "http/json"
    said = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stderr
    assert all(word in said for word in ("ignores console", "--metrics-listen", "uses http/protobuf"))


def test_the_manual_lists_exactly_the_metrics_that_are_exported(site):
    rows = re.findall(
        r"^\| `([\w.]+)` \| `(\w+)` \|", (ROOT / "docs/operations/telemetry.md").read_text(), re.M
    )
    Wire(site.gateway.port, MODERN).call("search_tools", {"query": "echo"})
    served = {family.name for family in site.scrape() if not family.name.startswith("process_")}
    assert served - {"toolway_process_up"} == {name.removesuffix("_total") for _, name in rows}
    wait_until(lambda: {name for _, name in site.receiver.metrics.copy()} == {name for name, _ in rows})


@pytest.mark.parametrize(
    ("parent", "state", "kept"),
    [("nonsense", "a=b", 0), (5, None, 0), (None, "a=b", 0), ("ok", "a=b\r\nX: y", 1), ("ok", "a" * 600, 1)],
)
def test_only_well_formed_context_is_passed_on(parent, state, kept):
    parent = new_trace()[1]["traceparent"] if parent == "ok" else parent
    assert len(traces.carrier(parent, state)) == kept


@pytest.mark.parametrize("flags", [None, "00", "01", "03"])
@pytest.mark.parametrize(
    "env",
    [
        {},
        {"OTEL_TRACES_SAMPLER": "always_on"},
        {"OTEL_TRACES_SAMPLER": "always_off"},
        {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.5"},
        {"OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.7"},
        {"OTEL_TRACES_SAMPLER": "parentbased_always_off"},
        {"OTEL_TRACES_SAMPLER": "made_up"},
        {"OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": "2"},
        {"OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT": "3"},
    ],
)
def test_spans_and_headers_are_those_of_the_sdks_own_tracer(monkeypatch, env, flags):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    parent = {"traceparent": f"00-{'ab' * 16}-{CLIENT_SPAN}-{flags}", "tracestate": "a=b"} if flags else {}
    given, propagator = {"first": "value", "second": "value"}, TraceContextTextMapPropagator()

    def by_gateway():
        server = tracer.start("served", "SERVER", parent, dict(given))
        client = tracer.start("sent", "CLIENT", server, dict(given))
        tracer.end(client, "")
        tracer.end(server, "failed")
        return client.carrier()

    def by_sdk():
        tracer, onward = provider.get_tracer("toolway", VERSION), {}
        server = tracer.start_span("served", propagator.extract(parent), trace.SpanKind.SERVER, given)
        client = tracer.start_span("sent", trace.set_span_in_context(server), trace.SpanKind.CLIENT, given)
        propagator.inject(onward, trace.set_span_in_context(client))
        server.set_attribute("error.type", "failed")
        server.set_status(trace.StatusCode.ERROR)
        client.end()
        server.end()
        return onward

    def headers_of(record):
        monkeypatch.setattr(random, "getrandbits", random.Random(1).getrandbits)
        return [record() for _ in range(8)]

    def spans_in(request):
        """An empty status is the same as none."""
        spans = [span for batch in request.resource_spans for span in batch.scope_spans[0].spans]
        return re.sub(r"_unix_nano: \d+| +status \{\s+\}\n", "", str(request)) if spans else ""

    ended, exporter, provider = [], InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer = Tracer(ended.append)
    assert headers_of(by_gateway) == headers_of(by_sdk)
    ours = trace_service_pb2.ExportTraceServiceRequest.FromString(Encoder(provider.resource).encode(ended))
    assert spans_in(ours) == spans_in(encode_spans(exporter.get_finished_spans()))

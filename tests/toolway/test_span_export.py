"""Spans reach a real collector's socket, as the standard variables say."""

import gzip
import queue
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.resources import Resource

from tests.support.certificates import authority
from toolway.telemetry.collector import Collector, NotTaken
from toolway.telemetry.span_batches import Batches, Encoder
from toolway.telemetry.spans import Tracer


@pytest.fixture
def pem(tmp_path, monkeypatch):
    pem = authority(tmp_path, "collector")
    settings = {
        "CERTIFICATE": pem.ca,
        "TRACES_CLIENT_CERTIFICATE": pem.cert,
        "CLIENT_KEY": pem.key,
        "HEADERS": "x-key=for%20metrics",
        "TRACES_HEADERS": "X-Key=for%20traces",
        "COMPRESSION": "gzip",
        "TIMEOUT": "60",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", str(value))
    return pem


def test_http_follows_the_variables_and_repeats_only_after_a_passing_failure(pem, monkeypatch):
    statuses, seen = [503, 200, 400], []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = gzip.decompress(self.rfile.read(int(self.headers["content-length"])))
            seen.append((self.path, self.headers["x-key"], self.headers["content-encoding"], body))
            self.send_response_only(statuses.pop(0))
            self.send_header("content-length", "0")
            self.end_headers()

    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pem.ca)
    tls.load_cert_chain(pem.cert, pem.key)
    tls.verify_mode = ssl.CERT_REQUIRED
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"https://127.0.0.1:{server.server_port}/base/")
        collector = Collector(by_grpc=False)
        collector.send(b"one")
        with pytest.raises(NotTaken, match="HTTP 400"):
            collector.send(b"two")
        server.shutdown()
    assert seen == [("/base/v1/traces", "for traces", "gzip", body) for body in (b"one", b"one", b"two")]


def test_grpc_follows_the_variables_and_repeats_only_after_a_passing_failure(pem, monkeypatch):
    codes, seen = [grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.OK, grpc.StatusCode.INVALID_ARGUMENT], []

    def export(request, context):
        seen.append((dict(context.invocation_metadata())["x-key"], request))
        context.set_code(codes.pop(0))
        return b""

    service = grpc.method_handlers_generic_handler(
        "opentelemetry.proto.collector.trace.v1.TraceService",
        {"Export": grpc.unary_unary_rpc_method_handler(export)},
    )
    server = grpc.server(ThreadPoolExecutor(1), [service])
    tls = grpc.ssl_server_credentials(
        [(pem.key.read_bytes(), pem.cert.read_bytes())], pem.ca.read_bytes(), True
    )
    port = server.add_secure_port("127.0.0.1:0", tls)
    server.start()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"https://127.0.0.1:{port}")
    collector = Collector(by_grpc=True)
    collector.send(b"one")
    with pytest.raises(NotTaken, match="INVALID_ARGUMENT"):
        collector.send(b"two")
    server.stop(0)
    assert seen == [("for traces", body) for body in (b"one", b"one", b"two")]


def test_a_slow_collector_loses_only_what_the_queue_has_no_room_for(monkeypatch, caplog):
    for name, value in {
        "MAX_QUEUE_SIZE": "5",
        "MAX_EXPORT_BATCH_SIZE": "2",
        "SCHEDULE_DELAY": "3600000",
    }.items():
        monkeypatch.setenv(f"OTEL_BSP_{name}", value)
    sent, may_go_on = queue.Queue(), threading.Event()

    def send(request):
        spans = ExportTraceServiceRequest.FromString(request).resource_spans[0].scope_spans[0].spans
        sent.put("".join(span.name for span in spans))
        may_go_on.wait()

    batches = Batches(Encoder(Resource({})), send)
    tracer = Tracer(batches.add)

    def record(names):
        for name in names:
            tracer.end(tracer.start(name, "SERVER", {}, {"half an emoji": "\ud83d"}), "")

    record("ab")
    assert sent.get() == "ab"
    record("cdefghi")
    may_go_on.set()
    batches.close()
    assert list(sent.queue) == ["cd", "ef", "g"]
    assert "2 spans were dropped" in caplog.text

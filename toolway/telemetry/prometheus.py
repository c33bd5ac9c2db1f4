"""Serves metrics to Prometheus. A supervisor serves those of all its children on one port."""

import contextlib
import itertools
import socket
import socketserver
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from toolway.errors import UserError
from toolway.net.ports import STRANGER_SECONDS, Address
from toolway.telemetry.metrics import BOUNDS, REGISTRY, Durations

# Marks the address of a child, which only its supervisor reads.
TO_SUPERVISOR = "unix:"
# A frozen child is left out of a scrape after this long.
CHILD_SECONDS = 2


class _Own(Collector):
    def collect(self) -> Iterator[Metric]:
        for one in list(REGISTRY.values()):
            name = _plain(one.name)
            if isinstance(one, Durations):
                labels = list(map(_plain, one.labels))
                histogram = HistogramMetricFamily(f"{name}_seconds", one.description, labels=labels)
                for values, (*counts, total) in list(one.series.items()):
                    bounds = [*(str(float(bound)) for bound in BOUNDS), "+Inf"]
                    histogram.add_metric(
                        values, list(zip(bounds, itertools.accumulate(counts), strict=True)), total
                    )
                yield histogram
            else:
                kind = CounterMetricFamily if one.total else GaugeMetricFamily
                family = kind(name, one.description, labels=[_plain(one.label)] if one.label else [])
                for point, value in one.points():
                    family.add_metric(list(point.values()), value)
                yield family


class _Children(Collector):
    """Each child's series stay apart under a `process` label, so a sum is right across a restart."""

    def __init__(self, addresses: Mapping[str, str]) -> None:
        self._addresses = addresses

    def collect(self) -> Iterable[Metric]:
        up = GaugeMetricFamily("toolway_process_up", "Whether a child process answers.", labels=["process"])
        merged: dict[str, Metric] = {up.name: up}
        for process, address in self._addresses.items():
            text = ""
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as link:
                link.settimeout(CHILD_SECONDS)
                link.connect(address.removeprefix(TO_SUPERVISOR))
                text = link.makefile(encoding="utf-8").read()
            up.add_metric([process], bool(text))
            for family in text_string_to_metric_families(text):
                whole = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                whole.samples += [
                    one._replace(labels=one.labels | {"process": process}) for one in family.samples
                ]
        return merged.values()


def _plain(name: str) -> str:
    return name.replace(".", "_")


def serve_own(address: str) -> None:
    registry = CollectorRegistry()
    registry.register(_Own())
    ProcessCollector(registry=registry)
    if not address.startswith(TO_SUPERVISOR):
        _serve(address, registry)
        return

    class Answer(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            self.wfile.write(generate_latest(registry))

    path = Path(address.removeprefix(TO_SUPERVISOR))
    path.unlink(missing_ok=True)
    server = socketserver.UnixStreamServer(str(path), Answer)
    threading.Thread(target=server.serve_forever, args=(None,), name="metrics", daemon=True).start()


def serve_children(address: str, children: Mapping[str, str]) -> None:
    registry = CollectorRegistry()
    registry.register(_Children(children))
    _serve(address, registry)


def _serve(address: str, registry: CollectorRegistry) -> None:
    host, port = Address.parse(address)
    try:
        server, _ = start_http_server(port, host, registry)
        # Each connection holds a thread, which a silent one must not keep.
        server.RequestHandlerClass.timeout = STRANGER_SECONDS  # type: ignore[attr-defined]
    except OSError as error:
        raise UserError(f"Cannot serve metrics on {address}: {error.strerror}.") from None

"""A backend's recent rate and latency, for `toolway status` and the console."""

from collections import deque

from dataplane.backends.clock import Clock
from toolway.v1.status_pb2 import BackendReport

# Percentiles come from this many of the latest calls.
SAMPLES = 512
# Reports can come in bursts; rates over a shorter time than this would be noise.
MIN_WINDOW_SECONDS = 1


class CallStats:
    def __init__(self, clock: Clock) -> None:
        self._now = clock.now
        self._latencies: deque[float] = deque(maxlen=SAMPLES)
        self._calls = self._errors = 0
        self._since = self._now()
        self._report = BackendReport()

    def record(self, seconds: float, failed: bool) -> None:
        self._latencies.append(seconds)
        self._calls += 1
        self._errors += failed

    def report(self) -> BackendReport:
        """The figures since the last report."""
        window = self._now() - self._since
        if window >= MIN_WINDOW_SECONDS:
            self._report.calls_per_second = self._calls / window
            self._report.errors_per_second = self._errors / window
            if self._calls:
                ordered = sorted(self._latencies)
                self._report.p50_ms = ordered[len(ordered) // 2] * 1000
                self._report.p99_ms = ordered[len(ordered) * 99 // 100] * 1000
            self._calls = self._errors = 0
            self._since += window
        return self._report

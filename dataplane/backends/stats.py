"""What one worker saw of a backend's calls in the last minute. The control plane judges health by it."""

from collections import deque
from dataclasses import dataclass

from dataplane.backends.clock import Clock
from dataplane.backends.tool_errors import ErrorRun, ToolError
from toolway.cluster.limits import HEALTH_WINDOW_SECONDS
from toolway.v1.status_pb2 import BackendReport

# Percentiles come from at most this many of the latest calls.
SAMPLES = 512
# Reports can come in bursts; rates over a shorter time than this would be noise.
MIN_PERIOD_SECONDS = 1
# A backend that is seldom called may have no call in the window. Its run of faults counts for this long.
RUN_SECONDS = 600


@dataclass(slots=True)
class _Period:
    end: float = 0
    calls: int = 0
    faults: int = 0
    refused: int = 0


class CallStats:
    def __init__(self, clock: Clock) -> None:
        self._now = clock.now
        self._latencies: deque[float] = deque(maxlen=SAMPLES)
        self._current = _Period()
        # Those of the window in which something happened, oldest first.
        self._periods: deque[_Period] = deque()
        self._since = self._last_fault = self._now()
        self._faults_in_a_row = self._answers_in_a_row = 0
        self._errors = ErrorRun()
        self._report = BackendReport()

    def answered(self, seconds: float) -> None:
        """The backend did its job, if only by telling the caller that a record does not exist."""
        self._latencies.append(seconds)
        self._current.calls += 1
        self._faults_in_a_row = self._errors.length = 0
        self._answers_in_a_row += 1

    def erred(self, seconds: float, error: ToolError, *, per_user: bool) -> bool:
        """An MCP server reported an error, which may be its own or its caller's. True if it is a fault."""
        if error.is_mistake():
            self.answered(seconds)
        elif self._errors.add(error, per_user=per_user):
            self.failed(seconds)
            return True
        else:
            self._latencies.append(seconds)
            self._current.calls += 1
            self._last_fault = self._now()
        return False

    def failed(self, seconds: float) -> None:
        self._latencies.append(seconds)
        self._current.calls += 1
        self._current.faults += 1
        self._faults_in_a_row += 1
        self._answers_in_a_row, self._last_fault = 0, self._now()

    def refused(self) -> None:
        """The call ended for a reason that says nothing of the backend, such as bad arguments or a limit."""
        self._current.refused += 1

    def report(self) -> BackendReport:
        now = self._now()
        if (seconds := now - self._since) < MIN_PERIOD_SECONDS:
            return self._report
        last, self._current, self._since = self._current, _Period(), now
        if last.calls or last.refused:
            last.end = now
            self._periods.append(last)
        while self._periods and self._periods[0].end <= now - HEALTH_WINDOW_SECONDS:
            self._periods.popleft()
        if now - self._last_fault > RUN_SECONDS:
            self._faults_in_a_row = self._errors.length = 0
        self._report = report = BackendReport(
            calls_per_second=last.calls / seconds,
            errors_per_second=last.faults / seconds,
            calls=sum(period.calls for period in self._periods),
            faults=sum(period.faults for period in self._periods),
            refused=sum(period.refused for period in self._periods),
            faults_in_a_row=self._faults_in_a_row,
            answers_in_a_row=self._answers_in_a_row,
            errors_in_a_row=self._errors.length,
        )
        while len(self._latencies) > report.calls:
            self._latencies.popleft()
        if ordered := sorted(self._latencies):
            report.p50_ms = ordered[len(ordered) // 2] * 1000
            report.p99_ms = ordered[len(ordered) * 99 // 100] * 1000
        return report

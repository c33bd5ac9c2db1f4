"""What is wrong with a gateway and what to do about it, for `toolway status` and the console."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterator

from toolway.v1.status_pb2 import BackendReport, BackendStatus, ErrorKind, Status

# The first pattern that matches a backend's error gives the advice.
ADVICE = (
    (
        r"no worker|allow-commands",
        "Start a worker that may run it: check --allow-commands and its `workers` labels.",
    ),
    (r"\b40[13]\b|unauthori[sz]ed|forbidden", "Check its `credential`, and that the secret has not expired."),
    (r"certificate|\btls\b|\bssl\b", "For a private authority, set its `tls.ca`."),
    (
        r"no such file|cannot (start|run)|not executable",
        "Install the program on the worker's host, or fix `command`.",
    ),
    (
        r"exited|exit code|ended",
        "Run its `command` by hand. With --log-level info, the worker logs its output.",
    ),
    (r"resolve|\bdns\b|name or service", "Check the host name in its `urls`."),
    (
        r"refused|connect|unreachable",
        "Check that it is running, and that its `urls` can be reached from the workers.",
    ),
    (r"time(d)? ?out|silent", "Check its load, or raise its `timeout`."),
    (r"", "Check the backend's own log."),
)
# A program that never lists its tools is not under load: most often it waits for a download or for input.
SILENT_COMMAND = (
    "Run its `command` by hand. It gets few of your variables, so name a proxy or registry in its `env`."
)


class BackendFailure(Exception):
    """An error of a backend that reaches `toolway status`, where its kind chooses the advice."""

    def __init__(self, message: str, kind: ErrorKind.ValueType) -> None:
        super().__init__(message)
        self.kind = kind


@dataclasses.dataclass(frozen=True)
class Problem:
    about: str
    problem: str
    advice: str
    # A notice leaves the exit code at 0.
    serious: bool = True


def _advice(error: str) -> str:
    """Further lines are the backend's own words."""
    ours = error.partition("\n")[0]
    return next(advice for pattern, advice in ADVICE if re.search(pattern, ours, re.IGNORECASE))


def reports_by_backend(status: Status) -> defaultdict[str, list[BackendReport]]:
    """Each backend as each of its workers sees it."""
    reports = defaultdict(list)
    for member in status.members:
        for seen in member.report.backends:
            reports[seen.name].append(seen)
    return reports


def _is_news(seen: BackendReport, backend: BackendStatus) -> bool:
    """A fault that also fails the backend's refresh is told once."""
    if seen.last_error:
        return seen.last_error not in backend.error
    return seen.healthy_replicas < seen.replicas


def _backend_problems(backend: BackendStatus, reports: list[BackendReport]) -> Iterator[Problem]:
    about = f"backend {backend.name}"
    if backend.error:
        is_silent = backend.kind == "command" and "(timeout)" in backend.error
        advice = SILENT_COMMAND if is_silent else _advice(backend.error)
        yield Problem(about, backend.error, f"{advice} Then: toolway refresh {backend.name}")
    down = [seen for seen in reports if seen.healthy_replicas < seen.replicas]
    if failing := [seen for seen in down or reports if _is_news(seen, backend)]:
        last = max(failing, key=lambda seen: seen.error_time.ToNanoseconds())
        state = (
            f"{last.replicas - last.healthy_replicas} of {last.replicas} replicas down"
            if down
            else "last error"
        )
        when = f" at {last.error_time.ToJsonString()[:19]}Z" if last.HasField("error_time") else ""
        yield Problem(
            about, f"{state}{when}: {last.last_error}", _advice(last.last_error), serious=bool(down)
        )
    if backend.pending_change:
        advice = f"Read it with `toolway changes {backend.name}`, then: toolway accept {backend.name}"
        yield Problem(about, "a change of its definitions waits for review", advice, serious=False)
    if backend.skipped:
        problem = f"{len(backend.skipped):,} of its operations left out, such as {backend.skipped[0]}"
        yield Problem(
            about, problem, "Fix the document. `toolway status --json` lists them all.", serious=False
        )


def problems(status: Status) -> Iterator[Problem]:
    if status.degraded:
        yield Problem(
            "store", status.degraded, "Check etcd and the other control planes. Calls go on meanwhile."
        )
    roles = {member.member.role for member in status.members}
    if "worker" not in roles:
        yield Problem(
            "workers", "none is connected", "Start `toolway worker`, with TOOLWAY_CLUSTER_TOKEN set."
        )
    if "retrieval" not in roles:
        advice = "Start `toolway retrieval`, with TOOLWAY_RETRIEVAL_TOKEN set."
        yield Problem("search", "no retrieval service is connected", advice)
    for member in status.members:
        about = f"{member.member.role} {member.member.listen}"
        if member.rejection:
            advice = "It serves the last good version. Undo that change, or upgrade this member."
            yield Problem(about, f"refused the config: {member.rejection}", advice)
        if member.report.index.degraded:
            advice = "Search works meanwhile. If this lasts, check --model and the engines."
            yield Problem(about, member.report.index.degraded, advice, serious=False)
    reports = reports_by_backend(status)
    for backend in status.backends:
        yield from _backend_problems(backend, reports[backend.name])

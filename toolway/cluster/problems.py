"""What is wrong with a gateway and what to do about it, for `toolway status` and the console."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator

from toolway.cluster.limits import HEALTH_WINDOW_SECONDS
from toolway.v1.status_pb2 import (
    ERROR_KIND_AUTHORIZATION_SERVER,
    ERROR_KIND_CANNOT_START,
    ERROR_KIND_CONNECT,
    ERROR_KIND_CREDENTIAL,
    ERROR_KIND_CUT_OFF,
    ERROR_KIND_DNS,
    ERROR_KIND_DOCUMENT,
    ERROR_KIND_EXITED,
    ERROR_KIND_FORBIDDEN_ADDRESS,
    ERROR_KIND_INTERNAL,
    ERROR_KIND_MAX_TIMEOUT,
    ERROR_KIND_NO_LINK,
    ERROR_KIND_NO_WORKER,
    ERROR_KIND_PROTOCOL,
    ERROR_KIND_PROXY,
    ERROR_KIND_SESSION_GONE,
    ERROR_KIND_TIMEOUT,
    ERROR_KIND_TLS,
    ERROR_KIND_UNAVAILABLE,
    ERROR_KIND_UNSPECIFIED,
    BackendReport,
    BackendStatus,
    ErrorKind,
    Status,
)

# The states of a backend. controlplane/admin/health.py decides on them.
OK, ERRING, DEGRADED, FAILING, DOWN = "ok", "erring", "degraded", "failing", "down"

_RUN_BY_HAND = "Run its `command` by hand. With --log-level info, the worker logs its output."
_AUDIT_ADVICE = "Free space, or restart what reads it. Lines wait in memory meanwhile, as many as fit."
ADVICE = {
    ERROR_KIND_UNSPECIFIED: "Check the backend's own log.",
    ERROR_KIND_NO_WORKER: "Start a worker that may run it: check --allow-commands and its `workers` labels.",
    ERROR_KIND_NO_LINK: "Check that a worker with the site's token runs, and can reach --relay-listen.",
    ERROR_KIND_DOCUMENT: "Check that its `openapi` is valid, and that the control plane can fetch it.",
    ERROR_KIND_CREDENTIAL: "Check its `credential`, and that the secret has not expired.",
    ERROR_KIND_AUTHORIZATION_SERVER: "Check the OAuth client in its `credential`. The worker logs the cause.",
    ERROR_KIND_DNS: "Check the host name in its `urls`.",
    ERROR_KIND_CONNECT: "Check that it is running, and that its `urls` can be reached from the workers.",
    ERROR_KIND_TLS: "Check its `tls` and the scheme of its `urls`. For a private authority, set `tls.ca`.",
    ERROR_KIND_PROXY: "Check HTTPS_PROXY and NO_PROXY on the workers.",
    ERROR_KIND_FORBIDDEN_ADDRESS: "Name its real address in `urls`, in place of the document's servers.",
    ERROR_KIND_CUT_OFF: "Check its log for a crash, and the timeouts of any balancer in front of it.",
    ERROR_KIND_UNAVAILABLE: "Check that it is running behind its balancer, and is not overloaded.",
    ERROR_KIND_TIMEOUT: "Check its load, or raise its `timeout`.",
    ERROR_KIND_MAX_TIMEOUT: "If its calls need that long, raise its `max_timeout`.",
    ERROR_KIND_PROTOCOL: "Check the scheme and path in its `urls`, and its `transport` and `revision`.",
    ERROR_KIND_SESSION_GONE: "Check whether it restarts. If a balancer hides replicas, list each in `urls`.",
    ERROR_KIND_CANNOT_START: "Install the program on the worker's host, or fix `command` or `cwd`.",
    ERROR_KIND_EXITED: _RUN_BY_HAND,
    ERROR_KIND_INTERNAL: "Its own log should have the cause. `toolway calls` lists the calls that failed.",
}
# A child process has no address, so these kinds mean something else there.
COMMAND_ADVICE = ADVICE | dict.fromkeys(
    (ERROR_KIND_UNSPECIFIED, ERROR_KIND_PROTOCOL, ERROR_KIND_SESSION_GONE), _RUN_BY_HAND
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


def _advice(backend: BackendStatus, kind: ErrorKind.ValueType) -> str:
    """A newer worker may report a kind that this release does not know."""
    advice = COMMAND_ADVICE if backend.kind == "command" else ADVICE
    return advice.get(kind) or advice[ERROR_KIND_UNSPECIFIED]


def reports_by_backend(status: Status) -> defaultdict[str, list[BackendReport]]:
    """Each backend as each of its workers sees it."""
    reports = defaultdict(list)
    for member in status.members:
        for seen in member.report.backends:
            reports[seen.name].append(seen)
    return reports


def _trouble_with_calls(backend: BackendStatus, reports: list[BackendReport]) -> Iterator[Problem]:
    """A fault that also fails the backend's refresh is told once."""
    troubled = [
        seen
        for seen in reports
        if seen.state != OK and not (seen.last_error and seen.last_error in backend.error)
    ]
    if not troubled:
        return
    last = max(troubled, key=lambda seen: (seen.state != ERRING, seen.error_time.ToNanoseconds()))
    if last.state == ERRING and last.errors_in_a_row and not last.faults:
        problem = f"its last {last.errors_in_a_row:,} calls ended in an error, which may be one caller's own"
        yield Problem(f"backend {backend.name}", problem, ADVICE[ERROR_KIND_INTERNAL], serious=False)
        return
    if last.state in (DOWN, DEGRADED):
        what = f"{last.replicas - last.healthy_replicas} of {last.replicas} replicas down"
    elif last.faults_in_a_row > backend.traffic.faults:
        what = f"its last {last.faults_in_a_row:,} calls failed"
    else:
        traffic = backend.traffic
        what = f"{traffic.faults:,} of {traffic.calls:,} calls failed in the last {HEALTH_WINDOW_SECONDS} s"
    problem = f"{what}: {last.last_error}" if last.last_error else what
    yield Problem(f"backend {backend.name}", problem, _advice(backend, last.error_kind), last.state != ERRING)


def why_unavailable(backend: BackendStatus) -> str:
    """Why workers that callers may reach do not offer a backend's tools, or ""."""
    if backend.error_kind == ERROR_KIND_NO_WORKER:
        return backend.error
    workers = ", ".join(backend.workers_without_commands)
    return workers and f"its tools are unknown on workers without --allow-commands: {workers}"


def _backend_problems(backend: BackendStatus, reports: list[BackendReport]) -> Iterator[Problem]:
    about = f"backend {backend.name}"
    if backend.error:
        is_silent = backend.kind == "command" and backend.error_kind == ERROR_KIND_TIMEOUT
        advice = SILENT_COMMAND if is_silent else _advice(backend, backend.error_kind)
        yield Problem(about, backend.error, f"{advice} Then: toolway refresh {backend.name}")
    if backend.workers_without_commands:
        advice = "Start them with --allow-commands, or give the backend `workers` labels that they lack."
        yield Problem(about, why_unavailable(backend), advice)
    yield from _trouble_with_calls(backend, reports)
    if backend.pending_change:
        advice = f"Read it with `toolway changes {backend.name}`, which also says how to accept it."
        yield Problem(about, "a change of its definitions waits for review", advice, serious=False)
    if backend.HasField("paused_until"):
        until = backend.paused_until.ToJsonString()[:19]
        problem = f"its definitions change so often that they are not read again before {until}Z"
        advice = f"See what changes with `toolway changes {backend.name}`. `toolway refresh` reads them now."
        yield Problem(about, problem, advice, serious=False)
    if backend.kind == "openapi" and backend.tried and not (backend.tools or backend.error):
        advice = "If its server shows the operations only to a user, set `openapi_credential`."
        yield Problem(about, "its document has no operations", advice, serious=False)
    if backend.skipped:
        problem = f"{len(backend.skipped):,} of its tools or settings skipped, such as {backend.skipped[0]}"
        advice = f"Fix the {'document' if backend.kind == 'openapi' else 'server'} or the config."
        yield Problem(about, problem, f"{advice} `toolway status --json` lists them all.", serious=False)


def problems(status: Status) -> Iterator[Problem]:
    if status.degraded:
        yield Problem(
            "store", status.degraded, "Check etcd and the other control planes. Calls go on meanwhile."
        )
    if status.audit_fault:
        yield Problem("control plane", status.audit_fault, _AUDIT_ADVICE)
    if status.store_full:
        yield Problem("store", "it is full", status.store_full)
    for fault in status.file_faults:
        yield Problem("config file", fault.problem, fault.advice)
    for silent in status.silent_members:
        problem = f"it has stopped reporting, and what is sent to it on {silent.host or 'its host'} may hang"
        advice = "It is frozen, overloaded or cut off. End its process, so that another takes its place."
        yield Problem(f"{silent.role} {silent.listen}", problem, advice)
    roles = {member.member.role for member in status.members} | {each.role for each in status.silent_members}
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
        if member.member.role == "worker" and not member.member.release:
            problem = "it runs release 0.1.0, which ignores guards, approval rules and other new settings"
            yield Problem(about, problem, "Upgrade it before you rely on any of those.")
        if member.report.audit_fault:
            yield Problem(about, member.report.audit_fault, _AUDIT_ADVICE)
        if member.report.history_fault:
            advice = "Check --history, or the control plane's disk. Calls wait in memory, as many as fit."
            yield Problem(about, member.report.history_fault, advice, serious=False)
        if member.report.index.degraded:
            advice = "Search works meanwhile. If this lasts, check --model and the engines."
            yield Problem(about, member.report.index.degraded, advice, serious=False)
    reports = reports_by_backend(status)
    for backend in status.backends:
        yield from _backend_problems(backend, reports[backend.name])

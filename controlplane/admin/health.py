"""Decides the state of each backend and member. `toolway status`, the console and the alerts only show it.

Workers count what they saw in the last minute, and draw no conclusion. A backend is judged as each worker
sees it, since one worker may be cut off from a backend that the others reach. The worst view counts.
"""

from collections.abc import Iterable

from toolway.cluster.problems import DEGRADED, DOWN, ERRING, FAILING, OK, reports_by_backend
from toolway.v1.status_pb2 import BackendReport, BackendStatus, MemberStatus, Status

# Fewer faults than this may be bad luck, however few the calls.
LEAST_FAULTS = 3
# So many answers in a row end an outage, before its faults have left the window.
RECOVERED_AFTER = 5
# So many errors in a row that may all be one caller's are worth a notice.
LEAST_ERRORS = 5

_WORST_FIRST = (DOWN, FAILING, DEGRADED, ERRING, OK)


def judge(status: Status) -> Status:
    """Fills in each `state`, and each backend's `traffic`."""
    for member in status.members:
        member.state = _member_state(member, status)
        for seen in member.report.backends:
            seen.state = state_of(seen)
    reports = reports_by_backend(status)
    for backend in status.backends:
        backend.state = _backend_state(backend, reports[backend.name])
        backend.traffic.CopyFrom(_summed(reports[backend.name]))
    return status


def state_of(seen: BackendReport) -> str:
    if seen.replicas and not seen.healthy_replicas:
        return DOWN
    is_erring = bool(seen.faults) and seen.answers_in_a_row < RECOVERED_AFTER
    fails_mostly = is_erring and seen.faults >= LEAST_FAULTS and 2 * seen.faults >= seen.calls
    if fails_mostly or seen.faults_in_a_row >= LEAST_FAULTS:
        return FAILING
    if seen.healthy_replicas < seen.replicas:
        return DEGRADED
    return ERRING if is_erring or seen.errors_in_a_row >= LEAST_ERRORS else OK


def backends_in(state: str, members: Iterable[MemberStatus]) -> dict[str, float]:
    """For the alerts: 1 for each backend that any of these workers sees in this state, and otherwise 0."""
    found: dict[str, float] = {}
    for member in members:
        for seen in member.report.backends:
            found[seen.name] = max(found.get(seen.name, 0), state_of(seen) == state)
    return found


def _backend_state(backend: BackendStatus, reports: list[BackendReport]) -> str:
    states = [seen.state for seen in reports]
    states.append(FAILING if backend.error else DEGRADED if backend.workers_without_commands else OK)
    worst = min(states, key=_WORST_FIRST.index)
    return "starting" if worst == OK and not backend.tried else worst


def _member_state(member: MemberStatus, status: Status) -> str:
    signs = {
        "silent": any(silent.id == member.member.id for silent in status.silent_members),
        "refused config": member.rejection,
        "draining": member.report.draining,
        "behind": member.version != status.version,
        DEGRADED: member.report.index.degraded,
    }
    return next((state for state, holds in signs.items() if holds), OK)


def _summed(reports: list[BackendReport]) -> BackendReport:
    """Percentiles cannot be added up, so the sum has the highest of them."""
    worst = min(reports, key=lambda seen: seen.healthy_replicas, default=BackendReport())
    return BackendReport(
        replicas=worst.replicas,
        healthy_replicas=worst.healthy_replicas,
        calls_per_second=sum(seen.calls_per_second for seen in reports),
        errors_per_second=sum(seen.errors_per_second for seen in reports),
        calls=sum(seen.calls for seen in reports),
        faults=sum(seen.faults for seen in reports),
        refused=sum(seen.refused for seen in reports),
        p50_ms=max((seen.p50_ms for seen in reports), default=0),
        p99_ms=max((seen.p99_ms for seen in reports), default=0),
    )

"""What an edge worker says of itself, cut down to what its token entitles it to say."""

from collections.abc import Container

from controlplane.errors import Denied
from controlplane.state.version import State
from toolway.cluster.members import Placement
from toolway.secrets.worker_tokens import id_prefix
from toolway.v1.status_pb2 import Member, Report
from toolway.v1.worker_tokens_pb2 import WorkerToken

# These bound what the holders of one token can add to the roster and the reports in the store.
MAX_MEMBER_BYTES = 2048
MAX_TEXT_CHARACTERS = 500


def writer_of(edge: str) -> str:
    """Whom the writes under a worker token count for. `edge` is the token's id."""
    return f"worker-token:{edge}"


def check_id(worker: str, token: WorkerToken | None) -> None:
    if token and not worker.startswith(id_prefix(token.id)):
        raise Denied(f"The worker token {token.name} speaks only for the workers that hold it.")


def has_backend(name: str, token: WorkerToken | None, state: State) -> bool:
    """Whether a worker may act for a backend. One without a worker token may act for any."""
    if token is None:
        return True
    placement = Placement(frozenset(token.labels.items()), allow_commands=True, edge=token.id)
    return name in state.backends and placement.serves(state.backends[name])


def check_backend(name: str, token: WorkerToken | None, state: State) -> None:
    if not has_backend(name, token, state):
        raise Denied(f"The backend {name[:100]!r} does not select the labels of this worker token.")


def member_of(claimed: Member, token: WorkerToken) -> Member:
    check_id(claimed.id, token)
    if foreign := sorted(set(claimed.labels.items()) - set(token.labels.items())):
        raise Denied(
            f"The worker token {token.name} does not give the label {'='.join(foreign[0])[:100]}. "
            "Leave --label out, since the token fixes the labels."
        )
    member = Member(
        id=claimed.id,
        role="worker",
        address=claimed.address,
        labels=token.labels,
        allow_commands=claimed.allow_commands,
        host=claimed.host,
        listen=claimed.listen,
        edge=token.id,
        release=claimed.release,
    )
    if member.ByteSize() > MAX_MEMBER_BYTES:
        raise Denied(f"A worker describes itself in at most {MAX_MEMBER_BYTES} bytes.")
    return member


def report_of(claimed: Report, served: Container[str]) -> Report:
    """Without anything about the backends of others."""
    backends = {backend.name: backend for backend in claimed.backends if backend.name in served}
    report = Report(
        draining=claimed.draining,
        sessions=claimed.sessions,
        backends=backends.values(),
        audit_fault=claimed.audit_fault[:MAX_TEXT_CHARACTERS],
    )
    for backend in report.backends:
        backend.last_error = backend.last_error[:MAX_TEXT_CHARACTERS]
    report.DiscardUnknownFields()
    return report

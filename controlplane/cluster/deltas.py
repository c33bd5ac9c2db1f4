"""What a member is told of the config: only what its role and labels entitle it to."""

from collections.abc import Collection
from dataclasses import dataclass

from controlplane.state import secret_fields
from controlplane.state.token_keys import for_verifiers
from controlplane.state.version import KINDS, MOUNTS, State
from toolway.cluster.members import is_offered
from toolway.v1.backend_pb2 import Backend
from toolway.v1.config_pb2 import ToMember
from toolway.v1.status_pb2 import Member


@dataclass(frozen=True, slots=True)
class Entitlement:
    """Members with an equal audience get the same deltas."""

    is_worker: bool
    labels: frozenset[tuple[str, str]]
    allow_commands: bool

    @classmethod
    def of(cls, member: Member) -> "Entitlement":
        return cls(member.role == "worker", frozenset(member.labels.items()), member.allow_commands)

    def serves(self, backend: Backend) -> bool:
        return self.is_worker and is_offered(backend, self.labels, self.allow_commands)

    def catalog(self, state: State, name: str) -> str | None:
        """The hash of a backend's catalog, empty if it has none yet. None if the backend is not for them."""
        backend = state.backends.get(name)
        if backend is None or (self.is_worker and not self.serves(backend)):
            return None
        return state.mount(name).catalog


def encode_delta(before: State | None, after: State, audience: Entitlement, held: Collection[str]) -> bytes:
    """An encoded ToMember. Without `before` it carries everything, except the catalogs that are `held`."""
    message = ToMember()
    delta = message.delta
    delta.version, delta.full = after.version, before is None
    if audience.is_worker and (before is None or before.keys != after.keys):
        delta.sealing_keys.extend(after.keys.sealing)
    backends: set[str] = set()
    # An issuer carries public keys, which change with the store's keys.
    issuers = set(after.tables["issuers"] if before is None or before.keys != after.keys else ())
    if before is None:
        before = State()
        backends.update(after.backends)
        for kind in KINDS.keys() - {"backends", "issuers"}:
            getattr(delta.changed, kind).extend(after.tables[kind].values())
    else:
        for table, name, _, record in after.changes_since(before):
            if table in ("backends", MOUNTS):
                backends.add(name)
            elif record is None:
                delta.removed.add(kind=table, name=name)
            elif table == "issuers":
                issuers.add(name)
            else:
                getattr(delta.changed, table).append(record)
    delta.changed.issuers.extend(for_verifiers(after.tables["issuers"][name], after) for name in issuers)
    for name in backends:
        had, has = audience.catalog(before, name), audience.catalog(after, name)
        if has is None:
            if had is not None:
                delta.removed.add(kind="backends", name=name)
            continue
        if after.backends[name] is not before.backends.get(name):
            delta.changed.backends.append(_view(after.backends[name], after, audience))
        # The same hash with other bytes is a catalog that the store had lost, built again.
        if has != (had or "") or bool(after.catalogs.get(has)) != bool(before.catalogs.get(has)):
            delta.catalogs[name].hash = has
            if has and has not in held:
                delta.catalogs[name].data = after.catalogs[has]
    return message.SerializeToString()


def _view(backend: Backend, state: State, audience: Entitlement) -> Backend:
    if not audience.is_worker:
        # A URL or a command line may hold a secret too, so name what goes and not what stays behind.
        command = ["(withheld)"] if backend.command else []
        return Backend(
            name=backend.name, description=backend.description, workers=backend.workers, command=command
        )
    plain = secret_fields.opened(backend, state.ring)
    plain.ClearField("openapi_credential")
    return plain

"""What a member is told of the config: only what its role, labels and token entitle it to."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Final

from controlplane.state import secret_fields
from controlplane.state.token_keys import for_verifiers
from controlplane.state.version import KINDS, MOUNTS, State
from toolway.cluster.members import Placement
from toolway.secrets.sealing import derive
from toolway.secrets.worker_tokens import edge_keys
from toolway.v1.backend_pb2 import Backend
from toolway.v1.config_pb2 import Delta, Membership, ToMember
from toolway.v1.oversight_pb2 import Guard
from toolway.v1.status_pb2 import Member

# The kinds that a worker has no use for, and that an edge worker is therefore not sent.
_NOT_FOR_EDGES = frozenset({"admins", "rewrite_rules", "prerequisites"})
# The fields of a relayed backend that only the worker which calls it reads.
_STAYS_AT_SITE: Final = (
    "files",
    "overlays",
    "server_variables",
    "openapi_credential",
    "headers",
    "api_keys",
    "tls",
    "env",
)


@dataclass(frozen=True, slots=True)
class Entitlement:
    """Members with an equal audience get the same deltas."""

    is_worker: bool
    placement: Placement

    @classmethod
    def of(cls, member: Member) -> "Entitlement":
        return cls(member.role == "worker", Placement.of(member))

    def serves(self, backend: Backend) -> bool:
        return self.is_worker and self.placement.serves(backend)

    def catalog(self, state: State, name: str) -> str | None:
        """The hash of a backend's catalog, empty if it has none yet. None if the backend is not for them."""
        backend = state.backends.get(name)
        if backend is None or (self.is_worker and not self.placement.offers(backend)):
            return None
        return state.mount(name).catalog


def encode_delta(before: State | None, after: State, audience: Entitlement, held: Collection[str]) -> bytes:
    """An encoded ToMember. Without `before` it carries everything, except the catalogs that are `held`."""
    message = ToMember()
    delta, edge = message.delta, audience.placement.edge
    delta.version, delta.full = after.version, before is None
    if audience.is_worker and (before is None or before.keys != after.keys):
        delta.sealing_keys.extend(edge_keys(after.keys.sealing, edge) if edge else after.keys.sealing)
    backends: set[str] = set()
    # An issuer carries public keys, which change with the store's keys and id.
    has_same_keys = before and (before.keys, before.root.store_id) == (after.keys, after.root.store_id)
    issuers = set(() if has_same_keys else after.tables["issuers"])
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
    for guard in delta.changed.guards:
        if audience.is_worker:
            guard.CopyFrom(secret_fields.opened(guard, after.ring))
        else:
            # A pattern or a checker's URL may hold a secret, and only workers run guards.
            guard.CopyFrom(Guard(name=guard.name, subjects=guard.subjects, tools=guard.tools))
    if edge:
        _keep_from_edge(delta)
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


def _keep_from_edge(delta: Delta) -> None:
    """An edge worker gets the rules that it must enforce, and no secret outside its own backends."""
    for kind in _NOT_FOR_EDGES:
        getattr(delta.changed, kind).clear()
    kept = [gone for gone in delta.removed if gone.kind not in _NOT_FOR_EDGES]
    del delta.removed[:]
    delta.removed.extend(kept)
    for guard in delta.changed.guards:
        # A checker that takes a secret is out of an edge worker's reach, so its guard refuses there.
        if guard.HasField("token") or "@" in guard.url or "?" in guard.url:
            guard.url = "withheld:"
    # The secrets of an identity are hashes, by which the worker knows its own callers.
    for kind in KINDS.keys() - {"identities"}:
        for resource in getattr(delta.changed, kind):
            for secret in secret_fields.secrets_in(resource).values():
                secret.Clear()
    # An edge worker signs nobody in, and so has no use for the tokens of those who signed in elsewhere.
    for issuer in delta.changed.issuers:
        issuer.ClearField("login")


def encode_membership(whole: Membership, edge: str) -> bytes:
    """An encoded ToMember. Workers hear only of those that hold the same token as they do.

    So no session, request or part of a rate limit ever passes between an edge worker and any other.
    """
    message = ToMember()
    message.membership.CopyFrom(whole)
    del message.membership.members[:]
    holders = Counter(member.edge for member in whole.members)
    for token in message.membership.worker_tokens:
        token.workers = holders[token.id]
    if edge:
        del message.membership.worker_tokens[:]
        message.membership.relays.update({m.id: m.relay_address for m in whole.members if m.relay_address})
    message.membership.members.extend(m for m in whole.members if m.role != "worker" or m.edge == edge)
    return message.SerializeToString(deterministic=True)


def _view(backend: Backend, state: State, audience: Entitlement) -> Backend:
    if not audience.is_worker:
        # A URL or a command line may hold a secret too, so name what goes and not what stays behind.
        command = ["(withheld)"] if backend.command else []
        return Backend(
            name=backend.name,
            description=backend.description,
            workers=backend.workers,
            command=command,
            relay=backend.relay,
        )
    if audience.placement.relays(backend):
        return _relayed_view(backend, state)
    plain = secret_fields.opened(backend, state.ring)
    plain.ClearField("openapi_credential")
    return plain


def _relayed_view(backend: Backend, state: State) -> Backend:
    """What the pipeline needs of a backend, without its secrets or the way to reach it."""

    def withheld(text: str) -> str:
        # It changes when the text does, which voids approvals. The oldest data key outlives every rotation.
        return f"withheld:{derive(state.keys.data[-1], b'withheld/' + text.encode()).hex()[:16]}"

    view = secret_fields.blanked(backend)
    for field in _STAYS_AT_SITE:
        view.ClearField(field)
    view.urls[:], view.command[:] = map(withheld, backend.urls), map(withheld, backend.command)
    view.cwd = backend.cwd and withheld(backend.cwd)
    view.openapi = backend.openapi and withheld(backend.openapi)
    return view

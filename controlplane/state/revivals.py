"""Finds what going back to an earlier config would bring back although it was revoked since."""

import itertools
import time
from collections.abc import Iterator

from controlplane.state.secret_fields import opened, secrets_in
from controlplane.state.version import KINDS, State
from toolway.cluster.expiries import expiry
from toolway.identity.keys import keys_of

_PEOPLE = ("identity:", "jwt:")


def revived_access(current: State, restored: State) -> Iterator[str]:
    """A key counts as revoked once it is gone or has expired, or its identity is suspended."""

    def working(state: State) -> dict[bytes, str]:
        return {
            key: name
            for name, identity in state.tables["identities"].items()
            for key, expires in keys_of(identity)
            if min(expiry(identity.expires), expiry(expires)) > time.time() and not identity.suspended
        }

    now = working(current)
    for name in sorted({name for key, name in working(restored).items() if key not in now}):
        yield f"a key of identity:{name}"
    trusted = {issuer.url for issuer in current.tables["issuers"].values()}
    for name, issuer in sorted(restored.tables["issuers"].items()):
        if issuer.url not in trusted:
            yield f"the issuer {name}"
    for name, admin in sorted(restored.tables["admins"].items()):
        held = current.tables["admins"].get(name)
        if not held or (held.subjects, held.role, held.scope) != (admin.subjects, admin.role, admin.scope):
            yield f"the role admins/{name}"
    yield from _revived_groups(current, restored)


def _revived_groups(current: State, restored: State) -> Iterator[str]:
    """Only groups that make an admin or an approver. Any other shows as a change in access to tools."""
    powerful = {subject for admin in restored.tables["admins"].values() for subject in admin.subjects}
    powerful.update(subject for rule in restored.tables["approvals"].values() for subject in rule.by)
    for name, identity in sorted(restored.tables["identities"].items()):
        if held := current.tables["identities"].get(name):
            for group in sorted(set(identity.groups).difference(held.groups)):
                if f"group:{group}" in powerful:
                    yield f"the group {group} of identity:{name}"


def revived_secrets(current: State, restored: State) -> Iterator[tuple[str, str]]:
    """The kind and name of each resource that would get back a secret which it no longer has."""
    for kind, name, *records in sorted(restored.changes_since(current), key=lambda change: change[:2]):
        if kind in KINDS and kind != "identities":
            now, then = (
                {secret.value for secret in secrets_in(record and opened(record, current.ring)).values()}
                for record in records
            )
            if then - now:
                yield kind, name


def replaced_secrets(current: State, restored: State) -> Iterator[str]:
    """Those of resources that still exist. To delete a resource says nothing against its secret."""
    for kind, name in revived_secrets(current, restored):
        if name in current.tables[kind]:
            yield f"a former secret of {kind}/{name}"


def lifted_bans(current: State, restored: State) -> Iterator[str]:
    """A deny that names a person is the only way to revoke a JWT, or to keep someone from signing in."""

    def bans(state: State) -> set[tuple[str, str]]:
        policies = state.tables["policies"].values()
        return {ban for policy in policies for ban in itertools.product(policy.subjects, policy.deny)}

    for who in sorted({who for who, _ in bans(current) - bans(restored) if who.startswith(_PEOPLE)}):
        yield f"the access of {who}"

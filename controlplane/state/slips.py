"""Finds the changes that would widen access if they were a slip: a misspelt subject, or a file cut short."""

from collections.abc import Iterator
from typing import Any

from controlplane.state.secret_fields import copy_of
from controlplane.state.version import KINDS, Draft, State
from toolway.cluster.restrictions import resources, restricts, restricts_group
from toolway.errors import nearest
from toolway.identity.keys import keys_of

Key = tuple[str, str]

# Deleting one of these gives nobody anything. The same holds for a policy without a `deny`.
_GRANTING_KINDS = (
    "backends",
    "identities",
    "issuers",
    "admins",
    "toolsets",
    "rewrite_rules",
    "prerequisites",
)
# These only help search, so no change to them gives anybody anything.
_ADVISORY_KINDS = ("rewrite_rules", "prerequisites")
# Looking for a similar name takes time for each candidate.
MAX_NAMES_COMPARED = 2000


def unknown_subjects(draft: Draft, after: State, *, hints: bool) -> Iterator[tuple[Key, str]]:
    """A rule that holds back an identity or issuer that does not exist holds back nobody.

    Only a subject that the change adds counts, so that a rule never stands in the way of a revocation.
    With `hints`, a fault names the most similar identity or issuer.
    """
    for (kind, name), resource in draft.records.items():
        if kind in KINDS and resource is not None and restricts(resource):
            before = set(getattr(draft.base.tables[kind].get(name), "subjects", ()))
            for subject in getattr(resource, "subjects", ()):
                form, _, rest = subject.partition(":")
                if subject not in before and form in ("identity", "jwt"):
                    what, table = ("identity", "identities") if form == "identity" else ("issuer", "issuers")
                    wanted, known = (
                        rest if form == "identity" else rest.partition("/")[0],
                        after.tables[table],
                    )
                    if wanted not in known:
                        hint = nearest(wanted, known) if hints and len(known) <= MAX_NAMES_COMPARED else ""
                        yield (kind, name), f"it names {subject}, but there is no such {what}.{hint}"
    if renamed := _renamed_identities(draft):
        for title, rule in resources(after.snapshot()):
            for subject in renamed.keys() & rule.subjects if restricts(rule) else ():
                if renamed[subject] not in rule.subjects:
                    kind, _, name = title.partition("/")
                    yield (kind, name), f"it names {subject}, whose key now belongs to {renamed[subject]}."


def _renamed_identities(draft: Draft) -> dict[str, str]:
    """The subject of each deleted identity whose key another takes, with that other subject."""
    changed: dict[str, Any] = {
        name: new for (kind, name), new in draft.records.items() if kind == "identities"
    }
    before = draft.base.tables["identities"]
    freed = {key: name for name, new in changed.items() if new is None for key, _ in keys_of(before[name])}
    taken = ((key, name) for name, new in changed.items() if new and freed for key, _ in keys_of(new))
    return {f"identity:{freed[key]}": f"identity:{name}" for key, name in taken if key in freed}


def widening(draft: Draft) -> list[Key]:
    """The resources whose change is not known to be harmless, in order."""
    return sorted(
        (kind, name)
        for (kind, name), new in draft.records.items()
        if kind in KINDS and not _only_narrows(kind, draft.base.tables[kind].get(name), new, draft.base)
    )


def _only_narrows(kind: str, old: Any, new: Any, base: State) -> bool:
    if old is None or kind in _ADVISORY_KINDS:
        return kind in _ADVISORY_KINDS
    grants = kind in _GRANTING_KINDS or (kind == "policies" and not restricts(old))
    if new is None:
        return grants
    # These lists only give access, so they may lose items.
    lists = {"identities": ["api_keys", "groups"], "policies": ["allow", *["subjects"] * grants]}.get(
        kind, []
    )
    if any(item not in getattr(old, field) for field in lists for item in getattr(new, field)):
        return False
    for group in set(old.groups) - set(new.groups) if kind == "identities" else ():
        if any(restricts_group(rule, group) for _, rule in resources(base.snapshot())):
            return False
    old, new = copy_of(old), copy_of(new)
    for field in ("etag", "metadata", *lists):
        old.ClearField(field)
        new.ClearField(field)
    return bool(old == new)

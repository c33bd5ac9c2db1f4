"""Answers for admins: which rule decides a call, and what an apply would change."""

import functools
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import msgspec
from google.protobuf.json_format import MessageToDict

from toolway.catalog import Tool
from toolway.cluster.snapshot import Snapshot
from toolway.errors import Refused, UserError, nearest
from toolway.identity import ANONYMOUS, Caller, Unauthenticated
from toolway.identity.claims import caller_from
from toolway.identity.keys import caller_of
from toolway.policy.access import Access, Rights
from toolway.policy.approvals import ApprovalRule
from toolway.policy.conditions import caller_facts
from toolway.policy.patterns import PROMPT, RESOURCE, Target
from toolway.policy.rules import Decision
from toolway.v1.admin_pb2 import AccessChange, ExplainAccessRequest, ExplainAccessResponse, Verdict


def _subjects(snapshot: Snapshot, further: Iterable[str] = ()) -> Iterator[str]:
    """Every identity, and whoever else a policy names. Only tokens can say who is in a JWT's groups."""
    yield from (f"identity:{name}" for name in snapshot.identities)
    for subjects in (*(policy.subjects for policy in snapshot.policies.values()), further):
        for subject in subjects:
            if subject == "anonymous" or (snapshot.issuers and not subject.startswith("identity:")):
                yield subject


def known_callers(snapshot: Snapshot, further: Iterable[str] = ()) -> dict[str, Caller]:
    """A caller for each subject that the config or `further` names, and that can call."""
    callers = {subject: _caller(snapshot, subject) for subject in dict.fromkeys(_subjects(snapshot, further))}
    return {subject: caller for subject, caller in callers.items() if caller}


def _caller(snapshot: Snapshot, subject: str, claims: dict[str, Any] | None = None) -> Caller | None:
    """For a group or a scope, someone who has that and nothing else."""
    kind, _, name = subject.partition(":")
    if subject == "anonymous":
        return ANONYMOUS
    if kind == "identity":
        identity = snapshot.identities.get(name)
        return caller_of(identity) if identity and not identity.suspended else None
    if kind == "jwt":
        if (issuer := snapshot.issuers.get(name.partition("/")[0])) is None:
            return None
        named = {issuer.subject_claim or "sub": name.partition("/")[2]}
        return caller_from(issuer, (claims or {}) | named)
    if kind in ("group", "scope") or subject == "authenticated":
        groups, scopes = ((name,) if kind == wanted else () for wanted in ("group", "scope"))
        return Caller("authenticated", groups=groups, scopes=scopes, claims=claims or {})
    return None


def caller_named(snapshot: Snapshot, subject: str, claims: dict[str, Any] | None = None) -> Caller:
    """The caller that an admin means by a subject, or by an identity's bare name."""
    if subject in snapshot.identities and subject != "anonymous":
        subject = f"identity:{subject}"
    try:
        caller = _caller(snapshot, subject, claims)
    except Unauthenticated as error:
        raise UserError(f"A token with these claims would be refused. {error}") from None
    if caller is None and subject.removeprefix("identity:") in snapshot.identities:
        raise UserError(f"{subject} is suspended, and can use no tool.")
    if caller is None:
        raise UserError(f"{subject[:100]} names no identity, group or issuer.")
    return caller


def _target(snapshot: Snapshot, name: str) -> Target:
    kind, _, rest = name.partition(":")
    backend, _, own = (rest if kind in (PROMPT, RESOURCE) else name).partition("__")
    if kind in (PROMPT, RESOURCE) and backend in snapshot.backends:
        return Target(kind, backend, own)
    same = (tool for tool in snapshot.tools.values() if (tool.backend, tool.name) == (backend, own))
    if tool := snapshot.tools.get(name) or next(same, None):
        return Target.of(tool)
    raise UserError(f"There is no tool {name}.{nearest(name, snapshot.tools)}")


def explain(snapshot: Snapshot, request: ExplainAccessRequest) -> ExplainAccessResponse:
    """Without a subject, the verdict for each one that sees the tool."""
    access, target = Access(snapshot), _target(snapshot, request.tool)
    arguments = _canonical(target, request.arguments) if request.arguments else None
    response = ExplainAccessResponse(tool=target.tool.listed if target.tool else request.tool)
    rules = [ApprovalRule(snapshot.approvals[name]) for name in sorted(snapshot.approvals)]
    verdict_on = functools.partial(_verdict, access, rules, target, arguments)
    if not request.subject:
        for subject, caller in known_callers(snapshot).items():
            if (verdict := verdict_on(subject, caller)).visible:
                response.verdicts.append(verdict)
        return response
    caller = caller_named(snapshot, request.subject, MessageToDict(request.claims))
    subject = caller.subject if request.subject in snapshot.identities else request.subject
    caller = replace(caller, groups=(*caller.groups, *request.groups))
    response.verdicts.append(verdict_on(subject, caller))
    return response


def _canonical(target: Target, text: str) -> dict[str, Any] | Refused:
    """As a call would have them."""
    from toolway.arguments import Arguments

    try:
        given = msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"The arguments are not a JSON object: {error}.") from None
    try:
        return Arguments(target.tool).canonical(text.encode()) if target.tool else given
    except Refused as refusal:
        return refusal


def _verdict(
    access: Access,
    approvals: list[ApprovalRule],
    target: Target,
    arguments: dict[str, Any] | Refused | None,
    subject: str,
    caller: Caller,
) -> Verdict:
    ruling = access.rights(caller).ruling_on(target)
    if not isinstance(arguments, Refused):
        decision = ruling.decide(caller_facts(caller), arguments)
    elif ruling.visible:
        decision = Decision(False, "", f"The arguments are refused before any policy sees them. {arguments}")
    else:
        decision = ruling.decision
    if arguments is None and ruling.needs_arguments:
        sides = ("denies", ruling.denies), ("allows", ruling.allows)
        terms = (
            f"{r.name} {verb} it when {r.policy.when}" for verb, side in sides for r in side if r.on_args
        )
        decision = replace(decision, reason=f"No arguments were given; {'; '.join(terms)}.")
    reasons = [decision.reason]
    if (
        target.tool
        and not isinstance(arguments, Refused)
        and (decision.allowed or (ruling.visible and arguments is None))
    ):
        reasons += _waits(approvals, target.tool, caller, arguments)
    return Verdict(
        subject=subject,
        visible=ruling.visible,
        allowed=decision.allowed,
        policy=decision.policy,
        reason=" ".join(reasons),
        depends_on_arguments=ruling.needs_arguments,
    )


def _waits(
    rules: list[ApprovalRule], tool: Tool, caller: Caller, arguments: dict[str, Any] | None
) -> Iterator[str]:
    for rule in rules:
        if rule.covers(tool) and rule.names([*caller.subjects()]):
            approval = rule.approval
            needs = f"The rule {approval.name} needs approval from {' or '.join(approval.by)}"
            if arguments is None and rule.condition and rule.condition.on_args:
                yield f"{needs} when {approval.when.strip()}."
            elif rule.holds(tool, caller_facts(caller), arguments or {}):
                yield f"{needs}."


def changes(before: Snapshot, after: Snapshot) -> list[AccessChange]:
    """Who gains or loses which tools. Subjects with the same change come together."""
    accesses = Access(before), Access(after)
    backends = before.catalogs.keys() | after.catalogs.keys()
    recompiled = {name for name in backends if before.catalogs.get(name) is not after.catalogs.get(name)}
    unknown = sorted(after.backends.keys() - before.backends.keys() - after.catalogs.keys())
    # A rule is the same object for all of its subjects, so its backends are looked for once.
    touched = functools.cache(lambda rule: frozenset(filter(rule.touches, backends)))
    by_keys: dict[Hashable, AccessChange | None] = {}
    by_change: dict[Hashable, AccessChange] = {}
    for subject in dict.fromkeys((*_subjects(after), *_subjects(before))):
        old, new = (
            access.rights(caller) if (caller := _caller(access.snapshot, subject)) else None
            for access in accesses
        )
        keys = old and old.key, new and new.key
        if keys not in by_keys:
            had, has = (rights.rules() if rights else {} for rights in (old, new))
            # Only a backend whose tools or whose rules differ for this subject is compared.
            rules = had | has
            compared = recompiled.union(*(touched(rules[key]) for key in had.keys() ^ has.keys()))
            gained, lost, altered = _difference(old, new, compared)
            reached = tuple(filter(new.reaches, unknown)) if new else ()
            difference = gained, lost, altered, reached
            change = AccessChange(
                gained=gained, lost=lost, conditions_changed=altered, gained_backends=reached
            )
            by_keys[keys] = by_change.setdefault(difference, change) if any(difference) else None
        if (shared := by_keys[keys]) is not None:
            shared.subjects.append(subject)
    return list(by_change.values())


def _difference(old: Rights | None, new: Rights | None, backends: set[str]) -> tuple[tuple[str, ...], ...]:
    had, has = (
        {tool.listed for name in backends for tool in rights.visible_of(name)} if rights else set()
        for rights in (old, new)
    )
    before, after = (rights.conditions(backends) if rights else {} for rights in (old, new))
    altered = {name for name, _ in before.items() ^ after.items()} & had & has
    return tuple(tuple(sorted(names)) for names in (has - had, had - has, altered))

"""What an apply refuses, and what it points out."""

import re
import ssl
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cache

from google.protobuf.message import Message

from toolway.catalog.names import BUILT_IN_NAMES
from toolway.cluster.expiries import expiry
from toolway.cluster.restrictions import resources
from toolway.cluster.snapshot import Snapshot
from toolway.errors import UserError
from toolway.guards.checks import check_guard
from toolway.identity.claims import ALGORITHMS
from toolway.identity.keys import keys_of
from toolway.oauth.http import is_secure
from toolway.policy.access import Access
from toolway.policy.approvals import CALLER, MAX_EXPIRY_DAYS, lifetime
from toolway.policy.conditions import Condition
from toolway.policy.patterns import PROMPT, RESOURCE, TOOL, Pattern, Patterns, Target
from toolway.policy.rates import parse_rate
from toolway.v1.access_pb2 import AdminRole, Identity, Issuer, Limit, Policy, Toolset
from toolway.v1.oversight_pb2 import Approval, Guard

# Keys are stored as plain hashes and can be tried without limit, so a shorter one could be guessed.
MIN_KEY_CHARACTERS = 16
_SUBJECT = re.compile(r"anonymous|authenticated|(identity|group|scope):[^*]+|jwt:[^/*]+/(\*|[^*]+)")
_SCOPE = re.compile(r"[!#-\[\]-~]+")
_ADMIN_SCOPE = re.compile(r"(?!.*__)[\w.@+-]+\*?|\*", re.ASCII)
_SUBJECT_FORMS = (
    "identity:NAME, group:NAME, scope:NAME, jwt:ISSUER/SUB, jwt:ISSUER/*, authenticated or anonymous"
)


def check(resource: Message) -> None:
    """Raises UserError for a resource that could not work. The message leaves it to the caller to name it."""
    match resource:
        case Identity():
            _check_identity(resource)
        case Issuer():
            _check_issuer(resource)
        case Policy():
            _check_policy(resource)
        case Toolset():
            _need(resource.tools, "a toolset needs `tools`")
            _check_patterns((*resource.tools, *resource.exclude))
            _check_subjects(resource.pinned_for)
        case Limit():
            _check_limit(resource)
        case AdminRole():
            _check_admin(resource)
        case Approval():
            _check_approval(resource)
        case Guard():
            _check_subjects(resource.subjects)
            _check_patterns(resource.tools)
            check_guard(resource)


def _need(holds: object, problem: str) -> None:
    if not holds:
        raise UserError(problem)


def _check_subjects(subjects: Iterable[str]) -> None:
    for subject in subjects:
        _need(_SUBJECT.fullmatch(subject), f"{subject!r} is not a subject; use {_SUBJECT_FORMS}")


def _check_scopes(scopes: Iterable[str]) -> None:
    for scope in scopes:
        _need(_SCOPE.fullmatch(scope), f"{scope!r} is not a scope; list each on its own, without spaces")


def _check_patterns(patterns: Iterable[str]) -> None:
    for text in patterns:
        _need(
            text not in BUILT_IN_NAMES, f"{text} is a built-in tool; a policy takes it away with `built_ins`"
        )
        _need(
            "*" in text or "__" in text,
            f"the pattern {text!r} can match nothing; names have the form <backend>__<tool>, as in {text}__*",
        )
        _need(text == text.strip(), f"the pattern {text!r} starts or ends with a space")


def _check_condition(source: str) -> None:
    if source:
        condition = Condition(source)
        if mistake := condition.mistake():
            raise UserError(f"`when` does not compile: {mistake}")
        if futile := condition.futile_test():
            raise UserError(f"in `when`, {futile}")


def _check_expiries(*texts: str) -> None:
    for text in texts:
        try:
            expiry(text)
        except ValueError:
            raise UserError(
                f"`expires` is {text!r}; use the form 2030-01-31 or 2030-01-31T12:00:00Z"
            ) from None


def _check_identity(identity: Identity) -> None:
    _check_scopes(identity.scopes)
    _check_expiries(identity.expires, *(key.expires for key in identity.api_keys))
    for secret in (identity.api_key, *(key.key for key in identity.api_keys)):
        if secret.HasField("value"):
            _need(
                len(secret.value) >= MIN_KEY_CHARACTERS,
                f"an API key needs at least {MIN_KEY_CHARACTERS} characters; `toolway keygen` makes one",
            )
            _need(
                re.fullmatch("[!-~]+", secret.value), "an API key must be ASCII without spaces or line breaks"
            )


def _check_issuer(issuer: Issuer) -> None:
    _need(issuer.url, "an issuer needs a `url`")
    _need(is_secure(issuer.jwks_url or issuer.url), "an issuer's keys must come over HTTPS, or from loopback")
    _check_scopes((*issuer.scopes, *issuer.login.scopes))
    _check_scopes(filter(None, [issuer.scope_prefix]))
    _need(
        issuer.audiences or issuer.audience_claim in ("", "aud"),
        "`audience_claim` needs `audiences`, the values that the claim may have",
    )
    if issuer.HasField("login"):
        _need(issuer.login.client_id, "`login` needs the `client_id` that you registered at the issuer")
        _need(is_secure(issuer.url), "with `login`, the issuer's `url` must be HTTPS, or on loopback")
    for algorithm in issuer.algorithms:
        _need(algorithm in ALGORITHMS, f"the algorithm {algorithm!r} is not one of {', '.join(ALGORITHMS)}")
    if issuer.ca:
        try:
            ssl.create_default_context(cadata=issuer.ca)
        except (ssl.SSLError, TypeError):
            raise UserError("`ca` must be the text of PEM certificates") from None


def _check_policy(policy: Policy) -> None:
    _need(policy.subjects, f"a policy needs `subjects`: {_SUBJECT_FORMS}")
    _need(policy.allow or policy.deny or policy.built_ins.deny, "a policy needs `allow` or `deny`")
    _need(policy.allow or not policy.scopes, "`scopes` applies to `allow`, and this policy has none")
    _check_subjects(policy.subjects)
    _check_scopes(policy.scopes)
    _check_expiries(policy.expires)
    _check_patterns((*policy.allow, *policy.deny))
    _check_condition(policy.when)
    for name in policy.built_ins.deny:
        _need(
            name in BUILT_IN_NAMES, f"{name!r} is not a built-in tool; they are {', '.join(BUILT_IN_NAMES)}"
        )
    if policy.built_ins.deny and policy.when:
        condition = Condition(policy.when)
        _need(not (condition.on_tool or condition.on_args), "with `built_ins`, `when` may read only `caller`")


def _check_limit(limit: Limit) -> None:
    _need(limit.rate or limit.concurrency, "a limit needs `rate` or `concurrency`")
    _need(limit.rate or not limit.burst, "`burst` needs a `rate`")
    _check_subjects(limit.subjects)
    _check_patterns(limit.tools)
    if limit.rate:
        try:
            parse_rate(limit.rate)
        except ValueError:
            raise UserError(f"`rate` is {limit.rate!r}; use the form 10/second or 600/minute") from None


def _check_approval(approval: Approval) -> None:
    _check_subjects(approval.subjects)
    _check_patterns(approval.tools)
    for text in approval.tools:
        _need(TOOL in Pattern(text).kinds, f"only calls of tools can wait, and {text!r} names no tool")
    _need(approval.by, f"an approval needs `by`: subjects such as group:NAME, or `{CALLER}`")
    _need("anonymous" not in approval.by, "`anonymous` cannot approve")
    _check_subjects(subject for subject in approval.by if subject != CALLER)
    _check_condition(approval.when)
    _need(
        1 <= lifetime(approval) <= MAX_EXPIRY_DAYS * 24 * 3600,
        f"`expires` must lie between a second and {MAX_EXPIRY_DAYS} days",
    )
    if approval.HasField("webhook"):
        _need(is_secure(approval.webhook.value), "`webhook` must be a URL with HTTPS, or on loopback")


def _check_admin(admin: AdminRole) -> None:
    _need(admin.subjects, "a role needs `subjects`, such as group:NAME or identity:NAME")
    _check_subjects(admin.subjects)
    _need("anonymous" not in admin.subjects, "`anonymous` cannot hold a role")
    _need(
        admin.role != "owner" or not admin.scope,
        "an owner could widen any `scope`, and so has none; give a team the role editor",
    )
    for entry in admin.scope:
        _need(
            _ADMIN_SCOPE.fullmatch(entry),
            f"`scope` has {entry!r}; give the name of a resource, or the start of names as in pay-*",
        )


def check_config(snapshot: Snapshot) -> None:
    """Raises UserError for resources that are each sound, but clash."""
    holders: dict[bytes, str] = {}
    for name, identity in snapshot.identities.items():
        for digest, _ in keys_of(identity):
            if holders.setdefault(digest, name) != name:
                raise UserError(f"The identities {holders[digest]} and {name} have the same API key.")
    urls: dict[str, str] = {}
    for name, issuer in snapshot.issuers.items():
        _need(
            urls.setdefault(issuer.url, name) == name,
            f"The issuers {urls[issuer.url]} and {name} share a url.",
        )
    for name in snapshot.toolsets:
        _need(name not in snapshot.backends, f"The toolset {name} has the name of a backend.")


def _matcher(snapshot: Snapshot) -> Callable[[str, bool], bool]:
    """Gives a function that says whether a pattern, read loosely or not, matches anything."""
    shelves = Access(snapshot).tools_by_backend

    @cache
    def matches_something(text: str, loose: bool) -> bool:
        """A backend whose tools are not known gets the benefit of the doubt, and so do resources."""
        pattern = Pattern(text, loose=loose)
        if text == "*" or text in snapshot.tools:
            return True
        for backend in filter(pattern.touches, snapshot.backends):
            catalog = snapshot.catalogs.get(backend)
            if pattern.whole or RESOURCE in pattern.kinds or catalog is None or catalog.per_user:
                return True
            if TOOL in pattern.kinds:
                if backend in shelves and next(shelves[backend].matching(pattern, loose), None) is not None:
                    return True
            else:
                prompts = (Target(PROMPT, backend, prompt.get("name", "")) for prompt in catalog.prompts)
                if any(map(Patterns([text], loose=loose).match, prompts)):
                    return True
        return False

    return matches_something


def idle_exclusions(snapshot: Snapshot, toolsets: Iterable[Toolset]) -> Iterator[tuple[str, str]]:
    """Each name and pattern under `exclude` that matches nothing, of the toolsets that hold anything."""
    matches = _matcher(snapshot)
    for toolset in toolsets:
        if any(matches(text, False) for text in toolset.tools):
            yield from ((toolset.name, text) for text in toolset.exclude if not matches(text, True))


def warnings(snapshot: Snapshot, *, of_keys: bool = True, of_subjects: bool = True) -> list[str]:
    """Patterns and subjects that match nothing, and policies and keys that have expired."""
    matches_something = _matcher(snapshot)
    groups = {group for identity in snapshot.identities.values() for group in identity.groups}

    def idle(
        owner: str, subjects: Iterable[str], exact: Iterable[str], loose: Iterable[str]
    ) -> Iterator[str]:
        for subject in subjects if of_subjects else ():
            if not _names_someone(subject, snapshot, groups):
                yield f"The {owner} names {subject}, which matches no caller."
        for texts, is_loose in ((exact, False), (loose, True)):
            for text in texts:
                if not matches_something(text, is_loose):
                    yield f"The {owner} has the pattern {text}, which matches nothing."

    found: list[str] = []
    for name, policy in snapshot.policies.items():
        found += idle(f"policy {name}", policy.subjects, policy.allow, policy.deny)
    for name, toolset in snapshot.toolsets.items():
        found += idle(f"toolset {name}", toolset.pinned_for, toolset.tools, toolset.exclude)
    for name, limit in snapshot.limits.items():
        found += idle(f"limit {name}", limit.subjects, (), limit.tools)
    for name, approval in snapshot.approvals.items():
        found += idle(f"approval {name}", (*approval.subjects, *approval.by), (), approval.tools)
    for name, guard in snapshot.guards.items():
        found += idle(f"guard {name}", guard.subjects, (), guard.tools)
    found += _unbelieved_hints(snapshot)
    now = time.time()
    for name, policy in snapshot.policies.items():
        if expiry(policy.expires) <= now:
            found.append(f"The policy {name} has expired, and no longer applies.")
    for name, identity in snapshot.identities.items() if of_keys else ():
        ends = [min(expiry(identity.expires), expiry(expires)) for _, expires in keys_of(identity)]
        if ends and max(ends) <= now:
            found.append(f"Every API key of the identity {name} has expired.")
    return found


def _unbelieved_hints(snapshot: Snapshot) -> Iterator[str]:
    unseen = [name for name, catalog in snapshot.catalogs.items() if catalog.per_user]
    for backend in (name for name in unseen if not snapshot.backends[name].trust_hints):
        for title, rule in resources(snapshot):
            if getattr(rule, "when", "") and Condition(rule.when).on_hints:
                texts = (*rule.allow, *rule.deny) if isinstance(rule, Policy) else rule.tools or ["*"]
                if any(Pattern(text, loose=True).touches(backend) for text in texts):
                    yield (
                        f"{backend} lists its tools only to its users, so {title} takes them all to be "
                        "destructive. To go by the server's hints, give the backend `trust_hints: true`."
                    )
                    break


def _names_someone(subject: str, snapshot: Snapshot, groups: set[str]) -> bool:
    kind, _, name = subject.partition(":")
    if kind == "identity":
        return name in snapshot.identities
    if kind == "jwt":
        return name.partition("/")[0] in snapshot.issuers
    return kind != "group" or name in groups or bool(snapshot.issuers)

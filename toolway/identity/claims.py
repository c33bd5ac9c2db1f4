"""What a verified JWT's claims say of its caller."""

import math
from collections.abc import Mapping
from typing import Any

from toolway.identity.caller import Caller, Unauthenticated
from toolway.v1.access_pb2 import Issuer

# Only public-key algorithms: with an HMAC one, a published key would be enough to sign.
ALGORITHMS = (*(f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)), "EdDSA")
# How far an issuer's clock may differ from ours before its tokens are refused.
CLOCK_SKEW_SECONDS = 30


def _claim(claims: Mapping[str, Any], path: str) -> Any:
    """Some issuers name claims by URLs, so a dot is a step only if no claim has the whole name."""
    if path in claims:
        return claims[path]
    head, _, rest = path.partition(".")
    inner = claims.get(head)
    return _claim(inner, rest) if isinstance(inner, dict) else None


def _strings(value: Any) -> list[str]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]


def _groups_fault(claims: Mapping[str, Any], path: str) -> str:
    """Why the token does not tell all of its bearer's groups. A missing claim alone means no groups."""
    head, _, rest = path.partition(".")
    name = path if path in claims else head
    elsewhere = claims.get("_claim_names")
    # OpenID Connect's distributed claims, and the marks that Entra ID sets for a user in many groups.
    is_distributed = isinstance(elsewhere, dict) and (path in elsewhere or head in elsewhere)
    has_overage = path == "groups" and (claims.get("hasgroups") in (True, "true") or "groups:src1" in claims)
    if is_distributed or has_overage:
        return f"its issuer withheld the {path} claim, as Entra ID does for a user in over 200 groups"
    value = claims.get(name)
    if name != path and isinstance(value, dict):
        return _groups_fault(value, rest)
    is_one = isinstance(value, str) and not value.lstrip().startswith(("[", "{"))
    is_many = isinstance(value, list) and all(isinstance(group, str) for group in value)
    is_readable = value is None or (name == path and (is_one or is_many))
    return "" if is_readable else f"its {name} claim is not a list of names"


def _scopes(issuer: Issuer, claims: Mapping[str, Any]) -> tuple[str, ...]:
    waiting = " ".join(_strings(claims.get("scope", claims.get("scp")))).split()
    scopes = set()
    while waiting:
        if (scope := waiting.pop()) not in scopes:
            scopes.add(scope)
            waiting += issuer.implied_scopes.get(scope, "").split()
    return tuple(sorted(scopes))


def caller_from(issuer: Issuer, claims: Mapping[str, Any], token: str | None = None) -> Caller:
    subject_claim = issuer.subject_claim or "sub"
    name = _claim(claims, subject_claim)
    if not isinstance(name, str) or not name:
        raise Unauthenticated(f"The token has no {subject_claim} claim.")
    if subject_claim == "email" and claims.get("email_verified", True) not in (True, "true"):
        raise Unauthenticated("The token's email address is not verified.")
    groups = _strings(_claim(claims, issuer.groups_claim or "groups"))
    return Caller(
        f"jwt:{issuer.name}/{name}",
        groups=tuple(issuer.groups_prefix + group for group in groups),
        scopes=_scopes(issuer, claims),
        claims=claims,
        token=token,
        expires=float(claims.get("exp", math.inf)) + CLOCK_SKEW_SECONDS,
        groups_fault=_groups_fault(claims, issuer.groups_claim or "groups"),
    )

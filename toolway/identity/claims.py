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
# The scopes of OpenID Connect, which no issuer wants prefixed.
_OPENID_SCOPES = ("openid", "profile", "email", "offline_access")
# Where Cognito, Keycloak, PingAM, Oracle and others say which kind a token is, and their words for each.
_KIND_CLAIMS = ("token_use", "typ", "tokenName", "tok_type", "token_type")
_ID_KINDS = frozenset(("id", "it", "id_token", "id+jwt", "id_token+jwt"))
_ACCESS_KINDS = frozenset(("access", "at", "access_token", "bearer", "at+jwt"))
# These tie an ID token to the rest of the reply that it came in.
_HASH_CLAIMS = frozenset(("at_hash", "c_hash", "s_hash"))
# Access tokens name their client in these ways. So do the ID tokens of ZITADEL and AD FS.
_CLIENT_CLAIMS = frozenset(("client_id", "cid", "appid", "azpacr"))
# These speak of a user's sign-in or profile, or mark a token of Entra ID. Some access tokens have them too.
_SIGN_IN_CLAIMS = frozenset(("auth_time", "amr", "acr", "sid", "tid", "picture", "nickname"))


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


def tells_groups(issuer: Issuer, claims: Mapping[str, Any]) -> bool:
    """Whether the claims list the user's groups, or say why they do not."""
    path = issuer.groups_claim or "groups"
    return _claim(claims, path) is not None or bool(_groups_fault(claims, path))


def is_id_token(issuer: Issuer, header: Mapping[str, Any], claims: Mapping[str, Any]) -> bool:
    """An ID token tells a client who signed in. Clients pass it around freely, so it must open nothing.

    A workload's identity token, which was made for the gateway and for no client, is not one of them.
    """
    said = (header.get("typ"), *map(claims.get, _KIND_CLAIMS))
    kinds = {kind.lower().removeprefix("application/") for kind in said if isinstance(kind, str)}
    if kinds & _ID_KINDS or not _HASH_CLAIMS.isdisjoint(claims):
        return True
    # Only an access token says what it allows.
    if kinds & _ACCESS_KINDS or "scope" in claims or "scp" in claims:
        return False
    if "nonce" in claims:
        return True
    # An ID token's audience is its client.
    audiences = _strings(claims.get("aud"))
    if named := _CLIENT_CLAIMS.intersection(claims):
        return "auth_time" in claims and any(claims[name] in audiences for name in named)
    if claims.get("azp") in audiences or issuer.login.client_id in audiences:
        return True
    # Google gives one app an ID token for another of the same project. A workload is its own `azp`.
    is_for_a_sibling = "email_verified" in claims and claims.get("azp") not in (None, claims.get("sub"))
    is_for_a_server = all("://" in audience for audience in audiences)
    return not is_for_a_server and (is_for_a_sibling or not _SIGN_IN_CLAIMS.isdisjoint(claims))


def audiences_of(issuer: Issuer, claims: Mapping[str, Any]) -> list[str]:
    return _strings(_claim(claims, issuer.audience_claim or "aud"))


def scope_to_request(issuer: Issuer, scope: str) -> str:
    """A scope of the config, as a client must spell it to the issuer."""
    is_whole = scope in _OPENID_SCOPES or scope.startswith(issuer.scope_prefix) or "://" in scope
    return scope if is_whole else issuer.scope_prefix + scope


def stated_scopes(claims: Mapping[str, Any]) -> str:
    """As the issuer spells them, separated by spaces."""
    return " ".join(_strings(claims.get("scope", claims.get("scp"))))


def _scopes(issuer: Issuer, claims: Mapping[str, Any]) -> tuple[str, ...]:
    waiting = stated_scopes(claims).split()
    scopes = set()
    while waiting:
        if (scope := waiting.pop().removeprefix(issuer.scope_prefix)) not in scopes:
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

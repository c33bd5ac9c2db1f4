"""The access tokens that the gateway gives its signed-in users. Slow to import, so it loads on demand.

A token is a JWT signed with Ed25519. It holds what the issuer said of the user, so a worker can tell the
caller without asking anyone. Only control planes hold the private keys, so no worker can make a token.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jwt
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from toolway.identity.caller import Caller, Unauthenticated
from toolway.identity.claims import caller_from
from toolway.identity.sign_ins import TOKEN_PREFIX
from toolway.v1.access_pb2 import Issuer


def sign(
    key: Ed25519PrivateKey, issuer: str, claims: Mapping[str, Any], sign_in: str, audience: str, expires: int
) -> str:
    payload = {**claims, "aud": audience, "exp": expires, "sid": sign_in}
    return TOKEN_PREFIX + jwt.encode(payload, key, "EdDSA", {"kid": issuer, "typ": "at+jwt"})


def verify(token: str, issuers: Mapping[str, Issuer]) -> Caller:
    """The token's bearer. Its audience and expiry are left for the caller to check."""
    signed = token.removeprefix(TOKEN_PREFIX)
    try:
        issuer = issuers.get(jwt.get_unverified_header(signed).get("kid", ""), Issuer())
        for key in map(Ed25519PublicKey.from_public_bytes, issuer.login.token_keys):
            try:
                claims = jwt.decode(signed, key, ["EdDSA"], {"verify_aud": False, "verify_exp": False})
            except jwt.InvalidSignatureError:
                continue
            return replace(caller_from(issuer, claims, token), sign_in=claims["sid"])
    except (jwt.PyJWTError, ValueError, RecursionError):
        pass
    raise Unauthenticated("The token is not valid. Sign in again.")

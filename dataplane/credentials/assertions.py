"""A signed statement of who the caller is, for backends that keep their own records or rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import msgspec
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature

from dataplane.credentials.base import Authorization, CredentialSource
from toolway.caching import remember
from toolway.identity import Caller
from toolway.oauth.client import base64url
from toolway.secrets.sealing import derive

HEADER = "x-toolway-identity"
# How long a backend could go on accepting an assertion after its caller was revoked.
ASSERTION_SECONDS = 300
# Bounds the memory of one backend's assertions.
MAX_ASSERTIONS = 50_000
# Claims of the caller's own token that are passed on.
PASSED_CLAIMS = ("email", "email_verified", "name", "preferred_username")


@lru_cache(64)
def _key(sealing_key: bytes) -> tuple[ec.EllipticCurvePrivateKey, dict[str, str]]:
    """Derived, so that every worker signs with the same key and it rotates with the others."""
    # 255 bits stay below the order of the curve.
    key = ec.derive_private_key(int.from_bytes(derive(sealing_key, b"assertions")) >> 1 | 1, ec.SECP256R1())
    point = key.public_key().public_numbers()
    x, y = base64url(point.x.to_bytes(32)), base64url(point.y.to_bytes(32))
    return key, {"kty": "EC", "crv": "P-256", "alg": "ES256", "use": "sig", "kid": x[:16], "x": x, "y": y}


def key_set(sealing_keys: Sequence[bytes]) -> bytes:
    """The current key and the one before it. An older one could only verify forgeries."""
    return msgspec.json.encode({"keys": [_key(key)[1] for key in sealing_keys[:2]]})


def sign(sealing_key: bytes, claims: dict[str, object]) -> str:
    key, public = _key(sealing_key)
    header = {"alg": "ES256", "typ": "JWT", "kid": public["kid"]}
    body = ".".join(base64url(msgspec.json.encode(part)) for part in (header, claims))
    r, s = decode_dss_signature(key.sign(body.encode(), ec.ECDSA(hashes.SHA256())))
    return f"{body}.{base64url(r.to_bytes(32) + s.to_bytes(32))}"


@dataclass(frozen=True, slots=True)
class _Signed:
    inner: Authorization
    authorization: Authorization
    renew: float


class Asserting:
    """Adds the assertion to another source's authorizations."""

    def __init__(
        self,
        inner: CredentialSource,
        backend: str,
        issuer: str,
        key: Callable[[], bytes],
        clock: Callable[[], float],
    ) -> None:
        self.per_user = inner.per_user
        self._inner, self._backend, self._issuer, self._key, self._clock = inner, backend, issuer, key, clock
        self._signed: dict[Caller | None, _Signed] = {}

    async def authorization(self, caller: Caller | None) -> Authorization:
        inner, signed, now = await self._inner.authorization(caller), self._signed.get(caller), self._clock()
        if signed is None or signed.inner is not inner or now >= signed.renew:
            claims: dict[str, object] = {"iss": self._issuer, "aud": self._backend, "sub": "gateway"}
            claims |= {"iat": int(now), "exp": int(now) + ASSERTION_SECONDS}
            if caller:
                claims |= {"sub": caller.subject, "groups": caller.groups, "scope": " ".join(caller.scopes)}
                claims |= {name: caller.claims[name] for name in PASSED_CLAIMS if name in caller.claims}
            authorization = replace(inner, headers=inner.headers | {HEADER: sign(self._key(), claims)})
            signed = _Signed(inner, authorization, now + ASSERTION_SECONDS / 2)
            remember(self._signed, caller, signed, MAX_ASSERTIONS)
        return signed.authorization

    def rejected(self, caller: Caller | None, authorization: Authorization) -> bool:
        signed = self._signed.get(caller)
        if signed is None or signed.authorization is not authorization:
            return True
        return self._inner.rejected(caller, signed.inner)

"""API keys, which the gateway knows only by their hashes."""

import hashlib
from collections.abc import Iterator

from toolway.cluster.expiries import expiry
from toolway.identity.caller import Caller
from toolway.v1.access_pb2 import Identity
from toolway.v1.common_pb2 import Secret


def hash_key(key: str) -> bytes:
    """A plain hash serves, because keys are long and random, unlike passwords."""
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()


def _hash_of(secret: Secret) -> bytes:
    return secret.sealed or (hash_key(secret.value) if secret.value else b"")


def keys_of(identity: Identity) -> Iterator[tuple[bytes, str]]:
    """The hash of each key, with its own `expires`."""
    if digest := _hash_of(identity.api_key):
        yield digest, ""
    for extra in identity.api_keys:
        if digest := _hash_of(extra.key):
            yield digest, extra.expires


def caller_of(identity: Identity, token: str | None = None, expires: str = "") -> Caller:
    return Caller(
        f"identity:{identity.name}",
        groups=tuple(identity.groups),
        scopes=tuple(identity.scopes),
        claims=dict(identity.claims),
        token=token,
        expires=min(expiry(identity.expires), expiry(expires)),
    )

"""Verifies JWTs against their issuer's published keys. Slow to import, so it loads only with an issuer."""

import asyncio
import logging
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import jwt

from toolway.identity.caller import Caller, IssuerUnavailable, Unauthenticated
from toolway.identity.claims import ALGORITHMS, CLOCK_SKEW_SECONDS, audiences_of, caller_from, is_id_token
from toolway.oauth.http import OAuthHttp, Unreachable, base_url, loopback_aliases
from toolway.v1.access_pb2 import Issuer

log = logging.getLogger(__name__)

# Keys older than this are fetched again in the background, so a withdrawn key soon stops working.
KEYS_FRESH_SECONDS = 300
# The least time between fetches, so that tokens with made-up key ids cannot flood the issuer.
REFETCH_SECONDS = 5
# While the issuer is down its last keys serve for this long. After that its tokens are refused.
KEYS_STALE_SECONDS = 24 * 3600


class Verifier:
    """One issuer and its keys."""

    def __init__(self, issuer: Issuer, gateway: str | None, clock: Callable[[], float]) -> None:
        self.issuer = issuer
        self._clock = clock
        self._algorithms = list(issuer.algorithms or ALGORITHMS)
        if issuer.audiences or gateway is None:
            audiences = map(re.escape, issuer.audiences)
        else:
            bases = loopback_aliases(base_url(gateway))
            audiences = map(r"{}(/(mcp|sse)(/[^/?#]+)?)?/?(\?[^#]*)?".format, map(re.escape, bases))
        self._audience = re.compile("|".join(audiences) or "(?!)")
        self._http = OAuthHttp(issuer.ca)
        self._keys: list[dict[str, Any]] = []
        self._fetched = self._tried = -math.inf
        self._fetching: asyncio.Task[None] | None = None

    async def verify(self, token: str, header: dict[str, Any]) -> Caller:
        """The bearer of an access token."""
        claims = await self.signed_claims(token, header)
        if is_id_token(self.issuer, header, claims):
            raise Unauthenticated("The token is an ID token. Send the access token that came with it.")
        if not (audiences := audiences_of(self.issuer, claims)):
            raise Unauthenticated(f"The token has no {self.issuer.audience_claim or 'aud'} claim.")
        if not any(map(self._audience.fullmatch, audiences)):
            raise Unauthenticated("The token's audience is not this gateway.")
        return caller_from(self.issuer, claims, token)

    async def signed_claims(self, token: str, header: dict[str, Any]) -> dict[str, Any]:
        """The claims of a JWT that the issuer signed and that has not expired."""
        algorithm = header.get("alg")
        if algorithm not in self._algorithms:
            raise Unauthenticated("The token's signature algorithm is not accepted.")
        for key in await self._keys_for(header.get("kid")):
            if key.get("alg", algorithm) != algorithm:
                continue
            try:
                return jwt.decode(
                    token,
                    jwt.PyJWK(key, algorithm),
                    algorithms=[algorithm],
                    leeway=CLOCK_SKEW_SECONDS,
                    options={"require": ["exp"], "verify_aud": False},
                )
            except (jwt.InvalidSignatureError, jwt.InvalidKeyError, jwt.PyJWKError):
                continue
            except jwt.ExpiredSignatureError:
                raise Unauthenticated("The token has expired.") from None
            except jwt.MissingRequiredClaimError as error:
                raise Unauthenticated(f"The token has no {error.claim} claim.") from None
            except (jwt.PyJWTError, TypeError, ValueError, OverflowError):
                raise Unauthenticated("The token is malformed or not valid yet.") from None
        raise Unauthenticated("The token's signature matches none of its issuer's keys.")

    def _known(self, key_id: object) -> list[dict[str, Any]]:
        if self._clock() - self._fetched > KEYS_STALE_SECONDS:
            return []
        return [key for key in self._keys if key_id is None or key.get("kid") == key_id]

    async def _keys_for(self, key_id: object) -> list[dict[str, Any]]:
        now, known = self._clock(), self._known(key_id)
        wanted = not known or now - self._fetched > KEYS_FRESH_SECONDS
        if wanted and self._fetching is None and now - self._tried >= REFETCH_SECONDS:
            self._fetching = asyncio.create_task(self._fetch())
        if not known and self._fetching is not None:
            await asyncio.shield(self._fetching)
            known = self._known(key_id)
        if not known and self._fetched < self._tried:
            raise IssuerUnavailable(f"The keys of the issuer {self.issuer.name} cannot be fetched.")
        return known

    async def _fetch(self) -> None:
        try:
            url = self.issuer.jwks_url or (await self._http.metadata(self.issuer.url)).get("jwks_uri")
            if not url:
                raise Unreachable("its metadata has no jwks_uri")
            status, document = await self._http.request("GET", url)
            if status != 200 or not isinstance(keys := document.get("keys"), list):
                raise Unreachable(f"{url} gave no key set (HTTP {status})")
            self._keys = [key for key in keys if isinstance(key, dict) and key.get("use", "sig") == "sig"]
            self._fetched = self._tried = self._clock()
        except Unreachable as error:
            self._tried = self._clock()
            log.warning("Cannot fetch the keys of the issuer %s: %s", self.issuer.name, error)
        finally:
            self._fetching = None


async def verify(token: str, verifiers: Iterable[Verifier]) -> Caller:
    try:
        unverified = jwt.decode_complete(token, options={"verify_signature": False})
    except (jwt.PyJWTError, ValueError, RecursionError):
        raise Unauthenticated("The token is not valid.") from None
    for verifier in verifiers:
        if unverified["payload"].get("iss") in (verifier.issuer.url, *verifier.issuer.aliases):
            return await verifier.verify(token, unverified["header"])
    raise Unauthenticated("The token's issuer is not trusted.")

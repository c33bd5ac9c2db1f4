"""Credentials that need no stored state: fixed secrets, and tokens that can be had again at any time."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from dataplane.credentials.base import AuthHeaders, CredentialSource, Flights, proof_in_header, proof_of
from dataplane.errors import BackendError, Refused
from toolway.caching import remember
from toolway.identity import Caller
from toolway.oauth.client import AuthorizationServer, Declined
from toolway.oauth.http import Unreachable
from toolway.v1.credential_pb2 import Credential

log = logging.getLogger(__name__)

# Bounds the memory of one backend's tokens. One that was dropped is fetched again.
MAX_TOKENS = 50_000
# How long a token is used if its server gave it no lifetime.
DEFAULT_TOKEN_SECONDS = 3600
# Keeps a backend that rejects every token, or a server that is down, from causing a request for each call.
RETRY_SECONDS = 5


class StaticSource:
    per_user = False

    def __init__(self, credential: Credential | None = None, headers: dict[str, str] | None = None) -> None:
        credential, headers = credential or Credential(), headers or {}
        match kind := credential.WhichOneof("kind"):
            case "bearer" | "api_key":
                self._proof = proof_of(kind, getattr(credential, kind).value, headers)
            case "basic":
                self._proof = proof_of(
                    kind, f"{credential.basic.username}:{credential.basic.password.value}", headers
                )
            case "header":
                self._proof = proof_in_header(credential.header.name, credential.header.value.value, headers)
            case _:
                self._proof = AuthHeaders(headers)

    async def proof(self, caller: Caller | None) -> AuthHeaders:
        return self._proof

    def rejected(self, caller: Caller | None, proof: AuthHeaders) -> bool:
        return False


def server_failure(backend: str, error: Unreachable | Declined) -> BackendError:
    """Logs the cause for an admin, and gives the error for the caller."""
    cause = f"it answered with {error}" if isinstance(error, Declined) else error
    log.warning("The authorization server of the backend %s gave no token: %s", backend, cause)
    problem = f"answered with {error}" if isinstance(error, Declined) else "cannot be reached"
    return BackendError(f"The authorization server of {backend} {problem}.", sent=False)


@dataclass(slots=True)
class _Token:
    proof: AuthHeaders
    renew: float
    expires: float
    # Until then a 401 is not taken as a reason for a new token.
    trusted_until: float


class TokenSource:
    """One token for everyone by client credentials, or with `exchange` one for each caller's JWT."""

    def __init__(
        self,
        backend: str,
        server: AuthorizationServer,
        headers: dict[str, str],
        clock: Callable[[], float],
        exchange: bool = False,
    ) -> None:
        self.per_user = exchange
        self._backend, self._server, self._headers, self._clock = backend, server, headers, clock
        self._tokens: dict[Caller | None, _Token] = {}
        self._flights: Flights[AuthHeaders] = Flights()

    async def proof(self, caller: Caller | None) -> AuthHeaders:
        key = caller if self.per_user else None
        token, now = self._tokens.get(key), self._clock()
        if token is None or now >= token.expires:
            return await self._flights.join(key, lambda: self._fetch(key))
        if now >= token.renew:
            token.renew = now + RETRY_SECONDS
            self._flights.start(key, lambda: self._fetch(key))
        return token.proof

    def rejected(self, caller: Caller | None, proof: AuthHeaders) -> bool:
        token = self._tokens.get(caller if self.per_user else None)
        if token is not None and token.proof is proof:
            if self._clock() < token.trusted_until:
                return False
            token.expires = 0
        return True

    async def _fetch(self, caller: Caller | None) -> AuthHeaders:
        now, old = self._clock(), self._tokens.get(caller)
        try:
            if not self.per_user:
                tokens = await self._server.client_credentials()
            elif caller and caller.issuer and caller.token:
                tokens = await self._server.exchange(caller.token)
            else:
                raise Refused(
                    f"{self._backend} acts for a signed-in user, so it needs a JWT and not an API key."
                )
        except (Unreachable, Declined) as error:
            raise server_failure(self._backend, error) from None
        token = _Token(
            proof_of("bearer", tokens.access, self._headers),
            renew=now + (tokens.renew_after or DEFAULT_TOKEN_SECONDS),
            expires=now + (tokens.seconds or DEFAULT_TOKEN_SECONDS),
            trusted_until=now + RETRY_SECONDS if old and not old.expires else 0,
        )
        return remember(self._tokens, caller, token, MAX_TOKENS).proof


class WithDiscovery:
    """Keeps discovery apart, so that it never uses a user's credential and no call uses discovery's."""

    def __init__(self, calls: CredentialSource, discovery: CredentialSource) -> None:
        self.per_user = calls.per_user
        self._calls, self._discovery = calls, discovery

    async def proof(self, caller: Caller | None) -> AuthHeaders:
        return await (self._calls if caller else self._discovery).proof(caller)

    def rejected(self, caller: Caller | None, proof: AuthHeaders) -> bool:
        return (self._calls if caller else self._discovery).rejected(caller, proof)

"""OAuth tokens that need no stored state, because the gateway can ask for another at any time."""

import logging
from dataclasses import dataclass

from dataplane.credentials.base import (
    Authorization,
    Flights,
    SourceConfig,
    in_form,
)
from dataplane.errors import BackendError, Refused
from toolway.caching import remember
from toolway.identity import Caller
from toolway.oauth.client import Declined
from toolway.oauth.http import Unreachable
from toolway.v1.credential_pb2 import OAuthClient
from toolway.v1.status_pb2 import ERROR_KIND_AUTHORIZATION_SERVER

log = logging.getLogger(__name__)

# Bounds the memory of one backend's tokens. One that was dropped is fetched again.
MAX_TOKENS = 50_000
# How long a token is used if its server gave it no lifetime.
DEFAULT_TOKEN_SECONDS = 3600
# Keeps a backend that rejects every token, or a server that is down, from causing a request for each call.
RETRY_SECONDS = 5


def server_failure(backend: str, error: Unreachable | Declined) -> BackendError:
    """Logs the cause for an admin, and gives the error for the caller."""
    cause = f"it answered with {error}" if isinstance(error, Declined) else error
    log.warning("The authorization server of the backend %s gave no token: %s", backend, cause)
    problem = f"answered with {error}" if isinstance(error, Declined) else "cannot be reached"
    return BackendError(
        f"The authorization server of {backend} {problem}.", sent=False, kind=ERROR_KIND_AUTHORIZATION_SERVER
    )


@dataclass(slots=True)
class _Token:
    authorization: Authorization
    renew: float
    expires: float
    # Until then a 401 is not taken as a reason for a new token.
    trusted_until: float


class TokenSource:
    """One token for everyone by client credentials, or with `exchange` one for each caller's JWT."""

    def __init__(self, config: SourceConfig, client: OAuthClient, *, exchange: bool) -> None:
        self.per_user = exchange
        self._backend, self._server = config.backend.name, config.server(client)
        self._headers, self._clock = config.headers, config.clock
        self._tokens: dict[Caller | None, _Token] = {}
        self._flights: Flights[Authorization] = Flights()

    async def authorization(self, caller: Caller | None) -> Authorization:
        key = caller if self.per_user else None
        token, now = self._tokens.get(key), self._clock()
        if token is None or now >= token.expires:
            return await self._flights.join(key, lambda: self._fetch(key))
        if now >= token.renew:
            token.renew = now + RETRY_SECONDS
            self._flights.start(key, lambda: self._fetch(key))
        return token.authorization

    def rejected(self, caller: Caller | None, authorization: Authorization) -> bool:
        token = self._tokens.get(caller if self.per_user else None)
        if token is not None and token.authorization is authorization:
            if self._clock() < token.trusted_until:
                return False
            token.expires = 0
        return True

    async def _fetch(self, caller: Caller | None) -> Authorization:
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
            in_form("bearer", tokens.access, self._headers),
            renew=now + (tokens.renew_after or DEFAULT_TOKEN_SECONDS),
            expires=now + (tokens.seconds or DEFAULT_TOKEN_SECONDS),
            trusted_until=now + RETRY_SECONDS if old and not old.expires else 0,
        )
        return remember(self._tokens, caller, token, MAX_TOKENS).authorization


def client_credentials(config: SourceConfig) -> TokenSource:
    return TokenSource(config, config.credential.client_credentials, exchange=False)


def token_exchange(config: SourceConfig) -> TokenSource:
    return TokenSource(config, config.credential.token_exchange, exchange=True)

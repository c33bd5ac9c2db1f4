"""Tokens that need no stored state, because the gateway can ask for another at any time."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from dataplane.credentials.base import Authorization, Flights, SourceConfig, in_form
from dataplane.errors import BackendError, Refused
from toolway.caching import remember
from toolway.identity import Caller
from toolway.oauth.client import AuthorizationServer, Declined, Tokens, renew_after
from toolway.oauth.http import OtherIssuer, Unreachable, Unusable
from toolway.v1.status_pb2 import ERROR_KIND_AUTHORIZATION_SERVER

log = logging.getLogger(__name__)

# Bounds the memory of one backend's tokens. One that was dropped is fetched again.
MAX_TOKENS = 50_000
# How long a token is used if its server gave it no lifetime.
DEFAULT_TOKEN_SECONDS = 3600
# Keeps a backend that rejects every token, or a server that is down, from causing a request for each call.
RETRY_SECONDS = 5


# Gives a new authorization, and the seconds for which it holds or else 0. The caller is None if all share it.
Fetch = Callable[[Caller | None], Awaitable[tuple[Authorization, float]]]


def cause_of(error: Unreachable | Declined) -> str:
    """For an admin."""
    if isinstance(error, OtherIssuer):
        return f"{error}. If that is the same server, set that name as `metadata_issuer`"
    return f"it answered with {error}" if isinstance(error, Declined) else str(error)


def server_failure(backend: str, error: Unreachable | Declined, advice: str = "") -> BackendError:
    """Logs the cause for an admin, and gives the error for the caller."""
    log.warning("The authorization server of the backend %s gave no token: %s", backend, cause_of(error))
    if isinstance(error, Declined):
        problem = f"answered with {error}"
    elif isinstance(error, Unusable):
        problem = "does not fit the gateway's settings for it. An admin finds the cause in the worker's log"
    else:
        problem = "cannot be reached"
    message = f"The authorization server of {backend} {problem}. {advice}".rstrip()
    return BackendError(message, sent=False, kind=ERROR_KIND_AUTHORIZATION_SERVER)


@dataclass(slots=True)
class _Token:
    authorization: Authorization
    renew: float
    expires: float
    # Until then a 401 is not taken as a reason for a new token.
    trusted_until: float


class TokenSource:
    """Keeps what `fetch` gives, for everyone or for each caller, and renews it in the background."""

    def __init__(self, config: SourceConfig, fetch: Fetch, *, per_user: bool = False) -> None:
        self.per_user = per_user
        self._backend, self._clock, self._new = config.backend.name, config.clock, fetch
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
            authorization, seconds = await self._new(caller)
        except (Unreachable, Declined) as error:
            raise server_failure(self._backend, error) from None
        seconds = seconds or DEFAULT_TOKEN_SECONDS
        token = _Token(
            authorization,
            renew=now + renew_after(seconds),
            expires=now + seconds,
            trusted_until=now + RETRY_SECONDS if old and not old.expires else 0,
        )
        return remember(self._tokens, caller, token, MAX_TOKENS).authorization


def as_bearer(tokens: Tokens, config: SourceConfig) -> tuple[Authorization, float]:
    return in_form("bearer", tokens.access, config.headers), tokens.seconds


def client_credentials(config: SourceConfig) -> TokenSource:
    server = AuthorizationServer(config.credential.client_credentials, config.resource, clock=config.clock)

    async def fetch(_: Caller | None) -> tuple[Authorization, float]:
        return as_bearer(await server.client_credentials(), config)

    return TokenSource(config, fetch)


def token_exchange(config: SourceConfig) -> TokenSource:
    server = AuthorizationServer(config.credential.token_exchange, config.resource, clock=config.clock)
    return _for_callers_token(config, server.exchange)


def on_behalf_of(config: SourceConfig) -> TokenSource:
    server = AuthorizationServer(config.credential.on_behalf_of, clock=config.clock)
    return _for_callers_token(config, server.on_behalf_of)


def _for_callers_token(config: SourceConfig, exchange: Callable[[str], Awaitable[Tokens]]) -> TokenSource:
    async def fetch(caller: Caller | None) -> tuple[Authorization, float]:
        name = config.backend.name
        if not (caller and caller.issuer and caller.token):
            raise Refused(f"{name} acts for a signed-in user, so it needs a JWT and not an API key.")
        if caller.sign_in:
            # The provider could do nothing with this token but replay it at the gateway.
            raise Refused(
                f"{name} needs a token of the identity provider, and this client has one of the gateway. "
                "An admin can give the backend an `oauth` credential instead."
            )
        return as_bearer(await exchange(caller.token), config)

    return TokenSource(config, fetch, per_user=True)

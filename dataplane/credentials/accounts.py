"""A backend that each user reaches with a credential of their own.

Many servers let a refresh token be spent once, and end the whole grant if it comes again. So a worker
first claims the right to spend it, by compare-and-swap in the store; the others wait for what it writes.
"""

import asyncio
import secrets
from collections.abc import Callable

from msgspec.structs import replace

from dataplane.background import spawn
from dataplane.credentials.base import (
    Authorization,
    CredentialSource,
    Flights,
    NeedsConnection,
    SourceConfig,
    in_form,
    in_header,
)
from dataplane.credentials.grants import Grants, Held, Key, Outdated
from dataplane.credentials.tokens import RETRY_SECONDS, server_failure
from dataplane.errors import BackendError, Refused
from toolway.identity import Caller
from toolway.oauth.client import AuthorizationServer, Declined, Tokens
from toolway.oauth.http import TIMEOUT_SECONDS, Unreachable
from toolway.oauth.per_user import Grant
from toolway.v1.backend_pb2 import Backend

# Longer than a refresh can take, with the server's metadata. Then a dead worker's claim lapses.
CLAIM_SECONDS = 3 * TIMEOUT_SECONDS + 10
# How often a worker looks whether another has finished, or tries again to store a token.
POLL_SECONDS = 0.1
# A credential that works is used after this long, if the store has not said whether it has changed.
CONFIRM_SECONDS = 0.1


def renewed(grant: Grant, tokens: Tokens, now: float) -> Grant:
    return replace(
        grant,
        token=tokens.access,
        refresh_token=tokens.refresh or grant.refresh_token,
        renew=tokens.seconds and now + tokens.renew_after,
        expires=tokens.seconds and now + tokens.seconds,
        claimed_until=0,
    )


class Accounts:
    per_user = True

    def __init__(
        self,
        backend: Backend,
        server: AuthorizationServer | None,
        headers: dict[str, str],
        grants: Grants,
        flights: Flights[Held],
        origins: Callable[[], list[str]],
        invite: Callable[[str], NeedsConnection],
        clock: Callable[[], float],
    ) -> None:
        self.backend, self.server, self.name = backend, server, backend.name
        self._headers, self._grants, self._flights = headers, grants, flights
        self._origins, self._invite, self._clock = origins, invite, clock

    def new_grant(self, token: str = "") -> Grant:
        server = self.server.id if self.server else ""
        return Grant(id=secrets.token_hex(8), token=token, origins=self._origins(), server=server)

    def fits(self, grant: Grant) -> bool:
        same_server = grant.server == (self.server.id if self.server else "")
        return same_server and not set(grant.origins).isdisjoint(self._origins())

    def key_of(self, caller: Caller | None) -> Key:
        """Anonymous callers are strangers to each other, so none may leave an account for the next."""
        if caller is None or caller.subject == "anonymous":
            raise Refused(f"{self.name} acts under each user's own account, so it needs a key or a token.")
        return self.name, caller.subject

    async def authorization(self, caller: Caller | None) -> Authorization:
        key, now = self.key_of(caller), self._clock()
        held = self._grants.held.get(key)
        if held is None or held.is_outdated or not self._works(held, now):
            held = await self._flights.join(key, lambda: self._obtain(key, renew=False))
        elif now >= held.check:
            held = await self._confirm(key, held)
        grant = held.grant
        if grant is None or (held.source is not self and not self.fits(grant)):
            raise self._invite(key[1])
        if grant.refresh_token and 0 < grant.renew <= now and now >= held.rest_until:
            held.rest_until = now + RETRY_SECONDS
            self._flights.start(key, lambda: self._obtain(key, renew=True))
        if held.source is not self or held.authorization is None:
            held.authorization, held.source = self._authorization_of(grant.token), self
        return held.authorization

    async def _confirm(self, key: Key, held: Held) -> Held:
        """A change may have been missed. A store that is slow to say so does not hold up the call."""
        asking = self._flights.start(key, lambda: self._obtain(key, renew=False))
        if not held.is_unconfirmed:
            await asyncio.wait([asking], timeout=CONFIRM_SECONDS)
            held.is_unconfirmed = not asking.done()
        return asking.result() if asking.done() else held

    def rejected(self, caller: Caller | None, authorization: Authorization) -> bool:
        held = self._grants.held.get((self.name, caller.subject)) if caller else None
        # By value: another worker's claim to renew it gives the same token a new record.
        if held and held.grant and _same(self._authorization_of(held.grant.token), authorization):
            if self._clock() < held.trusted_until:
                return False
            held.rejected = True
        return True

    def _authorization_of(self, token: str) -> Authorization:
        form = self.backend.credential.user_secret
        if form.header:
            return in_header(form.header, token, self._headers)
        return in_form(form.send_as, token, self._headers)

    @staticmethod
    def _works(held: Held, now: float) -> bool:
        return held.grant is not None and not held.rejected and not 0 < held.grant.expires <= now

    async def _obtain(self, key: Key, renew: bool) -> Held:
        """A credential that works, or one without a grant if the user must connect."""
        while True:
            try:
                held = await self._grants.get(key)
            except BackendError:
                if (old := self._grants.held.get(key)) is None or not self._works(old, self._clock()):
                    raise
                old.check, old.is_outdated, old.is_unconfirmed = self._clock() + RETRY_SECONDS, False, True
                return old
            grant, now = held.grant, self._clock()
            if grant is None or not self.fits(grant):
                return Held(None, 0)
            claimed = grant.claimed_until > now
            if self._works(held, now) and (claimed or not (renew and 0 < grant.renew <= now)):
                return held
            if self.server is None or not grant.refresh_token:
                # A backend may answer 401 by mistake, so the next call tries the same secret again.
                held.rejected = False
                return Held(None, 0)
            if claimed:
                await asyncio.sleep(POLL_SECONDS)
                continue
            try:
                mine = replace(grant, claimed_until=now + CLAIM_SECONDS, claim=secrets.token_hex(8))
                claim = await self._grants.put(key, mine, held.revision)
                return await self._refresh(key, self.server, grant, claim)
            except Outdated:
                continue
            except BackendError:
                if not self._works(held, self._clock()):
                    raise
                return held

    async def _refresh(self, key: Key, server: AuthorizationServer, grant: Grant, claim: Held) -> Held:
        now, rejected = self._clock(), claim.rejected
        try:
            tokens = await server.refresh(grant.refresh_token, (grant.client_id, grant.client_secret))
        except (Unreachable, Declined) as error:
            # Anything else is no fault of this user's, and must not cost them their account.
            if str(error) == "invalid_grant" or (str(error) == "invalid_client" and grant.client_id):
                return await self._grants.put(key, None, claim.revision)
            await self._grants.put(key, replace(grant, claimed_until=0), claim.revision)
            raise server_failure(self.name, error) from None
        grant = renewed(grant, tokens, now)
        try:
            held = await self._grants.put(key, grant, claim.revision)
        except BackendError:
            held = Held(grant, claim.revision)
            if self._grants.held.get(key) is claim:
                self._grants.held[key] = held
            spawn(self._store_late(key, grant, claim.revision))
        held.rejected, held.trusted_until = False, now + RETRY_SECONDS if rejected else 0
        return held

    async def _store_late(self, key: Key, grant: Grant, revision: int) -> None:
        """The old refresh token is spent, so the account is lost unless this one reaches the store."""
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                await self._grants.put(key, grant, revision)
            except BackendError:
                continue
            except Outdated:
                pass
            return


def user_secret(config: SourceConfig) -> CredentialSource:
    return config.stored_accounts(None)


def oauth(config: SourceConfig) -> CredentialSource:
    return config.stored_accounts(config.server(config.credential.oauth))


def _same(one: Authorization, other: Authorization) -> bool:
    return (one.headers, one.api_key) == (other.headers, other.api_key)

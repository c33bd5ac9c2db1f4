"""A backend that each user reaches with a credential of their own.

Many servers let a refresh token be spent once, and end the whole grant if it comes again. So a worker
first claims the right to spend it, by compare-and-swap in the store; the others wait for what it writes.

A credential that has stopped working stays stored, marked as ended or rejected. So every worker can tell the
user why they must connect again, and the backend's tools stay listed for them meanwhile.
"""

import asyncio
import contextlib
import dataclasses
import secrets
from collections.abc import Callable, Mapping, Sequence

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
from dataplane.credentials.grants import Grants, Held, Key, Outdated, Standing
from dataplane.credentials.tokens import RETRY_SECONDS, server_failure
from dataplane.errors import BackendError, Refused
from toolway.identity import Caller
from toolway.oauth.challenge import bearer_challenge, scopes_among
from toolway.oauth.client import AuthorizationServer, Declined, Tokens, renew_after
from toolway.oauth.discovery import ServerFinder
from toolway.oauth.http import TIMEOUT_SECONDS, Unreachable
from toolway.oauth.per_user import Grant
from toolway.v1.backend_pb2 import Backend

# Longer than a refresh and the write of its result can take. Then a dead worker's claim lapses.
CLAIM_SECONDS = 3 * TIMEOUT_SECONDS + 10
# How often a worker looks whether another has finished, or tries again to store a token.
POLL_SECONDS = 0.1
# A credential that works is used after this long, if the store has not said whether it has changed.
CONFIRM_SECONDS = 0.1
# After a server has refused to refresh a token, calls fail for this long without asking it again.
REFUSAL_PAUSE_SECONDS = 30
# The expiry of an ended grant, which no worker's clock can put in the future.
_LONG_AGO = 1
# The answers to a refresh that only the user can mend. Any other must not cost them their account.
_FINAL = frozenset(
    {
        *("invalid_grant", "interaction_required", "login_required", "consent_required"),
        "bad_refresh_token",  # GitHub
        *("invalid_refresh_token", "token_revoked"),  # Slack
    }
)


def renewed(grant: Grant, tokens: Tokens, now: float) -> Grant:
    return replace(
        grant,
        token=tokens.access,
        refresh_token=tokens.refresh or grant.refresh_token,
        renew=tokens.seconds and now + renew_after(tokens.seconds),
        expires=tokens.seconds and now + tokens.seconds,
        scopes=scopes_among(tokens.scope.split()) or grant.scopes,
        claimed_until=0,
    )


class Accounts:
    """`servers` is None where users give a secret. `invite` takes a reason and further scopes."""

    per_user = True

    def __init__(
        self,
        backend: Backend,
        servers: ServerFinder | None,
        headers: dict[str, str],
        grants: Grants,
        flights: Flights[Held],
        origins: Callable[[], list[str]],
        invite: Callable[[Caller, str, Sequence[str]], NeedsConnection],
        clock: Callable[[], float],
    ) -> None:
        self.backend, self.servers, self.name, self.invite = backend, servers, backend.name, invite
        self._headers, self._grants, self._flights = headers, grants, flights
        self._origins, self._clock = origins, clock

    def new_grant(self, *, token: str = "", server: str = "") -> Grant:
        return Grant(id=secrets.token_hex(8), token=token, origins=self._origins(), server=server)

    def fits(self, grant: Grant) -> bool:
        same_server = self.servers.may_be(grant.server) if self.servers else not grant.server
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
            assert caller
            raise self._invitation(caller, held.standing)
        if grant.refresh_token and 0 < grant.renew <= now and now >= held.rest_until:
            held.rest_until = now + RETRY_SECONDS
            self._flights.start(key, lambda: self._obtain(key, renew=True))
        if held.source is not self or held.authorization is None:
            held.authorization, held.source = self._authorization_of(grant.token), self
        return held.authorization

    async def check(self, caller: Caller) -> str:
        """Gives what the server calls the caller's account, if anything. Raises as `authorization` does."""
        await self.authorization(caller)
        standing, account = await self.standing(caller)
        if standing is not Standing.CONNECTED:
            raise self._invitation(caller, standing)
        return account

    async def standing(self, caller: Caller) -> tuple[Standing, str]:
        """What the store says of the caller's account, and its name. Only the store is asked."""
        grant = (await self._grants.get(self.key_of(caller))).grant
        if grant is None or not self.fits(grant):
            return Standing.ABSENT, ""
        if not grant.refresh_token and 0 < grant.expires <= self._clock():
            return Standing.ENDED, grant.account
        return Standing.REJECTED if grant.is_rejected else Standing.CONNECTED, grant.account

    async def disconnect(self, caller: Caller) -> None:
        old = await self._grants.replace(self.key_of(caller), None)
        if old and old.token and self.fits(old):
            with contextlib.suppress(Unreachable):
                if server := await self._server_of(old):
                    await server.revoke(old.refresh_token or old.token, old.client)

    async def _server_of(self, grant: Grant) -> AuthorizationServer | None:
        """None if the backend no longer names the server that gave the grant."""
        server = await self.servers.server(grant.server) if self.servers else None
        return server if server and server.id == grant.server else None

    def _invitation(self, caller: Caller, standing: Standing) -> NeedsConnection:
        what = "sign-in" if self.servers else "secret"
        return self.invite(caller, standing.value.format(name=self.name, what=what), ())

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

    def _on_reply(self, caller: Caller | None, status: int, headers: Mapping[str, str]) -> None:
        key = self.key_of(caller)
        held = self._grants.held.get(key)
        if not (caller and held and (grant := held.grant)):
            return
        if status < 400 and grant.is_rejected:
            self._flights.start(("accepted", key), lambda: self._mark(key, held, is_rejected=False))
        if status not in (401, 403):
            return
        challenge = bearer_challenge(headers)
        if self.servers and challenge.get("error") == "insufficient_scope":
            needed = scopes_among(challenge.get("scope", "").split())
            if lacking := [scope for scope in needed if scope not in grant.scopes]:
                reason = f"{self.name} did not run this: the user has yet to allow {', '.join(lacking)}."
                # The new token replaces the old, so it must have the old scopes too.
                raise self.invite(caller, reason, scopes_among([*needed, *grant.scopes]))
        elif status == 401:
            self._flights.start(("rejected", key), lambda: self._mark(key, held, is_rejected=True))
            raise self._invitation(caller, Standing.REJECTED)

    async def _mark(self, key: Key, held: Held, *, is_rejected: bool) -> Held:
        """A write during a refresh would make the worker that is refreshing lose the new token."""
        grant = held.grant
        if grant and grant.is_rejected != is_rejected and not grant.claimed_until:
            with contextlib.suppress(Outdated, BackendError):
                return await self._grants.put(key, replace(grant, is_rejected=is_rejected), held.revision)
        return held

    def _authorization_of(self, token: str) -> Authorization:
        form = self.backend.credential.user_secret
        if form.variable:
            return Authorization(env={form.variable: token}, on_reply=self._on_reply)
        if form.header:
            placed = in_header(form.header, token, self._headers)
        else:
            placed = in_form(form.send_as, token, self._headers)
        return dataclasses.replace(placed, on_reply=self._on_reply)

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
            if not grant.refresh_token:
                if not held.rejected:
                    return Held(None, 0, standing=Standing.ENDED)
                # A backend may answer 401 by mistake, so the next call tries the same secret again.
                (await self._mark(key, held, is_rejected=True)).rejected = False
                return Held(None, 0, standing=Standing.REJECTED)
            if claimed:
                await asyncio.sleep(POLL_SECONDS)
                continue
            try:
                if held.refusal and now < held.refused_until:
                    raise BackendError(str(held.refusal), sent=False, kind=held.refusal.kind)
                # Finding the server takes several requests, for which a claim leaves no time.
                if (server := await self._reached_server_of(grant)) is None:
                    return held if self._works(held, now) else Held(None, 0, standing=Standing.ENDED)
                mine = replace(grant, claimed_until=self._clock() + CLAIM_SECONDS, claim=secrets.token_hex(8))
                claim = await self._grants.put(key, mine, held.revision)
                return await self._refresh(key, server, grant, claim)
            except Outdated:
                continue
            except BackendError:
                if not self._works(held, self._clock()):
                    raise
                return held

    async def _reached_server_of(self, grant: Grant) -> AuthorizationServer | None:
        try:
            if server := await self._server_of(grant):
                await server.endpoint("token_endpoint", server.config.token_url)
        except Unreachable as error:
            raise server_failure(self.name, error) from None
        return server

    async def _refresh(self, key: Key, server: AuthorizationServer, grant: Grant, claim: Held) -> Held:
        now, rejected = self._clock(), claim.rejected
        try:
            tokens = await server.refresh(grant.refresh_token, grant.client)
        except (Unreachable, Declined) as error:
            code = error.code if isinstance(error, Declined) else ""
            if code in _FINAL or (code == "invalid_client" and grant.client_id):
                ended = replace(grant, token="", refresh_token="", expires=_LONG_AGO, claimed_until=0)
                await self._grants.put(key, ended, claim.revision)
                return Held(None, 0, standing=Standing.ENDED)
            held = await self._grants.put(key, replace(grant, claimed_until=0), claim.revision)
            advice = "If this goes on, its connect tool gives a link to connect afresh." if code else ""
            failure = server_failure(self.name, error, advice)
            if code:
                held.refusal, held.refused_until = failure, now + REFUSAL_PAUSE_SECONDS
            raise failure from None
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
    finder = ServerFinder(config.credential.oauth, config.resource, config.backend.tls.ca.value, config.clock)
    return config.stored_accounts(finder)


def _same(one: Authorization, other: Authorization) -> bool:
    return (one.headers, one.api_key) == (other.headers, other.api_key)

"""The life of a sign-in, from the issuer's answer to its last refresh. Slow to import, so it loads on demand.

A code, a refresh token and a browser's cookie are each a sealed pair: the sign-in's id and a number. The
code is number 0, and each refresh token is the next. The record counts how many were spent, and changes
only by compare-and-swap, so each works once in the whole cluster. One that comes a second time was copied,
and nobody can tell the copy from the original, so the sign-in ends.

A refresh first claims the record, so that the issuer's own refresh token is spent by one request. Requests
with the same refresh token that arrive during the claim share its outcome: a client with several calls in
flight sends them.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator

import msgspec
from authlib.oauth2.rfc7636.challenge import CODE_VERIFIER_PATTERN, compare_s256_code_challenge

from controlplane.cluster.sign_in.provider import Provider, Statement
from controlplane.cluster.sign_in.records import LONGEST_TOKEN_SECONDS, Record, Records, new_id
from controlplane.errors import Denied, FailedPrecondition, NotFound, TimedOut
from controlplane.state.repository import Repository
from controlplane.state.secret_fields import opened
from controlplane.state.token_keys import issuers_for_verifiers, signing_keys
from controlplane.state.version import State
from controlplane.store import Conflict
from toolway.audit import Audit
from toolway.identity import Unauthenticated, gateway_tokens
from toolway.identity.claims import caller_from, scope_to_request
from toolway.identity.sign_ins import (
    ADMIN_AUDIENCE,
    BROWSER_AUDIENCE,
    BROWSER_SECONDS,
    CLI_CLIENT,
    CONSOLE_CLIENT,
    TOKEN_PREFIX,
)
from toolway.oauth.client import Declined
from toolway.oauth.http import TIMEOUT_SECONDS, Unreachable
from toolway.secrets.sealing import BadSeal, open_token, seal_token
from toolway.v1 import sign_in_pb2 as pb
from toolway.v1.access_pb2 import Issuer

log = logging.getLogger(__name__)

# A user who has left, or lost a group, keeps their rights for at most this long.
TOKEN_SECONDS = 600
# A client redeems its code at once, unless its user must copy the code to another machine.
CODE_SECONDS = 300
# A sign-in that is not refreshed for this long ends.
IDLE_SECONDS = 30 * 24 * 3600
# Covers a refresh's requests to the issuer: its metadata, the tokens, its keys and UserInfo.
CLAIM_SECONDS = 4 * TIMEOUT_SECONDS
CLAIM_POLL_SECONDS = 0.1
# The claims travel in each access token, which a third more of base64 must leave within a worker's limit.
MAX_CLAIMS_BYTES = 20 * 1024

_CODE, _REFRESH, _COOKIE = b"authorization code", b"refresh token", b"sign-in cookie"
_AUDIENCES = {"admin": ADMIN_AUDIENCE, "browser": BROWSER_AUDIENCE}
_ENDED = "The sign-in has ended. Sign in again."


def _purpose(client: pb.ClientRequest) -> str:
    return {"": "browser", CLI_CLIENT: "admin", CONSOLE_CLIENT: "admin"}.get(client.client_id, "mcp")


class Grants:
    """FailedPrecondition says that a grant is of no use, and TimedOut that it may be tried again."""

    def __init__(
        self, config: Repository, records: Records, audit: Audit, clock: Callable[[], float]
    ) -> None:
        self._config, self._records, self._audit, self._clock = config, records, audit, clock
        self._providers: dict[str, tuple[Issuer, Provider]] = {}

    async def start(self, asked: pb.StartSignInRequest) -> pb.StartSignInResponse:
        state, lasting = self._config.state, bool(asked.client.client_id)
        provider = self._provider(state, asked.request.issuer)
        issuer = provider.issuer
        # A client may ask only for scopes that the config names. The issuer decides which it gets.
        of_policies = (scope for policy in state.tables["policies"].values() for scope in policy.scopes)
        named = {scope_to_request(issuer, s) for s in (*issuer.scopes, *issuer.implied_scopes, *of_policies)}
        with _asking(issuer):
            scopes = [scope for scope in asked.client.scopes if scope in named]
            url = await provider.authorization_url(asked.request, scopes, lasting=lasting)
        return pb.StartSignInResponse(url=url)

    async def finish(self, asked: pb.FinishSignInRequest) -> pb.FinishSignInResponse:
        provider, purpose = self._provider(self._config.state, asked.request.issuer), _purpose(asked.client)
        issuer = provider.issuer
        try:
            with _asking(issuer):
                statement = await provider.redeem(asked.request, asked.answer)
            subject = _subject(issuer, statement)
        except (Declined, Unauthenticated) as error:
            reason = f"It answered {error}." if isinstance(error, Declined) else str(error)
            log.warning("The issuer %s signed nobody in. %s", issuer.name, reason)
            raise Denied(f"The issuer {issuer.name} did not sign you in. {reason}") from None
        if purpose != "browser" and not statement.refresh_token:
            log.warning(
                "The issuer %s gave no refresh token, so %s must sign in again in an hour. "
                "Allow refresh tokens for the gateway's client, and check `login.scopes` and `login.params`",
                issuer.name,
                subject,
            )
        now, claims = int(self._clock()), statement.claims
        sign_in = pb.SignIn(
            id=new_id(subject),
            subject=subject,
            user=str(claims.get("email") or claims.get("preferred_username") or ""),
            client_name=asked.client.client_name,
            purpose=purpose,
            create_time=now,
            refresh_time=now,
            expire_time=now + (BROWSER_SECONDS if purpose == "browser" else CODE_SECONDS),
        )
        stored = pb.StoredSignIn(sign_in=sign_in)
        secrets = pb.SignInSecrets(issuer=issuer.name, issuer_url=issuer.url, client=asked.client)
        self._seal(stored, secrets, statement)
        await self._records.add(stored)
        self._audit.admin(subject, "SignIn", f"sign-ins/{sign_in.id}", client=sign_in.client_name)
        kind = _COOKIE if purpose == "browser" else _CODE
        return pb.FinishSignInResponse(code=seal_token(self._config.state.ring, (sign_in.id, 0), kind))

    async def grant(self, asked: pb.GrantTokensRequest) -> pb.GrantedTokens:
        is_code = asked.WhichOneof("grant") == "code"
        sign_in, number = self._opened(asked.code or asked.refresh_token, _CODE if is_code else _REFRESH)
        has_waited = False
        while True:
            record, secrets = await self._load(sign_in)
            stored = record.stored
            if asked.client_id != secrets.client.client_id:
                raise FailedPrecondition("The grant was given to another client.")
            if is_code:
                _check_redemption(asked, secrets.client)
            if has_waited and stored.spent == number + 1:
                return self._tokens(stored, secrets)
            if stored.spent != number:
                await self._end(stored, "a code or refresh token was used twice")
                raise FailedPrecondition("The grant was used before, so its sign-in has ended.")
            if stored.claim_time > self._clock():
                has_waited = True
                await asyncio.sleep(CLAIM_POLL_SECONDS)
                continue
            try:
                # A client that hangs up must not cost the sign-in the issuer's new refresh token.
                return await asyncio.shield((self._spend if is_code else self._refresh)(record, secrets))
            except Conflict:
                has_waited = not is_code

    async def resume(self, proof: pb.SignInProof) -> pb.GrantedTokens:
        record, secrets = await self._load(self._opened(proof.token, _COOKIE)[0])
        return self._tokens(record.stored, secrets)

    async def sign_out(self, proof: pb.SignInProof) -> None:
        """Whoever holds any token of a sign-in may end it."""
        state = self._config.state
        try:
            if proof.token.startswith(TOKEN_PREFIX):
                sign_in = gateway_tokens.verify(proof.token, issuers_for_verifiers(state)).sign_in
            else:
                sign_in = self._opened(proof.token, _REFRESH)[0]
        except (Unauthenticated, FailedPrecondition):
            return
        if record := await self._records.get(sign_in):
            await self._end(record.stored, "the user signed out")

    async def _refresh(self, record: Record, secrets: pb.SignInSecrets) -> pb.GrantedTokens:
        stored, provider = record.stored, self._provider(self._config.state, secrets.issuer)
        statement = _statement(secrets)
        stored.claim_time = int(self._clock()) + CLAIM_SECONDS
        record = Record(stored, await self._records.put(stored, record.revision))
        stored.claim_time = 0
        try:
            with _asking(provider.issuer):
                tokens = await provider.refresh(statement)
                renewed = tokens.refresh or statement.refresh_token
                statement = msgspec.structs.replace(statement, refresh_token=renewed)
                statement = await provider.restated(statement, tokens)
            if _subject(provider.issuer, statement) != stored.sign_in.subject:
                raise Unauthenticated("The user's name has changed.")
        except (Declined, Unauthenticated) as error:
            await self._end(stored, f"the issuer refused a refresh: {error}")
            raise FailedPrecondition(_ENDED) from None
        except TimedOut:
            # The client's refresh token stays good. The issuer's may have changed all the same.
            self._seal(stored, secrets, statement)
            await self._records.put(stored, record.revision)
            raise
        self._seal(stored, secrets, statement)
        return await self._spend(record, secrets)

    async def _spend(self, record: Record, secrets: pb.SignInSecrets) -> pb.GrantedTokens:
        stored, now = record.stored, int(self._clock())
        stored.spent += 1
        stored.sign_in.refresh_time = now
        can_refresh = _statement(secrets).refresh_token
        stored.sign_in.expire_time = now + (IDLE_SECONDS if can_refresh else LONGEST_TOKEN_SECONDS)
        await self._records.put(stored, record.revision)
        return self._tokens(stored, secrets)

    def _tokens(self, stored: pb.StoredSignIn, secrets: pb.SignInSecrets) -> pb.GrantedTokens:
        state, sign_in, now = self._config.state, stored.sign_in, int(self._clock())
        issuer, statement = self._provider(state, secrets.issuer).issuer, _statement(secrets)
        can_refresh = bool(statement.refresh_token and secrets.client.client_id)
        expires = now + TOKEN_SECONDS if can_refresh else sign_in.expire_time
        audience = _AUDIENCES.get(sign_in.purpose, secrets.client.gateway)
        key = signing_keys(issuer, state)[0]
        return pb.GrantedTokens(
            access_token=gateway_tokens.sign(
                key, issuer.name, statement.claims, sign_in.id, audience, expires
            ),
            expires_in=expires - now,
            refresh_token=seal_token(state.ring, (sign_in.id, stored.spent), _REFRESH) if can_refresh else "",
            # The issuer granted more, but some clients refuse a scope that they did not ask for.
            scope=" ".join(scope for scope in statement.scope.split() if scope in secrets.client.scopes),
        )

    def _seal(self, stored: pb.StoredSignIn, secrets: pb.SignInSecrets, statement: Statement) -> None:
        secrets.statement = msgspec.json.encode(statement)
        state = self._config.state
        stored.secrets = state.ring.seal(secrets.SerializeToString(), _place(state, stored.sign_in.id))

    def _opened(self, token: str, kind: bytes) -> tuple[str, int]:
        try:
            return open_token(self._config.state.ring, token.encode(), kind, tuple[str, int])
        except BadSeal:
            raise FailedPrecondition(f"The {kind.decode()} is not valid.") from None

    async def _load(self, sign_in: str) -> tuple[Record, pb.SignInSecrets]:
        if not (record := await self._records.get(sign_in)):
            raise FailedPrecondition(_ENDED)
        # Another plane may have sealed it under a key that this one has yet to hear of.
        state = await self._config.latest()
        try:
            opened_secrets = state.ring.open(record.stored.secrets, _place(state, sign_in))
        except BadSeal:
            raise FailedPrecondition(_ENDED) from None
        secrets = pb.SignInSecrets.FromString(opened_secrets)
        issuer = state.tables["issuers"].get(secrets.issuer, Issuer())
        # One issuer's refresh token is never sent to another that took its name.
        if not issuer.HasField("login") or issuer.url != secrets.issuer_url:
            raise FailedPrecondition(_ENDED)
        return record, secrets

    async def _end(self, stored: pb.StoredSignIn, reason: str) -> None:
        sign_in = stored.sign_in
        await self._records.end([sign_in.id])
        log.info("The sign-in %s of %s has ended: %s", sign_in.id, sign_in.subject, reason)
        self._audit.admin(sign_in.subject, "SignOut", f"sign-ins/{sign_in.id}", reason=reason)

    def _provider(self, state: State, name: str) -> Provider:
        issuer = state.tables["issuers"].get(name)
        if issuer is None or not issuer.HasField("login"):
            raise NotFound(f"There is no issuer {name[:100]} with a `login`.")
        if name not in self._providers or self._providers[name][0] is not issuer:
            self._providers[name] = issuer, Provider(opened(issuer, state.ring))
        return self._providers[name][1]


@contextlib.contextmanager
def _asking(issuer: Issuer) -> Iterator[None]:
    """A fault of the issuer, or of the gateway's own client, is no reason to end a user's sign-in."""
    try:
        yield
    except Declined as error:
        if error.code not in ("invalid_client", "temporarily_unavailable", "server_error"):
            raise
        hint = "; check `login.client_id`, `client_secret` and `client_auth`" * (
            error.code == "invalid_client"
        )
        log.warning("The issuer %s answers %s%s", issuer.name, error.code, hint)
        raise TimedOut(f"The issuer {issuer.name} answers {error.code}{hint}.") from None
    except Unreachable as error:
        log.warning("The issuer %s cannot be reached: %s", issuer.name, error)
        raise TimedOut(f"The issuer {issuer.name} cannot be reached. The control plane logs why.") from None


def _place(state: State, sign_in: str) -> bytes:
    """A store that is found to have gone back in time gets a new id, which ends the sign-ins in it."""
    return f"{state.root.store_id}/{sign_in}".encode()


def _statement(secrets: pb.SignInSecrets) -> Statement:
    return msgspec.json.decode(secrets.statement, type=Statement)


def _subject(issuer: Issuer, statement: Statement) -> str:
    """Raises Unauthenticated for claims from which no working token could be made."""
    if len(msgspec.json.encode(statement.claims)) > MAX_CLAIMS_BYTES:
        raise Unauthenticated(
            f"Its claims are over {MAX_CLAIMS_BYTES // 1024} KiB. An admin can have it send fewer groups."
        )
    return caller_from(issuer, statement.claims).subject


def _check_redemption(asked: pb.GrantTokensRequest, client: pb.ClientRequest) -> None:
    # OAuth 2.1 lets a client leave the redirect URI out here, as PKCE does that job.
    if asked.redirect_uri not in ("", client.redirect_uri):
        raise FailedPrecondition("The redirect_uri is not the one that the code was sent to.")
    verifier = asked.code_verifier
    if not (
        CODE_VERIFIER_PATTERN.fullmatch(verifier)
        and compare_s256_code_challenge(verifier, client.code_challenge)
    ):
        raise FailedPrecondition("The code_verifier does not match the code_challenge.")

"""The gateway as the OpenID Connect client of one issuer. Slow to import, so it loads on demand."""

import logging
import time
from collections.abc import Iterable, Mapping
from typing import Any

import jwt
import msgspec
from authlib.oidc.core import CodeIDToken
from joserfc.errors import JoseError

from toolway.identity import IssuerUnavailable, Unauthenticated
from toolway.identity.claims import CLOCK_SKEW_SECONDS, stated_scopes, tells_groups
from toolway.identity.issuers import Verifier
from toolway.oauth.client import AuthorizationServer, Client, Tokens
from toolway.oauth.http import OAuthHttp, Unreachable
from toolway.v1.access_pb2 import Issuer
from toolway.v1.credential_pb2 import OAuthClient
from toolway.v1.sign_in_pb2 import IssuerRequest

log = logging.getLogger(__name__)

# Asked for by default, each if the issuer's metadata lists it.
USUAL_SCOPES = ("email", "profile", "groups", "offline_access")
# These describe one token of the issuer and not its user, so they do not go into the gateway's tokens.
_TOKEN_CLAIMS = frozenset(
    ("aud", "azp", "exp", "nbf", "iat", "jti", "nonce", "at_hash", "c_hash", "s_hash", "sid", "scope", "scp")
)


class Statement(msgspec.Struct, frozen=True):
    """What the issuer last said of a user. Part of the stored format."""

    id_claims: dict[str, Any]
    user_info: dict[str, Any]
    # The scopes that the issuer granted, separated by spaces.
    scope: str
    refresh_token: str

    @property
    def claims(self) -> dict[str, Any]:
        return self.id_claims | self.user_info | {"scope": self.scope}

    def __repr__(self) -> str:
        return "Statement(...)"


class Provider:
    """`issuer` holds its secret in plain form.

    Its methods raise Declined if the issuer refuses, Unauthenticated if its answer cannot be trusted, and
    Unreachable if it gives none.
    """

    def __init__(self, issuer: Issuer) -> None:
        self.issuer, login = issuer, issuer.login
        config = OAuthClient(
            issuer=issuer.url,
            client_id=login.client_id,
            client_secret=login.client_secret,
            client_auth=login.client_auth,
            params=login.params,
        )
        config.ca.value = issuer.ca
        self._server = AuthorizationServer(config)
        self._client = Client(login.client_id, login.client_secret.value)
        self._verifier = Verifier(issuer, None, time.time)

    async def authorization_url(self, request: IssuerRequest, scopes: Iterable[str], *, lasting: bool) -> str:
        """`scopes` come on top of the configured ones. Only a `lasting` sign-in needs a refresh token."""
        offered = (await self._server.metadata()).get("scopes_supported") or ("offline_access",)
        self._server.config.scopes[:] = self.issuer.login.scopes or [s for s in USUAL_SCOPES if s in offered]
        asked = dict.fromkeys(("openid", *self._server.config.scopes, *scopes))
        extra = {"nonce": request.nonce}
        if not lasting:
            # Without a refresh token the issuer has no consent to ask for, and can answer unseen.
            asked.pop("offline_access", None)
            prompts = self.issuer.login.params.get("prompt", "").split()
            extra["prompt"] = " ".join(prompt for prompt in prompts if prompt != "consent")
        return await self._server.authorization_url(
            self._client[0],
            request.redirect_uri,
            request.state,
            request.code_verifier,
            scope=" ".join(asked),
            **extra,
        )

    async def redeem(self, request: IssuerRequest, answer: Mapping[str, str]) -> Statement:
        tokens = await self._server.redeem(answer, self._client, request.redirect_uri, request.code_verifier)
        if not tokens.id_token:
            raise Unauthenticated("The issuer gave no ID token.")
        claims = await self._id_claims(tokens, request.nonce)
        # Some issuers, such as Okta, keep the groups out of an ID token that comes with an access token.
        info = {} if tells_groups(self.issuer, claims) else await self._user_info(tokens, claims["sub"])
        return Statement(claims, info, _granted(tokens), tokens.refresh)

    async def refresh(self, before: Statement) -> Tokens:
        """Spends the refresh token. `restated` reads the answer."""
        return await self._server.refresh(before.refresh_token, self._client)

    async def restated(self, before: Statement, tokens: Tokens) -> Statement:
        """An issuer need not give a new ID token at a refresh. Its UserInfo endpoint then has the news."""
        claims = await self._id_claims(tokens) if tokens.id_token else before.id_claims
        if claims["sub"] != before.id_claims["sub"]:
            raise Unauthenticated("The issuer now names another user.")
        is_whole = tokens.id_token and tells_groups(self.issuer, claims)
        info = {} if is_whole else await self._user_info(tokens, claims["sub"])
        scope = _granted(tokens) or before.scope
        return Statement(claims, info, scope, tokens.refresh or before.refresh_token)

    async def _id_claims(self, tokens: Tokens, nonce: str | None = None) -> dict[str, Any]:
        try:
            header = jwt.get_unverified_header(tokens.id_token)
            claims = await self._verifier.signed_claims(tokens.id_token, header)
            # Google's ID tokens may name their issuer without its scheme.
            names = [self.issuer.url, self.issuer.url.partition("://")[2]]
            expected = {"client_id": self._client[0], "nonce": nonce, "access_token": tokens.access}
            if header["alg"] == "EdDSA":
                # OpenID Connect does not say how `at_hash` is made for this algorithm.
                del expected["access_token"]
            id_token = CodeIDToken(claims, header, {"iss": {"essential": True, "values": names}}, expected)
            id_token.validate(leeway=CLOCK_SKEW_SECONDS)
        except IssuerUnavailable as error:
            raise Unreachable(str(error)) from None
        except (JoseError, jwt.PyJWTError) as error:
            raise Unauthenticated(f"The issuer's ID token is not valid ({error}).") from None
        return {name: value for name, value in claims.items() if name not in _TOKEN_CLAIMS}

    async def _user_info(self, tokens: Tokens, user: str) -> dict[str, Any]:
        """Empty if the issuer has no such endpoint."""
        url = (await self._server.metadata()).get("userinfo_endpoint")
        if not url:
            return {}
        bearer = {"authorization": f"Bearer {tokens.access}"}
        status, claims = await OAuthHttp(self.issuer.ca).request("GET", url, headers=bearer)
        if status >= 500 or status == 429:
            raise Unreachable(f"{url} answers HTTP {status}")
        if status != 200 or claims.get("sub") != user:
            log.warning("%s does not describe a user who has just signed in (HTTP %d)", url, status)
            # Groups that are marked as withheld get nobody past a rule that holds a group back.
            return {"_claim_names": {self.issuer.groups_claim or "groups": "userinfo"}}
        return {name: value for name, value in claims.items() if name not in _TOKEN_CLAIMS}


def _granted(tokens: Tokens) -> str:
    """Cognito names the scopes only inside its access token, which came from the issuer and needs no check.

    An issuer that names them nowhere has granted none, since some drop a scope without saying so.
    """
    try:
        return tokens.scope or stated_scopes(jwt.decode(tokens.access, options={"verify_signature": False}))
    except jwt.PyJWTError:
        return ""

"""A service account of Google Cloud, which gets its tokens for a JWT that it signs itself."""

import asyncio

from dataplane.credentials.base import Authorization, SourceConfig
from dataplane.credentials.tokens import TokenSource, as_bearer
from toolway.identity import Caller
from toolway.oauth.client import AuthorizationServer
from toolway.v1.credential_pb2 import OAuthClient

DEFAULT_SCOPE = "https://www.googleapis.com/auth/cloud-platform"


def service_account(config: SourceConfig) -> TokenSource:
    account = config.credential.google_service_account

    def sign() -> tuple[str, str]:
        from toolway.oauth.keys import assertion, service_account_key

        key = service_account_key(account.key.value)
        claims = {"iss": key.client_email, "aud": key.token_uri}
        if account.audience:
            claims["target_audience"] = account.audience
        else:
            claims["scope"] = " ".join(account.scopes) or DEFAULT_SCOPE
        if account.subject:
            claims["sub"] = account.subject
        return key.token_uri, assertion(key.private_key, claims, config.clock(), key.private_key_id)

    async def fetch(_: Caller | None) -> tuple[Authorization, float]:
        url, signed = await asyncio.to_thread(sign)
        # An ID token comes without `expires_in`. It lasts an hour, which is also the default lifetime.
        wanted = "id_token" if account.audience else "access_token"
        tokens = await AuthorizationServer(OAuthClient(token_url=url)).for_assertion(signed, wanted)
        return as_bearer(tokens, config)

    return TokenSource(config, fetch)

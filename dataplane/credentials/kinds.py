"""Every kind of credential, by the name of its field in the `Credential` message."""

from collections.abc import Callable

from dataplane.credentials import accounts, aws, google, static, tokens
from dataplane.credentials.base import CredentialSource, SourceConfig

KINDS: dict[str | None, Callable[[SourceConfig], CredentialSource]] = {
    None: static.no_credential,
    "bearer": static.bearer,
    "basic": static.basic,
    "api_key": static.api_key,
    "header": static.header,
    "client_credentials": tokens.client_credentials,
    "token_exchange": tokens.token_exchange,
    "user_secret": accounts.user_secret,
    "oauth": accounts.oauth,
    "on_behalf_of": tokens.on_behalf_of,
    "google_service_account": google.service_account,
    "aws": aws.aws,
}

"""Requests that are signed for AWS. botocore finds and renews the keys, and is imported only for that."""

import asyncio
import logging
from typing import Any

from dataplane.credentials.base import Authorization, CredentialSource, SourceConfig
from dataplane.credentials.sigv4 import Signer
from dataplane.credentials.static import StaticSource
from dataplane.credentials.tokens import TokenSource
from dataplane.errors import BackendError
from toolway.identity import Caller
from toolway.oauth.http import TIMEOUT_SECONDS
from toolway.v1.credential_pb2 import AwsCredential
from toolway.v1.status_pb2 import ERROR_KIND_CREDENTIAL

log = logging.getLogger(__name__)

# botocore gives out only keys that hold for ten more minutes, so it is asked again within half of that.
KEYS_SECONDS = 300
# What CloudTrail shows of the gateway under an assumed role.
SESSION_NAME = "toolway"

# An access key's id, its secret, and a session token or else "".
_Keys = tuple[str, str, str]


def aws(config: SourceConfig) -> CredentialSource:
    settings = config.credential.aws
    if settings.HasField("access_key_id") and not settings.role_arn:
        return StaticSource(_signing_with(_configured_keys(settings), config))
    chain = _Chain(config.backend.name, settings)

    async def fetch(_: Caller | None) -> tuple[Authorization, float]:
        return _signing_with(await asyncio.to_thread(chain.keys), config), KEYS_SECONDS

    return TokenSource(config, fetch)


def _configured_keys(settings: AwsCredential) -> _Keys:
    return settings.access_key_id.value, settings.secret_access_key.value, settings.session_token.value


def _signing_with(keys: _Keys, config: SourceConfig) -> Authorization:
    key_id, secret, token = keys
    signer = Signer(key_id, secret, config.credential.aws.service, config.credential.aws.region, config.clock)
    # AWS quotes the token when it refuses a signature. Among these headers it is redacted from replies.
    return Authorization(
        config.headers | ({"x-amz-security-token": token} if token else {}), sign=signer.sign
    )


class _Chain:
    """Its methods block."""

    def __init__(self, backend: str, settings: AwsCredential) -> None:
        self._backend, self._settings = backend, settings
        self._credentials: Any = None

    def keys(self) -> _Keys:
        from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

        try:
            self._credentials = self._credentials or self._find()
            frozen = self._credentials.get_frozen_credentials()
        except (BotoCoreError, ClientError, OSError, RuntimeError, ValueError) as error:
            log.warning("The backend %s got no AWS keys: %s", self._backend, error)
            if isinstance(error, NoCredentialsError):
                cause = "the worker has none in its environment, files, container or instance"
            elif isinstance(error, ClientError):
                cause = f"AWS answered with {error.response.get('Error', {}).get('Code')}"
            else:
                cause = "an admin finds the cause in the worker's log"
            message = f"The gateway got no AWS keys for {self._backend}: {cause}."
            raise BackendError(message, sent=False, kind=ERROR_KIND_CREDENTIAL) from None
        return frozen.access_key, frozen.secret_key, frozen.token or ""

    def _find(self) -> Any:
        from botocore.config import Config
        from botocore.credentials import AssumeRoleCredentialFetcher, DeferredRefreshableCredentials
        from botocore.exceptions import NoCredentialsError
        from botocore.session import Session

        settings = self._settings
        session = Session(profile=settings.profile or None)
        session.set_config_variable("region", settings.region)
        session.set_default_client_config(
            Config(connect_timeout=TIMEOUT_SECONDS, read_timeout=TIMEOUT_SECONDS, retries={"max_attempts": 1})
        )
        if settings.HasField("access_key_id"):
            key_id, secret, token = _configured_keys(settings)
            session.set_credentials(key_id, secret, token or None)
        if (found := session.get_credentials()) is None:
            raise NoCredentialsError
        if not settings.role_arn:
            return found
        extra = {"RoleSessionName": SESSION_NAME}
        if settings.external_id:
            extra["ExternalId"] = settings.external_id
        fetcher = AssumeRoleCredentialFetcher(session.create_client, found, settings.role_arn, extra)
        return DeferredRefreshableCredentials(fetcher.fetch_credentials, "assume-role")

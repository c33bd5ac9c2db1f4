"""Refuses a credential of OAuth or of a cloud that cannot work. No message quotes a secret."""

import contextlib
import re
from collections.abc import Iterator

from toolway.errors import UserError
from toolway.oauth.discovery import needs_discovery
from toolway.oauth.http import is_secure
from toolway.secrets.stand_ins import is_stand_in
from toolway.v1.backend_pb2 import Backend
from toolway.v1.credential_pb2 import AwsCredential, GoogleServiceAccount, OAuthClient

_AWS_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,63}")
_ROLE = re.compile(r"arn:[a-z-]+:iam::\d{12}:role/\S+")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def check_oauth_client(path: str, client: OAuthClient, backend: Backend, *, interactive: bool) -> None:
    has_proof = client.HasField("client_secret") or client.HasField("private_key")
    if interactive and needs_discovery(client) and not client.authorization_url and not backend.openapi:
        if has_proof:
            raise UserError(
                f"{path}: name the `issuer` of this client, so that its secret goes nowhere else."
            )
        if not is_secure(backend.urls[0]):
            raise UserError(f"{path}: only a server on HTTPS, or on loopback, may name its `issuer` itself.")
    elif not client.issuer and not (client.token_url and (client.authorization_url or not interactive)):
        also = " and `authorization_url`" if interactive else ""
        raise UserError(f"{path}: it needs `issuer`, or `token_url`{also}.")
    can_register = interactive and (client.issuer or client.registration_url or not client.token_url)
    if not client.client_id and (client.HasField("private_key") or not can_register):
        raise UserError(f"{path}: it needs a `client_id`.")
    if client.HasField("private_key"):
        _check_private_key(path, client)
    elif client.key_id or client.HasField("certificate"):
        raise UserError(f"{path}: `key_id` and `certificate` go with a `private_key`.")


def _check_private_key(path: str, client: OAuthClient) -> None:
    from cryptography.x509 import load_pem_x509_certificates

    from toolway.oauth.keys import private_key

    if client.HasField("client_secret"):
        raise UserError(f"{path}: give `client_secret` or `private_key`, not both.")
    if is_stand_in(client.private_key.value) or is_stand_in(client.certificate.value):
        return
    with _at(f"{path}.private_key"):
        key = private_key(client.private_key.value)
    pem = client.certificate.value.encode()
    if pem and load_pem_x509_certificates(pem)[0].public_key() != key.public_key():
        raise UserError(f"{path}.private_key: this is not the key of `certificate`.")


def check_google(path: str, account: GoogleServiceAccount) -> None:
    from toolway.oauth.keys import private_key, service_account_key

    if account.audience and (account.scopes or account.subject):
        raise UserError(f"{path}: an ID token for an `audience` has no `scopes` or `subject`.")
    if is_stand_in(account.key.value):
        return
    with _at(f"{path}.key"):
        key = service_account_key(account.key.value)
        private_key(key.private_key)
    if not is_secure(key.token_uri):
        raise UserError(f"{path}.key: its `token_uri` must be on HTTPS.")


def check_aws(path: str, aws: AwsCredential) -> None:
    for field, example in (("service", "execute-api"), ("region", "eu-west-1")):
        if not _AWS_NAME.fullmatch(getattr(aws, field)):
            raise UserError(f"{path}.{field}: give its name as AWS writes it, such as {example}.")
    has_keys = aws.HasField("access_key_id")
    if has_keys != aws.HasField("secret_access_key") or (aws.HasField("session_token") and not has_keys):
        raise UserError(f"{path}: give `access_key_id` and `secret_access_key` together.")
    if has_keys and aws.profile:
        raise UserError(f"{path}: give `access_key_id` or `profile`, not both.")
    if (aws.role_arn or aws.external_id) and not _ROLE.fullmatch(aws.role_arn):
        raise UserError(f"{path}.role_arn: give a role such as arn:aws:iam::123456789012:role/reader.")


def check_variable(backend: Backend) -> None:
    """A process has no headers, and an HTTP server no environment."""
    secret = backend.credential.user_secret
    if not backend.command:
        if secret.variable:
            raise UserError("credential.user_secret.variable: this applies only to a backend with `command`.")
    elif backend.HasField("credential") and (
        not _VARIABLE.fullmatch(secret.variable) or secret.send_as or secret.header
    ):
        raise UserError(
            "credential: a `command` takes each user's own secret as `{user_secret: {variable: NAME}}`, "
            "and a shared secret in `env`."
        )


@contextlib.contextmanager
def _at(path: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{path}: {error}") from None

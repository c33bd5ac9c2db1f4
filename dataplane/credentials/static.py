"""Credentials whose secret stands in the config, and is the same for every caller."""

from dataplane.credentials.base import Authorization, SourceConfig, in_form, in_header
from toolway.identity import Caller


class StaticSource:
    per_user = False

    def __init__(self, authorization: Authorization) -> None:
        self._authorization = authorization

    async def authorization(self, caller: Caller | None) -> Authorization:
        return self._authorization

    def rejected(self, caller: Caller | None, authorization: Authorization) -> bool:
        return False


def no_credential(config: SourceConfig) -> StaticSource:
    return StaticSource(Authorization(config.headers))


def bearer(config: SourceConfig) -> StaticSource:
    return StaticSource(in_form("bearer", config.credential.bearer.value, config.headers))


def basic(config: SourceConfig) -> StaticSource:
    given = config.credential.basic
    return StaticSource(in_form("basic", f"{given.username}:{given.password.value}", config.headers))


def api_key(config: SourceConfig) -> StaticSource:
    return StaticSource(in_form("api_key", config.credential.api_key.value, config.headers))


def header(config: SourceConfig) -> StaticSource:
    given = config.credential.header
    return StaticSource(in_header(given.name, given.value.value, config.headers))

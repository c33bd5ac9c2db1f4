"""Who is calling the control plane, other than with one of the cluster's own tokens."""

from collections.abc import Container, Iterable

from controlplane.state.repository import Repository
from controlplane.state.token_keys import issuers_for_verifiers
from controlplane.state.version import State
from toolway.identity import Authenticator, Caller
from toolway.identity.sign_ins import ADMIN_AUDIENCE
from toolway.v1.access_pb2 import AdminRole


class Callers:
    """`ended` holds the ids of the sign-ins that have ended."""

    def __init__(self, config: Repository, ended: Container[str]) -> None:
        self._config, self._ended = config, ended
        self._state: State | None = None
        self._authenticator: Authenticator | None = None

    @property
    def admins(self) -> Iterable[AdminRole]:
        return self._config.state.tables["admins"].values()

    async def caller_of(self, token: str) -> Caller:
        """The caller that an identity's key, or a token of the console or `toolway login`, stands for.

        Raises `toolway.identity.Unauthenticated` for anything else, such as an MCP client's token or an
        issuer's own JWT. It waits for no other service.
        """
        state = self._config.state
        if self._authenticator is None or state is not self._state:
            snapshot = state.snapshot(issuers=issuers_for_verifiers(state))
            self._authenticator = Authenticator(snapshot, ADMIN_AUDIENCE, self._authenticator)
            self._authenticator.ended = self._ended
            self._state = state
        return await self._authenticator.authenticate(token)

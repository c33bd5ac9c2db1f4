"""What users can do with their own accounts, on the worker's page and in the console alike."""

import asyncio
from collections.abc import Callable, Iterable

from dataplane.credentials.accounts import Accounts
from dataplane.credentials.connect.handover import Handover
from dataplane.credentials.connect.links import Links
from dataplane.credentials.grants import Standing
from toolway.identity import Caller
from toolway.v1.credentials_pb2 import Account

_STATES = {
    Standing.ABSENT: "Not connected",
    Standing.CONNECTED: "Connected",
    Standing.ENDED: "Expired or revoked",
    Standing.REJECTED: "Rejected by the service",
}


class OwnAccounts:
    """Its methods raise BackendError if the store does not answer.

    A backend at which the user may not connect is listed only while it holds an account of theirs.
    """

    def __init__(
        self,
        links: Links,
        handover: Handover,
        backends: Callable[[], Iterable[str]],
        accounts: Callable[[str], Accounts | None],
        may_connect: Callable[[Caller, str], bool],
    ) -> None:
        self._links, self._handover = links, handover
        self._backends, self._accounts, self._may_connect = backends, accounts, may_connect

    async def listed(self, user: Caller, backends: Iterable[str] | None = None) -> list[Account]:
        names = sorted(self._backends() if backends is None else backends)
        found = await asyncio.gather(
            *(self._one(user, each) for each in filter(None, map(self._accounts, names)))
        )
        return [account for account in found if account.may_connect or account.stored]

    def link(self, user: Caller, backend: str) -> str:
        """A new link that connects an account. Empty if the user may not connect one there."""
        is_open = self._accounts(backend) and self._may_connect(user, backend)
        return self._links.new(backend, user) if is_open else ""

    async def confirm(self, user: Caller, backend: str, code: str) -> bool:
        """Whether this is the code that a link showed the user. If it is, the account is now connected."""
        accounts = self._accounts(backend)
        if not (accounts and self._may_connect(user, backend)):
            return False
        return await self._handover.confirm(accounts.key_of(user), code)

    async def disconnect(self, user: Caller, backend: str) -> None:
        if accounts := self._accounts(backend):
            await accounts.disconnect(user)

    async def _one(self, user: Caller, accounts: Accounts) -> Account:
        standing, name = await accounts.standing(user)
        return Account(
            backend=accounts.name,
            state=_STATES[standing],
            stored=standing is not Standing.ABSENT,
            connected=standing is Standing.CONNECTED,
            name=name,
            may_connect=self._may_connect(user, accounts.name),
        )

"""The Admin methods by which users see, connect and disconnect their own accounts. A worker does the work."""

from dataclasses import dataclass

from controlplane.admin.inspector import Inspector
from controlplane.admin.trials import Trials
from controlplane.api.auth import CALLER, Method, RpcCall
from controlplane.api.roles import EVERYTHING
from controlplane.errors import FailedPrecondition, NotFound
from toolway import policy
from toolway.identity import Caller
from toolway.oauth.per_user import STORED_KINDS, kind_of
from toolway.v1 import credentials_pb2 as pb
from toolway.v1.backend_pb2 import Backend
from toolway.v1.trial_pb2 import UserAction, UserReply, UserRequest


@dataclass
class AccountMethods:
    inspector: Inspector
    trials: Trials

    def methods(self) -> dict[str, Method]:
        return {
            "ListOwnAccounts": Method(self._list, [CALLER]),
            "ConnectAccount": Method(self._connect, [CALLER]),
            "DisconnectAccount": Method(self._disconnect, [CALLER]),
        }

    async def _list(self, _: pb.ListOwnAccountsRequest, call: RpcCall) -> pb.ListOwnAccountsResponse:
        assert call.caller
        backends, reached = await self._backends(call.caller)
        request = UserRequest(action=UserAction.USER_ACTION_LIST_ACCOUNTS)
        replies = await self.trials.ask_about_each(backends.values(), call.caller, request)
        return pb.ListOwnAccountsResponse(
            accounts=sorted((each for reply in replies for each in reply.accounts), key=lambda a: a.backend),
            unavailable=sorted(reached.difference(*(reply.backends for reply in replies))),
        )

    async def _connect(self, request: pb.ConnectAccountRequest, call: RpcCall) -> pb.ConnectAccountResponse:
        assert call.caller
        call.name = _audited(request.backend, call) if request.code else None
        backends, reached = await self._backends(call.caller)
        reply = UserReply()
        if request.backend in reached:
            asked = UserRequest(action=UserAction.USER_ACTION_CONNECT, code=request.code[:100])
            reply = await self.trials.ask_about(backends[request.backend], call.caller, asked)
        if not (reply.accounts and reply.accounts[0].may_connect):
            raise NotFound(f"You cannot connect an account at {request.backend[:100]!r}.")
        # The console makes a link of it, and an edge worker may have written it.
        if not (request.code or reply.url.startswith(("https://", "http://"))):
            raise FailedPrecondition("The worker gave no link. An admin can check its --public-url.")
        return pb.ConnectAccountResponse(
            url=reply.url, needs_code=reply.needs_code, account=reply.accounts[0]
        )

    async def _disconnect(self, request: pb.DisconnectAccountRequest, call: RpcCall) -> pb.Account:
        """A backend that the user cannot see gets the same answer as one that does not exist."""
        assert call.caller
        call.name = _audited(request.backend, call)
        backends, _ = await self._backends(call.caller)
        if backend := backends.get(request.backend):
            asked = UserRequest(action=UserAction.USER_ACTION_DISCONNECT)
            if accounts := (await self.trials.ask_about(backend, call.caller, asked)).accounts:
                return accounts[0]
        return pb.Account(backend=request.backend[:100])

    async def _backends(self, user: Caller) -> tuple[dict[str, Backend], set[str]]:
        """The backends to ask about, and those of them that the user may use.

        An account can outlast the right to use it. Only a central worker is asked for such a one, so that an
        edge worker hears of nobody but its own users.
        """
        snapshot = await self.inspector.latest(EVERYTHING)
        rights = policy.Access(snapshot).rights(user)
        stored = {name: each for name, each in snapshot.backends.items() if kind_of(each) in STORED_KINDS}
        reached = set(filter(rights.reaches, stored))
        return {name: each for name, each in stored.items() if name in reached or not each.workers}, reached


def _audited(backend: str, call: RpcCall) -> str:
    return f"credentials/{backend[:100]}/{call.subject}"

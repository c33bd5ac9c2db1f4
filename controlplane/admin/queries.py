"""The Admin methods that put a question to the whole cluster."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import grpc

from controlplane.admin.inspector import Inspector
from controlplane.admin.personal import PersonalTools, caller_meant
from controlplane.admin.status import Overview
from controlplane.admin.teams import views
from controlplane.admin.trials import Trials
from controlplane.api.auth import CALLER, Method, RpcCall
from controlplane.api.roles import EDITOR, EVERYTHING, PLANNER, VIEWER
from controlplane.cluster.membership import Cluster
from controlplane.errors import Denied, FailedPrecondition, NotFound
from controlplane.state.repository import Repository
from toolway import policy
from toolway.cluster.limits import MAX_TRIAL_BYTES
from toolway.cluster.problems import problems
from toolway.cluster.retrieval import RetrievalClient, RetrievalFailed, RetrievalRefused
from toolway.cluster.snapshot import Snapshot
from toolway.errors import UserError
from toolway.net import rpc
from toolway.v1 import admin_pb2 as pb
from toolway.v1.knowledge_pb2 import ExplainRequest, ExplainResponse
from toolway.v1.retrieval_pb2 import SearchRequest, SearchResponse


@dataclass
class ConsoleMethods:
    config: Repository
    overview: Overview
    inspector: Inspector
    cluster: Cluster
    trials: Trials
    personal: PersonalTools
    retrieval: RetrievalClient
    retrieval_token: str = dataclasses.field(repr=False)

    def methods(self) -> dict[str, Method]:
        return {
            "GetOverview": Method(self._overview, [VIEWER], scoped=True),
            "GetProfile": Method(self._profile, [VIEWER, CALLER], scoped=True),
            "ExplainSearch": Method(self._search, [VIEWER, CALLER], scoped=True),
            "ExplainChain": Method(self._chain, [VIEWER], scoped=True),
            "TryCall": Method(self.trials.try_call, [EDITOR], scoped=True),
        }

    async def _profile(self, _: pb.GetStatusRequest, call: RpcCall) -> pb.Profile:
        return pb.Profile(
            subject=call.subject,
            role=call.roles.highest,
            is_user=call.caller is not None,
            signed_in=bool(call.caller and call.caller.sign_in),
            base_url=self.cluster.base_url(),
            may_edit=sorted(call.roles.scope(EDITOR).entries),
            may_plan=sorted(call.roles.scope(PLANNER).entries),
        )

    async def _search(self, request: SearchRequest, call: RpcCall) -> SearchResponse:
        scope = call.scope
        if call.caller and not call.caller.issuer and request.as_subject in ("", call.subject):
            # The retrieval service gives the holder of a key the same.
            request.as_subject, scope = call.subject, scope if request.as_groups else EVERYTHING
        if not scope.entries:
            raise Denied("Without a role in `admins`, only the holder of a key may search, as themselves.")
        if not scope.is_everything:
            if request.toolset or not request.backend:
                raise Denied(f"Name one `backend` of your scope, which is {scope}, and no `toolset`.")
            views.require(scope, "backends", request.backend)
        if request.ByteSize() > MAX_TRIAL_BYTES:
            raise UserError(f"A search may have {MAX_TRIAL_BYTES:,} bytes.")
        if request.as_subject:
            await self._complete(request, await self.inspector.latest(scope), call)
        return views.hits(await self._ask_retrieval("Search", request), scope)

    async def _complete(self, request: SearchRequest, snapshot: Snapshot, call: RpcCall) -> None:
        """Adds what the retrieval service does not know of the subject."""
        try:
            caller = caller_meant(snapshot, request.as_subject, call)
        except UserError as error:
            raise NotFound(str(error)) from None
        if caller.issuer:
            request.as_groups.extend(caller.groups)
        request.personal_tools.extend(await self.personal.searched(snapshot, caller, call, request))

    async def _chain(self, request: ExplainRequest, call: RpcCall) -> ExplainResponse:
        views.require(call.scope, "tools", request.tool)
        try:
            answer = await self._ask_retrieval("Explain", request)
            return views.chain(answer, self.config.state.tables["prerequisites"], call.scope)
        except NotFound:
            if await self._sees_personal_tool(request, call):
                return ExplainResponse(tool=request.tool)
            if call.scope.is_everything:
                raise
            # The retrieval service suggests similar names from any backend.
            raise NotFound(f"{request.as_subject[:100]} sees no tool {request.tool[:100]}.") from None

    async def _sees_personal_tool(self, request: ExplainRequest, call: RpcCall) -> bool:
        """Such a tool is in no index, so it has no prerequisites."""
        snapshot = await self.inspector.latest(call.scope)
        view = await self.personal.view_of_tool(snapshot, request.tool, request.as_subject, call)
        if not (view.caller and request.tool in view.personal):
            return False
        return policy.Access(view.snapshot).rights(view.caller).sees(view.snapshot.tools[request.tool])

    async def _overview(self, _: pb.GetStatusRequest, call: RpcCall) -> pb.Overview:
        status = await self.overview.status(call.scope)
        found = [pb.Problem(**dataclasses.asdict(each)) for each in problems(status)]
        return pb.Overview(
            status=status,
            problems=found,
            read_only=EDITOR not in call.roles.scopes,
            subject=call.subject,
            role=call.role,
            scope=["*"] if call.scope.is_everything else sorted(call.scope.entries),
        )

    async def _ask_retrieval(self, method: str, request: SearchRequest | ExplainRequest) -> Any:
        if not request.as_subject:
            raise UserError("Say in as_subject whose view to take, such as identity:NAME or anonymous.")
        try:
            return await self.retrieval.ask(method, request, rpc.bearer(self.retrieval_token))
        except RetrievalRefused as refusal:
            raise (NotFound if refusal.code == grpc.StatusCode.NOT_FOUND else UserError)(
                str(refusal)
            ) from None
        except RetrievalFailed as failure:
            raise FailedPrecondition(f"{failure}.") from None
        finally:
            await self.retrieval.close_departed()

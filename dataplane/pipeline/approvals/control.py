"""The worker's calls to the control plane's Approvals service."""

import contextlib
from typing import Any

import grpc
from google.protobuf.message import Message

from dataplane.errors import BackendError, Refused
from dataplane.http.sign_in.browsers import Browsers
from toolway.cluster.link import ControlLink, ControlService, Unanswered
from toolway.identity import Caller
from toolway.v1.approvals_pb2 import ApprovalClaim, ApprovalRequest, DecideApprovalRequestRequest, InPerson
from toolway.v1.approvals_pb2_grpc import ApprovalsStub

# A request's id after this path gives its page.
PAGES = "/approvals/"
# Outlasts the election of a new leader in etcd.
RPC_SECONDS = 15

_REFUSALS = (
    grpc.StatusCode.ABORTED,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
)


class Approvals:
    """Its methods raise Refused with the control plane's words, or BackendError if it gives no answer."""

    def __init__(self, link: ControlLink, browsers: Browsers) -> None:
        self._service, self._browsers = ControlService(link, ApprovalsStub, RPC_SECONDS, _REFUSALS), browsers

    @property
    def pages_url(self) -> str:
        return self._browsers.base_url + PAGES if self._browsers.available else ""

    def page_for(self, user: Caller, request_id: str) -> str:
        """Empty for a user who cannot sign in."""
        return self.pages_url + request_id if user.issuer in self._browsers.issuers else ""

    async def claim(self, claim: ApprovalClaim) -> ApprovalRequest:
        request: ApprovalRequest = await self._call("ClaimApproval", claim)
        return request

    async def give_back(self, claim: ApprovalClaim) -> None:
        """If this fails, the call needs a new approval."""
        with contextlib.suppress(Refused, BackendError):
            await self._call("ReturnApproval", claim)

    async def show(self, user: Caller, request_id: str) -> ApprovalRequest:
        asked = InPerson(decision=DecideApprovalRequestRequest(id=request_id), subjects=user.subjects())
        request: ApprovalRequest = await self._call("ShowInPerson", asked)
        return request

    async def decide(self, user: Caller, decision: DecideApprovalRequestRequest, way: str) -> ApprovalRequest:
        asked = InPerson(decision=decision, subjects=user.subjects(), way=way)
        request: ApprovalRequest = await self._call("DecideInPerson", asked)
        return request

    async def _call(self, method: str, request: Message) -> Any:
        try:
            return await self._service.call(method, request)
        except Unanswered:
            message = "The call needs approval, and the gateway cannot reach its store of approvals just now"
            raise BackendError(message, sent=False) from None

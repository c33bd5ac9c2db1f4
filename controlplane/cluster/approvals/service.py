"""The Approvals service for workers, and the Admin service's methods for approvers."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

import anyio
from google.protobuf.empty_pb2 import Empty

from controlplane.api.auth import CALLER, CLUSTER, EDGE, Method, RpcCall
from controlplane.api.paging import page
from controlplane.api.roles import OWNER
from controlplane.cluster.approvals.records import Record, Records, new_id
from controlplane.cluster.approvals.webhook import Announcer
from controlplane.cluster.edge.claims import check_backend, has_backend, writer_of
from controlplane.errors import Aborted, Denied, FailedPrecondition, NotFound
from controlplane.state import secret_fields
from controlplane.state.repository import Repository
from controlplane.state.version import State
from controlplane.store import Conflict, Unavailable
from controlplane.store.write_budget import RECORDS, WriteBudget
from toolway.errors import UserError
from toolway.identity.keys import caller_of
from toolway.invisible import spelled_out
from toolway.policy.approvals import (
    MAX_ARGUMENT_BYTES,
    MAX_REASON_CHARACTERS,
    approvers,
    fingerprint,
    lifetime,
    may_decide,
)
from toolway.v1 import approvals_pb2 as pb
from toolway.v1.approvals_pb2 import ApprovalRequest
from toolway.v1.oversight_pb2 import Approval

SWEEP_SECONDS = 60
# A spent request stays this long, so that a call which never left its backend's queue can return it.
SPENT_SECONDS = 15 * 60
# Keeps a page under the 4 MiB that gRPC clients accept by default, whatever its last request holds.
MAX_PAGE_BYTES = 2 * 1024 * 1024
# Room for the largest arguments, and the rest of a request.
MAX_CLAIM_BYTES = MAX_ARGUMENT_BYTES + 64 * 1024


class Person(NamedTuple):
    # Each subject that names them, their own first.
    subjects: Sequence[str]
    # They answer on a signed-in page or in their client's own form, and not with a key.
    in_person: bool = False

    def needs_of(self, request: ApprovalRequest) -> list[ApprovalRequest.Need]:
        """The needs on which this person may decide."""
        caller, in_person = request.subject, self.in_person
        return [
            one for one in request.needs if may_decide(one.by, caller, self.subjects, in_person=in_person)
        ]


class ApprovalsService:
    def __init__(self, config: Repository, clock: Callable[[], float] = time.time) -> None:
        self.records, self._announcer = Records(config, clock), Announcer()
        self._config, self._clock = config, clock
        self._budget = WriteBudget(RECORDS)
        # One caller's or site's claims take turns, so that a burst cannot pass the bound on their requests.
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def methods(self) -> dict[str, Method]:
        return {
            "ClaimApproval": Method(lambda claim, call: self.claim(*self._own(claim, call)), [CLUSTER, EDGE]),
            "ReturnApproval": Method(
                lambda claim, call: self.give_back(*self._own(claim, call)), [CLUSTER, EDGE]
            ),
            "ShowInPerson": Method(self._show_in_person, [CLUSTER]),
            "DecideInPerson": Method(self._decide_in_person, [CLUSTER, EDGE]),
        }

    def admin_methods(self) -> dict[str, Method]:
        return {
            "ListApprovalRequests": Method(self._list, [OWNER, CALLER]),
            "DecideApprovalRequest": Method(self._decide_with_token, [CALLER]),
        }

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._announcer.run)
            while True:
                await asyncio.sleep(SWEEP_SECONDS)
                with contextlib.suppress(Unavailable, UserError):
                    await self.records.sweep()

    def _own(self, claim: pb.ApprovalClaim, call: RpcCall) -> tuple[pb.ApprovalClaim, str]:
        """An edge worker claims only for its own backends, and sends no approver to a page of its own."""
        if call.edge:
            check_backend(claim.request.tool.partition("__")[0], call.edge, self._config.state)
            if claim.ByteSize() > MAX_CLAIM_BYTES:
                raise UserError(f"A request for approval may have at most {MAX_CLAIM_BYTES:,} bytes.")
            claim.pages_url = ""
            for need in claim.request.needs:
                need.CopyFrom(ApprovalRequest.Need(rule=need.rule, fingerprint=need.fingerprint))
        return claim, call.edge.id if call.edge else ""

    async def claim(self, claim: pb.ApprovalClaim, edge: str = "") -> ApprovalRequest:
        """The request is SPENT only for the one claim that may send its call."""
        writer = writer_of(edge) if edge else claim.request.subject
        async with self._turns.setdefault(writer, asyncio.Lock()):
            while True:
                with contextlib.suppress(Conflict):
                    return await self._claim(claim, edge, writer)

    async def _claim(self, claim: pb.ApprovalClaim, edge: str, writer: str) -> ApprovalRequest:
        state = await self._config.latest()
        if (rules := _rules_of(claim.request, state)) is None:
            raise Aborted("The rules for approval have just changed. Send the call again.")
        record, revision = await self.records.get(key := self.records.key_of(claim, edge))
        is_approved = record and record.request.state == ApprovalRequest.STATE_APPROVED
        if record and is_approved and _has_lost_an_approver(record.request, state):
            record = None
        if record and is_approved:
            # The approval may be given back, which is a second write.
            self._budget.charge(writer, 2 * claim.ByteSize())
            record.stored.spent_by = claim.id
            self._settle(record)
            await self.records.put(record)
        # After a lost reply from the store, the claim that spent it may be this one.
        if record and record.stored.spent_by in (b"", claim.id):
            return record.request
        self._budget.charge(writer, claim.ByteSize())
        await self.records.make_room(key, edge)
        record = Record(key, pb.StoredApprovalRequest(request=claim.request), revision)
        request = record.request
        request.id = new_id(key)
        request.create_time.FromMilliseconds(self._in(0))
        for need, rule in zip(request.needs, rules, strict=True):
            need.by.extend(rule.by)
            need.expire_time.FromMilliseconds(self._in(lifetime(rule)))
        self._settle(record)
        await self.records.put(record)
        hooked = (secret_fields.opened(rule, state.ring) for rule in rules if rule.HasField("webhook"))
        for url, name in {rule.webhook.value: rule.name for rule in hooked}.items():
            self._announcer.announce(name, url, request, claim.pages_url)
        return request

    async def give_back(self, claim: pb.ApprovalClaim, edge: str = "") -> Empty:
        """It does nothing if the same call has made a new request since."""
        record, _ = await self.records.get(self.records.key_of(claim, edge))
        if record and record.stored.spent_by == claim.id:
            record.stored.spent_by = b""
            self._settle(record)
            with contextlib.suppress(Conflict):
                await self.records.put(record)
        return Empty()

    async def decide(
        self, decision: pb.DecideApprovalRequestRequest, person: Person, call: RpcCall
    ) -> ApprovalRequest:
        """Decides under each rule that names the person. Only whoever denied can take a denial back."""
        call.name, me = f"approval-requests/{decision.id}", person.subjects[0]
        call.details["decision"] = "approve" if decision.approve else "deny"
        if len(decision.reason) > MAX_REASON_CHARACTERS:
            raise UserError(f"A reason may have at most {MAX_REASON_CHARACTERS:,} characters.")
        while True:
            record, rules = await self._find(decision.id)
            request = record.request
            needs = _needs_or_refusal(request, person)
            call.details |= {"caller": request.subject, "tool": request.tool, "reason": decision.reason}
            call.details["rules"] = [need.rule for need in needs]
            if request.state == ApprovalRequest.STATE_SPENT:
                raise FailedPrecondition(f"The call of request {request.id} was approved, and has been sent.")
            for need in needs:
                if need.decided_by not in ("", me) and not need.approved:
                    raise FailedPrecondition(f"{need.decided_by} has denied it, and alone can change that.")
                need.decided_by, need.approved, need.reason = me, decision.approve, decision.reason
                need.expire_time.FromMilliseconds(self._in(lifetime(rules[need.rule])))
            self._settle(record)
            with contextlib.suppress(Conflict):
                await self.records.put(record)
                return _shown(request, person)

    async def _decide_with_token(
        self, decision: pb.DecideApprovalRequestRequest, call: RpcCall
    ) -> ApprovalRequest:
        assert call.caller
        return await self.decide(decision, Person([*call.caller.subjects()]), call)

    async def _decide_in_person(self, asked: pb.InPerson, call: RpcCall) -> ApprovalRequest:
        if call.edge:
            return await self._decide_at_edge(asked, call)
        call.subject, call.details["way"] = asked.subjects[0], asked.way
        return await self.decide(asked.decision, Person(asked.subjects, in_person=True), call)

    async def _decide_at_edge(self, asked: pb.InPerson, call: RpcCall) -> ApprovalRequest:
        """An edge worker speaks only for the caller of one of its own tools. The audit names its token."""
        request = (await self._find(asked.decision.id))[0].request
        is_own = has_backend(request.tool.partition("__")[0], call.edge, self._config.state)
        if not is_own or asked.subjects[:1] != [request.subject]:
            raise Denied("An edge worker passes on only a caller's word on their own call of its tools.")
        assert call.edge
        self._budget.charge(writer_of(call.edge.id), request.ByteSize())
        call.details["way"] = "elicitation"
        return await self.decide(asked.decision, Person([request.subject], in_person=True), call)

    async def _show_in_person(self, asked: pb.InPerson, call: RpcCall) -> ApprovalRequest:
        record, _ = await self._find(asked.decision.id)
        _needs_or_refusal(record.request, person := Person(asked.subjects, in_person=True))
        return _shown(record.request, person)

    async def _list(
        self, asked: pb.ListApprovalRequestsRequest, call: RpcCall
    ) -> pb.ListApprovalRequestsResponse:
        """Arguments are private, so only their approvers see them, and owners, who hold the store's keys."""
        person = Person([*call.caller.subjects()]) if call.caller else None
        is_owner = call.scope.is_everything
        if asked.id:
            record, _ = await self._find(asked.id)
            if person and not is_owner:
                _needs_or_refusal(record.request, person)
            return pb.ListApprovalRequestsResponse(requests=[_shown(record.request, person)])
        state, subjects = await self._config.latest(), set(person.subjects if person else ())
        mine = (rule for rule in state.tables["approvals"].values() if not subjects.isdisjoint(rule.by))
        found = {
            record.request.id: record.request
            for record in (await self.records.all() if is_owner or any(mine) else ())
            if record.request.state == ApprovalRequest.STATE_WAITING
            and _rules_of(record.request, state)
            and (is_owner or (person and any(not need.approved for need in person.needs_of(record.request))))
        }
        ids, response, size = sorted(found), pb.ListApprovalRequestsResponse(), 0
        for request_id in page(ids, asked.page_size, asked.page_token)[0]:
            response.requests.append(_shown(found[request_id], person))
            if (size := size + response.requests[-1].ByteSize()) > MAX_PAGE_BYTES:
                break
        _, response.next_page_token = page(ids, len(response.requests), asked.page_token)
        return response

    async def _find(self, request_id: str) -> tuple[Record, dict[str, Approval]]:
        record = await self.records.find(request_id) if request_id.isalnum() else None
        if record is None:
            raise NotFound(f"There is no request {request_id[:100]!r}. It may have expired, or have run.")
        if (rules := _rules_of(record.request, await self._config.latest())) is None:
            raise FailedPrecondition(f"Request {request_id} is void, since one of its rules has changed.")
        return record, {rule.name: rule for rule in rules}

    def _settle(self, record: Record) -> None:
        """Work out the request's state and expiry from its needs."""
        request, needs = record.request, record.request.needs
        ends = min(need.expire_time.ToMilliseconds() for need in needs)
        if record.stored.spent_by:
            request.state, ends = ApprovalRequest.STATE_SPENT, self._in(SPENT_SECONDS)
        elif any(need.decided_by and not need.approved for need in needs):
            request.state = ApprovalRequest.STATE_DENIED
        elif all(need.approved for need in needs):
            request.state = ApprovalRequest.STATE_APPROVED
        else:
            request.state = ApprovalRequest.STATE_WAITING
        request.expire_time.FromMilliseconds(ends)

    def _in(self, seconds: float) -> int:
        """The time in milliseconds, so many seconds from now."""
        return int((self._clock() + seconds) * 1000)


def _rules_of(request: ApprovalRequest, state: State) -> list[Approval] | None:
    """The rule of each need. None if one has changed or gone."""
    rules = [state.tables["approvals"].get(need.rule) for need in request.needs]
    pairs = zip(rules, request.needs, strict=True)
    same = [rule for rule, need in pairs if rule and fingerprint(rule) == need.fingerprint]
    return same if len(same) == len(rules) else None


def _has_lost_an_approver(request: ApprovalRequest, state: State) -> bool:
    """Whether an identity that approved could no longer do so. Only an issuer knows its own users' groups."""
    for need in request.needs:
        kind, _, name = need.decided_by.partition(":")
        if kind == "identity" and need.decided_by != request.subject:
            identity = state.tables["identities"].get(name)
            if not identity or identity.suspended or set(need.by).isdisjoint(caller_of(identity).subjects()):
                return True
    return False


def _needs_or_refusal(request: ApprovalRequest, person: Person) -> list[ApprovalRequest.Need]:
    if needs := person.needs_of(request):
        return needs
    me = person.subjects[0]
    if me != request.subject:
        raise Denied(f"{me} is not an approver of this request. It needs {approvers(request.needs)}.")
    if Person([me], in_person=True).needs_of(request):
        raise Denied(
            "Confirm your own call in your client, or on its page. A key cannot: the agent holds it."
        )
    raise Denied(f"Nobody approves their own call. It needs someone else: {approvers(request.needs)}.")


def _shown(request: ApprovalRequest, person: Person | None) -> ApprovalRequest:
    shown = secret_fields.copy_of(request)
    for field in ("subject", "email", "arguments"):
        setattr(shown, field, spelled_out(getattr(request, field)))
    shown.may_decide = bool(person and person.needs_of(request)) and request.state != request.STATE_SPENT
    return shown

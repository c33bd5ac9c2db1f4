"""Lets a call that needs approval reach its backend only with one, which it spends.

The step encloses the backend's own, so that it can return the approval of a call that was never sent.
"""

import hashlib
import os
from collections.abc import Awaitable

import msgspec

from dataplane.calls.call import Call
from dataplane.calls.failures import AwaitsApproval
from dataplane.calls.record import Outcome
from dataplane.errors import BackendError, Overloaded, Refused, RpcError
from dataplane.pipeline import offload
from dataplane.pipeline.approvals import wording
from dataplane.pipeline.approvals.control import Approvals
from dataplane.pipeline.invocation import Invocation, Route, Step, StepChooser
from dataplane.pipeline.tasks import TaskStarted
from dataplane.protocol.jsonrpc import encode, read
from dataplane.protocol.questions import ELICIT
from toolway.audit import MAX_DETAIL_CHARACTERS
from toolway.numbers import encode_sorted
from toolway.policy.approvals import CALLER, MAX_ARGUMENT_BYTES, ApprovalRule, hold_unbounded
from toolway.v1.approvals_pb2 import ApprovalClaim, ApprovalRequest, DecideApprovalRequestRequest


class _Answer(msgspec.Struct):
    action: str
    content: dict[str, object] | None = None


def rules_for(route: Route) -> list[ApprovalRule]:
    """A built-in tool has none, since each call that it makes passes the pipeline itself."""
    return [rule for rule in route.config.approvals if rule.covers(route.tool)] if route.mount else []


def before(choose_sending: StepChooser, approvals: Approvals, route: Route) -> Step | None:
    send, rules = choose_sending(route), rules_for(route)
    return _Approval(approvals, route, rules, send) if send and rules else send


class _Approval:
    def __init__(self, approvals: Approvals, route: Route, rules: list[ApprovalRule], send: Step) -> None:
        assert route.mount
        self._approvals, self._config, self._rules, self._send = approvals, route.config, rules, send
        tool, backend = route.tool, route.mount.config
        place = route.mount.upstream.urls, [*backend.command], backend.cwd
        bound = tool.backend, tool.source, tool.definition, tool.detail, tool.plan, place
        self._tool_fingerprint = hashlib.sha256(msgspec.msgpack.encode(bound)).digest()

    async def __call__(self, invocation: Invocation) -> None:
        if not (rules := await self._rules_that_match(invocation)):
            await _finished(self._send(invocation))
            return
        claim = self._claim(invocation, rules)
        request = await self._spend(invocation, claim)
        invocation.call.approved = True
        try:
            await _finished(self._send(invocation))
        except (Refused, Overloaded, BackendError) as failure:
            if not (isinstance(failure, BackendError) and failure.sent):
                await self._approvals.give_back(claim)
            raise
        except TaskStarted as started:
            started.notes += tuple(wording.remarks(request))
            raise
        for remark in wording.remarks(request):
            invocation.result = invocation.result.noted(remark)

    async def _rules_that_match(self, invocation: Invocation) -> list[ApprovalRule]:
        view, tool, arguments, large = (
            invocation.call.view,
            invocation.tool,
            invocation.arguments,
            invocation.large,
        )
        subjects, facts = [*view.caller.subjects()], view.rights.facts
        rules = [rule for rule in self._rules if rule.names(subjects)]
        on_args = [rule.condition for rule in rules if rule.condition and rule.condition.on_args]
        if not any(large or condition.is_heavy(arguments or {}) for condition in on_args):
            return [rule for rule in rules if rule.holds(tool, facts, arguments or {})]
        json = large.json if large and arguments is None else encode(arguments)
        facts = {**facts, "claims": dict(view.caller.claims)}
        try:
            held = await offload.run(
                view.caller.subject, hold_unbounded, rules, tool, facts, json, size=len(json)
            )
        except offload.TooMuchWork:
            return rules
        return [rule for rule, holds in zip(rules, held, strict=True) if holds]

    def _claim(self, invocation: Invocation, rules: list[ApprovalRule]) -> ApprovalClaim:
        caller, large = invocation.call.view.caller, invocation.large
        # Arguments that are too large anyway are not decoded.
        is_too_large = large and invocation.arguments is None and len(large.json) > MAX_ARGUMENT_BYTES
        json = large.json if large and is_too_large else encode_sorted(invocation.decoded())
        if len(json) > MAX_ARGUMENT_BYTES:
            raise Refused(
                f"Nothing ran: this call needs approval, so its arguments may have at most "
                f"{MAX_ARGUMENT_BYTES:,} bytes, and they have {len(json):,}."
            )
        email = caller.claims.get("email")
        request = ApprovalRequest(
            subject=caller.subject,
            email=email[:MAX_DETAIL_CHARACTERS].encode(errors="replace").decode()
            if type(email) is str
            else "",
            trial=invocation.record.trial,
            tool=invocation.tool.listed,
            arguments=json.decode(),
            needs=[
                ApprovalRequest.Need(rule=one.approval.name, fingerprint=one.fingerprint) for one in rules
            ],
        )
        return ApprovalClaim(
            request=request,
            tool_fingerprint=self._tool_fingerprint,
            id=os.urandom(16),
            pages_url=self._approvals.pages_url,
        )

    async def _spend(self, invocation: Invocation, claim: ApprovalClaim) -> ApprovalRequest:
        """Raises unless this claim has spent the call's approval."""
        call, record = invocation.call, invocation.record
        request = await self._approvals.claim(claim)
        record.approval, can_be_asked = request.id, _shows_forms(call)
        # A script has a time limit, and a person's answer would count against it.
        if can_be_asked and not call.script and _is_up_to_caller(request) and await self._ask(call, request):
            if (call.renewed_view or call.view).config.approvals is not self._config.approvals:
                raise Refused("Nothing ran: the rules for approval have just changed. Send the call again.")
            request = await self._approvals.claim(claim)
            record.approval = request.id
        if request.state == ApprovalRequest.STATE_SPENT:
            return request
        if request.state == ApprovalRequest.STATE_DENIED:
            refusal = wording.denied(request)
            record.fail(Outcome.DENIED, refusal.partition("\n")[0])
            raise Refused(refusal)
        # The call counts when it is sent again, and its allowance must not be gone by then.
        self._config.limits.give_back(call.view.caller, invocation.tool)
        page = self._approvals.page_for(call.view.caller, request.id)
        message = wording.waiting(request, page, can_be_asked=can_be_asked, in_script=bool(call.script))
        raise AwaitsApproval(message, request.id)

    async def _ask(self, call: Call, request: ApprovalRequest) -> bool:
        """Put the call to its own user. False if they give no answer, which leaves the request waiting."""
        try:
            answer = read(await call.asker.ask(call, ELICIT, wording.question(request)), _Answer, "answer")
        except RpcError:
            return False
        if answer.action not in ("accept", "decline"):
            return False
        agrees = answer.action == "accept" and (answer.content or {}).get(wording.APPROVE_FIELD) is True
        decision = DecideApprovalRequestRequest(id=request.id, approve=agrees)
        await self._approvals.decide(call.view.caller, decision, "elicitation")
        return True


async def _finished(pending: Awaitable[None] | None) -> None:
    if pending:
        await pending


def _shows_forms(call: Call) -> bool:
    """A client that names no mode of elicitation takes forms."""
    modes = call.client.capabilities.get("elicitation")
    return isinstance(modes, dict) and ("form" in modes or "url" not in modes)


def _is_up_to_caller(request: ApprovalRequest) -> bool:
    """A user who has declined is asked again, so that they can change their mind."""
    unmet = [need for need in request.needs if not need.approved]
    is_denied_by_another = any(need.decided_by not in ("", request.subject) for need in unmet)
    return not is_denied_by_another and any(CALLER in need.by for need in unmet)

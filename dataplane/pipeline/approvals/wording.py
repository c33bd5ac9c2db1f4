"""What an agent is told of its request, and what its user is asked."""

from dataplane.protocol.exchange import Params
from toolway.invisible import readable_json
from toolway.policy.approvals import CALLER, approvers
from toolway.v1.approvals_pb2 import ApprovalRequest

# Some clients accept a form without fields by themselves, so the user has to set this one.
APPROVE_FIELD = "approve"


def question(request: ApprovalRequest) -> Params:
    field = {"type": "boolean", "title": "Run this call, once"}
    return {
        "message": f"Allow this call of {request.tool}?\n\n{readable_json(request.arguments)}",
        "requestedSchema": {
            "type": "object",
            "properties": {APPROVE_FIELD: field},
            "required": [APPROVE_FIELD],
        },
    }


def waiting(request: ApprovalRequest, page: str, *, can_be_asked: bool, in_script: bool) -> str:
    """`page` is the request's page, if the caller can sign in to it."""
    needs = [need for need in request.needs if not need.approved]
    until = f"{request.expire_time.ToDatetime():%Y-%m-%d %H:%M:%S} UTC"
    parts = [
        f"Nothing ran: this call needs approval from {approvers(needs)}.",
        f"Its request {request.id} waits until {until}.",
    ]
    if any(CALLER in need.by for need in needs):
        if page:
            parts.append(f"Give the user this link, where they can confirm it: {page}")
        if can_be_asked:
            alone = " by itself, outside a script" * in_script
            parts.append(f"The user is asked in their client when you send the call{alone}.")
        elif not page:
            parts.append("The user can confirm it only in a client that offers elicitation, unlike this one.")
    parts.append(
        "Tell the user that it waits. Once it is approved, send the same call with the same arguments, "
        "and it will run once."
    )
    return " ".join(parts)


def denied(request: ApprovalRequest) -> str:
    """The first line is for the audit log too, and so leaves out the reason, which may quote an argument."""
    need = next(need for need in request.needs if need.decided_by and not need.approved)
    who = "the user" if need.decided_by == request.subject else need.decided_by
    reason = f"\nTheir reason: {need.reason}" if need.reason else ""
    advice = "Tell the user, and do not try to get the same effect in another way."
    return f"Nothing ran: {who} denied this call (request {request.id}).{reason}\n{advice}"


def remarks(request: ApprovalRequest) -> list[str]:
    """The reasons that came with the approval."""
    given = {need.decided_by: need.reason for need in request.needs if need.reason}
    return [f"{who} approved this call, and said: {reason}" for who, reason in given.items()]

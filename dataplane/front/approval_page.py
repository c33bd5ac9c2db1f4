"""The page on which a signed-in user reads one request for approval, and decides on it."""

from html import escape

from dataplane.errors import BackendError, Refused
from dataplane.http.asgi import Request
from dataplane.http.pages import Page, problem, redirect
from dataplane.http.sign_in.browsers import Browsers
from dataplane.pipeline.approvals.control import PAGES, Approvals
from toolway.invisible import readable_json
from toolway.policy.approvals import MAX_REASON_CHARACTERS, caller_of, standing
from toolway.v1.approvals_pb2 import ApprovalRequest, DecideApprovalRequestRequest

_TITLES = {
    ApprovalRequest.STATE_WAITING: "This call waits for approval",
    ApprovalRequest.STATE_APPROVED: "Approved: the agent can now send this call again",
    ApprovalRequest.STATE_DENIED: "This call is denied",
    ApprovalRequest.STATE_SPENT: "This call was approved, and has been sent",
}
_FORM = (
    '<form method="post">{csrf}'
    f'<p><label>Reason for the agent (optional) <textarea name="reason" maxlength="{MAX_REASON_CHARACTERS}" '
    'style="width: 100%; box-sizing: border-box; font: inherit"></textarea></label></p>'
    '<button class="button" name="decision" value="approve">Approve</button>'
    '<button class="button plain" name="decision" value="deny">Deny</button></form>'
)


async def serve(approvals: Approvals, browsers: Browsers, request: Request) -> Page | None:
    if not request.path.startswith(PAGES):
        return None
    request_id, visit = request.path.removeprefix(PAGES), await browsers.signed_in(request)
    try:
        if (choice := visit.form.get("decision")) in ("approve", "deny"):
            reason = visit.form.get("reason", "").strip()
            decision = DecideApprovalRequestRequest(id=request_id, approve=choice == "approve", reason=reason)
            return redirect(approvals.pages_url + (await approvals.decide(visit.user, decision, "page")).id)
        shown = await approvals.show(visit.user, request_id)
    except Refused as refusal:
        raise problem(403, "You cannot decide on this request", str(refusal)) from None
    except BackendError:
        raise problem(
            503, "Try again in a moment", "The gateway cannot reach its store of approvals."
        ) from None
    facts = [("Caller", caller_of(shown)), ("Tool", shown.tool)]
    facts += [(f"Rule {need.rule}", standing(need)) for need in shown.needs]
    facts.append(("Expires", f"{shown.expire_time.ToDatetime():%Y-%m-%d %H:%M:%S} UTC"))
    rows = "".join(f"<dt>{escape(name)}</dt><dd>{escape(value)}</dd>" for name, value in facts)
    arguments = f"<pre>{escape(readable_json(shown.arguments))}</pre>"
    form = _FORM.format(csrf=visit.csrf_field) if shown.may_decide else ""
    return visit.page(_TITLES[shown.state], f"<dl>{rows}</dl>{arguments}{form}")

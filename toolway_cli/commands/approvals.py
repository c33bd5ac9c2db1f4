"""The commands with which an approver reads and decides the calls that wait."""

from typing import TYPE_CHECKING, Annotated

import typer

from toolway_cli.flags import Json, Target, flag, grouped

if TYPE_CHECKING:
    from toolway.v1.approvals_pb2 import ApprovalRequest

approvals = typer.Typer(help="Approve or deny calls that wait.", no_args_is_help=True, rich_markup_mode=None)

Id = Annotated[str, typer.Argument(metavar="ID", help="The request's id, as `list` shows it.")]
Key = Annotated[
    str, flag("The approver's API key. [default: the sign-in of `toolway login`]", "KEY", "--key")
]
Reason = Annotated[str, flag("A reason, which the agent gets.", "TEXT")]


@approvals.command("list")
@grouped
def list_requests(
    request_id: Annotated[str, typer.Argument(metavar="ID", help="Show only this request.")] = "",
    *,
    key: Key = "",
    as_json: Json = False,
    target: Target,
) -> None:
    """Show the calls that wait for you, oldest first, each with its exact arguments."""
    from toolway.v1.approvals_pb2 import ListApprovalRequestsRequest
    from toolway_cli import admin, output

    asked = ListApprovalRequestsRequest(id=request_id)
    found = admin.run(target, lambda api: api.pages("ListApprovalRequests", asked, "requests"), key)
    found.sort(key=lambda request: request.create_time.ToMilliseconds())
    if as_json:
        output.say_json([output.as_dict(request) for request in found])
    else:
        output.say("\n\n".join(map(_described, found)) or "No call waits for you.")


@approvals.command()
@grouped
def approve(request_id: Id, *, reason: Reason = "", key: Key = "", target: Target) -> None:
    """Let a call run once, when its agent sends it again."""
    _decide(request_id, reason, key, target, approve=True)


@approvals.command()
@grouped
def deny(request_id: Id, *, reason: Reason = "", key: Key = "", target: Target) -> None:
    """Refuse a call, or take back an approval that is not yet spent."""
    _decide(request_id, reason, key, target, approve=False)


def _decide(request_id: str, reason: str, key: str, target: Target, *, approve: bool) -> None:
    from toolway.v1.approvals_pb2 import DecideApprovalRequestRequest
    from toolway_cli import admin, output

    decision = DecideApprovalRequestRequest(id=request_id, approve=approve, reason=reason)
    output.say(_described(admin.run(target, lambda api: api.call("DecideApprovalRequest", decision), key)))


def _described(request: "ApprovalRequest") -> str:
    from textwrap import indent

    from toolway.invisible import readable_json
    from toolway.policy.approvals import caller_of, standing

    until = f"{request.expire_time.ToDatetime():%Y-%m-%dT%H:%M:%SZ}"
    state = {
        request.STATE_WAITING: f"waits until {until}",
        request.STATE_APPROVED: f"is approved, and runs once if the agent sends it again before {until}",
        request.STATE_DENIED: f"is denied until {until}",
        request.STATE_SPENT: "was approved, and has been sent",
    }[request.state]
    lines = [f"caller: {caller_of(request)}", f"tool: {request.tool}"]
    lines += [f"rule {need.rule}: {standing(need)}" for need in request.needs]
    lines.append(f"arguments: {readable_json(request.arguments)}")
    return f"{request.id} {state}\n" + indent("\n".join(lines), "  ")

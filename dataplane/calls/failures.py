"""Turns whatever a call raised into its outcome, and into the words that its caller gets."""

import logging

from dataplane import errors
from dataplane.calls.record import Outcome, Record
from dataplane.errors import BackendError, Overloaded, Refused, RpcError
from dataplane.guards.inspection import Blocked, Withheld
from dataplane.protocol.methods import ABOUT_A_TASK
from dataplane.routing.view import View

log = logging.getLogger(__name__)

RETRY_AFTER_KEY = "dev.toolway/retryAfterSeconds"
# A failure with this key in its `_meta` says that the call waits for a person, and did not run.
APPROVAL_ID_KEY = "dev.toolway/approvalId"
_TOO_DEEP = "The JSON is nested too deeply"
# "Nothing ran" would be true of the request, but a model takes it for the task, and starts that again.
_TASK_GOES_ON = "The task had started, so do not repeat its call"
_OWN_FAULT = "The gateway failed; its log says why"


class AwaitsApproval(Refused):
    def __init__(self, message: str, request_id: str) -> None:
        super().__init__(message)
        self.request_id = request_id


def record_missing_tool(record: Record, view: View, name: str) -> None:
    """On any endpoint the record gets the name on /mcp, by which the backend's team finds the call."""
    record.name = name
    if mount := view.mount:
        tool = mount.tools.get(name)
        record.name = tool.listed if tool else f"{mount.name}__{name}"
    record.not_found(view.hiding_tool(name))


def explain_failure(record: Record, failure: Exception) -> RpcError:
    """Record the failure, and give it as an error that holds nothing which the caller may not know."""
    match failure:
        case RpcError():
            record.fail(Outcome.ERROR, f"JSON-RPC error {failure.code}")
            return failure
        case AwaitsApproval():
            record.fail(Outcome.WAITING, "It needs approval")
            return RpcError(errors.INVALID_PARAMS, str(failure), {APPROVAL_ID_KEY: failure.request_id})
        case Blocked() | Withheld():
            record.fail(Outcome.DENIED, failure.reason)
            return RpcError(errors.INVALID_PARAMS, str(failure))
        case Refused():
            # The lines after the first may quote the arguments.
            record.fail(Outcome.INVALID, str(failure).partition("\n")[0])
            return RpcError(errors.INVALID_PARAMS, str(failure))
        case RecursionError():
            record.fail(Outcome.INVALID, _TOO_DEEP)
            return RpcError(errors.INVALID_PARAMS, _TOO_DEEP)
        case Overloaded(retry_after=seconds):
            record.fail(Outcome.LIMITED, str(failure))
            advice = f"{_TASK_GOES_ON}; ask" if record.method in ABOUT_A_TASK else "Nothing ran; retry"
            message = f"{str(failure).rstrip('.')}. {advice} in {round(seconds, 2):g} s."
            return RpcError(errors.OVERLOADED, message, {RETRY_AFTER_KEY: seconds})
        case BackendError():
            reason = str(failure).partition("\n")[0].rstrip(":")
            log.info("%s failed: %s", record.name or record.method, reason)
            record.fail(Outcome.FAILED, reason)
            unsent = _TASK_GOES_ON if record.method in ABOUT_A_TASK else "The call did not run"
            ran = "The call may have run" if failure.sent else unsent
            return RpcError(errors.BACKEND_FAILED, f"{str(failure).rstrip('.')}. {ran}.")
        case _:
            log.error("%s failed", record.method, exc_info=failure)
            record.fail(Outcome.FAILED, _OWN_FAULT)
            return RpcError(errors.INTERNAL_ERROR, _OWN_FAULT)

"""Acts on a policy's decision about a tool call, a prompt or a resource."""

from dataplane.backends.mount import Mount
from dataplane.calls.call import Call, Permit
from dataplane.calls.record import Outcome, Record
from dataplane.errors import Refused
from toolway.policy import Decision


class LacksScope(Refused):
    """The caller's token would do with these scopes. Over HTTP that is a challenge to sign in again."""

    def __init__(self, decision: Decision) -> None:
        super().__init__(decision.reason)
        self.scopes = decision.scopes


def admit(call: Call, record: Record, mount: Mount, decision: Decision, again: Permit) -> None:
    """Raises `Refused` unless the decision allows. `again` decides if the config changes during the call."""
    record.policy = decision.policy or ""
    if not decision.allowed:
        record.fail(Outcome.DENIED, decision.reason)
        raise LacksScope(decision) if decision.scopes else Refused(decision.reason)
    record.mount = mount
    call.permits += (again,)

"""Which calls wait for a person, and who may decide on them."""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from toolway.catalog import Tool
from toolway.invisible import spelled_out
from toolway.numbers import decode, encode
from toolway.policy.conditions import Condition, target_facts
from toolway.policy.patterns import Patterns, Target
from toolway.v1.approvals_pb2 import ApprovalRequest
from toolway.v1.oversight_pb2 import Approval

# In `by`, it stands for the user whose call waits.
CALLER = "caller"
DEFAULT_EXPIRY_SECONDS = 3600
# A request keeps its call's arguments in the store, so none stays longer than this.
MAX_EXPIRY_DAYS = 30
# The store holds the arguments of every request, and a person has to read them.
MAX_ARGUMENT_BYTES = 256 * 1024
# A reason goes into a model's context and into the audit log.
MAX_REASON_CHARACTERS = 1000


def lifetime(approval: Approval) -> float:
    """For how many seconds a request waits, and then a decision holds."""
    return approval.expires.ToNanoseconds() / 1e9 if approval.HasField("expires") else DEFAULT_EXPIRY_SECONDS


def fingerprint(approval: Approval) -> bytes:
    """Covers all that an approval is bound to, which the webhook is not."""
    lists = [sorted(each) for each in (approval.subjects, approval.tools, approval.by)]
    return hashlib.sha256(encode([approval.name, lists, approval.when, lifetime(approval)])).digest()


def may_decide(by: Collection[str], caller: str, subjects: Sequence[str], *, in_person: bool) -> bool:
    """`subjects` name whoever would decide, their own first.

    The caller's agent holds the caller's key, so the caller counts only in person.
    """
    if subjects[0] == caller:
        return in_person and CALLER in by
    return any(subject in by for subject in subjects)


def approvers(needs: Iterable[ApprovalRequest.Need]) -> str:
    """In words, such as `group:finance or identity:fay (rule refunds)`."""
    ways = (
        (" or ".join("the user" if one == CALLER else one for one in need.by), need.rule) for need in needs
    )
    return " and ".join(f"{who} (rule {rule})" for who, rule in ways)


def standing(need: ApprovalRequest.Need) -> str:
    if not need.decided_by:
        return f"waits for {' or '.join(need.by)}"
    verdict = f"{'approved' if need.approved else 'denied'} by {need.decided_by}"
    return spelled_out(f"{verdict}: {need.reason}" if need.reason else verdict)


def caller_of(request: ApprovalRequest) -> str:
    """As a person is told it."""
    name = f"{request.subject} ({request.email})" if request.email else request.subject
    return spelled_out(f"an admin's trial as {name}" if request.trial else name)


class ApprovalRule:
    """An `Approval`, compiled."""

    def __init__(self, approval: Approval) -> None:
        self.approval, self.fingerprint = approval, fingerprint(approval)
        self._tools = Patterns(approval.tools or ["*"], loose=True)
        self._subjects = frozenset(approval.subjects)
        self.condition = Condition(approval.when) if approval.when else None

    def __reduce__(self) -> tuple[Any, ...]:
        return ApprovalRule, (self.approval,)

    def covers(self, tool: Tool) -> bool:
        """Whether any call of the tool could need it."""
        if tool.connects or not self._tools.match(Target.of(tool)):
            return False
        condition = self.condition
        return not condition or condition.on_caller or condition.on_args or self.holds(tool, {}, {})

    def names(self, subjects: Collection[str]) -> bool:
        return not self._subjects or not self._subjects.isdisjoint(subjects)

    def holds(
        self, tool: Tool, caller: Mapping[str, Any], arguments: Mapping[str, Any], *, bounded: bool = True
    ) -> bool:
        """Whether the condition asks for approval, as one that fails does."""
        facts = {"caller": caller, "tool": target_facts(Target.of(tool)), "args": arguments}
        return not self.condition or self.condition.evaluate(facts, tool, bounded=bounded) is not False


def hold_unbounded(
    rules: Sequence[ApprovalRule], tool: Tool, caller: Mapping[str, Any], arguments: bytes
) -> list[bool]:
    """For a process that can be stopped. `arguments` are the canonical ones, as JSON."""
    decoded = decode(arguments)
    return [rule.holds(tool, caller, decoded, bounded=False) for rule in rules]

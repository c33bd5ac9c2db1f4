"""Asks the caller's policies whether the call may run, now and whenever the config changes under it."""

from collections.abc import Awaitable
from functools import partial
from typing import Any

from dataplane.errors import Refused
from dataplane.pipeline import offload
from dataplane.pipeline.admission import admit
from dataplane.pipeline.invocation import Invocation, Route, Step
from dataplane.protocol.jsonrpc import Json, encode
from toolway.policy import Decision, Rights
from toolway.policy.rules import Ruling

# A second check of large arguments would hold up the review of all other calls, so such a call is ended.
_CHANGED = Decision(False, "", "The conditions on the call changed while it ran.")


def choose(route: Route) -> Step | None:
    tool, mount = route.tool, route.mount
    if mount is None:
        # A built-in tool shows and calls only what its caller may use.
        return None

    def decide(raw: Json | None, arguments: dict[str, Any] | None, rights: Rights) -> Decision:
        # A policy that arrives during the call may read arguments that none did before.
        if arguments is None and rights.needs_arguments(tool):
            if raw and offload.is_large(raw):
                return _CHANGED
            try:
                arguments = mount.prepared(tool).arguments.canonical(raw)
            except Refused as refusal:
                return Decision(False, "", str(refusal))
        return rights.decide(tool, arguments)

    def check_policy(invocation: Invocation) -> Awaitable[None] | None:
        call, arguments, large = invocation.call, invocation.arguments, invocation.large
        ruling = call.view.rights.ruling(tool)
        if ruling.needs_arguments:
            if arguments is not None and (large or ruling.is_heavy(arguments)):
                return check_in_helper(invocation, ruling, encode(arguments))
            if large:
                return check_in_helper(invocation, ruling, large.json)
        decision = ruling.decision if ruling.final else call.view.rights.decide(tool, arguments)
        admit(call, invocation.record, mount, decision, partial(decide, invocation.raw, arguments))
        return None

    async def check_in_helper(invocation: Invocation, ruling: Ruling, json: bytes) -> None:
        call, caller = invocation.call, invocation.call.view.caller
        facts = {**call.view.rights.facts, "claims": dict(caller.claims)}
        try:
            decision = await offload.run(caller.subject, ruling.decide_unbounded, facts, json, size=len(json))
        except offload.TooMuchWork as error:
            reason = (
                f"A policy's condition cannot be checked on these arguments: {error}. Send fewer at a time."
            )
            decision = Decision(False, "", reason)

        def decide_again(rights: Rights) -> Decision:
            now = rights.ruling(tool)
            if not now.needs_arguments:
                return rights.decide(tool, None)
            is_same = (now.denies, now.allows, now.decision) == (
                ruling.denies,
                ruling.allows,
                ruling.decision,
            )
            if any(rule.personal_calls for rule in (*now.denies, *now.allows)):
                is_same &= rights.facts == facts
            return decision if is_same else _CHANGED

        admit(call, invocation.record, mount, decision, decide_again)

    return check_policy
